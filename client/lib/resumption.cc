// How a DecoderCore goes on with sequences that its server has brought back from a store.
//
// What comes back is always a sequence's first rows, and every call names the rows that it needs.
// So a call that comes before the resume may fail, but cannot get a wrong answer. Only a sequence's
// own thread may touch its record, so each is resumed by the next call that names it.
#include <algorithm>

#include "connection.h"
#include "decoder_core.h"
#include "failures.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

// Takes note of the rows that the server holds. Returns whether it must be told the lengths.
bool Compare(DecoderCore::Record& record, const v1::ResumedSequence& held) {
  std::vector<uint32_t> good = record.good_lengths.value_or(record.lengths);
  const bool keep_pending = record.HasUnconfirmedKeep();
  if (keep_pending) {  // The tree's rows may have moved.
    for (const uint32_t layer : record.unconfirmed_keep->layers) {
      good[layer] = std::min(good[layer], record.unconfirmed_keep->position);
    }
  }
  bool is_short = false;
  bool is_behind = held.behind();
  for (int layer = 0; layer < held.lengths_size(); ++layer) {
    is_short = is_short || held.lengths(layer) < good[layer];
    good[layer] = std::min(good[layer], held.lengths(layer));
    size_t& arrived = record.unfinished[layer].arrived;
    const size_t beyond = held.lengths(layer) - good[layer];
    is_behind = is_behind || beyond < arrived;
    arrived = std::min(arrived, beyond);
  }
  is_short = is_short || (keep_pending && is_behind);  // A truncation will drop the tree.
  if (is_short) record.good_lengths = std::move(good);
  return is_short || is_behind;
}

}  // namespace

absl::Status DecoderCore::CatchUp(Sequences sequences, const CallOptions& call) {
  if (sequences.empty() || !HasStore()) return absl::OkStatus();
  if (may_have_restarted_.exchange(false)) MLA_RETURN_IF_ERROR(NoticeRestart(call));
  std::vector<TrackedSequence*> due;
  for (TrackedSequence* sequence : sequences) {
    const SequenceClaim& claim = *sequence->claim_;
    if (claim.needs_resume && claim.fate == SequenceClaim::Fate::kHeld) due.push_back(sequence);
  }
  std::ranges::sort(due);
  due.erase(std::ranges::unique(due).begin(), due.end());
  const size_t max_items = std::max(1u, client.limits().max_items());
  for (size_t first = 0; first < due.size() && HasStore(); first += max_items) {
    MLA_RETURN_IF_ERROR(
        Resume(std::span(due).subspan(first, std::min(max_items, due.size() - first)), call));
  }
  return CheckNoneIsLost(sequences);
}

absl::Status DecoderCore::Resume(Sequences sequences, const CallOptions& call) {
  v1::ResumeSequencesRequest request;
  for (const TrackedSequence* sequence : sequences) {
    v1::ResumeItem& item = *request.add_items();
    Stamp(item, *sequence);
    item.set_revision(sequence->record_.acknowledged);
  }
  const absl::StatusOr<v1::ResumeSequencesResponse> reply = client.ResumeSequences(request, call);
  if (absl::IsUnimplemented(reply.status())) may_have_restarted_ = true;
  MLA_RETURN_IF_ERROR(reply.status());
  if (reply->items_size() != request.items_size()) {
    return absl::InternalError("the reply to ResumeSequences lacks items");
  }

  std::vector<TrackedSequence*> resumed;
  std::vector<TrackedSequence*> behind;
  for (int i = 0; i < reply->items_size(); ++i) {
    const v1::ResumedSequence& held = reply->items(i);
    TrackedSequence& sequence = *sequences[i];
    if (held.reason() == v1::ERROR_REASON_NOT_OWNER) {
      sequence.claim_->End(SequenceClaim::Fate::kTakenOver);
    } else if (held.reason() != v1::ERROR_REASON_UNSPECIFIED ||
               held.lengths_size() != std::ssize(sequence.lengths())) {
      sequence.claim_->End(SequenceClaim::Fate::kLost);
    } else {
      resumed.push_back(&sequence);
      if (Compare(sequence.record_, held)) behind.push_back(&sequence);
    }
  }
  MLA_RETURN_IF_ERROR(Rewind(behind, call));
  for (TrackedSequence* sequence : resumed) sequence->claim_->needs_resume = false;
  RenewReservations(resumed, call.stop);
  return absl::OkStatus();
}

absl::Status DecoderCore::Rewind(Sequences sequences, const CallOptions& call) const {
  if (sequences.empty()) return absl::OkStatus();
  for (TrackedSequence* sequence : sequences) {
    Record& record = sequence->record_;
    ++record.revision;
    ++record.epoch;
    ++record.rewinds;
  }
  absl::Status outcome = SendLengths(sequences, call);
  // The interrupted call goes on with this one, which fences a duplicate of the truncation.
  for (TrackedSequence* sequence : sequences) ++sequence->record_.revision;
  return outcome;
}

void DecoderCore::RenewReservations(Sequences sequences, const std::stop_token& stop) const {
  const CallOptions brief = {ClientConnection::Of(client).connect_timeout, stop};
  for (const TrackedSequence* sequence : sequences) {
    if (sequence->record_.reserved_tokens == 0) continue;
    const absl::Status outcome =
        SendReservation(*sequence, sequence->record_.reserved_tokens, brief);
    if (!outcome.ok() && !WasRefused(outcome)) return;
  }
}

}  // namespace mla
