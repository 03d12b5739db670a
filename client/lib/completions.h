// The gRPC completion queue of all the process's calls, and the Poller that waits on it.
#pragma once

#include <grpcpp/completion_queue.h>

#include <chrono>
#include <optional>

#include "poller.h"

namespace mla {

class Completions final : Poller::Source {
 public:
  static grpc::CompletionQueue* queue() { return &Get().queue_; }
  static Poller& poller() { return Get().poller_; }

 private:
  static Completions& Get() {
    static auto* const completions = new Completions;  // Never destroyed: streams may outlive main.
    return *completions;
  }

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
