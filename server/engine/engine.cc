#include "server/engine/engine.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"

namespace mla {
namespace {

constexpr size_t kMaxRunningBatches = 2;
// Staging this much takes longer than a launch, so it is worth doing while the device is busy.
// A guess.
constexpr int64_t kEarlyLaunchBytes = int64_t{1} << 20;
// How many requests that cannot join a step may be overtaken. Without a bound, a long run of calls
// on one sequence would cost the square of its length.
constexpr size_t kMaxOvertaken = 256;

void Answer(Request& request, absl::Status status) {
  const auto on_done = std::move(request.on_done);  // It may destroy the request.
  on_done(std::move(status));
}

void LeaveQueue(Request& request, TimePoint now) {
  request.queue_wait = std::max(now - request.arrival, Clock::duration::zero());
}

absl::Status CheckWanted(const Request& request, TimePoint now) {
  if (now >= request.deadline) {
    return absl::DeadlineExceededError("the deadline passed in the queue; nothing was changed");
  }
  if (request.cancelled) return absl::CancelledError("cancelled in the queue; nothing was changed");
  return absl::OkStatus();
}

bool IsEmpty(const Step& step) {
  return step.table_updates.empty() && step.page_copies.empty() && step.writes.empty() &&
         step.reads.empty() && step.items.empty();
}

StepReport Describe(const Step& step, int32_t decode_calls) {
  StepReport report = {.decode_calls = decode_calls,
                       .items = static_cast<int32_t>(step.items.size())};
  for (const AttendItem& item : step.items) report.rows_read += std::ranges::max(item.visible);
  for (const RowWrite& write : step.writes) report.rows_written += write.count;
  return report;
}

}  // namespace

Engine::Engine(Backend& backend, const BackendOptions& layout, EngineObserver observer)
    : backend_(backend), observer_(std::move(observer)), cache_(layout) {
  stats_ = cache_.stats();
}

void Engine::Submit(Request& request, TimePoint now) {
  request.arrival = now;
  std::unique_lock lock(mutex_);
  absl::Status refusal = serving_;
  if (refusal.ok()) arrivals_.push_back(&request);
  lock.unlock();
  if (refusal.ok()) {
    arrived_.notify_one();
  } else {
    Answer(request, std::move(refusal));
  }
}

void Engine::Close(TimePoint deadline) {
  const std::lock_guard lock(mutex_);
  serving_.Update(absl::UnavailableError("the server is shutting down"));
  close_deadline_ = std::min(deadline, close_deadline_.value_or(deadline));
  arrived_.notify_one();
}

absl::Status Engine::serving() const {
  const std::lock_guard lock(mutex_);
  return serving_;
}

CacheStats Engine::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

bool Engine::WaitForRequests() {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [&] { return !arrivals_.empty() || !serving_.ok(); });
  return !arrivals_.empty();
}

bool Engine::Poll(TimePoint now) {
  FinishSteps(now);
  TakeArrivals(now);
  if (ShouldLaunch()) {
    Launch(now);
    FinishSteps(now);
  }
  return !waiting_.empty() || !running_.empty();
}

void Engine::TakeArrivals(TimePoint now) {
  std::unique_lock lock(mutex_);
  for (Request* request : arrivals_) {
    waiting_.push_back(request);
    waiting_bytes_ += request->bytes;
  }
  arrivals_.clear();
  const bool overdue = close_deadline_ && now >= *close_deadline_;
  lock.unlock();
  if (overdue) RefuseWaiting(serving(), now);
}

void Engine::FinishSteps(TimePoint now) {
  for (; !running_.empty(); running_.pop_front()) {
    Batch& batch = running_.front();
    if (batch.report) {
      const absl::StatusOr<std::optional<StepTimes>> times = backend_.Poll();
      if (!times.ok()) return Fail(times.status(), now);
      if (!times->has_value()) return;
      last_progress_ = now;
      batch.report->times = **times;
      if (observer_.on_step) observer_.on_step(*batch.report);
    }
    {
      const std::lock_guard lock(mutex_);
      stats_ = batch.stats;
    }
    for (auto& [request, status] : batch.answers) Answer(*request, std::move(status));
  }
}

// A free device gets whatever waits, at once. Behind a running step, launching early hides the
// host's work but closes the batch to later arrivals, so it is done only for a batch that is
// already the larger of the two, or slow to stage.
bool Engine::ShouldLaunch() const {
  if (waiting_.empty() || running_.size() >= kMaxRunningBatches) return false;
  return running_.empty() || waiting_.size() > running_.back().answers.size() ||
         waiting_bytes_ >= kEarlyLaunchBytes;
}

// The oldest request always joins, so none starves. A later one overtakes those that cannot join,
// unless it shares a sequence with one of them.
Engine::Batch Engine::Gather(TimePoint now) {
  Batch batch;
  int32_t decode_calls = 0;
  std::vector<Request*> overtaken;
  absl::flat_hash_set<SequenceId> held_back;
  const auto must_wait = [&](const Operation& operation) {
    bool behind = false;
    if (!held_back.empty()) {
      ForEachSequence(operation, [&](SequenceId id) { behind = behind || held_back.contains(id); });
    }
    return behind || !cache_.CanJoin(operation);
  };

  cache_.BeginStep();
  for (; !waiting_.empty() && overtaken.size() < kMaxOvertaken; waiting_.pop_front()) {
    Request& request = *waiting_.front();
    absl::Status wanted = CheckWanted(request, now);
    if (wanted.ok() && must_wait(request.operation)) {
      ForEachSequence(request.operation, [&](SequenceId id) { held_back.insert(id); });
      overtaken.push_back(&request);
      continue;
    }
    waiting_bytes_ -= request.bytes;
    LeaveQueue(request, now);
    if (!wanted.ok()) {
      Answer(request, std::move(wanted));
      continue;
    }
    absl::Status status = cache_.Apply(request.operation);
    if (status.ok() && std::holds_alternative<DecodeOp>(request.operation)) ++decode_calls;
    batch.answers.emplace_back(&request, std::move(status));
  }
  waiting_.insert(waiting_.begin(), overtaken.begin(), overtaken.end());
  if (!IsEmpty(cache_.step())) batch.report = Describe(cache_.step(), decode_calls);
  batch.stats = cache_.stats();
  return batch;
}

void Engine::Launch(TimePoint now) {
  last_progress_ = now;
  Batch batch = Gather(now);
  if (batch.answers.empty()) return;
  running_.push_back(std::move(batch));
  if (!running_.back().report) return;
  if (const absl::Status status = backend_.Submit(cache_.step()); !status.ok()) {
    // Only an error from Poll promises that the outputs of earlier steps are left alone.
    backend_.Poll().IgnoreError();
    Fail(status, now);
  }
}

void Engine::Fail(const absl::Status& error, TimePoint now) {
  const absl::Status lost = absl::UnavailableError(
      absl::StrCat("the device has failed and the cache is lost: ", error.message()));
  {
    const std::lock_guard lock(mutex_);
    serving_ = lost;
  }
  if (observer_.on_fault) observer_.on_fault(error);
  for (const Batch& batch : std::exchange(running_, {})) {
    for (const auto& answer : batch.answers) Answer(*answer.first, lost);
  }
  TakeArrivals(now);
  RefuseWaiting(lost, now);
}

void Engine::RefuseWaiting(const absl::Status& status, TimePoint now) {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    LeaveQueue(*waiting_.front(), now);
    Answer(*waiting_.front(), status);
  }
  waiting_bytes_ = 0;
}

}  // namespace mla
