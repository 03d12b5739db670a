// Between gRPC's slices and messages. A tensor's data does not pass through protobuf: a request's
// is copied once, into a buffer that the device can read, and a reply's is sent from where the
// device wrote it.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include <string>

#include "absl/status/status.h"
#include "server/service/call_tensors.h"

namespace mla {

// Of all that is not a tensor or unknown. The largest valid request has about a fifth of this.
inline constexpr int64_t kMaxFieldBytes = 2 << 20;

// Parses `serialised` into the empty `request`, as protobuf would, and clears it. It may drop
// unknown fields. After an error, `request` still has the top-level fields that could be read.
absl::Status ParseRequest(grpc::ByteBuffer& serialised, google::protobuf::Message& request,
                          CallTensors& tensors);

// A serialised message that is built from the inside out, around data that it does not copy.
class WireReply {
 public:
  explicit WireReply(HostBytes data = {}) : data_(std::move(data)) {}

  // Makes all that it holds the value of a bytes or message field.
  void Enclose(int field_number);
  void AddFields(const google::protobuf::Message& message);

  grpc::ByteBuffer ToBuffer() &&;
  const std::string& head() const { return head_; }  // All of it, if it has no data.

 private:
  std::string head_;
  HostBytes data_;
};

}  // namespace mla
