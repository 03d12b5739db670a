// What an error asks its caller to do.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "mla/v1/decode.pb.h"

namespace mla {

enum class FailureKind {
  kNone,
  kSequenceLost,  // LostSequences says which. Prefill again those that are not taken_over().
  kCacheFull,     // Release or truncate sequences, then call again.
  kDraining,      // Put new sequences on another server. The old ones are still served.
  kOverloaded,    // Call again later, or send less. Also a reader whose rows are late.
  kUnreachable,   // No answer came. Call again: that tells whether the sequences survived.
  kAccessDenied,  // Correct the token.
  kStopped,       // By the caller's own stop token.
  kBadRequest,    // Correct the call.
};

// The server's reason for an error. With a server that sends none, it is inferred for a full cache,
// overload, a drain and an oversize message, and is otherwise ERROR_REASON_UNSPECIFIED.
v1::ErrorReason ErrorReasonOf(const absl::Status& status);

// For a status from a Decoder or a TrackedSequence.
FailureKind KindOf(const absl::Status& status);

// The ids that a kSequenceLost status names. Empty for any other.
std::vector<std::string> LostSequences(const absl::Status& status);

// For those of them that a server's store has kept in part: by id, each layer's good rows. Truncate
// such a sequence to these or fewer and write the rest again, or treat it as lost.
std::map<std::string, std::vector<uint32_t>> GoodLengths(const absl::Status& status);

}  // namespace mla
