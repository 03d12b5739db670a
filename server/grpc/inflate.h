// Compressed requests. gRPC would inflate all of one before it looked at its size, so a message
// within the limit could take a thousand times that. Its own decompression is therefore off.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include "absl/status/status.h"

namespace mla {

// Whether `message` has at least `bytes`, or is compressed and could inflate to that.
bool MayReach(grpc::ByteBuffer& message, size_t bytes);

// If `message` is a gzip or zlib stream, replaces it by its content. RESOURCE_EXHAUSTED if that is
// above `limit_bytes`. No request of ours starts as those streams do.
absl::Status InflateIfCompressed(grpc::ByteBuffer& message, size_t limit_bytes);

}  // namespace mla
