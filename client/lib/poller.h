// The completion queue of all the process's calls. It has no thread of its own.
#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <stop_token>

namespace mla {

// Waiting threads poll for all of them, and wake each when its operation is done. One goes on for
// as long as it waits, and a few more help while there is a backlog. A lone caller is therefore
// never woken at all. Left to wait in gRPC, the threads would pass the sockets to one another after
// every event, and each pass would take a wake-up.
class Poller {
 public:
  using Clock = std::chrono::steady_clock;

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
    const std::shared_ptr<std::condition_variable> changed_ =
        std::make_shared<std::condition_variable>();
    std::shared_ptr<void> owner_;  // Set by Abandon.
  };

  // gRPC ends a cancelled or expired operation at once, unless it is writing to a server that has
  // stopped reading. One that is not done this much later may never be: abandon it.
  static constexpr std::chrono::milliseconds kEndingTime{250};

  static Poller& Get();

  grpc::CompletionQueue* queue() { return &queue_; }

  // Whether `operation` was done by `deadline`. Sleeps once `spin_time` has brought no event.
  bool Wait(Operation& operation, Clock::time_point deadline, Clock::duration spin_time);
  // The same, but it also gives up within kEndingTime of a stop.
  bool Wait(Operation& operation, Clock::time_point deadline, Clock::duration spin_time,
            const std::stop_token& stop);
  // Keeps `owner` alive until `operation` is done, for one who will not wait any longer.
  void Abandon(Operation& operation, std::shared_ptr<void> owner);

 private:
  Poller() = default;

  // Counted in pollers_ when it is called, and no longer when it returns.
  void Poll(const Operation& awaited, Clock::time_point deadline, Clock::duration spin_time);
  bool TakeEvent(gpr_timespec deadline);
  void Complete(Operation& operation, bool ok);

  grpc::CompletionQueue queue_;
  std::mutex mutex_;              // Guards the rest, and the completion of operations.
  std::atomic<int> pollers_ = 0;  // Also read without the lock.
  bool asleep_in_queue_ = false;  // The only poller is, and no other may take its event.
  std::list<Operation*> sleepers_;
};

}  // namespace mla
