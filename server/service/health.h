// grpc.health.v1.Health, on our own completion queue. gRPC's built-in one starts threads that sleep
// on the process's sockets, which costs every call a wake-up: see completion_loop.h.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <mutex>
#include <set>

#include "server/service/exchange.h"

namespace mla {

// Knows the services "" and DecodeService, which are serving or not together.
class HealthService final : public grpc::Service {
 public:
  explicit HealthService(CallEnvironment& environment);

  void Start();  // Once the server has.
  void StopServing();

 private:
  enum HealthMethod { kCheck, kWatch };
  class Call;

  CallEnvironment& environment_;
  std::mutex mutex_;  // Also guards the calls' own state.
  bool serving_ = true;
  std::set<Call*> calls_;  // Those that have arrived.
};

}  // namespace mla
