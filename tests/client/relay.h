// Stands between a client and the real server, and can misbehave.
#pragma once

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "mla/client.h"
#include "mla/v1/decode.grpc.pb.h"

namespace mla {

class Relay final : public v1::DecodeService::Service {
 public:
  // Sends a call on to the server, at any time and any number of times.
  using Delivery = std::function<absl::Status()>;
  // Gives the status that the caller gets.
  using Fault = std::function<absl::Status(const Delivery&)>;

  explicit Relay(const Client& upstream, const std::string& listen = "127.0.0.1:0")
      : upstream_(upstream) {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort(listen, grpc::InsecureServerCredentials(), &port)
                  .SetMaxReceiveMessageSize(-1)
                  .RegisterService(this)
                  .BuildAndStart();
    address_ = listen.starts_with("unix:") ? listen : "127.0.0.1:" + std::to_string(port);
  }

  const std::string& address() const { return address_; }

  // For one call of `method`, after `skipped` others. A stream's requests count as Decode.
  void Inject(const std::string& method, Fault fault, int skipped = 0) {
    const std::lock_guard lock(mutex_);
    faults_[{method, calls_[method] + skipped}] = std::move(fault);
  }
  int calls(const std::string& method) {
    const std::lock_guard lock(mutex_);
    return calls_[method];
  }

  static grpc::Status HoldUntilCancelled(const grpc::ServerContext& context) {
    while (!context.IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return grpc::Status::CANCELLED;
  }

  // Set these before the first call.
  std::function<void(v1::Limits&)> on_limits = [](auto&) {};
  // Sees the real answer, and gives the call's status.
  std::function<grpc::Status(grpc::ServerContext&, v1::DecodeResponse&)> on_decode =
      [](auto&, auto&) { return grpc::Status::OK; };

 private:
  grpc::Status Pass(const std::string& method, const Delivery& delivery) {
    std::unique_lock lock(mutex_);
    const auto fault = faults_.extract({method, calls_[method]++});
    lock.unlock();
    const absl::Status status = fault ? fault.mapped()(delivery) : delivery();
    return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
  }
  template <typename Response, typename Call>
  grpc::Status Pass(const std::string& method, Response* response, const Call& call) {
    const auto reply = std::make_shared<absl::StatusOr<Response>>();
    grpc::Status status = Pass(method, [call, reply] { return (*reply = call()).status(); });
    if (status.ok()) *response = reply->value();
    return status;
  }

  grpc::Status GetInfo(grpc::ServerContext*, const v1::GetInfoRequest*,
                       v1::GetInfoResponse* response) override {
    grpc::Status status = Pass("GetInfo", response, [this] { return upstream_.GetInfo(); });
    on_limits(*response->mutable_limits());
    return status;
  }
  grpc::Status CreateSequence(grpc::ServerContext*, const v1::CreateSequenceRequest* request,
                              v1::CreateSequenceResponse*) override {
    return Pass("Create",
                [this, r = *request] { return upstream_.CreateSequence(r.sequence_id()); });
  }
  grpc::Status GetSequence(grpc::ServerContext*, const v1::GetSequenceRequest* request,
                           v1::GetSequenceResponse* response) override {
    return Pass("Get", response,
                [this, r = *request] { return upstream_.GetSequence(r.sequence_id()); });
  }
  grpc::Status ForkSequence(grpc::ServerContext*, const v1::ForkSequenceRequest* request,
                            v1::ForkSequenceResponse*) override {
    return Pass("Fork", [this, r = *request] {
      return upstream_.ForkSequence(r.parent_id(), r.sequence_id(),
                                    r.has_length() ? std::optional(r.length()) : std::nullopt);
    });
  }
  grpc::Status TruncateSequence(grpc::ServerContext*, const v1::TruncateSequenceRequest* request,
                                v1::TruncateSequenceResponse*) override {
    return Pass("Truncate", [this, r = *request] {
      return upstream_.TruncateSequence(r.sequence_id(), r.length(), r.revision());
    });
  }
  grpc::Status ReleaseSequence(grpc::ServerContext*, const v1::ReleaseSequenceRequest* request,
                               v1::ReleaseSequenceResponse*) override {
    return Pass("Release",
                [this, r = *request] { return upstream_.ReleaseSequence(r.sequence_id()); });
  }
  grpc::Status WriteKv(grpc::ServerContext*, const v1::WriteKvRequest* request,
                       v1::WriteKvResponse* response) override {
    return Pass("Write", response, [this, r = *request] { return upstream_.WriteKv(r); });
  }
  grpc::Status ReadKv(grpc::ServerContext*, const v1::ReadKvRequest* request,
                      v1::ReadKvResponse* response) override {
    return Pass("Read", response, [this, r = *request] { return upstream_.ReadKv(r); });
  }
  grpc::Status Decode(grpc::ServerContext* context, const v1::DecodeRequest* request,
                      v1::DecodeResponse* response) override {
    const grpc::Status status =
        Pass("Decode", response, [this, r = *request] { return upstream_.Decode(r); });
    return status.ok() ? on_decode(*context, *response) : status;
  }
  // UNAVAILABLE ends the stream, as a lost connection does.
  grpc::Status DecodeStream(grpc::ServerContext* context,
                            grpc::ServerReaderWriter<v1::DecodeStreamResponse,
                                                     v1::DecodeStreamRequest>* stream) override {
    for (v1::DecodeStreamRequest message; stream->Read(&message);) {
      v1::DecodeStreamResponse reply;
      grpc::Status status = Decode(context, &message.request(), reply.mutable_response());
      if (status.error_code() == grpc::UNAVAILABLE) return status;
      reply.set_tag(message.tag());
      reply.set_code(status.error_code());
      reply.set_message(status.error_message());
      stream->Write(reply);
    }
    return grpc::Status::OK;
  }

  Client upstream_;
  std::string address_;
  std::mutex mutex_;  // Guards the next two.
  std::map<std::string, int> calls_;
  std::map<std::pair<std::string, int>, Fault> faults_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace mla
