// Takes requests from any thread, launches steps and answers them. It has no thread and reads no
// clock: see engine_thread.h.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/base/mutex.h"
#include "server/cache/cache.h"
#include "server/engine/batcher.h"
#include "server/engine/request.h"
#include "server/executor/backend.h"

namespace mla {

// A step that has finished.
struct StepReport {
  StepTimes times;
  int32_t decode_calls = 0;
  int32_t items = 0;
  int64_t rows_read = 0;  // By attention: for each item, the most that one of its tokens sees.
  int64_t rows_written = 0;
  int64_t rows_moved = 0;
  int64_t keys_scored = 0;
  int64_t pages_out = 0;  // To the host tier.
  int64_t pages_in = 0;
  int64_t work = 0;
};

// Called before the requests that they concern are answered, on the engine's thread or Abandon's.
struct EngineObserver {
  std::function<void(const StepReport&)> on_step;
  std::function<void(const absl::Status&)> on_fault;  // Once.
  std::function<void(const std::vector<std::string>& ids)> on_expired;
};

// 0 turns any of the times off.
struct EngineOptions {
  Clock::duration idle_lease{};      // A sequence that nothing names for this long is released.
  Clock::duration max_queue_wait{};  // A decode that would wait longer is refused.
  Clock::duration park_after{};  // A sequence that no call uses for this long may move to the host.
  bool prefix_cache = false;     // Published pages outlive their sequences.
  StoreLink* store = nullptr;    // It outlives the engine.
};

// Requests on one sequence take effect in the order of Submit. No answer, not even a refusal that
// depends on the cache, is given before every step that it could tell of has succeeded. After a
// backend error all requests fail with UNAVAILABLE.
class Engine {
 public:
  // `backend` was created with `layout`, and outlives the engine.
  Engine(Backend& backend, const BackendOptions& layout, EngineObserver observer = {},
         EngineOptions options = {});

  // Before any other call. RESOURCE_EXHAUSTED if the page table is too small.
  absl::Status Restore(const StoreContents& contents);

  // Any thread may call these.
  void Submit(Request& request, TimePoint now);
  // Starts these sequences' leases anew, without a place in the queue. Unknown ids are ignored.
  void Renew(std::vector<std::string> ids);
  // For a call that was refused for load before it was read: it may have named any sequence.
  void RenewAll() { renew_all_ = true; }
  // Refuses new requests at once, and at `deadline` those that have still not joined a step.
  void Close(TimePoint deadline);
  // Until this, it takes a StoreOp even when it is closed, so that the store can make a last save.
  void CloseToStore();
  // Treats the device as failed, even while the engine's thread is stuck in it.
  void Abandon(const absl::Status& error);
  absl::Status serving() const;  // Why Submit would refuse, if it would.
  CacheStats stats() const;      // As of the last answers.
  int64_t accepted() const;      // How many requests Submit has taken, without the store's.
  int32_t waiting_readers() const { return waiting_readers_; }
  // Since when the device has had a step and finished none. The maximum while it is idle.
  TimePoint busy_since() const { return busy_since_; }

  // Answers finished steps and launches at most one more. Returns whether any request is still
  // unanswered, other than readers that wait for rows, or any page still moves. One thread at a
  // time: the engine's thread.
  bool Poll(TimePoint now);
  // Whether a request has come since Poll last looked. Cheap enough to spin on.
  bool has_arrivals() const { return has_arrivals_; }
  // Whether the last Poll found nothing to do but to wait for the store.
  bool waits_for_store() const { return waits_for_store_; }
  // Blocks until there may be something new to Poll. False if there never will be.
  bool WaitForRequests();

 private:
  struct Launched {
    Batch batch;
    std::optional<StepReport> report;  // Unset if it needed nothing of the device.
    CacheStats stats;                  // Once it has run.
    uint64_t notes = 0;                // The store's, so far.
  };

  void PassTime(TimePoint now);
  void TakeArrivals(TimePoint now);
  void FinishSteps(TimePoint now);
  void AnswerOnceLasting(Answers& answers, uint64_t notes);
  void AnswerLasting();
  void MovePages(TimePoint now);
  void TendIdle(TimePoint now);
  bool ShouldLaunch() const;
  bool Prefetch(TimePoint now);
  void Launch(TimePoint now);
  void TendReaders(TimePoint now);
  void FailAll(TimePoint now);
  void Publish(const CacheStats& stats);

  mutable Mutex mutex_;
  CondVar arrived_;
  std::vector<Request*> arrivals_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> renewals_ ABSL_GUARDED_BY(mutex_);
  absl::Status serving_ ABSL_GUARDED_BY(mutex_);
  int64_t accepted_ ABSL_GUARDED_BY(mutex_) = 0;
  bool open_to_store_ ABSL_GUARDED_BY(mutex_);
  CacheStats stats_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> renew_all_ = false;
  // Written under mutex_, and read without it so that a polling thread does not hold up Submit.
  std::atomic<bool> has_arrivals_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> closing_ = false;
  std::atomic<int32_t> waiting_readers_ = 0;
  std::atomic<TimePoint> close_deadline_ = TimePoint::max();
  std::atomic<TimePoint> busy_since_ = TimePoint::max();

  // The engine's thread only.
  Backend& backend_;
  const StoreLink* const store_;
  const EngineObserver observer_;
  const int32_t host_pages_;
  const Clock::duration idle_lease_;
  const Clock::duration park_after_;
  const Clock::duration idle_check_time_;  // 0 if neither of those is on.
  CostModel costs_;
  Pace pace_;
  Cache cache_;
  Batcher batcher_;
  std::vector<Request*> taken_;  // Swapped with arrivals_.
  std::deque<Launched> running_;
  // Answers that are ready, by how many of the store's notes must first last.
  std::map<uint64_t, Answers> withheld_;
  std::optional<TimePoint> last_poll_;
  TimePoint next_idle_check_;
  PageBacklog page_backlog_;
  TimePoint pages_moved_at_;
  bool waits_for_store_ = false;
};

}  // namespace mla
