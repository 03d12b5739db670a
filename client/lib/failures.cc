#include "failures.h"

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "mla/v1/decode.pb.h"

namespace mla {
namespace {

// A status carries the lost ids as a listing of them.
constexpr const char* kLostPayload = "type.googleapis.com/mla.v1.ListSequencesResponse";

FailureKind KindOfExhaustion(absl::string_view message) {
  if (absl::StartsWith(message, "the cache is full") ||
      absl::StartsWith(message, "the page table is full") ||
      absl::StrContains(message, "max_sequences")) {
    return FailureKind::kCacheFull;
  }
  const bool too_large = absl::StrContains(message, "max_message_bytes") ||
                         absl::StrContains(message, "larger than max");
  return too_large ? FailureKind::kBadRequest : FailureKind::kOverloaded;
}

}  // namespace

FailureKind KindOf(const absl::Status& status) {
  using Code = absl::StatusCode;
  switch (status.code()) {
    case Code::kOk:
      return FailureKind::kNone;
    case Code::kDataLoss:
      return status.GetPayload(kLostPayload) ? FailureKind::kSequenceLost
                                             : FailureKind::kUnreachable;
    case Code::kResourceExhausted:
      return KindOfExhaustion(status.message());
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
      return absl::StartsWith(status.message(), "the server is draining")
                 ? FailureKind::kDraining
                 : FailureKind::kBadRequest;
  }
}

bool WasRefused(const absl::Status& status) {
  switch (KindOf(status)) {
    case FailureKind::kCacheFull:
    case FailureKind::kDraining:
      return true;
    // gRPC's own RESOURCE_EXHAUSTED can come after the work is done.
    case FailureKind::kOverloaded:
      return absl::StartsWith(status.message(), "the queue is full");
    case FailureKind::kBadRequest:
      return !absl::IsResourceExhausted(status);
    default:
      return false;
  }
}

absl::Status SequencesLostError(const std::vector<std::string>& ids) {
  v1::ListSequencesResponse listing;
  for (const std::string& id : ids) listing.add_sequences()->set_sequence_id(id);
  absl::Status status = absl::DataLossError(absl::StrCat(
      "the server has lost sequence \"", absl::CEscape(ids.front()), "\"",
      ids.size() > 1 ? absl::StrCat(" and ", ids.size() - 1, " more") : "", ": prefill again"));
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
