// How fast the device attends and how much waits for it: what sizes a step, and refuses overload.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "server/engine/request.h"

namespace mla {

// Work is as in attention_work.h. Engine thread only.
class Backlog {
 public:
  // Attention is cut into steps of about this long, so that no call holds up the others for more.
  static constexpr double kStepSeconds = 0.010;
  // The least work of a step, and all until one has been timed: 5 ms of two AVX2 cores.
  static constexpr int64_t kMinStepWork = 1 << 14;

  // `max_wait` is 0 if only deadlines limit the wait.
  explicit Backlog(Clock::duration max_wait) : max_wait_(max_wait) {}

  void RecordStep(int64_t work, double seconds);
  int64_t step_work() const { return step_work_; }

  // Counts a decode that has to wait, or refuses one that would wait too long: serving it would
  // only make others late too.
  absl::Status Admit(Request& request, int64_t work, TimePoint now);
  // Takes up to `work` of `request` off the backlog.
  void Remove(Request& request, int64_t work = INT64_MAX);

 private:
  const Clock::duration max_wait_;
  // Sums over the steps so far, in which each counts for less as more time is spent.
  double recent_work_ = 0;
  double recent_seconds_ = 0;
  int64_t step_work_ = kMinStepWork;
  int64_t light_work_ = 0;
  int64_t heavy_work_ = 0;  // Light decodes pass these.
};

}  // namespace mla
