#include "server/engine/backlog.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "server/base/errors.h"

namespace mla {
namespace {

// The rest of a deadline is left for the steps that are running, and for a wrong estimate.
constexpr double kShareOfDeadline = 0.6;

}  // namespace

absl::Status Backlog::Admit(Request& request, int64_t work, CallOrder::LineLength line,
                            TimePoint now) {
  const bool heavy = work > pace_.step_work();
  // Sequences take turns, so a call waits for one round of the ready ones for each place in its
  // line.
  const int64_t ahead =
      std::min(all_.AheadOf(heavy), line.work + (line.calls + 1) * ready_.AheadOf(heavy));
  // Less than a step ahead is no overload, whatever the deadline.
  if (ahead > pace_.step_work()) {
    const double wait = pace_.SecondsFor(ahead);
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
  all_.Of(request) += work;
  return absl::OkStatus();
}

void Backlog::MarkReady(Request& request) {
  request.ready = true;
  ready_.Of(request) += request.work;
}

void Backlog::Remove(Request& request, int64_t work) {
  work = std::min(work, request.work);
  request.work -= work;
  all_.Of(request) -= work;
  if (request.ready) ready_.Of(request) -= work;
}

}  // namespace mla
