#include "server/grpc/probe_server.h"

#include <pthread.h>

namespace mla {
namespace {

// Its thread looks this often and never waits in gRPC: see completion_loop.h.
constexpr std::chrono::milliseconds kProbeInterval(20);

}  // namespace

absl::Status ProbeServer::Start(ListeningSockets sockets) {
  grpc::ServerBuilder builder;
  ConfigureBuilder(builder, /*reflection=*/false);
  builder.SetMaxReceiveMessageSize(kMaxHealthRequestBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(32 << 20));
  builder.RegisterService(&health_);
  entrance_.emplace(builder, std::move(sockets), TlsFiles());
  queue_.emplace(builder.AddCompletionQueue());
  server_ = builder.BuildAndStart();
  if (server_ == nullptr) return absl::UnavailableError("cannot start gRPC for --health-listen");
  health_.Start(queue_->get());
  thread_ = std::thread(&ProbeServer::Run, this);
  return entrance_->Open(kMaxConnections, parts_);
}

ProbeServer::~ProbeServer() {
  entrance_.reset();
  if (server_ == nullptr) return;
  server_->Shutdown(std::chrono::system_clock::now() + 2 * kProbeInterval);
  while (calls_ > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  queue_->Shutdown();
  thread_.join();
}

void ProbeServer::Run() {
  pthread_setname_np(pthread_self(), "mla-probes");
  while (const std::optional<EventQueue::Event> event = queue_->Next(/*wait=*/false)) {
    if (event->completion == nullptr) {
      std::this_thread::sleep_for(kProbeInterval);
    } else {
      const Completion completion = *event->completion;
      completion(event->ok);
    }
  }
}

}  // namespace mla
