// Which shelves of the file of pages are in use, and the checksum of what each holds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "kernels/base/mutex.h"

namespace mla {

// A shelf is held by the page that it stands for, by each record that names it, and by work on it.
// Any thread may call.
class Shelves {
 public:
  // Those from `limit` on, of a store that had a larger bound, are not used again.
  explicit Shelves(int32_t limit) : limit_(limit) {}

  // Up to `count` free ones, the lowest first, each held once and not yet written.
  std::vector<int32_t> Take(int32_t count) {
    const MutexLock lock(mutex_);
    Grow(std::min<int64_t>(limit_, std::ssize(shelves_) + count - std::ssize(free_)));
    std::vector<int32_t> taken;
    while (std::ssize(taken) < count && !free_.empty()) {
      taken.push_back(free_.extract(free_.begin()).value());
      shelves_[taken.back()] = {.holds = 1};
      ++used_;
    }
    return taken;
  }
  void Hold(int32_t shelf) {
    const MutexLock lock(mutex_);
    if (shelves_[shelf].holds++ > 0) return;
    free_.erase(shelf);
    ++used_;
  }
  void LetGo(int32_t shelf) {
    const MutexLock lock(mutex_);
    if (--shelves_[shelf].holds > 0) return;
    if (shelf < limit_) free_.insert(shelf);
    --used_;
  }

  // Unset until it has been written.
  std::optional<uint64_t> ChecksumOf(int32_t shelf) const {
    const MutexLock lock(mutex_);
    return shelves_[shelf].checksum;
  }
  void SetChecksum(int32_t shelf, uint64_t checksum) {
    const MutexLock lock(mutex_);
    Grow(int64_t{shelf} + 1);
    shelves_[shelf].checksum = checksum;
  }

  int32_t limit() const { return limit_; }
  int32_t used() const {
    const MutexLock lock(mutex_);
    return used_;
  }
  int64_t room() const {
    const MutexLock lock(mutex_);
    return std::ssize(free_) + std::max<int64_t>(0, limit_ - std::ssize(shelves_));
  }
  // Those from this one on are free.
  int64_t end() const {
    const MutexLock lock(mutex_);
    const auto held = [](const Shelf& shelf) { return shelf.holds > 0; };
    return shelves_.rend() - std::find_if(shelves_.rbegin(), shelves_.rend(), held);
  }

 private:
  struct Shelf {
    int32_t holds = 0;
    std::optional<uint64_t> checksum;
  };

  void Grow(int64_t size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (; std::ssize(shelves_) < size; shelves_.emplace_back()) {
      if (std::ssize(shelves_) < limit_) free_.insert(static_cast<int32_t>(shelves_.size()));
    }
  }

  const int32_t limit_;
  mutable Mutex mutex_;
  std::vector<Shelf> shelves_ ABSL_GUARDED_BY(mutex_);
  std::set<int32_t> free_ ABSL_GUARDED_BY(mutex_);
  int32_t used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace mla
