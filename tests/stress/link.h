// Calls below the C++ client, for what it will not do: send any bytes, or cut its own socket.
#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <memory>
#include <string>

#include "mla/v1/decode.grpc.pb.h"
#include "tests/stress/harness.h"

namespace mla::stress {

using google::protobuf::Message;

// Longer than any call takes on a server that still works.
inline constexpr Seconds kPatience(120);

// RawCall's message for a call that gRPC ended with OK but without its reply.
inline constexpr char kReplyLost[] = "an OK came without its reply";

// A TCP connection to 127.0.0.1:PORT.
class Socket {
 public:
  explicit Socket(const std::string& address);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  int get() const { return descriptor_; }

 private:
  const int descriptor_;
};

// A channel on exactly one connection, which is never made again.
class Link {
 public:
  explicit Link(const std::string& address);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  // As if the caller's process had died.
  void Cut() const;

 private:
  Socket socket_;
  std::shared_ptr<grpc::Channel> channel_;
};

// A direct stream to a server that listens on TCP.
class DirectLink {
 public:
  explicit DirectLink(const v1::GetInfoResponse& server);
  DirectLink(const DirectLink&) = delete;
  DirectLink& operator=(const DirectLink&) = delete;
  ~DirectLink();

  // These two do nothing, and return false, once the stream has ended.
  bool Send(const Message& message) const;
  bool Receive(Message& message) const;
  // `how` is as for shutdown(). Any way cancels the request.
  void HangUp(int how) const;

 private:
  const int descriptor_;
};

std::string PathOf(const std::string& method);
// Copies of the result share its bytes.
grpc::ByteBuffer ToBuffer(std::string bytes);
absl::Status FromGrpc(const grpc::Status& status);
void SetTimeout(grpc::ClientContext& context, Seconds timeout);

// A completion queue for one operation at a time.
class Waiter {
 public:
  ~Waiter();

  grpc::CompletionQueue* queue() { return &queue_; }
  // Whether the operation succeeded.
  bool Wait();

 private:
  grpc::CompletionQueue queue_;
};

// A unary call: Start, then Finish.
class RawCall {
 public:
  explicit RawCall(Seconds timeout = kPatience) { SetTimeout(context_, timeout); }
  RawCall(const RawCall&) = delete;
  RawCall& operator=(const RawCall&) = delete;
  ~RawCall();  // Cancels it, if it has not finished.

  grpc::ClientContext& context() { return context_; }
  void Start(const Link& link, const std::string& method, const grpc::ByteBuffer& request);
  absl::Status Finish(Message* response = nullptr);

 private:
  Waiter waiter_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader_;
  grpc::ByteBuffer reply_;
  grpc::Status status_;
  bool running_ = false;
};

// A call with one request, whose replies are read only on demand. Destroying it cancels it.
class LazyCall {
 public:
  LazyCall(const Link& link, const std::string& path, const grpc::ByteBuffer& request);
  ~LazyCall();

  // Whether there was another reply.
  bool Read();
  absl::Status Finish();

 private:
  Waiter waiter_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  bool finished_ = false;
};

// A DecodeStream call. One thread may write while another reads.
struct RawStream {
  explicit RawStream(const Link& link)
      : call(v1::DecodeService::NewStub(link.channel())->DecodeStream(&context)) {}

  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::DecodeStreamRequest, v1::DecodeStreamResponse>> call;
};

// Whether the caller gave up on the call, or lost its connection.
inline bool IsAbandoned(const absl::Status& status) {
  return absl::IsCancelled(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsUnavailable(status);
}

inline absl::Status StatusOf(const v1::DecodeStreamResponse& reply) {
  return {static_cast<Code>(reply.code()), reply.message()};
}

}  // namespace mla::stress
