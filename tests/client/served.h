// A fixture with a real mla-server, and a relay in front of it that can misbehave.
#pragma once

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "mla/client.h"
#include "mla/v1/decode.grpc.pb.h"
#include "tests/client/workspace.h"
#include "tests/support/server_process.h"

namespace mla {

// Passes on the calls that mla-client makes. Set the hooks before the first call.
class Relay final : public v1::DecodeService::Service {
 public:
  explicit Relay(const Client& upstream) : upstream_(upstream) {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .SetMaxReceiveMessageSize(-1)
                  .RegisterService(this)
                  .BuildAndStart();
    address_ = "127.0.0.1:" + std::to_string(port);
  }

  const std::string& address() const { return address_; }

  static grpc::Status HoldUntilCancelled(const grpc::ServerContext& context) {
    while (!context.IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return grpc::Status::CANCELLED;
  }

  std::function<void(v1::Limits&)> on_limits = [](auto&) {};
  // Sees the real answer, and gives the call's status.
  std::function<grpc::Status(grpc::ServerContext&, v1::DecodeResponse&)> on_decode =
      [](auto&, auto&) { return grpc::Status::OK; };

 private:
  static grpc::Status Pass(const absl::Status& status) {
    return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
  }
  template <typename Response>
  static grpc::Status Pass(const absl::StatusOr<Response>& result, Response* response) {
    if (result.ok()) *response = *result;
    return Pass(result.status());
  }

  grpc::Status GetInfo(grpc::ServerContext*, const v1::GetInfoRequest*,
                       v1::GetInfoResponse* response) override {
    grpc::Status status = Pass(upstream_.GetInfo(), response);
    on_limits(*response->mutable_limits());
    return status;
  }
  grpc::Status CreateSequence(grpc::ServerContext*, const v1::CreateSequenceRequest* request,
                              v1::CreateSequenceResponse*) override {
    return Pass(upstream_.CreateSequence(request->sequence_id()));
  }
  grpc::Status ReleaseSequence(grpc::ServerContext*, const v1::ReleaseSequenceRequest* request,
                               v1::ReleaseSequenceResponse*) override {
    return Pass(upstream_.ReleaseSequence(request->sequence_id()));
  }
  grpc::Status WriteKv(grpc::ServerContext*, const v1::WriteKvRequest* request,
                       v1::WriteKvResponse* response) override {
    return Pass(upstream_.WriteKv(*request), response);
  }
  grpc::Status ReadKv(grpc::ServerContext*, const v1::ReadKvRequest* request,
                      v1::ReadKvResponse* response) override {
    return Pass(upstream_.ReadKv(*request), response);
  }
  grpc::Status Decode(grpc::ServerContext* context, const v1::DecodeRequest* request,
                      v1::DecodeResponse* response) override {
    const grpc::Status status = Pass(upstream_.Decode(*request), response);
    return status.ok() ? on_decode(*context, *response) : status;
  }

  Client upstream_;
  std::string address_;
  std::unique_ptr<grpc::Server> server_;
};

// Every test must leave all of the server's pages free.
class Served : public Workspace {
 protected:
  virtual std::vector<std::string> ServerFlags() const { return {}; }

  void SetUp() override {
    Workspace::SetUp();
    std::vector<std::string> flags = ServerFlags();
    flags.insert(flags.end(), {"--kv-format=bf16", "--cache-bytes=16MiB"});
    auto server = ServerProcess::Start(flags);
    ASSERT_TRUE(server.ok()) << server.status();
    server_ = *std::move(server);
    client_ = Client::Connect(server_->address()).value();
  }

  void TearDown() override {
    if (client_) {
      const v1::GetInfoResponse info = client_->GetInfo().value();
      EXPECT_EQ(info.free_pages(), info.total_pages());
    }
    Workspace::TearDown();
  }

  std::unique_ptr<ServerProcess> server_;
  std::optional<Client> client_;
};

}  // namespace mla
