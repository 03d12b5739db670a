#include "server/service/rpc_server.h"

#include <google/protobuf/stubs/logging.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>

#include <deque>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "proto/transport.h"
#include "server/engine/cache_layout.h"
#include "server/service/health.h"
#include "server/service/stream_call.h"
#include "server/service/unary_call.h"

namespace mla {
namespace {

// How long shutdown waits for clients to close their connections and health watches.
constexpr std::chrono::milliseconds kGoodbyeTime(250);

class TransportOption final : public grpc::ServerBuilderOption {
 public:
  void UpdateArguments(grpc::ChannelArguments* arguments) override { TuneTransport(*arguments); }
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* /*all*/) override {}
};

void WaitForZero(const std::atomic<int64_t>& count, TimePoint deadline) {
  while (count > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

class CompletionQueueServer final : public RpcServer {
 public:
  CompletionQueueServer(Address address, const ServiceParts& parts)
      : address_(std::move(address)), environment_{.parts = parts} {}

  ~CompletionQueueServer() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kGoodbyeTime);
    WaitForZero(environment_.calls, TimePoint::max());
    environment_.loop->Stop();
  }

  absl::Status Start(int threads, Clock::duration spin_time) {
    for (int i = 0; i < RawService::descriptor().method_count(); ++i) {
      environment_.service.MarkMethodRaw(i);
    }
    grpc::ServerBuilder builder;
    // Otherwise a second server would share the port, and get some of the first one's calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetOption(std::make_unique<TransportOption>());
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.SetMaxSendMessageSize(kMaxMessageBytes);
    int port = 0;
    builder.AddListeningPort(address_.ToString(), grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(&environment_.service);
    builder.RegisterService(&health_);
    environment_.loop.emplace(builder.AddCompletionQueue(), spin_time);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError("cannot listen on " + address_.ToString());
    }
    address_.port = port;

    health_.Start();
    Serve<v1::GetInfoRequest, v1::GetInfoResponse>("GetInfo", threads);
    Serve<v1::CreateSequenceRequest, v1::CreateSequenceResponse>("CreateSequence", threads);
    Serve<v1::GetSequenceRequest, v1::GetSequenceResponse>("GetSequence", threads);
    Serve<v1::ForkSequenceRequest, v1::ForkSequenceResponse>("ForkSequence", threads);
    Serve<v1::TruncateSequenceRequest, v1::TruncateSequenceResponse>("TruncateSequence", threads);
    Serve<v1::ReleaseSequenceRequest, v1::ReleaseSequenceResponse>("ReleaseSequence", threads);
    Serve<v1::WriteKvRequest, v1::WriteKvResponse>("WriteKv", threads);
    Serve<v1::ReadKvRequest, v1::ReadKvResponse>("ReadKv", threads);
    Serve<v1::DecodeRequest, v1::DecodeResponse>("Decode", threads);
    ExpectStream(environment_, AddMethod("DecodeStream"));
    environment_.loop->Start(threads);
    return absl::OkStatus();
  }

  const Address& address() const override { return address_; }

  void StopServing() override { health_.StopServing(); }

  void WaitForReplies(TimePoint deadline) const override {
    WaitForZero(environment_.owed_replies, deadline);
  }

 private:
  const Method& AddMethod(const std::string& name) {
    return methods_.emplace_back(Method{RawService::descriptor().FindMethodByName(name)->index(),
                                        name, environment_.parts.metrics.AddMethod(name)});
  }

  // With one expected call for each thread, all of them can be taking in the same method.
  template <typename RequestMessage, typename ResponseMessage>
  void Serve(const std::string& name, int threads) {
    const Method& method = AddMethod(name);
    for (int i = 0; i < threads; ++i) {
      UnaryCall<RequestMessage, ResponseMessage>::Expect(environment_, method);
    }
  }

  Address address_;
  CallEnvironment environment_;
  HealthService health_{environment_};
  std::deque<Method> methods_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const RpcOptions& options,
                                                            const ServiceParts& parts) {
  auto server = std::make_unique<CompletionQueueServer>(options.address, parts);
  MLA_RETURN_IF_ERROR(server->Start(options.threads, options.spin_time));
  return server;
}

void ConfigureRpcLibraries() {
  // Debian builds Abseil with its deadlock detector on, which slows every lock in gRPC and aborts
  // on lock orders that gRPC is known to use.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Log(entry->severity == GPR_LOG_SEVERITY_ERROR ? LogLevel::kWarning : LogLevel::kInfo, "grpc",
        {{"detail", entry->message}});
  });
  // Its only errors here are about requests that do not parse, whose senders are told.
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel level, const char*, int, const std::string& message) {
        Log(level == google::protobuf::LOGLEVEL_FATAL ? LogLevel::kError : LogLevel::kDebug,
            "protobuf", {{"detail", message}});
      });
  // This call also keeps the linker from dropping the reflection library.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  // Never matched by grpc_shutdown, which can take ten seconds.
  grpc_init();
}

}  // namespace mla
