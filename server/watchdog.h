// Decides when a step has run for too long.
#pragma once

#include <algorithm>
#include <utility>

#include "server/base/clock.h"

namespace mla {

// Adds up the time between its checks, but never more than `interval` for one of them. So neither a
// process that was frozen for long nor one that is woken early, again and again, seems stuck.
class Watchdog {
 public:
  // A `timeout` of 0 never expires.
  Watchdog(Clock::duration timeout, Clock::duration interval)
      : timeout_(timeout), interval_(interval) {}

  // To be asked every `interval`. `busy_since` is as the engine gives it.
  bool Expired(TimePoint busy_since, TimePoint now) {
    const Clock::duration passed = std::min(now - std::exchange(last_check_, now), interval_);
    const bool same_step = std::exchange(busy_since_, busy_since) == busy_since;
    stuck_for_ = same_step && busy_since != TimePoint::max() ? stuck_for_ + passed : kZero;
    return timeout_ != kZero && stuck_for_ >= timeout_;
  }

 private:
  static constexpr Clock::duration kZero{};

  const Clock::duration timeout_;
  const Clock::duration interval_;
  TimePoint last_check_;
  TimePoint busy_since_ = TimePoint::max();
  Clock::duration stuck_for_{};
};

}  // namespace mla
