// Which of a sequence's rows have been dropped since each epoch, so that its readers can be told.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace mla {

class Rollbacks {
 public:
  struct Drop {
    uint32_t epoch;
    int32_t position;

    bool operator==(const Drop&) const = default;
  };

  // A reader that is no more rollbacks behind than this gets an exact answer.
  static constexpr size_t kRemembered = 16;

  // The rows from `position` on are no longer those that `epoch`, or any earlier one, had.
  void Note(uint32_t epoch, int32_t position) {
    if (FirstDropped(epoch) <= position) return;
    std::erase_if(drops_, [&](Drop old) { return old.epoch <= epoch && old.position >= position; });
    drops_.insert(std::ranges::upper_bound(drops_, epoch, {}, &Drop::epoch), {epoch, position});
    if (drops_.size() <= kRemembered + 1) return;
    drops_[1].position = drops_[0].position;  // That can only refuse more readers.
    drops_.erase(drops_.begin());
  }

  // The rows before this one have not been dropped since `epoch` began.
  int32_t FirstDropped(uint32_t epoch) const {
    const auto drop = std::ranges::lower_bound(drops_, epoch, {}, &Drop::epoch);
    return drop == drops_.end() ? INT32_MAX : drop->position;
  }

  const std::vector<Drop>& drops() const { return drops_; }
  bool operator==(const Rollbacks&) const = default;

 private:
  std::vector<Drop> drops_;  // Both fields rise.
};

}  // namespace mla
