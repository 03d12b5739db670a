// grpc.health.v1.Health, on a completion queue of ours. gRPC's built-in one starts threads that
// sleep on the process's sockets, which costs every call a wake-up: see completion_loop.h.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <set>

#include "kernels/base/mutex.h"
#include "server/grpc/exchange.h"

namespace mla {

inline constexpr size_t kMaxHealthRequestBytes = 4096;

// The services "", "serving" and DecodeService say whether the engine serves. "accepting" also says
// whether it takes new sequences.
class HealthService final : public grpc::Service {
 public:
  // `parts` must outlive it. `calls` is as in CallEnvironment.
  HealthService(const ServiceParts& parts, std::atomic<int64_t>& calls);

  void Start(grpc::ServerCompletionQueue* queue);  // Once the server has.
  void Refresh();                                  // Tells the watchers of any change.

 private:
  enum HealthMethod { kCheck, kWatch };
  class Call;

  const ServiceParts& parts_;
  std::atomic<int64_t>& call_count_;
  grpc::ServerCompletionQueue* queue_ = nullptr;
  Mutex mutex_;                                    // Also guards the calls' own state.
  std::set<Call*> calls_ ABSL_GUARDED_BY(mutex_);  // Those that have arrived.
};

}  // namespace mla
