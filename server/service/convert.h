// From wire messages to the engine's operations, without copying a tensor.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "mla/v1/decode.pb.h"
#include "server/engine/operation.h"

namespace mla {

// Checks all that does not depend on the cache's contents, and returns the bytes of the reply's
// tensors. Errors are INVALID_ARGUMENT and name the field, its value and the bound.
absl::StatusOr<int64_t> Validate(const v1::CreateSequenceRequest& request, const BackendOptions&);
absl::StatusOr<int64_t> Validate(const v1::GetSequenceRequest& request, const BackendOptions&);
absl::StatusOr<int64_t> Validate(const v1::ForkSequenceRequest& request, const BackendOptions&);
absl::StatusOr<int64_t> Validate(const v1::TruncateSequenceRequest& request, const BackendOptions&);
absl::StatusOr<int64_t> Validate(const v1::ReleaseSequenceRequest& request, const BackendOptions&);
absl::StatusOr<int64_t> Validate(const v1::WriteKvRequest& request, const BackendOptions& layout);
absl::StatusOr<int64_t> Validate(const v1::ReadKvRequest& request, const BackendOptions& layout);
absl::StatusOr<int64_t> Validate(const v1::DecodeRequest& request, const BackendOptions& layout);

// The operation for a valid request. It borrows from both messages: once it has succeeded,
// `response` is complete.
Operation ToOperation(const v1::CreateSequenceRequest& request, const BackendOptions&,
                      v1::CreateSequenceResponse&);
Operation ToOperation(const v1::GetSequenceRequest& request, const BackendOptions& layout,
                      v1::GetSequenceResponse& response);
Operation ToOperation(const v1::ForkSequenceRequest& request, const BackendOptions&,
                      v1::ForkSequenceResponse&);
Operation ToOperation(const v1::TruncateSequenceRequest& request, const BackendOptions&,
                      v1::TruncateSequenceResponse&);
Operation ToOperation(const v1::ReleaseSequenceRequest& request, const BackendOptions&,
                      v1::ReleaseSequenceResponse&);
Operation ToOperation(const v1::WriteKvRequest& request, const BackendOptions&,
                      v1::WriteKvResponse& response);
Operation ToOperation(const v1::ReadKvRequest& request, const BackendOptions& layout,
                      v1::ReadKvResponse& response);
Operation ToOperation(const v1::DecodeRequest& request, const BackendOptions&,
                      v1::DecodeResponse& response);

// Refuses a serialised DecodeRequest that has too many items. An item of two bytes takes forty
// times that once parsed, so they are counted first. Leaves other faults for the parser to find.
absl::Status CheckItemCount(google::protobuf::io::ZeroCopyInputStream& serialised);

// All of GetInfo's answer but free_pages. Each call makes a new instance_id.
v1::GetInfoResponse DescribeServer(const DeviceInfo& device, const BackendOptions& layout);

}  // namespace mla
