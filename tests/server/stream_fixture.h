// A DecodeStream through the bare stub.
#pragma once

#include "tests/server/wire_fixture.h"

namespace mla {

inline v1::DecodeStreamRequest Wrap(uint64_t tag, const v1::DecodeRequest& request) {
  v1::DecodeStreamRequest message;
  message.set_tag(tag);
  *message.mutable_request() = request;
  return message;
}

inline Reply<v1::DecodeResponse> Unwrap(uint64_t tag, const v1::DecodeStreamResponse& reply) {
  EXPECT_EQ(reply.tag(), tag);
  EXPECT_EQ(reply.has_response(), reply.code() == 0);
  EXPECT_EQ(reply.reason() == v1::ERROR_REASON_UNSPECIFIED, reply.code() == 0) << reply.message();
  return {{static_cast<Code>(reply.code()), reply.message()}, reply.response(), reply.reason()};
}

class BareStream {
 public:
  explicit BareStream(Stub& stub) : stream_(stub.DecodeStream(&context_)) {}

  bool Send(uint64_t tag, const v1::DecodeRequest& request) { return Send(Wrap(tag, request)); }
  bool Send(const v1::DecodeStreamRequest& message) { return stream_->Write(message); }

  // Expects the next reply to have `tag`. If the stream ends instead, gives its status.
  Reply<v1::DecodeResponse> Receive(uint64_t tag) {
    v1::DecodeStreamResponse reply;
    if (!stream_->Read(&reply)) {
      const grpc::Status status = stream_->Finish();
      return {status, {}, ReasonIn(status)};
    }
    return Unwrap(tag, reply);
  }

  void CloseSending() { stream_->WritesDone(); }
  grpc::Status Finish() { return stream_->Finish(); }
  void Cancel() { context_.TryCancel(); }

 private:
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::DecodeStreamRequest, v1::DecodeStreamResponse>>
      stream_;
};

}  // namespace mla
