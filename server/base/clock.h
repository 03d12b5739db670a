// The server's clock.
#pragma once

#include <chrono>

namespace mla {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;

inline double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace mla
