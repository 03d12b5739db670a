#include "server/engine/backlog.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "server/base/errors.h"

namespace mla {
namespace {

constexpr double kMemorySeconds = 0.2;  // Of the device's time, over which its speed is averaged.
// The rest of a deadline is left for the steps that are running, and for a wrong estimate.
constexpr double kShareOfDeadline = 0.6;

}  // namespace

void Backlog::RecordStep(int64_t work, double seconds) {
  if (work == 0 || seconds <= 0) return;
  const double kept = kMemorySeconds / (kMemorySeconds + seconds);
  recent_work_ = recent_work_ * kept + static_cast<double>(work);
  recent_seconds_ = recent_seconds_ * kept + seconds;
  step_work_ =
      std::max<int64_t>(kMinStepWork, std::llround(kStepSeconds * recent_work_ / recent_seconds_));
}

absl::Status Backlog::Admit(Request& request, int64_t work, TimePoint now) {
  const bool heavy = work > step_work_;
  // Less than a step ahead is no overload, whatever the deadline.
  if (const int64_t ahead = light_work_ + (heavy ? heavy_work_ : 0);
      ahead > step_work_ && recent_work_ > 0) {
    const double wait = static_cast<double>(ahead) * recent_seconds_ / recent_work_;
    const auto refuse = [&](const char* limit, Clock::duration value) {
      return WithReason(
          Reason::kOverloaded,
          absl::ResourceExhaustedError(absl::StrFormat(
              "the queue is full: the call would wait about %.0f ms, and %s is %.0f ms", wait * 1e3,
              limit, Seconds(value) * 1e3)));
    };
    if (max_wait_ > Clock::duration::zero() && wait > Seconds(max_wait_)) {
      return refuse("--max-queue-wait", max_wait_);
    }
    if (request.deadline != TimePoint::max() &&
        wait > kShareOfDeadline * Seconds(request.deadline - now)) {
      return refuse("the time to its deadline", request.deadline - now);
    }
  }
  request.work = work;
  request.heavy = heavy;
  (heavy ? heavy_work_ : light_work_) += work;
  return absl::OkStatus();
}

void Backlog::Remove(Request& request, int64_t work) {
  work = std::min(work, request.work);
  request.work -= work;
  (request.heavy ? heavy_work_ : light_work_) -= work;
}

}  // namespace mla
