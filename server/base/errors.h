// Gives a status the reason that callers decide by. The service puts it on the wire.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace mla {

// mla.v1.ErrorReason, which describes each, with the same numbers.
enum class Reason : uint8_t {
  kUnspecified = 0,
  kInvalidRequest = 1,
  kMessageTooLarge = 2,
  kSequenceNotFound = 3,
  kSequenceExists = 4,
  kNotOwner = 5,
  kStaleRevision = 6,
  kPastLength = 7,
  kCacheFull = 8,
  kOverloaded = 9,
  kDraining = 10,
  kNotServing = 11,
  kDeviceFailed = 12,
  kAbandoned = 13,
  kAccessDenied = 14,
  kRegionNotFound = 15,
  kRowsNotWritten = 16,
  kRowsReplaced = 17,
  kUnsupported = 18,
};

inline constexpr absl::string_view kReasonPayload = "mla-serve/reason";

// An OK status stays as it is.
inline absl::Status WithReason(Reason reason, absl::Status status) {
  const auto number = static_cast<char>(reason);
  status.SetPayload(kReasonPayload, absl::Cord(absl::string_view(&number, 1)));
  return status;
}

inline Reason ReasonOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kReasonPayload);
  return payload ? static_cast<Reason>((*payload)[0]) : Reason::kUnspecified;
}

// INVALID_ARGUMENT, with the parts joined as its message.
template <typename... Parts>
absl::Status InvalidRequest(const Parts&... parts) {
  return WithReason(Reason::kInvalidRequest, absl::InvalidArgumentError(absl::StrCat(parts...)));
}

// RESOURCE_EXHAUSTED for want of pages, page table entries or a place for a sequence.
template <typename... Parts>
absl::Status CacheFull(const Parts&... parts) {
  return WithReason(Reason::kCacheFull, absl::ResourceExhaustedError(absl::StrCat(parts...)));
}

// The same code and reason, with `prefix` before the message.
inline absl::Status Prefixed(absl::string_view prefix, const absl::Status& status) {
  return WithReason(ReasonOf(status), {status.code(), absl::StrCat(prefix, status.message())});
}

}  // namespace mla
