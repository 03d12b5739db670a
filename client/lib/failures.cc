#include "failures.h"

#include <algorithm>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "mla/v1/decode.pb.h"

namespace mla {
namespace {

// A status carries the lost ids as a listing of them.
constexpr const char* kLostPayload = "type.googleapis.com/mla.v1.ListSequencesResponse";
// And their good lengths, in the same order.
constexpr const char* kGoodPayload = "type.googleapis.com/mla.v1.ResumeSequencesResponse";

void SetPayload(absl::Status& status, const char* name, const google::protobuf::Message& payload) {
  // From a view: clang and GCC give Cord's constructor from a string different symbols.
  status.SetPayload(name, absl::Cord(absl::string_view(payload.SerializeAsString())));
}

// Empty if there is none.
template <typename Message>
Message PayloadOf(const absl::Status& status, const char* name) {
  Message message;
  const auto payload = status.GetPayload(name);
  return payload && message.ParseFromString(std::string(*payload)) ? message : Message();
}

std::string Describe(const Loss& first, size_t others) {
  const std::string name = absl::StrCat("sequence \"", absl::CEscape(first.id), "\"");
  const std::string more = others > 0 ? absl::StrCat(" and ", others, " more") : "";
  if (first.taken_over) return absl::StrCat("another caller has taken over ", name, more);
  if (first.good_lengths.empty()) {
    return absl::StrCat("the server has lost ", name, more, ": prefill again");
  }
  return absl::StrCat("the server has lost rows of ", name, more, ": truncate it to its ",
                      std::ranges::min(first.good_lengths), " good rows, and write the rest again");
}

// For an error whose reason does not decide it.
FailureKind KindOfCode(const absl::Status& status) {
  using Code = absl::StatusCode;
  switch (status.code()) {
    case Code::kOk:
      return FailureKind::kNone;
    case Code::kDataLoss:
      return status.GetPayload(kLostPayload) ? FailureKind::kSequenceLost
                                             : FailureKind::kUnreachable;
    case Code::kResourceExhausted:
      return FailureKind::kOverloaded;
    case Code::kUnavailable:
    case Code::kDeadlineExceeded:
    case Code::kInternal:  // gRPC's code for a stream that was reset.
    case Code::kUnknown:
      return FailureKind::kUnreachable;
    case Code::kUnauthenticated:
    case Code::kPermissionDenied:
      return FailureKind::kAccessDenied;
    case Code::kCancelled:
      return FailureKind::kStopped;
    default:
      return FailureKind::kBadRequest;
  }
}

}  // namespace

FailureKind KindOf(const absl::Status& status) {
  switch (ErrorReasonOf(status)) {
    case v1::ERROR_REASON_CACHE_FULL:
      return FailureKind::kCacheFull;
    case v1::ERROR_REASON_OVERLOADED:
    case v1::ERROR_REASON_ROWS_NOT_WRITTEN:
      return FailureKind::kOverloaded;
    case v1::ERROR_REASON_DRAINING:
      return FailureKind::kDraining;
    case v1::ERROR_REASON_INVALID_REQUEST:
    case v1::ERROR_REASON_MESSAGE_TOO_LARGE:
      return FailureKind::kBadRequest;
    case v1::ERROR_REASON_NOT_SERVING:
    case v1::ERROR_REASON_DEVICE_FAILED:
      return FailureKind::kUnreachable;
    default:
      return KindOfCode(status);
  }
}

bool WasRefused(const absl::Status& status) {
  switch (KindOf(status)) {
    case FailureKind::kCacheFull:
    case FailureKind::kDraining:
      return true;
    // gRPC's own RESOURCE_EXHAUSTED has no reason, and can come after the work is done.
    case FailureKind::kOverloaded:
      return ErrorReasonOf(status) == v1::ERROR_REASON_OVERLOADED ||
             ErrorReasonOf(status) == v1::ERROR_REASON_ROWS_NOT_WRITTEN;
    case FailureKind::kBadRequest:
      return !absl::IsResourceExhausted(status);
    default:
      return false;
  }
}

bool SuggestsLoss(const absl::Status& status) {
  switch (ErrorReasonOf(status)) {
    case v1::ERROR_REASON_SEQUENCE_NOT_FOUND:
    case v1::ERROR_REASON_REGION_NOT_FOUND:  // A restart forgets regions too.
    case v1::ERROR_REASON_NOT_OWNER:
    case v1::ERROR_REASON_STALE_REVISION:
    case v1::ERROR_REASON_PAST_LENGTH:
      return true;
    case v1::ERROR_REASON_UNSPECIFIED:
      return absl::IsNotFound(status) || absl::IsFailedPrecondition(status) ||
             absl::IsOutOfRange(status) || absl::IsAborted(status);
    default:
      return false;
  }
}

absl::Status SequencesLostError(const std::vector<Loss>& losses) {
  v1::ListSequencesResponse listing;
  v1::ResumeSequencesResponse good;
  for (const Loss& loss : losses) {
    listing.add_sequences()->set_sequence_id(loss.id);
    good.add_items()->mutable_lengths()->Add(loss.good_lengths.begin(), loss.good_lengths.end());
  }
  absl::Status status = absl::DataLossError(Describe(losses.front(), losses.size() - 1));
  SetPayload(status, kLostPayload, listing);
  if (std::ranges::any_of(losses, [](const Loss& loss) { return !loss.good_lengths.empty(); })) {
    SetPayload(status, kGoodPayload, good);
  }
  return status;
}

std::vector<std::string> LostSequences(const absl::Status& status) {
  std::vector<std::string> ids;
  const auto listing = PayloadOf<v1::ListSequencesResponse>(status, kLostPayload);
  for (const v1::SequenceSummary& lost : listing.sequences()) ids.push_back(lost.sequence_id());
  return ids;
}

std::map<std::string, std::vector<uint32_t>> GoodLengths(const absl::Status& status) {
  const std::vector<std::string> ids = LostSequences(status);
  const auto good = PayloadOf<v1::ResumeSequencesResponse>(status, kGoodPayload);
  std::map<std::string, std::vector<uint32_t>> by_id;
  for (int i = 0; i < good.items_size() && i < std::ssize(ids); ++i) {
    const auto& lengths = good.items(i).lengths();
    if (!lengths.empty()) by_id[ids[i]].assign(lengths.begin(), lengths.end());
  }
  return by_id;
}

absl::Status CheckRange(absl::string_view field, int64_t value, int64_t low, int64_t high,
                        absl::string_view bound) {
  if (value >= low && value <= high) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(field, " is ", value, ", expected ", low, " to ", high, " (", bound, ")"));
}

}  // namespace mla
