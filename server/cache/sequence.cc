#include "server/cache/sequence.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"

namespace mla {

std::string FieldPrefix::operator+(absl::string_view field) const {
  return item < 0 ? std::string(field) : absl::StrCat("items[", item, "].", field);
}

int32_t Sequence::LongestLayer() const { return std::ranges::max(lengths); }

int32_t Sequence::LongestLayerBut(int32_t layer) const {
  int32_t longest = 0;
  for (int32_t other = 0; other < std::ssize(lengths); ++other) {
    if (other != layer) longest = std::max(longest, lengths[other]);
  }
  return longest;
}

SequenceState Sequence::State() const { return {lengths, std::ranges::max(revisions), owner}; }

absl::Status Sequence::CheckRevision(SequenceId id, int32_t layer, uint64_t revision,
                                     FieldPrefix prefix) const {
  if (revision >= revisions[layer]) return absl::OkStatus();
  return WithReason(Reason::kStaleRevision,
                    absl::AbortedError(absl::StrCat(
                        prefix + "revision", " is ", revision, ", below the ", revisions[layer],
                        " that layer ", layer, " of sequence ", Quoted(id), " has accepted")));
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

void Sequence::Accept(int32_t layer, const NewRows& write, Owner caller) {
  lengths[layer] = static_cast<int32_t>(write.position + write.count);
  if (caller == Owner::kNone && write.revision > revisions[layer]) owner = Owner::kNone;
  revisions[layer] = write.revision;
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
