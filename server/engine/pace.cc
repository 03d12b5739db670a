#include "server/engine/pace.h"

#include <algorithm>
#include <cmath>

namespace mla {
namespace {

constexpr double kMemorySeconds = 0.2;  // Of the device's time, over which its speed is averaged.
constexpr double kWeightOfShortStep = 1.0 / 16;
constexpr int64_t kLongStepWork = 100'000;  // Several times what a GPU's launches take.

}  // namespace

void Pace::RecordStep(int64_t work, double seconds) {
  if (work == 0 || seconds <= 0) return;
  const auto amount = static_cast<double>(work);
  if (work < kLongStepWork) {
    const double fixed = std::max(0.0, seconds - amount * seconds_per_work_);
    fixed_seconds_ += kWeightOfShortStep * (fixed - fixed_seconds_);
  } else {
    const double kept = kMemorySeconds / (kMemorySeconds + seconds);
    recent_work_ = recent_work_ * kept + amount;
    recent_seconds_ = recent_seconds_ * kept + std::max(seconds - fixed_seconds_, seconds / 2);
    seconds_per_work_ = recent_seconds_ / recent_work_;
  }
  best_speed_ = std::max(best_speed_, amount / seconds);
  const double speed = std::min(best_speed_, 1 / seconds_per_work_);
  step_work_ = std::max<int64_t>(least_step_work_, std::llround(kStepSeconds * speed));
}

double Pace::SecondsFor(int64_t work) const {
  const auto amount = static_cast<double>(work);
  const double steps = std::ceil(amount / static_cast<double>(step_work_));
  return amount * seconds_per_work_ + steps * fixed_seconds_;
}

}  // namespace mla
