#include "server/service/rpc_server.h"

#include <google/protobuf/stubs/logging.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <pthread.h>

#include <deque>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/engine/cache_layout.h"
#include "server/service/unary_call.h"

namespace mla {
namespace {

// How long shutdown waits for clients to close their connections and health watches.
constexpr std::chrono::milliseconds kGoodbyeTime(250);

void WaitForZero(const std::atomic<int64_t>& count, TimePoint deadline) {
  while (count > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

class CompletionQueueServer final : public RpcServer {
 public:
  CompletionQueueServer(Address address, const ServiceParts& parts)
      : address_(std::move(address)),
        environment_{.parts = parts, .info = DescribeServer(parts.device, parts.layout)} {}

  ~CompletionQueueServer() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kGoodbyeTime);
    WaitForZero(environment_.calls, TimePoint::max());
    environment_.completions->Shutdown();
    for (std::thread& thread : threads_) thread.join();
  }

  absl::Status Start(int threads) {
    for (int i = 0; i < RawService::descriptor().method_count(); ++i) {
      environment_.service.MarkMethodRaw(i);
    }
    grpc::ServerBuilder builder;
    // Otherwise a second server would share the port, and get some of the first one's calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.SetMaxSendMessageSize(kMaxMessageBytes);
    int port = 0;
    builder.AddListeningPort(address_.ToString(), grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(&environment_.service);
    environment_.completions = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError("cannot listen on " + address_.ToString());
    }
    address_.port = port;
    server_->GetHealthCheckService()->SetServingStatus(RawService::descriptor().full_name(), true);

    Serve<v1::GetInfoRequest, v1::GetInfoResponse>("GetInfo", threads);
    Serve<v1::CreateSequenceRequest, v1::CreateSequenceResponse>("CreateSequence", threads);
    Serve<v1::GetSequenceRequest, v1::GetSequenceResponse>("GetSequence", threads);
    Serve<v1::ForkSequenceRequest, v1::ForkSequenceResponse>("ForkSequence", threads);
    Serve<v1::TruncateSequenceRequest, v1::TruncateSequenceResponse>("TruncateSequence", threads);
    Serve<v1::ReleaseSequenceRequest, v1::ReleaseSequenceResponse>("ReleaseSequence", threads);
    Serve<v1::WriteKvRequest, v1::WriteKvResponse>("WriteKv", threads);
    Serve<v1::ReadKvRequest, v1::ReadKvResponse>("ReadKv", threads);
    Serve<v1::DecodeRequest, v1::DecodeResponse>("Decode", threads);
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { RunCompletions(); });
    return absl::OkStatus();
  }

  const Address& address() const override { return address_; }
  const std::string& instance_id() const override { return environment_.info.instance_id(); }

  void StopServing() override { server_->GetHealthCheckService()->Shutdown(); }

  void WaitForReplies(TimePoint deadline) const override {
    WaitForZero(environment_.owed_replies, deadline);
  }

 private:
  // With one expected call for each thread, all of them can be taking in the same method.
  template <typename RequestMessage, typename ResponseMessage>
  void Serve(const std::string& name, int threads) {
    methods_.push_back({RawService::descriptor().FindMethodByName(name)->index(), name,
                        environment_.parts.metrics.AddMethod(name)});
    for (int i = 0; i < threads; ++i) {
      UnaryCall<RequestMessage, ResponseMessage>::Expect(environment_, methods_.back());
    }
  }

  void RunCompletions() const {
    pthread_setname_np(pthread_self(), "mla-rpc");
    void* tag = nullptr;
    for (bool ok = false; environment_.completions->Next(&tag, &ok);) {
      const Completion completion = *static_cast<Completion*>(tag);  // It may destroy its owner.
      completion(ok);
    }
  }

  Address address_;
  CallEnvironment environment_;
  std::deque<Method> methods_;
  std::unique_ptr<grpc::Server> server_;
  std::vector<std::thread> threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Address& address, int threads,
                                                            const ServiceParts& parts) {
  auto server = std::make_unique<CompletionQueueServer>(address, parts);
  MLA_RETURN_IF_ERROR(server->Start(threads));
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
  grpc::EnableDefaultHealthCheckService(true);
  // This call also keeps the linker from dropping the reflection library.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  // Never matched by grpc_shutdown, which can take ten seconds.
  grpc_init();
}

}  // namespace mla
