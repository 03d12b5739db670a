#include "releases.h"

#include <algorithm>
#include <utility>

#include "mla/failure.h"

namespace mla {

absl::Status OwedReleases::Send(std::span<const Release> releases,
                                const CallOptions& options) const {
  v1::ReleaseSequencesRequest request;
  for (const Release& release : releases) {
    v1::ReleaseSequenceRequest& item = *request.add_items();
    item.set_sequence_id(release.id);
    item.set_owner(release.owner);
  }
  if (releases.size() > 1) return client_.ReleaseSequences(request, options).status();
  const Release& release = releases.front();
  if (!client_.Supports(v1::FEATURE_OWNERS)) {
    // Such a server would free the sequence whoever has it. A takeover shows in its revision.
    const absl::StatusOr<v1::GetSequenceResponse> held = client_.GetSequence(release.id, options);
    if (!held.ok()) return absl::IsNotFound(held.status()) ? absl::OkStatus() : held.status();
    if (held->revision() > release.revision) return absl::OkStatus();
  }
  const absl::Status outcome = client_.ReleaseSequence(request.items(0), options);
  return ErrorReasonOf(outcome) == v1::ERROR_REASON_NOT_OWNER ? absl::OkStatus() : outcome;
}

void OwedReleases::Add(Release release) {
  const MutexLock lock(mutex_);
  owed_.push_back(std::move(release));
}

void OwedReleases::SendDue(Clock::time_point now, const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kTimeout(2'000);
  std::vector<Release> due;
  {
    const MutexLock lock(mutex_);
    if (now < next_attempt_) return;
    for (Release& release : std::exchange(owed_, {})) {
      (release.not_before <= now ? due : owed_).push_back(std::move(release));
    }
  }
  for (; !due.empty(); due.pop_back()) {
    const Clock::time_point begin = Clock::now();
    const absl::Status outcome = Send(std::span(due).last(1), {.timeout = kTimeout, .stop = stop});
    // An id that the server finds invalid was never created.
    if (outcome.ok() || absl::IsInvalidArgument(outcome)) continue;
    const MutexLock lock(mutex_);
    owed_.insert(owed_.end(), due.begin(), due.end());
    if (!stop.stop_requested()) next_attempt_ = Clock::now() + (Clock::now() - begin) * 10;
    return;
  }
}

}  // namespace mla
