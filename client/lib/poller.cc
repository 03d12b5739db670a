#include "poller.h"

#include <algorithm>
#include <thread>

namespace mla {
namespace {

constexpr int kMaxPollers = 4;
// How long a thread goes on polling in vain while another is polling too.
constexpr std::chrono::microseconds kLingerTime(20);

}  // namespace

Poller& Poller::Get() {
  static auto* const poller = new Poller;  // Never destroyed: streams may outlive main.
  return *poller;
}

bool Poller::Wait(Operation& operation, Clock::time_point deadline, Clock::duration spin_time) {
  if (operation.done_) return true;
  std::unique_lock lock(mutex_);
  const auto poll = [&] {
    ++pollers_;
    lock.unlock();
    Poll(operation, deadline, spin_time);
    lock.lock();
  };
  if (spin_time > Clock::duration::zero() && !asleep_in_queue_ && pollers_ < kMaxPollers) poll();
  while (!operation.done_ && Clock::now() < deadline) {
    if (pollers_ == 0) {
      poll();
      continue;
    }
    const auto place = sleepers_.insert(sleepers_.end(), &operation);
    operation.changed_->wait_until(lock, deadline);
    sleepers_.erase(place);
  }
  // The newest sleeper has the longest still to wait, so it will poll the longest.
  if (pollers_ == 0 && !sleepers_.empty()) {
    const std::shared_ptr<std::condition_variable> next = sleepers_.back()->changed_;
    lock.unlock();
    next->notify_one();
  }
  return operation.done_;
}

bool Poller::Wait(Operation& operation, Clock::time_point deadline, Clock::duration spin_time,
                  const std::stop_token& stop) {
  if (!stop.stop_possible()) return Wait(operation, deadline, spin_time);
  const Clock::time_point begin = Clock::now();
  for (Clock::time_point now = begin;; now = Clock::now()) {
    const Clock::time_point until = std::min(deadline, now + kEndingTime);
    if (Wait(operation, until, spin_time - (now - begin))) return true;
    if (until == deadline || stop.stop_requested()) return false;
  }
}

void Poller::Abandon(Operation& operation, std::shared_ptr<void> owner) {
  const std::lock_guard lock(mutex_);
  if (!operation.done_) operation.owner_ = std::move(owner);
}

void Poller::Poll(const Operation& awaited, Clock::time_point deadline, Clock::duration spin_time) {
  Clock::time_point last_event = Clock::now();
  for (Clock::time_point now = last_event; !awaited.done_ && now < deadline; now = Clock::now()) {
    if (TakeEvent(gpr_inf_past(GPR_CLOCK_MONOTONIC))) {
      last_event = Clock::now();
      continue;
    }
    const Clock::duration idle = now - last_event;
    if (int pollers = pollers_; pollers > 1) {
      if (idle >= kLingerTime && pollers_.compare_exchange_strong(pollers, pollers - 1)) return;
    } else if (idle >= spin_time) {
      std::unique_lock lock(mutex_);
      if (pollers_ > 1 || awaited.done_) continue;
      asleep_in_queue_ = true;
      lock.unlock();
      const std::chrono::nanoseconds left =
          std::min<Clock::duration>(deadline - now, std::chrono::hours(1));
      TakeEvent(gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                             gpr_time_from_nanos(left.count(), GPR_TIMESPAN)));
      last_event = Clock::now();
      lock.lock();
      asleep_in_queue_ = false;
      continue;
    }
    std::this_thread::yield();
  }
  --pollers_;
}

bool Poller::TakeEvent(gpr_timespec deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
  Complete(*static_cast<Operation*>(tag), ok);
  return true;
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
