// Lets any number of threads wait on one queue of events, with no thread of its own.
#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <optional>
#include <stop_token>

#include "kernels/base/mutex.h"

namespace mla {

// The threads that wait for operations do the polling. One polls for as long as it waits, and wakes
// the others as their operations finish; a few more join it while there is a backlog. So a lone
// caller never has to be woken. If each thread waited in gRPC instead, they would hand the sockets
// to one another after every event, and each hand-over would cost a wake-up.
class Poller {
 public:
  using Clock = std::chrono::steady_clock;

  struct Event {
    void* tag = nullptr;  // From Operation::Begin.
    bool ok = false;
  };

  // gRPC's completion queue, or a test's.
  class Source {
   public:
    // Nothing if no event comes within `wait`, which may be 0. Any number of threads may call.
    virtual std::optional<Event> Next(std::chrono::nanoseconds wait) = 0;

   protected:
    ~Source() = default;
  };

  // One gRPC operation at a time. One thread at a time may begin it or wait for it.
  class Operation {
   public:
    // Returns the tag to give to gRPC.
    void* Begin() {
      done_ = false;
      return this;
    }
    bool ok() const { return ok_; }  // Once it is done.

   private:
    friend class Poller;

    std::atomic<bool> done_ = true;
    bool ok_ = true;
    // Shared so that it can be notified after the lock is released.
    const std::shared_ptr<CondVar> changed_ = std::make_shared<CondVar>();
    std::shared_ptr<void> owner_;  // Set by Abandon.
  };

  // gRPC ends a cancelled or expired operation at once, unless it is writing to a server that has
  // stopped reading. One that is not done this much later may never be: abandon it.
  static constexpr std::chrono::milliseconds kEndingTime{250};
  static constexpr int kMaxPollers = 4;

  explicit Poller(Source& source) : source_(source) {}

  // Whether `operation` was done by `deadline`. Sleeps once `spin_time` has brought no event.
  bool Wait(Operation& operation, Clock::time_point deadline, Clock::duration spin_time);
  // The same, but it also gives up within kEndingTime of a stop.
  bool Wait(Operation& operation, Clock::time_point deadline, Clock::duration spin_time,
            const std::stop_token& stop);
  // Keeps `owner` alive until `operation` is done, for one who will not wait any longer.
  void Abandon(Operation& operation, std::shared_ptr<void> owner);

 private:
  // Polls as one of pollers_, with the lock released meanwhile.
  void JoinPollers(const Operation& awaited, Clock::time_point deadline, Clock::duration spin_time)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes this thread out of pollers_ before it returns.
  void Poll(const Operation& awaited, Clock::time_point deadline, Clock::duration spin_time);
  // Blocks in gRPC for one event, unless another thread polls or `awaited` is done.
  void SleepInQueue(const Operation& awaited, Clock::duration longest);
  bool TakeEvent(Clock::duration wait);
  void Complete(Operation& operation, bool ok);

  Source& source_;
  Mutex mutex_;  // Also held while an operation is completed or abandoned.
  // It rises only under the lock, but falls and is read without it.
  std::atomic<int> pollers_ = 0;
  // The only poller is blocked in gRPC. No other may join it: one that took its event could not
  // wake it.
  bool asleep_in_queue_ ABSL_GUARDED_BY(mutex_) = false;
  std::list<Operation*> sleepers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
