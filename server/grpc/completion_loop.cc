#include "server/grpc/completion_loop.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

namespace mla {
namespace {

// How long a thread goes on looking while another is looking too.
constexpr std::chrono::microseconds kLingerTime(50);
// The same after ExpectDelays: about as long as a megabyte takes to come in and its reply to leave.
constexpr std::chrono::microseconds kLongLingerTime(500);
// Polling is one thread's job, unless that has been in gRPC this long: it is then reading a
// message, and other connections should not wait for it.
constexpr std::chrono::microseconds kLongPoll(3);
// A lone caller's events come up to three at a time. This many in a row are a backlog.
constexpr int kBacklogEvents = 6;

}  // namespace

void CompletionLoop::Stop() {
  queue_.Shutdown();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void CompletionLoop::Start(int threads) {
  slow_threads_ = std::max(1, threads / 2);
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Run(); });
}

void CompletionLoop::Post(const Completion& completion) {
  const MutexLock lock(posted_mutex_);
  posted_.push_back(&completion);
  has_posted_ = true;
  if (asleep_in_queue_ && !std::exchange(waking_, true)) queue_.Push(on_woken_);
}

void CompletionLoop::ExpectDelay() {
  if (lookers_ > 0) return;
  {
    const MutexLock lock(park_mutex_);
    help_wanted_ = true;
  }
  unparked_.NotifyOne();
}

void CompletionLoop::ExpectDelays() {
  all_look_until_ = Clock::now() + std::min<Clock::duration>(kLongLingerTime, spin_time_);
  ExpectDelay();
}

void CompletionLoop::RunSlowly(const Completion& completion) {
  const MutexLock lock(slow_mutex_);
  slow_.push_back(&completion);
  if (slow_running_ == slow_threads_) return;
  ++slow_running_;
  while (!slow_.empty()) {
    const Completion next = *slow_.front();
    slow_.pop_front();
    slow_mutex_.Unlock();
    ExpectDelay();
    next(true);
    slow_mutex_.Lock();
  }
  --slow_running_;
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
  const MutexLock lock(park_mutex_);
  unparked_.NotifyAll();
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
          now >= all_look_until_.load() && lookers_.compare_exchange_strong(lookers, lookers - 1)) {
        return {};
      }
    } else if (now - begin >= spin_time_) {
      event = SleepInQueue();
      if (event.completion != nullptr) break;
    }
    std::this_thread::yield();
  }
  --lookers_;
  return event;
}

CompletionLoop::Event CompletionLoop::TakePosted() {
  if (!has_posted_ || !posted_mutex_.TryLock()) return {};  // Waiting might put it to sleep.
  Event event;
  if (!posted_.empty()) {
    event.completion = posted_.front();
    posted_.pop_front();
    has_posted_ = !posted_.empty();
  }
  posted_mutex_.Unlock();
  return event;
}

CompletionLoop::Event CompletionLoop::PollQueue(TimePoint now) {
  TimePoint since = polling_since_;
  if (now < since + kLongPoll || !polling_since_.compare_exchange_strong(since, now)) return {};
  const Event event = NextInQueue(/*wait=*/false);
  polling_since_.compare_exchange_strong(now, TimePoint::min());
  return event;
}

CompletionLoop::Event CompletionLoop::SleepInQueue() {
  const MutexLock lock(posted_mutex_);
  if (has_posted_) return {};
  asleep_in_queue_ = true;
  posted_mutex_.Unlock();
  const Event event = NextInQueue(/*wait=*/true);
  posted_mutex_.Lock();
  asleep_in_queue_ = false;
  return event;
}

CompletionLoop::Event CompletionLoop::NextInQueue(bool wait) {
  const std::optional<Event> event = queue_.Next(wait);
  if (!event) stopped_ = true;
  return event.value_or(Event());
}

void CompletionLoop::Park() {
  const MutexLock lock(park_mutex_);
  while (!help_wanted_ && !stopped_) unparked_.Wait(park_mutex_);
  help_wanted_ = false;
}

}  // namespace mla
