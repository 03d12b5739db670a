// The host memory that has been registered with the simulated card. Open to any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>

namespace mla::gfx950::model {

class Registrations {
 public:
  // False if the range is empty, or overlaps another.
  bool Add(const void* address, size_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    const std::lock_guard lock(mutex_);
    return bytes > 0 && EndOfLastFrom(begin + bytes - 1) <= begin &&
           ends_.emplace(begin, begin + bytes).second;
  }

  // False unless a range starts at `address`.
  bool Remove(const void* address) {
    const std::lock_guard lock(mutex_);
    return ends_.erase(reinterpret_cast<uintptr_t>(address)) == 1;
  }

  // Whether the bytes start in a range and end outside it, even if that is in the next one.
  bool Overruns(const void* address, size_t bytes) const {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    const std::lock_guard lock(mutex_);
    const uintptr_t end = EndOfLastFrom(begin);
    return begin < end && end < begin + bytes;
  }

 private:
  // Of the last range that starts at or before `address`, or 0.
  uintptr_t EndOfLastFrom(uintptr_t address) const {
    const auto found = ends_.lower_bound(address);
    return found != ends_.end() ? found->second : 0;
  }

  mutable std::mutex mutex_;
  std::map<uintptr_t, uintptr_t, std::greater<>> ends_;  // By where each range starts.
};

}  // namespace mla::gfx950::model
