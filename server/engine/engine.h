// The queue and the continuous batcher. It has no thread and reads no clock: see engine_thread.h.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "server/engine/cache.h"
#include "server/engine/operation.h"

namespace mla {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;

// Owned by the caller, who keeps it and all that its operation borrows alive until `on_done`.
struct Request {
  Operation operation;
  int64_t bytes = 0;  // Of its inputs and outputs.
  // A request that has expired or been cancelled before it joins a step is dropped.
  TimePoint deadline = TimePoint::max();
  std::atomic<bool> cancelled = false;
  // Called exactly once, on the engine's thread or inside Submit. It should be quick, and may
  // destroy the request.
  std::function<void(absl::Status)> on_done;

  // Set by the engine.
  TimePoint arrival;
  std::optional<Clock::duration> queue_wait;  // Unset if it never joined the queue.
  StepTimes times;                            // Of the steps that it was in.
  int64_t rows_moved = 0;                     // So far, by a write or a read.
};

// A step that has finished.
struct StepReport {
  StepTimes times;
  int32_t decode_calls = 0;
  int32_t items = 0;
  int64_t rows_read = 0;  // By attention: for each item, the most that one of its tokens sees.
  int64_t rows_written = 0;
};

// Both are called on the engine's thread, before the requests that they concern are answered.
struct EngineObserver {
  std::function<void(const StepReport&)> on_step;
  std::function<void(const absl::Status&)> on_fault;  // Once.
};

// Requests on one sequence take effect in the order of Submit. No answer, not even a refusal that
// depends on the cache, is given before every step that it could tell of has succeeded. After a
// backend error all requests fail with UNAVAILABLE.
//
// A large write or read is spread over several steps, so that other sequences' calls pass it.
class Engine {
 public:
  // What writes and reads may move in one step. PCIe 5 takes about as long for it as the host does
  // to launch the next, so a smaller one would cost throughput.
  static constexpr int64_t kStepTransferBytes = int64_t{2} << 20;

  // `backend` was created with `layout`, and outlives the engine.
  Engine(Backend& backend, const BackendOptions& layout, EngineObserver observer = {});

  // Any thread may call these.
  void Submit(Request& request, TimePoint now);
  // Refuses new requests at once, and at `deadline` those that have still not joined a step.
  void Close(TimePoint deadline);
  absl::Status serving() const;  // Why Submit would refuse, if it would.
  CacheStats stats() const;      // As of the last answers.

  // Answers finished steps and launches at most one more. Returns whether any request is still
  // unanswered. One thread at a time: the engine's thread.
  bool Poll(TimePoint now);
  // When Poll last launched or finished a step.
  TimePoint last_progress() const { return last_progress_; }
  // Whether a request has come since Poll last looked. Cheap enough to spin on.
  bool has_arrivals() const { return has_arrivals_; }
  // Blocks until there is something new to Poll. False if there never will be.
  bool WaitForRequests();

 private:
  struct Batch {
    std::vector<std::pair<Request*, absl::Status>> answers;
    std::vector<Request*> unfinished;  // Writes and reads that later steps go on with.
    std::optional<StepReport> report;  // Unset if it needed nothing of the device.
    CacheStats stats;                  // Once it has run.
  };

  void TakeArrivals(TimePoint now);
  void FinishSteps(TimePoint now);
  bool ShouldLaunch() const;
  bool Prefetch(TimePoint now);
  Batch Gather(TimePoint now, bool prefetched);
  void Launch(TimePoint now);
  void Fail(const absl::Status& error, TimePoint now);
  void RefuseWaiting(const absl::Status& status, TimePoint now, bool spare_begun);

  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Request*> arrivals_;  // Guarded by mutex_.
  absl::Status serving_;            // Guarded by mutex_.
  CacheStats stats_;                // Guarded by mutex_.
  // Written under mutex_, and read without it so that a polling thread does not hold up Submit.
  std::atomic<bool> has_arrivals_ = false;
  std::atomic<TimePoint> close_deadline_ = TimePoint::max();

  // The engine's thread only.
  Backend& backend_;
  const EngineObserver observer_;
  const KvFormat format_;
  Cache cache_;
  std::deque<Request*> waiting_;
  int64_t waiting_bytes_ = 0;
  std::deque<Batch> running_;
  TimePoint last_progress_;
};

}  // namespace mla
