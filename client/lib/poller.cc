#include "poller.h"

#include <algorithm>
#include <thread>

namespace mla {
namespace {

// How long a thread goes on polling in vain while another is polling too.
constexpr std::chrono::microseconds kLingerTime(20);

}  // namespace

bool Poller::Wait(Operation& operation, Clock::time_point deadline, Clock::duration spin_time) {
  if (operation.done_) return true;
  std::shared_ptr<CondVar> successor;
  {
    const MutexLock lock(mutex_);
    if (spin_time > Clock::duration::zero() && !asleep_in_queue_ && pollers_ < kMaxPollers) {
      JoinPollers(operation, deadline, spin_time);
    }
    while (!operation.done_ && Clock::now() < deadline) {
      if (pollers_ == 0) {
        JoinPollers(operation, deadline, spin_time);
        continue;
      }
      const auto place = sleepers_.insert(sleepers_.end(), &operation);
      operation.changed_->WaitUntil(mutex_, deadline);
      sleepers_.erase(place);
    }
    // Someone must poll for the sleepers. The newest has the longest still to wait.
    if (pollers_ == 0 && !sleepers_.empty()) successor = sleepers_.back()->changed_;
  }
  if (successor) successor->NotifyOne();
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
  const MutexLock lock(mutex_);
  if (!operation.done_) operation.owner_ = std::move(owner);
}

void Poller::JoinPollers(const Operation& awaited, Clock::time_point deadline,
                         Clock::duration spin_time) {
  ++pollers_;
  mutex_.Unlock();
  Poll(awaited, deadline, spin_time);
  mutex_.Lock();
}

void Poller::Poll(const Operation& awaited, Clock::time_point deadline, Clock::duration spin_time) {
  Clock::time_point last_event = Clock::now();
  for (Clock::time_point now = last_event; !awaited.done_ && now < deadline; now = Clock::now()) {
    if (TakeEvent(Clock::duration::zero())) {
      last_event = Clock::now();
      continue;
    }
    const Clock::duration idle = now - last_event;
    if (int pollers = pollers_; pollers > 1) {
      if (idle >= kLingerTime && pollers_.compare_exchange_strong(pollers, pollers - 1)) return;
    } else if (idle >= spin_time) {
      SleepInQueue(awaited, deadline - now);
      last_event = Clock::now();
      continue;
    }
    std::this_thread::yield();
  }
  --pollers_;
}

void Poller::SleepInQueue(const Operation& awaited, Clock::duration longest) {
  {
    const MutexLock lock(mutex_);
    if (pollers_ > 1 || awaited.done_) return;
    asleep_in_queue_ = true;
  }
  TakeEvent(std::min<Clock::duration>(longest, std::chrono::hours(1)));
  const MutexLock lock(mutex_);
  asleep_in_queue_ = false;
}

bool Poller::TakeEvent(Clock::duration wait) {
  const std::optional<Event> event = source_.Next(wait);
  if (event) Complete(*static_cast<Operation*>(event->tag), event->ok);
  return event.has_value();
}

void Poller::Complete(Operation& operation, bool ok) {
  std::shared_ptr<void> owner;  // Destroyed after the lock is released.
  std::shared_ptr<CondVar> changed;
  {
    const MutexLock lock(mutex_);
    owner = std::move(operation.owner_);
    changed = operation.changed_;
    operation.ok_ = ok;
    operation.done_ = true;  // From here on its waiter may destroy it.
  }
  changed->NotifyOne();
}

}  // namespace mla
