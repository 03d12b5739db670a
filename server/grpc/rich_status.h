// Turns our errors into gRPC's, with their reasons: see ErrorReason in decode.proto.
#pragma once

#include <grpcpp/support/status.h>

#include <string>

#include "absl/status/status.h"

namespace mla {

grpc::Status ToGrpc(const absl::Status& status, const std::string& instance_id);

}  // namespace mla
