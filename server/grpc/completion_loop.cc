#include "server/grpc/completion_loop.h"

#include <pthread.h>

#include <algorithm>

namespace mla {
namespace {

// How long a thread goes on looking while another is looking too.
constexpr std::chrono::microseconds kLingerTime(50);
// Polling is one thread's job, unless that has been in gRPC this long: it is then reading a
// message, and other connections should not wait for it.
constexpr std::chrono::microseconds kLongPoll(3);
// A lone caller's events come up to three at a time. This many in a row are a backlog.
constexpr int kBacklogEvents = 6;

}  // namespace

void CompletionLoop::Stop() {
  queue_->Shutdown();
  for (std::thread& thread : threads_) thread.join();
}

void CompletionLoop::Start(int threads) {
  slow_room_ = slow_threads_ = std::max(1, threads / 2);
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Run(); });
}

void CompletionLoop::Post(const Completion& completion) {
  const std::lock_guard lock(posted_mutex_);
  posted_.push_back(&completion);
  has_posted_ = true;
  if (asleep_in_queue_ && !std::exchange(alarm_set_, true)) {
    alarm_.Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &on_alarm_);
  }
}

void CompletionLoop::ExpectDelay() {
  if (lookers_ > 0) return;
  {
    const std::lock_guard lock(park_mutex_);
    help_wanted_ = true;
  }
  unparked_.notify_one();
}

void CompletionLoop::RunSlowly(const Completion& completion) {
  std::unique_lock lock(slow_mutex_);
  slow_.push_back(&completion);
  if (slow_room_ == 0) return;
  for (--slow_room_; !slow_.empty(); lock.lock()) {
    const Completion next = *slow_.front();
    slow_.pop_front();
    lock.unlock();
    ExpectDelay();
    next(true);
  }
  ++slow_room_;
}

void CompletionLoop::Run() {
  pthread_setname_np(pthread_self(), "mla-rpc");
  for (int in_a_row = 0; !stopped_;) {
    bool waited = false;
    const Event event = Look(waited);
    in_a_row = waited ? 0 : in_a_row + 1;
    if (event.completion == nullptr) {
      Park();
      continue;
    }
    if (in_a_row == kBacklogEvents) {
      in_a_row = 0;
      ExpectDelay();
    }
    const Completion completion = *event.completion;
    completion(event.ok);
  }
  const std::lock_guard lock(park_mutex_);
  unparked_.notify_all();
}

CompletionLoop::Event CompletionLoop::Look(bool& waited) {
  ++lookers_;
  Event event;
  const TimePoint begin = Clock::now();
  for (TimePoint now = begin; !stopped_; now = Clock::now()) {
    event = TakePosted();
    if (event.completion == nullptr) event = PollQueue(now);
    if (event.completion != nullptr) break;
    waited = true;
    if (int lookers = lookers_; lookers > 1) {
      if (now - begin >= std::min<Clock::duration>(kLingerTime, spin_time_) &&
          lookers_.compare_exchange_strong(lookers, lookers - 1)) {
        return {};
      }
    } else if (now - begin >= spin_time_) {
      std::unique_lock lock(posted_mutex_);
      if (has_posted_) continue;
      asleep_in_queue_ = true;
      lock.unlock();
      event = WaitOnQueue(gpr_inf_future(GPR_CLOCK_MONOTONIC));
      lock.lock();
      asleep_in_queue_ = false;
      break;
    }
    std::this_thread::yield();
  }
  --lookers_;
  return event;
}

CompletionLoop::Event CompletionLoop::TakePosted() {
  if (!has_posted_) return {};
  const std::unique_lock lock(posted_mutex_, std::try_to_lock);  // To wait might be to sleep.
  if (!lock || posted_.empty()) return {};
  const Event event = {posted_.front()};
  posted_.pop_front();
  has_posted_ = !posted_.empty();
  return event;
}

CompletionLoop::Event CompletionLoop::PollQueue(TimePoint now) {
  TimePoint since = polling_since_;
  if (now < since + kLongPoll || !polling_since_.compare_exchange_strong(since, now)) return {};
  const Event event = WaitOnQueue(gpr_inf_past(GPR_CLOCK_MONOTONIC));
  polling_since_.compare_exchange_strong(now, TimePoint::min());
  return event;
}

CompletionLoop::Event CompletionLoop::WaitOnQueue(gpr_timespec deadline) {
  void* tag = nullptr;
  bool ok = false;
  const grpc::CompletionQueue::NextStatus status = queue_->AsyncNext(&tag, &ok, deadline);
  if (status == grpc::CompletionQueue::SHUTDOWN) stopped_ = true;
  if (status != grpc::CompletionQueue::GOT_EVENT) return {};
  return {static_cast<const Completion*>(tag), ok};
}

void CompletionLoop::Park() {
  std::unique_lock lock(park_mutex_);
  unparked_.wait(lock, [&] { return help_wanted_ || stopped_; });
  help_wanted_ = false;
}

}  // namespace mla
