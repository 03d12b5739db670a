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
#include "vectors.h"

namespace mla {
namespace {

using Fate = SequenceClaim::Fate;

constexpr std::chrono::microseconds kFirstPause(2'000);
constexpr std::chrono::microseconds kLongestPause(500'000);
// A create that was given up may still be on its way, and may arrive after its release.
constexpr std::chrono::seconds kLateCreateTime(1);
// Of a call that finds something missing. Each takes another restart, or another damaged page.
constexpr int kMostResumes = 8;

}  // namespace

absl::Status DecoderCore::Run(Sequences sequences, const CallOptions& call,
                              const Attempt& attempt) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  MLA_RETURN_IF_ERROR(CheckNoneIsLost(sequences));
  const Attempt after_catching_up = [&] {
    MLA_RETURN_IF_ERROR(CatchUp(sequences, call));
    return attempt();
  };
  for (int repeats = 0;; ++repeats) {
    absl::Status outcome = Retry(call, after_catching_up);
    if (KindOf(outcome) == FailureKind::kUnreachable) {
      if (options.give_up && !HasStore() && !CameFromServer(outcome))
        GiveUpIfSilent(sequences, call);
      MLA_RETURN_IF_ERROR(CheckNoneIsLost(sequences));
      return outcome;
    }
    if (!outcome.ok() && !WasRefused(outcome)) return outcome;

    const bool suggests_loss = SuggestsLoss(outcome);
    if (may_have_restarted_.exchange(false) || suggests_loss) {
      NoticeRestart({ClientConnection::Of(client).connect_timeout, call.stop}).IgnoreError();
    }
    releases.SendDue(Clock::now(), call.stop);
    if (!suggests_loss) return outcome;
    const bool may_resume = HasStore() && ErrorReasonOf(outcome) != v1::ERROR_REASON_STALE_REVISION;
    bool resumes = false;
    for (TrackedSequence* sequence : sequences) {
      if (may_resume && !sequence->is_reader()) {
        sequence->claim_->needs_resume = resumes = true;
      } else if (!sequence->lost()) {
        MLA_RETURN_IF_ERROR(Probe(*sequence, call));
      }
    }
    // The resume comes first, so that one error names all that is lost.
    if (resumes && repeats < kMostResumes) continue;
    MLA_RETURN_IF_ERROR(CheckNoneIsLost(sequences));
    // No sequence is missing, so it was a region that was not found. The next attempt has new ones.
    if (repeats > 0 || !absl::IsNotFound(outcome) || sequences.empty()) return outcome;
  }
}

absl::Status DecoderCore::NoticeRestart(const CallOptions& call) {
  absl::Status outcome = holdings.NoticeRestart(call);
  if (!outcome.ok()) may_have_restarted_ = true;
  return outcome;
}

absl::Status DecoderCore::RunCreation(std::span<TrackedSequence> created, Sequences parents,
                                      const CallOptions& call, const Attempt& attempt) {
  bool may_exist = false;
  absl::Status result = Run(parents, call, [&] {
    absl::Status outcome = attempt();
    // The ids are random, so only our own earlier attempt can have made one, and it made all.
    if (may_exist && absl::IsAlreadyExists(outcome)) return absl::OkStatus();
    may_exist = may_exist || !WasRefused(outcome);
    return outcome;
  });
  if (!may_exist) return result;
  for (TrackedSequence& sequence : created) {
    sequence.record_.needs_release = true;
    if (result.ok()) {
      holdings.Add(sequence.claim_);
    } else {
      // Its destructor releases it now. This releases it a second time.
      OwedReleases::Release again = ReleaseOf(sequence);
      again.not_before = Clock::now() + kLateCreateTime;
      releases.Add(again);
    }
  }
  return result;
}

absl::Status DecoderCore::KnowServer(Sequences sequences, const CallOptions& call) const {
  const auto knows = [](const TrackedSequence* sequence) { return sequence->record_.knows_server; };
  if (std::ranges::all_of(sequences, knows)) return absl::OkStatus();
  MLA_RETURN_IF_ERROR(client.GetInfo(call).status());
  for (TrackedSequence* sequence : sequences) sequence->record_.knows_server = true;
  return absl::OkStatus();
}

absl::Status DecoderCore::WriteRows(TrackedSequence& sequence, uint32_t layer, uint32_t position,
                                    const IndexedRows& rows, const CallOptions& call) {
  ++sequence.record_.revision;
  v1::WriteKvRequest request;
  Stamp(request, sequence);
  request.set_layer(layer);
  request.set_position(position);
  request.set_row_width(shape.key_width);
  return RunWrite(std::array{&sequence}, request, rows, call);
}

size_t DecoderCore::ChunkRows(v1::DType dtype, v1::DType key_dtype) const {
  // Half of the server's limit leaves ample room for the scales and the other fields.
  const size_t bytes = std::min(options.chunk_bytes, client.limits().max_message_bytes() / 2);
  const size_t row_bytes = VectorBytes(shape, dtype) + VectorBytes(kIndexVectorShape, key_dtype);
  return std::max<size_t>(1, bytes / std::max<size_t>(1, row_bytes));
}

absl::Status DecoderCore::WithBatchCalls(const CallOptions& call,
                                         const std::function<absl::Status(size_t)>& operation) {
  const auto has_them = [&] { return client.Supports(v1::FEATURE_BATCH_CALLS); };
  if (has_them()) {
    absl::Status outcome = operation(std::max(1u, client.limits().max_items()));
    if (absl::IsUnimplemented(outcome)) client.GetInfo(call).IgnoreError();
    if (KindOf(outcome) != FailureKind::kBadRequest || has_them()) return outcome;
  }
  return operation(1);
}

absl::Status DecoderCore::InGroups(size_t count, const CallOptions& call,
                                   const std::function<absl::Status(size_t, size_t)>& send) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  return WithBatchCalls(call, [&](size_t max_items) {
    for (size_t first = 0; first < count; first += max_items) {
      MLA_RETURN_IF_ERROR(send(first, std::min(max_items, count - first)));
    }
    return absl::OkStatus();
  });
}

absl::Status DecoderCore::SendReservation(const TrackedSequence& sequence, uint32_t tokens,
                                          const CallOptions& call) const {
  v1::ReservePagesRequest request;
  Name(request, sequence);
  request.set_tokens(tokens);
  return client.ReservePages(request, call);
}

absl::Status DecoderCore::SendLengths(Sequences sequences, const CallOptions& call) const {
  v1::TruncateSequencesRequest request;
  for (const TrackedSequence* sequence : sequences) {
    std::vector<uint32_t> lengths = sequence->lengths();
    for (uint32_t layer = 0; layer < layers; ++layer) {
      lengths[layer] += sequence->record_.unfinished[layer].arrived;
    }
    v1::TruncateSequenceRequest& item = *request.add_items();
    Stamp(item, *sequence);
    const auto [shortest, longest] = std::ranges::minmax(lengths);
    if (shortest == longest || !client.Supports(v1::FEATURE_BATCH_CALLS)) {
      item.set_length(longest);
    } else {
      item.mutable_layer_lengths()->Add(lengths.begin(), lengths.end());
    }
  }
  // An older server would skip layer_lengths and cut to 0, so they go only in the call that it
  // lacks.
  MLA_RETURN_IF_ERROR(sequences.size() == 1 && request.items(0).layer_lengths().empty()
                          ? client.TruncateSequence(request.items(0), call)
                          : client.TruncateSequences(request, call));
  Acknowledge(sequences);
  return absl::OkStatus();
}

void DecoderCore::FreeUnrecordedRows(std::vector<TrackedSequence*> sequences) {
  std::erase_if(sequences, [](const TrackedSequence* sequence) {
    return sequence->lost() || sequence->is_reader() || sequence->claim_->needs_resume;
  });
  for (TrackedSequence* sequence : sequences) ++sequence->record_.revision;
  const CallOptions brief = {ClientConnection::Of(client).connect_timeout};
  InGroups(sequences.size(), brief, [&](size_t first, size_t size) {
    return SendLengths(std::span(sequences).subspan(first, size), brief);
  }).IgnoreError();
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
    // A reader has done its waiting on the server.
    if (ErrorReasonOf(outcome) == v1::ERROR_REASON_ROWS_NOT_WRITTEN) return outcome;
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
  // A revision that we never sent is another writer's, who may have replaced any row. A reader
  // knows no revisions, and may be ahead of the rows.
  if ((held->revision() > record.revision && !record.is_reader) ||
      (held->owner() != 0 && held->owner() != claim.owner)) {
    claim.End(Fate::kTakenOver);
  }
  bool intact = held->lengths_size() == std::ssize(record.lengths) &&
                (held->owner() == claim.owner || !client.Supports(v1::FEATURE_OWNERS));
  for (uint32_t layer = 0; layer < layers && intact && !record.is_reader; ++layer) {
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
    if (sequence->is_ours_to_release()) releases.Add(ReleaseOf(*sequence));
  }
}

absl::Status DecoderCore::WithCarrier(const std::function<absl::Status(Carrier&)>& use,
                                      size_t lane) {
  std::unique_ptr<Carrier> carrier;
  {
    const MutexLock lock(mutex_);
    auto& [lane_client, idle_carriers] = lanes_[lane];
    const ClientConnection& first = ClientConnection::Of(client);
    if (!lane_client) lane_client = lane == 0 ? client : first.OpenLane(lane);
    if (lane > 0) ClientConnection::Of(*lane_client).LearnFrom(first);
    if (idle_carriers.empty()) {
      idle_carriers.push_back(std::make_unique<Carrier>(*lane_client, options.transport, *lender));
    }
    carrier = std::move(idle_carriers.back());
    idle_carriers.pop_back();
  }
  absl::Status outcome = use(*carrier);
  const MutexLock lock(mutex_);
  lanes_[lane].idle_carriers.push_back(std::move(carrier));
  return outcome;
}

}  // namespace mla
