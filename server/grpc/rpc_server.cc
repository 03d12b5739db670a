#include "server/grpc/rpc_server.h"

#include <grpcpp/resource_quota.h>

#include <deque>
#include <thread>

#include "server/cache/cache_layout.h"
#include "server/grpc/direct_streams.h"
#include "server/grpc/entrance.h"
#include "server/grpc/health.h"
#include "server/grpc/probe_server.h"
#include "server/grpc/stream_call.h"
#include "server/grpc/unary_call.h"

namespace mla {
namespace {

// How long shutdown waits for clients to close their connections and health watches.
constexpr std::chrono::milliseconds kGoodbyeTime(250);
// How long a reply may go unread while the queue is refusing calls.
constexpr std::chrono::seconds kReadTime(10);

// Reflection is the only service with threads of gRPC's own, one for each of its calls.
constexpr int kMaxReflectionThreads = 16;

void WaitForZero(const std::atomic<int64_t>& count, TimePoint deadline) {
  while (count > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

class CompletionQueueServer final : public RpcServer {
 public:
  explicit CompletionQueueServer(const ServiceParts& parts) : environment_{.parts = parts} {
    environment_.refresh_health = [this] { RefreshHealth(); };
  }

  ~CompletionQueueServer() override {
    entrances_.clear();
    if (direct_) direct_->HangUp();
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kGoodbyeTime);
    WaitForZero(environment_.calls, TimePoint::max());
    environment_.loop->Stop();
  }

  absl::Status Start(RpcOptions options) {
    const ServiceParts& parts = environment_.parts;
    const int threads = options.threads;
    for (int i = 0; i < RawService::descriptor().method_count(); ++i) {
      environment_.service.MarkMethodRaw(i);
    }
    grpc::ServerBuilder builder;
    // gRPC answers reflection itself, and would not ask for the token.
    ConfigureBuilder(builder, /*reflection=*/parts.tokens == nullptr);
    builder.SetMaxReceiveMessageSize(-1);  // See CheckMessageSize.
    builder.SetMaxSendMessageSize(kMaxMessageBytes);
    builder.SetResourceQuota(
        quota_.Resize(options.receive_bytes).SetMaxThreads(kMaxReflectionThreads));
    entrances_.emplace_back(builder, std::move(options.listen), options.tls);
    if (options.local) entrances_.emplace_back(builder, *std::move(options.local), TlsFiles());
    builder.RegisterService(&environment_.service);
    builder.RegisterService(&health_);
    environment_.loop.emplace(environment_.queue.emplace(builder.AddCompletionQueue()),
                              options.spin_time);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::UnavailableError("cannot start gRPC");

    health_.Start(environment_.queue->get());
    Serve<v1::GetInfoRequest, v1::GetInfoResponse>("GetInfo", threads);
    Serve<v1::CreateSequenceRequest, v1::CreateSequenceResponse>("CreateSequence", threads);
    Serve<v1::GetSequenceRequest, v1::GetSequenceResponse>("GetSequence", threads);
    Serve<v1::AttachSequenceRequest, v1::AttachSequenceResponse>("AttachSequence", threads);
    Serve<v1::RenewLeasesRequest, v1::RenewLeasesResponse>("RenewLeases", threads);
    Serve<v1::ForkSequenceRequest, v1::ForkSequenceResponse>("ForkSequence", threads);
    Serve<v1::TruncateSequenceRequest, v1::TruncateSequenceResponse>("TruncateSequence", threads);
    Serve<v1::ReleaseSequenceRequest, v1::ReleaseSequenceResponse>("ReleaseSequence", threads);
    Serve<v1::ReservePagesRequest, v1::ReservePagesResponse>("ReservePages", threads);
    Serve<v1::ListSequencesRequest, v1::ListSequencesResponse>("ListSequences", threads);
    Serve<v1::DrainRequest, v1::DrainResponse>("Drain", threads);
    Serve<v1::PublishPagesRequest, v1::PublishPagesResponse>("PublishPages", threads);
    Serve<v1::FindPagesRequest, v1::FindPagesResponse>("FindPages", threads);
    Serve<v1::KeyPagesRequest, v1::KeyPagesResponse>("KeyPages", threads);
    Serve<v1::FetchSequencesRequest, v1::FetchSequencesResponse>("FetchSequences", threads);
    Serve<v1::SaveCacheRequest, v1::SaveCacheResponse>("SaveCache", threads);
    Serve<v1::ResumeSequencesRequest, v1::ResumeSequencesResponse>("ResumeSequences", threads);
    Serve<v1::WriteKvRequest, v1::WriteKvResponse>("WriteKv", threads);
    Serve<v1::ReadKvRequest, v1::ReadKvResponse>("ReadKv", threads);
    Serve<v1::CreateSequencesRequest, v1::CreateSequencesResponse>("CreateSequences", threads);
    Serve<v1::ForkSequencesRequest, v1::ForkSequencesResponse>("ForkSequences", threads);
    Serve<v1::TruncateSequencesRequest, v1::TruncateSequencesResponse>("TruncateSequences",
                                                                       threads);
    Serve<v1::ReleaseSequencesRequest, v1::ReleaseSequencesResponse>("ReleaseSequences", threads);
    Serve<v1::WriteKvBatchRequest, v1::WriteKvBatchResponse>("WriteKvBatch", threads);
    Serve<v1::ReadKvBatchRequest, v1::ReadKvBatchResponse>("ReadKvBatch", threads);
    Serve<v1::KeepPathsRequest, v1::KeepPathsResponse>("KeepPaths", threads);
    Serve<v1::DecodeRequest, v1::DecodeResponse>("Decode", threads);
    const Method& stream = AddMethod("DecodeStream");
    ExpectStream(environment_, stream);
    environment_.loop->Start(threads);
    if (parts.regions != nullptr) {
      MLA_RETURN_IF_ERROR(direct_.emplace(environment_, stream, options.spin_time).Start(threads));
    }
    if (options.health) {
      MLA_RETURN_IF_ERROR(probes_.emplace(parts).Start(*std::move(options.health)));
    }
    for (Entrance& entrance : entrances_) {
      MLA_RETURN_IF_ERROR(entrance.Open(parts.info.limits().max_connections(), parts));
    }
    return absl::OkStatus();
  }

  absl::Status ServeDirectly(File socket) override { return direct_->Add(std::move(socket)); }

  int parsers() const override { return environment_.loop->slow_threads(); }

  void SetBounds(const CallBounds& bounds) override {
    environment_.parts.queue.SetLimit(bounds.queue_bytes);
    environment_.inflate_bytes = bounds.inflate_bytes;
    quota_.Resize(bounds.receive_bytes);
  }

  void RefreshHealth() override {
    health_.Refresh();
    if (probes_) probes_->health().Refresh();
  }

  void EvictStalledReaders() override {
    if (!environment_.parts.queue.TakeOverflow()) return;
    const SendWatch::Stalled stalled = environment_.sends.CancelBefore(Clock::now() - kReadTime);
    if (stalled.cancelled > 0) {
      Log(LogLevel::kWarning, "cancelled calls whose replies went unread",
          {{"calls", stalled.cancelled}});
    }
    // A write to a full socket outlasts its cancellation.
    if (!stalled.outlasted) return;
    for (Entrance& entrance : entrances_) {
      entrance.acceptor().DropUnwritable(std::chrono::milliseconds(250));
    }
  }

  bool WaitForReplies(TimePoint deadline) const override {
    WaitForZero(environment_.owed_replies, deadline);
    return environment_.owed_replies == 0;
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

  CallEnvironment environment_;
  HealthService health_{environment_.parts, environment_.calls};
  std::deque<Method> methods_;
  grpc::ResourceQuota quota_;  // Past its size, gRPC cancels calls until it is below again.
  std::unique_ptr<grpc::Server> server_;
  std::deque<Entrance> entrances_;
  std::optional<ProbeServer> probes_;
  std::optional<DirectStreams> direct_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(RpcOptions options,
                                                            const ServiceParts& parts) {
  auto server = std::make_unique<CompletionQueueServer>(parts);
  MLA_RETURN_IF_ERROR(server->Start(std::move(options)));
  return server;
}

}  // namespace mla
