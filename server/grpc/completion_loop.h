// The threads that serve the completion queue.
#pragma once

#include <atomic>
#include <deque>
#include <thread>
#include <vector>

#include "kernels/base/mutex.h"
#include "server/base/clock.h"
#include "server/grpc/event_queue.h"

namespace mla {

// Waking a thread costs as much as a whole small call. So one thread polls, runs what it finds, and
// sleeps only when there has been nothing for a while. The others join in when it falls behind.
//
// They wait on a condition of ours and not in gRPC. gRPC lets one thread of a process watch the
// sockets, and if that one were asleep, polling would find nothing sooner.
class CompletionLoop {
 public:
  // The last thread that is looking for work goes on for `spin_time`.
  CompletionLoop(EventQueue& queue, Clock::duration spin_time)
      : queue_(queue), spin_time_(spin_time) {}

  void Start(int threads);
  // How many of them RunSlowly uses at once.
  int slow_threads() const { return slow_threads_; }
  // Once nothing can start more work on the queue. Must come before destruction.
  void Stop();

  // Has one of the threads call `completion`. Any thread may call; it is quick.
  void Post(const Completion& completion);
  // Says that the running completion is about to be slow, so another thread should be looking.
  void ExpectDelay();
  // Likewise, when more slow ones are on their way: the threads that join in then stay for those.
  void ExpectDelays();
  // Lets a running completion go on with slow work. At most half of the threads do such work at
  // once, so that the others stay free for quick calls. If that many are busy with it, one of them
  // calls `completion` later; otherwise this thread calls it now.
  void RunSlowly(const Completion& completion);

 private:
  using Event = EventQueue::Event;

  void Run();
  // These return an empty event if they find none. `waited` is set unless one was there at once.
  Event Look(bool& waited);
  Event TakePosted();
  Event PollQueue(TimePoint now);
  Event SleepInQueue();
  Event NextInQueue(bool wait);
  void Park();

  EventQueue& queue_;
  const Clock::duration spin_time_;
  std::vector<std::thread> threads_;
  int slow_threads_ = 0;

  std::atomic<int> lookers_ = 0;
  std::atomic<TimePoint> polling_since_ = TimePoint::min();  // The minimum if none is in gRPC.
  std::atomic<TimePoint> all_look_until_ = TimePoint::min();
  std::atomic<bool> stopped_ = false;

  Mutex posted_mutex_;
  std::deque<const Completion*> posted_ ABSL_GUARDED_BY(posted_mutex_);
  std::atomic<bool> has_posted_ = false;  // Written under posted_mutex_.
  bool asleep_in_queue_ ABSL_GUARDED_BY(posted_mutex_) = false;
  bool waking_ ABSL_GUARDED_BY(posted_mutex_) = false;  // Whether on_woken_ is in the queue.
  const Completion on_woken_ = [this](bool) {
    const MutexLock lock(posted_mutex_);
    waking_ = false;
  };

  Mutex slow_mutex_;
  std::deque<const Completion*> slow_ ABSL_GUARDED_BY(slow_mutex_);
  int slow_running_ ABSL_GUARDED_BY(slow_mutex_) = 0;  // Threads.

  Mutex park_mutex_;
  CondVar unparked_;
  bool help_wanted_ ABSL_GUARDED_BY(park_mutex_) = false;
};

}  // namespace mla
