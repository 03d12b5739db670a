// Requests that are cheap to make and to hold, and as dear as can be to receive.
#pragma once

#include <string>

#include "tests/stress/link.h"

namespace mla::stress {

// `head`, then `zeros` zero bytes.
struct PaddedRequest {
  // Its slices share one MiB.
  grpc::ByteBuffer Plain() const;
  grpc::ByteBuffer Gzipped() const;

  std::string head;
  int64_t zeros;
};

// A WriteKv of as many fp8 rows as fit in `bytes`.
PaddedRequest WriteOfSize(const std::string& id, int64_t bytes);

// `field`, over and over.
grpc::ByteBuffer Repeated(const std::string& field, int64_t bytes);

// Makes `calls` calls on `socket` in bare HTTP/2, and grants all the window there is. If the socket
// is then left alone, the server sees a caller whose process has frozen.
void CallAndFreeze(const Socket& socket, const std::string& method, const Message& request,
                   int calls);

}  // namespace mla::stress
