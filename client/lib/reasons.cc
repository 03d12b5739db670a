#include "reasons.h"

#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "mla/rpc/status.pb.h"

namespace mla {
namespace {

// Holds the reason's name, which Status::ToString shows.
constexpr const char* kReasonKey = "mla.v1.ErrorReason";

v1::ErrorReason ReasonNamed(const std::string& name) {
  v1::ErrorReason reason = v1::ERROR_REASON_UNSPECIFIED;
  return v1::ErrorReason_Parse(name, &reason) ? reason : v1::ERROR_REASON_UNSPECIFIED;
}

// The first release sends no reasons. These are its words for the errors that share a status code.
v1::ErrorReason ReasonFromWords(const absl::Status& status) {
  const auto starts = [&](const char* words) { return absl::StartsWith(status.message(), words); };
  const auto says = [&](const char* words) { return absl::StrContains(status.message(), words); };
  if (absl::IsResourceExhausted(status)) {
    if (starts("the queue is full")) return v1::ERROR_REASON_OVERLOADED;
    if (starts("the cache is full") || starts("the page table is full") || says("max_sequences")) {
      return v1::ERROR_REASON_CACHE_FULL;
    }
    if (says("max_message_bytes") || says("larger than max")) {
      return v1::ERROR_REASON_MESSAGE_TOO_LARGE;
    }
  }
  if (absl::IsUnavailable(status) && says("max_connections")) return v1::ERROR_REASON_OVERLOADED;
  if (absl::IsFailedPrecondition(status) && starts("the server is draining")) {
    return v1::ERROR_REASON_DRAINING;
  }
  return v1::ERROR_REASON_UNSPECIFIED;
}

absl::Status WithReasonNamed(uint32_t code, const std::string& message, absl::string_view name) {
  absl::Status status(static_cast<absl::StatusCode>(code), message);
  status.SetPayload(kReasonKey, absl::Cord(name));
  return status;
}

}  // namespace

v1::ErrorReason ErrorReasonOf(const absl::Status& status) {
  const auto name = status.GetPayload(kReasonKey);
  return name ? ReasonNamed(std::string(*name)) : ReasonFromWords(status);
}

absl::Status MakeStatus(uint32_t code, const std::string& message, v1::ErrorReason reason) {
  if (reason == v1::ERROR_REASON_UNSPECIFIED) return {static_cast<absl::StatusCode>(code), message};
  return WithReasonNamed(code, message, v1::ErrorReason_Name(reason));
}

absl::Status MakeStatus(const grpc::Status& status) {
  rpc::Status details;
  if (details.ParseFromString(status.error_details())) {
    for (const rpc::Detail& detail : details.details()) {
      rpc::ErrorInfo info;
      if (detail.type_url().ends_with("/google.rpc.ErrorInfo") &&
          info.ParseFromString(detail.value()) && info.domain() == "mla-serve") {
        return WithReasonNamed(status.error_code(), status.error_message(),
                               "ERROR_REASON_" + info.reason());
      }
    }
  }
  return MakeStatus(status.error_code(), status.error_message(), v1::ERROR_REASON_UNSPECIFIED);
}

bool CameFromServer(const absl::Status& outcome) {
  switch (outcome.code()) {
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kDeadlineExceeded:
    case absl::StatusCode::kCancelled:
    case absl::StatusCode::kInternal:  // gRPC's code for a stream that was reset.
    case absl::StatusCode::kUnknown:
      return ErrorReasonOf(outcome) != v1::ERROR_REASON_UNSPECIFIED;
    default:
      return true;
  }
}

}  // namespace mla
