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
// Gathering and staging this many items takes longer than one more launch does, on an H100's host.
constexpr size_t kPrefetchItems = 32;
// A write or a read up to this size joins a step however much that already moves.
constexpr int64_t kSmallTransferBytes = 64 << 10;

// What a write or a read has still to move. Other operations have no rows.
struct Transfer {
  int64_t rows = 0;
  int64_t row_bytes = 1;
};

Transfer TransferLeft(const Request& request, KvFormat format) {
  if (const auto* op = std::get_if<WriteOp>(&request.operation)) {
    return {op->write.count - request.rows_moved, DataBytes(op->write.rows.dtype)};
  }
  if (const auto* op = std::get_if<ReadOp>(&request.operation)) {
    return {op->count - request.rows_moved, DataBytes(format)};
  }
  return {};
}

void AddTimes(StepTimes& total, const StepTimes& more) {
  total.copy_in_seconds += more.copy_in_seconds;
  total.kernel_seconds += more.kernel_seconds;
  total.copy_out_seconds += more.copy_out_seconds;
}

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
    : backend_(backend), observer_(std::move(observer)), format_(layout.format), cache_(layout) {
  stats_ = cache_.stats();
}

void Engine::Submit(Request& request, TimePoint now) {
  request.arrival = now;
  std::unique_lock lock(mutex_);
  absl::Status refusal = serving_;
  if (refusal.ok()) arrivals_.push_back(&request);
  has_arrivals_ = !arrivals_.empty();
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
  close_deadline_ = std::min(deadline, close_deadline_.load());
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
  if (has_arrivals_) {
    const std::lock_guard lock(mutex_);
    for (Request* request : arrivals_) {
      waiting_.push_back(request);
      waiting_bytes_ += request->bytes;
    }
    arrivals_.clear();
    has_arrivals_ = false;
  }
  if (now >= close_deadline_.load()) RefuseWaiting(serving(), now, /*spare_begun=*/true);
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
      for (const auto& answer : batch.answers) AddTimes(answer.first->times, **times);
      for (Request* request : batch.unfinished) AddTimes(request->times, **times);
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

// The oldest request always joins, so none starves. A later one overtakes those that cannot join or
// cannot finish, unless it shares a sequence with one of them.
Engine::Batch Engine::Gather(TimePoint now, bool prefetched) {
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

  const auto hold_back = [&](Request& request) {
    ForEachSequence(request.operation, [&](SequenceId id) { held_back.insert(id); });
    overtaken.push_back(&request);
  };

  cache_.BeginStep();
  int64_t room = kStepTransferBytes;
  for (; !waiting_.empty() && overtaken.size() < kMaxOvertaken; waiting_.pop_front()) {
    Request& request = *waiting_.front();
    const bool begun = request.rows_moved > 0;
    // It is too late to drop one whose memory the device may be reading.
    if (absl::Status wanted = CheckWanted(request, now); !begun && !prefetched && !wanted.ok()) {
      waiting_bytes_ -= request.bytes;
      LeaveQueue(request, now);
      Answer(request, std::move(wanted));
      continue;
    }
    const Transfer left = TransferLeft(request, format_);
    const bool small = left.rows * left.row_bytes <= kSmallTransferBytes;
    const int64_t rows = small ? left.rows : std::min(left.rows, room / left.row_bytes);
    if ((!small && rows <= 0) || (!begun && must_wait(request.operation))) {
      hold_back(request);
      continue;
    }
    absl::Status status;
    if (begun) {
      cache_.Continue(request.operation, request.rows_moved, rows);
    } else {
      LeaveQueue(request, now);
      status = cache_.Apply(request.operation, rows);
    }
    if (status.ok()) {
      room -= rows * left.row_bytes;
      request.rows_moved += rows;
      if (std::holds_alternative<DecodeOp>(request.operation)) ++decode_calls;
    }
    if (status.ok() && rows < left.rows) {
      hold_back(request);
      batch.unfinished.push_back(&request);
    } else {
      waiting_bytes_ -= request.bytes;
      batch.answers.emplace_back(&request, std::move(status));
    }
  }
  waiting_.insert(waiting_.begin(), overtaken.begin(), overtaken.end());
  if (prefetched || !IsEmpty(cache_.step())) batch.report = Describe(cache_.step(), decode_calls);
  batch.stats = cache_.stats();
  return batch;
}

// Starts a lone call's queries on their way, if its items will keep the host busy for a while.
bool Engine::Prefetch(TimePoint now) {
  if (!running_.empty() || waiting_.size() != 1) return false;
  const auto* op = std::get_if<DecodeOp>(&waiting_.front()->operation);
  if (op == nullptr || op->items.size() < kPrefetchItems || !op->query.pinned ||
      op->query.dtype != DType::kBf16 || !CheckWanted(*waiting_.front(), now).ok()) {
    return false;
  }
  size_t tokens = 0;
  for (const DecodeOp::Item& item : op->items) tokens += item.query_tokens;
  backend_.Prefetch({op->query.data, tokens * op->heads * DataBytes(DType::kBf16)});
  return true;
}

void Engine::Launch(TimePoint now) {
  last_progress_ = now;
  const bool prefetched = Prefetch(now);
  Batch batch = Gather(now, prefetched);
  if (batch.answers.empty() && batch.unfinished.empty()) return;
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
  RefuseWaiting(lost, now, /*spare_begun=*/false);
}

void Engine::RefuseWaiting(const absl::Status& status, TimePoint now, bool spare_begun) {
  for (Request* request : std::exchange(waiting_, {})) {
    const bool begun = request->rows_moved > 0;
    if (begun && spare_begun) {
      waiting_.push_back(request);
      continue;
    }
    waiting_bytes_ -= request->bytes;
    if (!begun) LeaveQueue(*request, now);
    Answer(*request, status);
  }
}

}  // namespace mla
