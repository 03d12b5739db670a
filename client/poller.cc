#include "poller.h"

#include <algorithm>
#include <thread>

namespace mla {

Poller& Poller::Get() {
  static auto* const poller = new Poller;  // Never destroyed: streams may outlive main.
  return *poller;
}

bool Poller::Wait(Operation& operation, Clock::time_point deadline, Clock::duration spin_time) {
  if (operation.done_) return true;
  std::unique_lock lock(mutex_);
  if (polling_) {
    const auto place = sleepers_.insert(sleepers_.end(), &operation);
    operation.changed_->wait_until(lock, deadline, [&] { return operation.done_ || !polling_; });
    sleepers_.erase(place);
  }
  if (!polling_ && !operation.done_) {
    polling_ = true;
    lock.unlock();
    Poll(operation, deadline, spin_time);
    lock.lock();
    polling_ = false;
  }
  // The newest sleeper has the longest still to wait, so it will poll the longest.
  if (!polling_ && !sleepers_.empty()) {
    const std::shared_ptr<std::condition_variable> next = sleepers_.back()->changed_;
    lock.unlock();
    next->notify_one();
  }
  return operation.done_;
}

void Poller::Abandon(Operation& operation, std::shared_ptr<void> owner) {
  const std::lock_guard lock(mutex_);
  if (!operation.done_) operation.owner_ = std::move(owner);
}

void Poller::Poll(const Operation& awaited, Clock::time_point deadline, Clock::duration spin_time) {
  Clock::time_point now = Clock::now();
  Clock::time_point last_event = now;
  do {
    gpr_timespec until = gpr_inf_past(GPR_CLOCK_MONOTONIC);
    if (now - last_event >= spin_time) {
      const int64_t left =
          std::min<std::chrono::nanoseconds>(deadline - now, std::chrono::hours(1)).count();
      until = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(left, GPR_TIMESPAN));
    }
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, until) == grpc::CompletionQueue::GOT_EVENT) {
      Complete(*static_cast<Operation*>(tag), ok);
      last_event = Clock::now();
    } else {
      std::this_thread::yield();
    }
    now = Clock::now();
  } while (!awaited.done_ && now < deadline);
}

void Poller::Complete(Operation& operation, bool ok) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<void> owner = std::move(operation.owner_);
  const std::shared_ptr<std::condition_variable> changed = operation.changed_;
  operation.ok_ = ok;
  operation.done_ = true;  // From here on it may be destroyed.
  lock.unlock();
  changed->notify_one();
}

}  // namespace mla
