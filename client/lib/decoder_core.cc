#include "decoder_core.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "failures.h"
#include "kernels/base/status_macros.h"
#include "pause.h"

namespace mla {
namespace {

constexpr std::chrono::microseconds kFirstPause(2'000);
constexpr std::chrono::microseconds kLongestPause(500'000);
constexpr std::chrono::milliseconds kReleaseTimeout(2'000);

bool SuggestsLoss(const absl::Status& status) {
  return KindOf(status) == FailureKind::kBadRequest &&
         (absl::IsNotFound(status) || absl::IsFailedPrecondition(status) ||
          absl::IsOutOfRange(status) || absl::IsAborted(status));
}

absl::Status CheckNoneIsLost(DecoderCore::Sequences sequences) {
  std::vector<std::string> lost;
  for (const TrackedSequence* sequence : sequences) {
    if (sequence->lost() && std::ranges::count(lost, sequence->id()) == 0) {
      lost.push_back(sequence->id());
    }
  }
  return lost.empty() ? absl::OkStatus() : SequencesLostError(lost);
}

}  // namespace

absl::Status DecoderCore::Run(Sequences sequences, const CallOptions& call,
                              const Attempt& attempt) {
  MLA_RETURN_IF_ERROR(CheckNoneIsLost(sequences));
  for (bool first = true;; first = false) {
    absl::Status outcome = Retry(call, attempt);
    if (outcome.ok() || WasRefused(outcome)) SendReleases(Clock::now());
    if (!SuggestsLoss(outcome)) return outcome;
    for (TrackedSequence* sequence : sequences) MLA_RETURN_IF_ERROR(Probe(*sequence, call));
    MLA_RETURN_IF_ERROR(CheckNoneIsLost(sequences));
    // Then it was a region that was not found, and the carrier has given that up.
    if (!first || !absl::IsNotFound(outcome)) return outcome;
  }
}

absl::Status DecoderCore::RunCreation(Sequences parents, const CallOptions& call,
                                      const Attempt& attempt) {
  bool may_exist = false;
  return Run(parents, call, [&] {
    absl::Status outcome = attempt();
    if (may_exist && absl::IsAlreadyExists(outcome)) return absl::OkStatus();
    may_exist = may_exist || !WasRefused(outcome);
    return outcome;
  });
}

absl::Status DecoderCore::Retry(const CallOptions& call, const Attempt& attempt) const {
  std::optional<Clock::time_point> first_failure;
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    if (call.stop.stop_requested()) return absl::CancelledError("the call was stopped");
    absl::Status outcome = attempt();
    if (absl::IsCancelled(outcome) && !call.stop.stop_requested()) {
      outcome = absl::UnavailableError(absl::StrCat("the server cancelled: ", outcome.message()));
    }
    const FailureKind kind = KindOf(outcome);
    if (kind != FailureKind::kUnreachable && kind != FailureKind::kOverloaded) return outcome;
    const Clock::time_point now = Clock::now();
    if (!first_failure) first_failure = now;
    if (std::chrono::floor<std::chrono::milliseconds>(now - *first_failure) >= options.retry_time) {
      return outcome;
    }
    // At random, so that callers who were refused together do not come back together.
    Pause(pause / 2 + std::chrono::microseconds(std::random_device()() % (pause.count() / 2)),
          call.stop);
  }
}

absl::Status DecoderCore::Probe(TrackedSequence& sequence, const CallOptions& call) const {
  TrackedSequence::Record& record = sequence.record_;
  return Retry(call, [&] {
    const absl::StatusOr<v1::GetSequenceResponse> held = client.GetSequence(record.id, call);
    if (!held.ok() && !absl::IsNotFound(held.status())) return held.status();
    // A revision that we never sent is another writer's, who may have replaced any row.
    record.lost = !held.ok() || held->revision() > record.revision ||
                  held->lengths_size() != std::ssize(record.lengths);
    for (uint32_t layer = 0; layer < layers && !record.lost; ++layer) {
      record.lost = held->lengths(layer) < record.lengths[layer] + record.unfinished[layer].arrived;
    }
    return absl::OkStatus();
  });
}

absl::Status DecoderCore::WithCarrier(const std::function<absl::Status(Carrier&)>& use) {
  std::unique_lock lock(mutex_);
  if (idle_carriers_.empty()) {
    idle_carriers_.push_back(std::make_unique<Carrier>(client, options.transport));
  }
  std::unique_ptr<Carrier> carrier = std::move(idle_carriers_.back());
  idle_carriers_.pop_back();
  lock.unlock();
  absl::Status outcome = use(*carrier);
  lock.lock();
  idle_carriers_.push_back(std::move(carrier));
  return outcome;
}

void DecoderCore::ReleaseSoon(const std::string& id) {
  {
    const std::lock_guard lock(mutex_);
    unreleased_.push_back(id);
  }
  SendReleases(Clock::now());
}

void DecoderCore::SendReleases(Clock::time_point now) {
  std::unique_lock lock(mutex_);
  if (now < next_release_) return;
  std::vector<std::string> ids = std::exchange(unreleased_, {});
  lock.unlock();
  for (; !ids.empty(); ids.pop_back()) {
    const Clock::time_point begin = Clock::now();
    const absl::Status outcome = client.ReleaseSequence(ids.back(), {.timeout = kReleaseTimeout});
    if (outcome.ok() || absl::IsInvalidArgument(outcome)) continue;  // Such an id was never made.
    lock.lock();
    unreleased_.insert(unreleased_.end(), ids.begin(), ids.end());
    next_release_ = Clock::now() + (Clock::now() - begin) * 10;
    return;
  }
}

}  // namespace mla
