#include "failures.h"

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "mla/v1/decode.pb.h"

namespace mla {
namespace {

// A status carries the lost ids as a listing of them.
constexpr const char* kLostPayload = "type.googleapis.com/mla.v1.ListSequencesResponse";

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

absl::Status SequencesLostError(const std::vector<std::string>& ids, bool taken_over) {
  v1::ListSequencesResponse listing;
  for (const std::string& id : ids) listing.add_sequences()->set_sequence_id(id);
  const std::string names =
      absl::StrCat("sequence \"", absl::CEscape(ids.front()), "\"",
                   ids.size() > 1 ? absl::StrCat(" and ", ids.size() - 1, " more") : "");
  absl::Status status = absl::DataLossError(
      taken_over ? absl::StrCat("another caller has taken over ", names)
                 : absl::StrCat("the server has lost ", names, ": prefill again"));
  // From a view: clang and GCC give Cord's constructor from a string different symbols.
  status.SetPayload(kLostPayload, absl::Cord(absl::string_view(listing.SerializeAsString())));
  return status;
}

std::vector<std::string> LostSequences(const absl::Status& status) {
  std::vector<std::string> ids;
  v1::ListSequencesResponse listing;
  if (const auto payload = status.GetPayload(kLostPayload);
      payload && listing.ParseFromString(std::string(*payload))) {
    for (const v1::SequenceSummary& lost : listing.sequences()) ids.push_back(lost.sequence_id());
  }
  return ids;
}

absl::Status CheckRange(absl::string_view field, int64_t value, int64_t low, int64_t high,
                        absl::string_view bound) {
  if (value >= low && value <= high) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(field, " is ", value, ", expected ", low, " to ", high, " (", bound, ")"));
}

}  // namespace mla
