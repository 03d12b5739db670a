// Health alone, in plaintext, for probes that cannot do TLS. It is a gRPC server of its own, so
// that nothing else can be reached through it and no load on the other can shut it out.
#pragma once

#include <optional>
#include <thread>

#include "server/grpc/entrance.h"
#include "server/grpc/health.h"

namespace mla {

class ProbeServer {
 public:
  static constexpr int kMaxConnections = 64;

  explicit ProbeServer(const ServiceParts& parts) : parts_(parts), health_(parts, calls_) {}
  ~ProbeServer();

  absl::Status Start(ListeningSockets sockets);
  HealthService& health() { return health_; }

 private:
  void Run();

  const ServiceParts& parts_;
  std::atomic<int64_t> calls_ = 0;
  HealthService health_;
  std::optional<ServerQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Entrance> entrance_;
  std::thread thread_;
};

}  // namespace mla
