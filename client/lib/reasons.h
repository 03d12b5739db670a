// Carries the server's ErrorReason from the wire into an absl::Status.
#pragma once

#include <grpcpp/support/status.h>

#include <cstdint>
#include <string>

#include "mla/failure.h"

namespace mla {

// gRPC and Abseil number their codes alike.
absl::Status MakeStatus(uint32_t code, const std::string& message, v1::ErrorReason reason);

// With the reason in its details, if they have one.
absl::Status MakeStatus(const grpc::Status& status);

// Whether the outcome came from the server, and not from gRPC's own timer or a broken connection.
bool CameFromServer(const absl::Status& outcome);

}  // namespace mla
