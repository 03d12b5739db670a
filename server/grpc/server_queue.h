// A gRPC server's completion queue, whose tags all point to Completions.
#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <memory>

#include "server/grpc/event_queue.h"

namespace mla {

class ServerQueue final : public EventQueue {
 public:
  explicit ServerQueue(std::unique_ptr<grpc::ServerCompletionQueue> queue)
      : queue_(std::move(queue)) {}

  grpc::ServerCompletionQueue* get() const { return queue_.get(); }

  std::optional<Event> Next(bool wait) override {
    void* tag = nullptr;
    bool ok = false;
    const grpc::CompletionQueue::NextStatus status =
        queue_->AsyncNext(&tag, &ok, (wait ? gpr_inf_future : gpr_inf_past)(GPR_CLOCK_MONOTONIC));
    if (status == grpc::CompletionQueue::SHUTDOWN) return std::nullopt;
    if (status == grpc::CompletionQueue::TIMEOUT) return Event();
    return Event{static_cast<const Completion*>(tag), ok};
  }

  void Push(const Completion& completion) override {
    alarm_.Set(get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), const_cast<Completion*>(&completion));
  }

  void Shutdown() override { queue_->Shutdown(); }

 private:
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  grpc::Alarm alarm_;
};

}  // namespace mla
