// A gRPC completion queue, and the Poller that waits on it.
#pragma once

#include <grpcpp/completion_queue.h>

#include <array>
#include <chrono>
#include <optional>

#include "poller.h"

namespace mla {

// All the process's calls share that of lane 0, except the pieces of a large decode that go side by
// side. Those need a poller each, or one thread would read all their sockets.
class Completions final : Poller::Source {
 public:
  static constexpr int kLanes = 16;

  static Completions& Of(size_t lane) {
    if (lane == 0) {
      static auto* const first = new Completions;  // Never destroyed: streams may outlive main.
      return *first;
    }
    static auto* const others = new std::array<Completions, kLanes - 1>;
    return others->at(lane - 1);
  }

  grpc::CompletionQueue* queue() { return &queue_; }
  Poller& poller() { return poller_; }

 private:
  std::optional<Poller::Event> Next(std::chrono::nanoseconds wait) override {
    const gpr_timespec deadline =
        wait.count() == 0 ? gpr_inf_past(GPR_CLOCK_MONOTONIC)
                          : gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                         gpr_time_from_nanos(wait.count(), GPR_TIMESPAN));
    Poller::Event event;
    const auto result = queue_.AsyncNext(&event.tag, &event.ok, deadline);
    return result == grpc::CompletionQueue::GOT_EVENT ? std::optional(event) : std::nullopt;
  }

  grpc::CompletionQueue queue_;
  Poller poller_{*this};
};

}  // namespace mla
