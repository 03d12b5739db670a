#include "decoder_core.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "connection.h"
#include "failures.h"
#include "forks.h"
#include "kernels/base/status_macros.h"
#include "pause.h"
#include "random_bits.h"
#include "reasons.h"

namespace mla {
namespace {

using Fate = SequenceClaim::Fate;

constexpr std::chrono::microseconds kFirstPause(2'000);
constexpr std::chrono::microseconds kLongestPause(500'000);
// A create that was given up may still be on its way, and may arrive after its release.
constexpr std::chrono::seconds kLateCreateTime(1);

absl::Status CheckNoneIsLost(DecoderCore::Sequences sequences) {
  std::vector<std::string> lost;
  bool taken_over = false;
  for (const TrackedSequence* sequence : sequences) {
    if (!sequence->lost() || std::ranges::count(lost, sequence->id()) > 0) continue;
    if (lost.empty()) taken_over = sequence->taken_over();
    lost.push_back(sequence->id());
  }
  return lost.empty() ? absl::OkStatus() : SequencesLostError(lost, taken_over);
}

}  // namespace

absl::Status DecoderCore::Run(Sequences sequences, const CallOptions& call,
                              const Attempt& attempt) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  MLA_RETURN_IF_ERROR(CheckNoneIsLost(sequences));
  for (bool first = true;; first = false) {
    absl::Status outcome = Retry(call, attempt);
    if (KindOf(outcome) == FailureKind::kUnreachable) {
      if (options.give_up && !CameFromServer(outcome)) GiveUpIfSilent(sequences, call);
      MLA_RETURN_IF_ERROR(CheckNoneIsLost(sequences));
      return outcome;
    }
    if (!outcome.ok() && !WasRefused(outcome)) return outcome;

    const bool suggests_loss = SuggestsLoss(outcome);
    if (may_have_restarted_.exchange(false) || suggests_loss) {
      const CallOptions brief = {ClientConnection::Of(client).connect_timeout, call.stop};
      if (!holdings.NoticeRestart(brief).ok()) may_have_restarted_ = true;
    }
    releases.SendDue(Clock::now(), call.stop);
    if (!suggests_loss) return outcome;
    for (TrackedSequence* sequence : sequences) {
      if (!sequence->lost()) MLA_RETURN_IF_ERROR(Probe(*sequence, call));
    }
    MLA_RETURN_IF_ERROR(CheckNoneIsLost(sequences));
    // No sequence is missing, so it was a region that was not found. The carrier will make another.
    if (!first || !absl::IsNotFound(outcome) || sequences.empty()) return outcome;
  }
}

absl::Status DecoderCore::RunCreation(TrackedSequence& created, Sequences parents,
                                      const CallOptions& call, const Attempt& attempt) {
  bool may_exist = false;
  absl::Status result = Run(parents, call, [&] {
    absl::Status outcome = attempt();
    // The id is random, so only our own earlier attempt can have made it.
    if (may_exist && absl::IsAlreadyExists(outcome)) return absl::OkStatus();
    may_exist = may_exist || !WasRefused(outcome);
    return outcome;
  });
  if (result.ok()) {
    holdings.Add(created.claim_);
  } else if (may_exist) {
    // Its destructor releases it now. This releases it a second time.
    releases.Add({created.id(), created.claim_->owner, created.record_.revision,
                  Clock::now() + kLateCreateTime});
  }
  return result;
}

absl::Status DecoderCore::Retry(const CallOptions& call, const Attempt& attempt) {
  Dialer& dialer = ClientConnection::Of(client).dialer;
  std::optional<Clock::time_point> first_failure;
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    if (call.stop.stop_requested()) return absl::CancelledError("the call was stopped");
    const Clock::time_point begin = Clock::now();
    absl::Status outcome = attempt();
    if (absl::IsCancelled(outcome) && !call.stop.stop_requested()) {
      outcome = absl::UnavailableError(absl::StrCat("the server cancelled: ", outcome.message()));
    }
    const FailureKind kind = KindOf(outcome);
    if (kind != FailureKind::kUnreachable && kind != FailureKind::kOverloaded) return outcome;
    if (kind == FailureKind::kUnreachable) may_have_restarted_ = true;

    const Clock::time_point now = Clock::now();
    if (!first_failure) first_failure = now;
    const bool is_last =
        std::chrono::floor<std::chrono::milliseconds>(now - *first_failure) >= options.retry_time;
    // A line that has never had an answer may still be connecting, so it gets until the end.
    const bool went_silent =
        absl::IsDeadlineExceeded(outcome) && dialer.line()->answered_at.load() != Dialer::kNever;
    if (CameFromServer(outcome)) {
      holdings.RenewIfDue(call.stop);  // gRPC's own refusals come before the server sees any id.
    } else if (went_silent || is_last) {
      dialer.RedialIfSilent(begin);
    }
    if (is_last) return outcome;
    // At random, so that callers who were refused together do not come back together.
    Pause(pause / 2 + std::chrono::microseconds(RandomBits() % (pause.count() / 2)), call.stop);
  }
}

absl::Status DecoderCore::Probe(TrackedSequence& sequence, const CallOptions& call) {
  absl::StatusOr<v1::GetSequenceResponse> held;
  MLA_RETURN_IF_ERROR(Retry(call, [&] {
    held = client.GetSequence(sequence.id(), call);
    return absl::IsNotFound(held.status()) ? absl::OkStatus() : held.status();
  }));
  SequenceClaim& claim = *sequence.claim_;
  const TrackedSequence::Record& record = sequence.record_;
  if (!held.ok()) {
    claim.End(Fate::kLost);
    return absl::OkStatus();
  }
  // A revision that we never sent is another writer's, who may have replaced any row.
  if (held->revision() > record.revision || (held->owner() != 0 && held->owner() != claim.owner)) {
    claim.End(Fate::kTakenOver);
  }
  bool intact = held->lengths_size() == std::ssize(record.lengths) &&
                (held->owner() == claim.owner || !client.Supports(v1::FEATURE_OWNERS));
  for (uint32_t layer = 0; layer < layers && intact; ++layer) {
    intact = held->lengths(layer) >= record.lengths[layer] + record.unfinished[layer].arrived;
  }
  if (!intact) claim.End(Fate::kLost);
  return absl::OkStatus();
}

void DecoderCore::GiveUpIfSilent(Sequences sequences, const CallOptions& call) {
  if (sequences.empty()) return;
  // Retry has just dialled again, unless the line has had an answer meanwhile.
  const absl::Status answer =
      client.GetInfo({ClientConnection::Of(client).connect_timeout, call.stop}).status();
  if (CameFromServer(answer) || call.stop.stop_requested()) return;
  for (TrackedSequence* sequence : sequences) {
    sequence->claim_->End(Fate::kLost);
    releases.Add({sequence->id(), sequence->claim_->owner, sequence->record_.revision});
  }
}

absl::Status DecoderCore::WithCarrier(const std::function<absl::Status(Carrier&)>& use) {
  std::unique_ptr<Carrier> carrier;
  {
    const MutexLock lock(mutex_);
    if (idle_carriers_.empty()) {
      idle_carriers_.push_back(std::make_unique<Carrier>(client, options.transport));
    }
    carrier = std::move(idle_carriers_.back());
    idle_carriers_.pop_back();
  }
  absl::Status outcome = use(*carrier);
  const MutexLock lock(mutex_);
  idle_carriers_.push_back(std::move(carrier));
  return outcome;
}

}  // namespace mla
