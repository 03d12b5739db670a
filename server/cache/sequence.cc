#include "server/cache/sequence.h"

#include <algorithm>
#include <bitset>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"

namespace mla {
namespace {

absl::Status StaleRevisionError(FieldPrefix prefix, uint64_t revision, const char* relation,
                                SequenceId id, int32_t layer, const Fence& fence) {
  return WithReason(
      Reason::kStaleRevision,
      absl::AbortedError(absl::StrCat(prefix + "revision", " is ", revision, ", ", relation,
                                      " the ", fence.revision, " that layer ", layer,
                                      " of sequence ", Quoted(id), " has accepted")));
}

}  // namespace

int32_t Sequence::LongestLayer() const { return std::ranges::max(lengths); }

int32_t Sequence::LongestLayerBut(std::span<const int32_t> layers) const {
  std::bitset<kMaxLayers> left_out;
  for (const int32_t layer : layers) left_out[layer] = true;
  int32_t longest = 0;
  for (int32_t other = 0; other < std::ssize(lengths); ++other) {
    if (!left_out[other]) longest = std::max(longest, lengths[other]);
  }
  return longest;
}

SequenceState Sequence::State() const {
  return {lengths, std::ranges::max(fences, {}, &Fence::revision).revision, owner,
          std::ranges::max(fences, {}, &Fence::epoch).epoch};
}

absl::Status Sequence::CheckRevision(SequenceId id, int32_t layer, uint64_t revision,
                                     FieldPrefix prefix) const {
  if (revision >= fences[layer].revision) return absl::OkStatus();
  return StaleRevisionError(prefix, revision, "below", id, layer, fences[layer]);
}

absl::Status Sequence::CheckWrite(SequenceId id, int32_t layer, const NewRows& write,
                                  FieldPrefix prefix) const {
  // The fence comes first: a late duplicate is ABORTED wherever its position now lies.
  MLA_RETURN_IF_ERROR(CheckRevision(id, layer, write.revision, prefix));
  if (write.position > lengths[layer]) {
    return PastLengthError(absl::StatusCode::kFailedPrecondition, prefix + "position",
                           write.position, id, layer, lengths[layer]);
  }
  if (write.position + write.count > kMaxSequenceTokens) {
    return InvalidRequest(prefix + "position", " ", write.position, " plus ", write.count,
                          " rows is ", write.position + write.count,
                          ", above max_sequence_tokens, ", kMaxSequenceTokens);
  }
  return absl::OkStatus();
}

absl::Status Sequence::CheckItem(int32_t layer, const DecodeOp::Item& item,
                                 FieldPrefix prefix) const {
  int64_t length = lengths[layer];
  if (item.write.count > 0) {
    MLA_RETURN_IF_ERROR(CheckWrite(item.id, layer, item.write, prefix));
    length = item.write.position + item.write.count;
  } else if (item.awaited) {
    length = item.awaited->length;
    if (const int32_t dropped = rollbacks.FirstDropped(item.awaited->epoch); dropped < length) {
      return WithReason(Reason::kRowsReplaced,
                        absl::AbortedError(absl::StrCat(
                            prefix + "wait_for_length", " is ", length, ", but sequence ",
                            Quoted(item.id), " has had its rows from ", dropped,
                            " on replaced since epoch ", item.awaited->epoch, " began")));
    }
  }
  if (item.tree != nullptr && item.tree->tokens > length) {
    return PastLengthError(absl::StatusCode::kOutOfRange, "the size of " + (prefix + "parents"),
                           item.tree->tokens, item.id, layer, length);
  }
  for (size_t token = 0; token < item.visible_rows.size(); ++token) {
    if (item.visible_rows[token] <= length) continue;
    return PastLengthError(absl::StatusCode::kOutOfRange,
                           prefix + absl::StrCat("visible_rows[", token, "]"),
                           item.visible_rows[token], item.id, layer, length);
  }
  for (size_t token = 0; token < item.listed_rows.size(); ++token) {
    const ListedRows& listed = item.listed_rows[token];
    if (listed.count == 0 || listed.largest < length) continue;
    return WithReason(Reason::kPastLength,
                      absl::OutOfRangeError(absl::StrCat(
                          prefix + "listed_rows", " has ", static_cast<int32_t>(listed.largest),
                          " for token ", token, ", expected -1 or a position below the length ",
                          length, " of layer ", layer, " of sequence ", Quoted(item.id))));
  }
  return absl::OkStatus();
}

absl::Status Sequence::CheckPath(std::span<const int32_t> layers, const KeptPath& item,
                                 FieldPrefix prefix) const {
  int32_t longest = layers.front();
  for (const int32_t layer : layers) {
    if (item.revision <= fences[layer].revision) {
      return StaleRevisionError(prefix, item.revision, "not above", item.id, layer, fences[layer]);
    }
    if (lengths[layer] > lengths[longest]) longest = layer;
  }
  const int64_t end = item.position + (item.path.empty() ? 0 : item.path.back() + 1);
  if (end <= lengths[longest]) return absl::OkStatus();
  return PastLengthError(absl::StatusCode::kOutOfRange, "the end of " + (prefix + "path"), end,
                         item.id, longest, lengths[longest]);
}

bool Sequence::Lacks(int32_t layer, AwaitedRows awaited) const {
  return (fences[layer].epoch < awaited.epoch || lengths[layer] < awaited.length) &&
         rollbacks.FirstDropped(awaited.epoch) >= awaited.length;
}

absl::Status Sequence::NotWrittenError(int32_t layer, const DecodeOp::Item& item,
                                       FieldPrefix prefix) const {
  return WithReason(
      Reason::kRowsNotWritten,
      absl::DeadlineExceededError(
          absl::StrCat(prefix + "wait_for_length", " is ", item.awaited->length, " in epoch ",
                       item.awaited->epoch, ", but layer ", layer, " of sequence ", Quoted(item.id),
                       " still has ", lengths[layer], " rows in epoch ", fences[layer].epoch)));
}

bool Sequence::HasKept(std::span<const int32_t> layers, const KeptPath& item) const {
  return std::ranges::all_of(layers, [&](int32_t layer) {
    return fences[layer].kept_path && fences[layer].revision == item.revision;
  });
}

void Sequence::NoteRollback(int32_t layer, const NewRows& write) {
  const Fence& fence = fences[layer];
  const bool new_epoch = write.epoch > fence.epoch;
  const bool retry =
      !new_epoch && write.revision != 0 && write.revision == fence.revision && !fence.kept_path;
  const auto dropped = static_cast<int32_t>(write.position + (retry ? write.count : 0));
  // Rows that begin an epoch are not those that an earlier one's readers wait for.
  if (dropped < lengths[layer] || (new_epoch && write.count > 0)) {
    rollbacks.Note(new_epoch ? write.epoch - 1 : fence.epoch, dropped);
  }
}

// A rollback goes on to the other layers, so they are cut at once: each note is a write to disk.
void Sequence::FallBehind(int32_t layer, int32_t position) {
  fell_further |= !std::exchange(saved->behind, true);
  if (position >= saved->lengths[layer]) return;
  for (int32_t& length : saved->lengths) length = std::min(length, position);
  fell_further = true;
}

// To readers it is a write of the rows that move.
void Sequence::AcceptPath(int32_t layer, const KeptPath& item) {
  const int64_t tree_rows = lengths[layer] - item.position;
  const int64_t kept =
      std::ranges::lower_bound(item.path, tree_rows, std::less()) - item.path.begin();
  const int64_t in_place = std::min<int64_t>(kept, RowsInPlace(item));
  Accept(layer,
         {.position = std::min<int64_t>(item.position + in_place, lengths[layer]),
          .count = kept - in_place,
          .revision = item.revision,
          .epoch = item.epoch},
         item.owner);
  fences[layer].kept_path = true;
}

int32_t RowsInPlace(const KeptPath& item) {
  uint32_t rows = 0;
  while (rows < item.path.size() && item.path[rows] == rows) ++rows;
  return static_cast<int32_t>(rows);
}

absl::Status NotOwnerError(absl::string_view field, Owner given, SequenceId id, Owner actual) {
  return WithReason(Reason::kNotOwner,
                    absl::AbortedError(absl::StrCat(
                        field, " is ", static_cast<uint64_t>(given), ", but sequence ", Quoted(id),
                        " has ", actual == Owner::kNone ? "no" : "another", " owner")));
}

absl::Status PastLengthError(absl::StatusCode code, absl::string_view field, int64_t value,
                             SequenceId id, int32_t layer, int64_t length) {
  return WithReason(Reason::kPastLength,
                    {code, absl::StrCat(field, " is ", value, ", past the length ", length,
                                        " of layer ", layer, " of sequence ", Quoted(id))});
}

}  // namespace mla
