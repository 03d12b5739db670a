// How the cost model's work compares with the time that this device has lately taken.
#pragma once

#include <cstdint>

namespace mla {

// A step takes a fixed time, for its launches, plus a time for each unit of work. Short steps show
// the first and long ones the second, so a run of small calls does not make large ones seem dear.
class Pace {
 public:
  // Attention is cut into steps of about this long, so that no call holds up the others for more.
  static constexpr double kStepSeconds = 0.010;

  // A step takes `least_step_work` until one has been timed, and never less.
  explicit Pace(int64_t least_step_work)
      : least_step_work_(least_step_work), step_work_(least_step_work) {}

  void RecordStep(int64_t work, double seconds);

  int64_t step_work() const { return step_work_; }
  // How long `work` would take, in full steps.
  double SecondsFor(int64_t work) const;

 private:
  const int64_t least_step_work_;
  int64_t step_work_;
  double fixed_seconds_ = 0;
  double seconds_per_work_ = 1e-9;  // The model is taken at its word until a long step has run.
  // Sums over the long steps so far, in which each counts for less as more time is spent.
  double recent_work_ = 0;
  double recent_seconds_ = 0;
  // The most work in a second that any step has shown. It keeps the first steps short on a device
  // that is far slower than its model, such as a simulator.
  double best_speed_ = 0;
};

}  // namespace mla
