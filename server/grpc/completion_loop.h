// The threads that serve the completion queue.
#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "server/engine/clock.h"

namespace mla {

// What the completion queue's tags point to. It may destroy its owner.
using Completion = std::function<void(bool ok)>;

// Waking a thread costs as much as a whole small call. So one thread polls, runs what it finds, and
// sleeps only when there has been nothing for a while. The others join in when it falls behind.
//
// They wait on a condition of ours and not in gRPC. gRPC lets one thread of a process watch the
// sockets, and if that one were asleep, polling would find nothing sooner.
class CompletionLoop {
 public:
  // The last thread that is looking for work goes on for `spin_time`.
  CompletionLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue, Clock::duration spin_time)
      : queue_(std::move(queue)), spin_time_(spin_time) {}

  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }

  void Start(int threads);
  // How many of them RunSlowly uses at once.
  int slow_threads() const { return slow_threads_; }
  // Once nothing can start more work on the queue. Must come before destruction.
  void Stop();

  // Has one of the threads call `completion`. Any thread may call; it is quick.
  void Post(const Completion& completion);
  // Says that the running completion is about to be slow, so another thread should be looking.
  void ExpectDelay();
  // For a running completion. Calls `completion` now, or leaves it to a thread that is doing such
  // work if half of them are. The others stay free for quick calls.
  void RunSlowly(const Completion& completion);

 private:
  struct Event {
    const Completion* completion = nullptr;
    bool ok = true;
  };

  void Run();
  // These return an empty event if they find none. `waited` is set unless one was there at once.
  Event Look(bool& waited);
  Event TakePosted();
  Event PollQueue(TimePoint now);
  Event WaitOnQueue(gpr_timespec deadline);
  void Park();

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const Clock::duration spin_time_;
  std::vector<std::thread> threads_;
  int slow_threads_ = 0;

  std::atomic<int> lookers_ = 0;
  std::atomic<TimePoint> polling_since_ = TimePoint::min();  // The minimum if none is in gRPC.
  std::atomic<bool> stopped_ = false;

  std::mutex posted_mutex_;
  std::deque<const Completion*> posted_;  // Guarded by posted_mutex_.
  std::atomic<bool> has_posted_ = false;  // Written under posted_mutex_.
  bool asleep_in_queue_ = false;          // Guarded by posted_mutex_.
  bool alarm_set_ = false;                // Guarded by posted_mutex_.
  grpc::Alarm alarm_;                     // Wakes the thread that is asleep in the queue.
  Completion on_alarm_ = [this](bool) {
    const std::lock_guard lock(posted_mutex_);
    alarm_set_ = false;
  };

  std::mutex slow_mutex_;
  std::deque<const Completion*> slow_;  // Guarded by slow_mutex_.
  int slow_room_ = 0;                   // Threads. Guarded by slow_mutex_.

  std::mutex park_mutex_;
  std::condition_variable unparked_;
  bool help_wanted_ = false;  // Guarded by park_mutex_.
};

}  // namespace mla
