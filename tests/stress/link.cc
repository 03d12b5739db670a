#include "tests/stress/link.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace mla::stress {

Socket::Socket(const std::string& address)
    : descriptor_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  const sockaddr_in to = {.sin_family = AF_INET,
                          .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
                          .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (connect(descriptor_, reinterpret_cast<const sockaddr*>(&to), sizeof to) != 0) {
    Fail(absl::StrCat("cannot connect to ", address, ": ", std::strerror(errno)));
  }
  const int on = 1;
  setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Socket::~Socket() { close(descriptor_); }

Link::Link(const std::string& address) : socket_(address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  channel_ = grpc::CreateCustomInsecureChannelFromFd(
      address, fcntl(socket_.get(), F_DUPFD_CLOEXEC, 0), arguments);
}

void Link::Cut() const { shutdown(socket_.get(), SHUT_RDWR); }

DirectLink::DirectLink(const v1::GetInfoResponse& server)
    : descriptor_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {
  const timeval patience = {.tv_sec = static_cast<time_t>(kPatience.count())};
  setsockopt(descriptor_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  sockaddr_un to = {.sun_family = AF_UNIX};
  const std::string name = std::string(1, '\0') + "mla-" + server.instance_id();
  const socklen_t size = offsetof(sockaddr_un, sun_path) + name.copy(to.sun_path, name.size());
  v1::RegisterRegionRequest request;
  request.set_direct_stream_key(server.direct_stream_key());
  v1::RegisterRegionResponse response;
  Require(connect(descriptor_, reinterpret_cast<const sockaddr*>(&to), size) == 0 &&
              Send(request) && Receive(response) && response.code() == 0,
          "cannot open a direct stream: ", response.message());
}

DirectLink::~DirectLink() { close(descriptor_); }

bool DirectLink::Send(const Message& message) const {
  const std::string packet = message.SerializeAsString();
  return send(descriptor_, packet.data(), packet.size(), MSG_NOSIGNAL) > 0;
}

bool DirectLink::Receive(Message& message) const {
  std::array<char, 16 << 10> packet;
  const ssize_t size = TEMP_FAILURE_RETRY(recv(descriptor_, packet.data(), packet.size(), 0));
  Require(size >= 0 || errno != EAGAIN, "a direct stream neither answers nor ends");
  if (size <= 0) return false;
  Require(message.ParseFromArray(packet.data(), static_cast<int>(size)), "a reply is not valid");
  return true;
}

void DirectLink::HangUp(int how) const { shutdown(descriptor_, how); }

std::string PathOf(const std::string& method) { return "/mla.v1.DecodeService/" + method; }

grpc::ByteBuffer ToBuffer(std::string bytes) {
  auto* owned = new std::string(std::move(bytes));
  const grpc::Slice slice(
      owned->data(), owned->size(), [](void* owner) { delete static_cast<std::string*>(owner); },
      owned);
  return {&slice, 1};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<Code>(status.error_code()), status.error_message()};
}

void SetTimeout(grpc::ClientContext& context, Seconds timeout) {
  context.set_deadline(std::chrono::system_clock::now() +
                       std::chrono::duration_cast<std::chrono::system_clock::duration>(timeout));
}

Waiter::~Waiter() {
  queue_.Shutdown();
  Wait();
}

bool Waiter::Wait() {
  void* tag = nullptr;
  bool ok = false;
  return queue_.Next(&tag, &ok) && ok;
}

void RawCall::Start(const Link& link, const std::string& method, const grpc::ByteBuffer& request) {
  reader_ = grpc::GenericStub(link.channel())
                .PrepareUnaryCall(&context_, PathOf(method), request, waiter_.queue());
  reader_->StartCall();
  reader_->Finish(&reply_, &status_, this);
  running_ = true;
}

RawCall::~RawCall() {
  if (!running_) return;
  context_.TryCancel();
  waiter_.Wait();
}

absl::Status RawCall::Finish(Message* response) {
  waiter_.Wait();
  running_ = false;
  // gRPC can keep the status of a call that it ends just as the reply comes. That counts as no
  // answer, which a caller that did not give up takes for a failure.
  if (status_.ok() && !reply_.Valid()) return absl::CancelledError(kReplyLost);
  if (status_.ok() && response != nullptr) {
    return FromGrpc(grpc::SerializationTraits<Message>::Deserialize(&reply_, response));
  }
  return FromGrpc(status_);
}

LazyCall::LazyCall(const Link& link, const std::string& path, const grpc::ByteBuffer& request) {
  SetTimeout(context_, kPatience);
  call_ = grpc::GenericStub(link.channel()).PrepareCall(&context_, path, waiter_.queue());
  call_->StartCall(this);
  waiter_.Wait();
  call_->WriteLast(request, {}, this);
  waiter_.Wait();
}

LazyCall::~LazyCall() {
  if (finished_) return;
  context_.TryCancel();
  Finish().IgnoreError();
}

bool LazyCall::Read() {
  grpc::ByteBuffer reply;
  call_->Read(&reply, this);
  return waiter_.Wait();
}

absl::Status LazyCall::Finish() {
  finished_ = true;
  grpc::Status status;
  call_->Finish(&status, this);
  waiter_.Wait();
  return FromGrpc(status);
}

}  // namespace mla::stress
