#include "server/engine/engine.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "server/base/errors.h"

namespace mla {
namespace {

constexpr size_t kMaxRunningBatches = 2;
// Staging this much takes longer than a launch, so it is worth doing while the device is busy.
// A guess.
constexpr int64_t kEarlyLaunchBytes = int64_t{1} << 20;
// Gathering and staging this many items takes longer than one more launch does, on an H100's host.
// There the prefetch saves a call of 64 items over shared memory 13 us at 16 heads, and 16 at 128.
constexpr size_t kPrefetchItems = 32;
constexpr int kChecksInALease = 8;
// An idle engine looks this often whether a waiting reader has been cancelled or has timed out.
constexpr std::chrono::milliseconds kReaderCheckTime(10);
// Bounds the memory of ids that wait while the engine's thread is held up.
constexpr size_t kMaxWaitingRenewals = 1 << 16;

void AddTimes(StepTimes& total, const StepTimes& more) {
  total.copy_in_seconds += more.copy_in_seconds;
  total.kernel_seconds += more.kernel_seconds;
  total.copy_out_seconds += more.copy_out_seconds;
}

void Answer(Request& request, absl::Status status) {
  const auto on_done = std::move(request.on_done);  // It may destroy the request.
  on_done(std::move(status));
}

void AnswerAll(Answers& answers) {
  for (auto& [request, status] : answers) Answer(*request, std::move(status));
}

StepReport Describe(const Step& step, int32_t decode_calls, int64_t work, int32_t host_pages) {
  const auto in_host_tier = [&](PageMove move) { return move.berth < host_pages; };
  const auto pool_of = [](const auto& entry) { return entry.where.pool; };
  StepReport report = {.decode_calls = decode_calls,
                       .rows_moved = std::ranges::count(step.moves, 0, pool_of),
                       .pages_out = std::ranges::count_if(step.pages_out, in_host_tier),
                       .pages_in = std::ranges::count_if(step.pages_in, in_host_tier),
                       .work = work};
  for (const std::vector<AttendItem>* items :
       {&step.items, &step.sparse_items, &step.indexed_items}) {
    report.items += static_cast<int32_t>(items->size());
    for (const AttendItem& item : *items) {
      report.rows_read += std::ranges::max(step.VisibleTo(item));
    }
  }
  for (const RowWrite& write : step.writes) {
    if (pool_of(write) == 0) report.rows_written += write.count;
  }
  for (const RowChoice& choice : step.choices) report.keys_scored += choice.visible;
  return report;
}

// A fraction of the shorter of those that are on.
Clock::duration IdleCheckTime(const EngineOptions& options) {
  const auto [shorter, longer] = std::minmax(options.idle_lease, options.park_after);
  return (shorter > Clock::duration::zero() ? shorter : longer) / kChecksInALease;
}

}  // namespace

Engine::Engine(Backend& backend, const BackendOptions& layout, EngineObserver observer,
               EngineOptions options)
    : open_to_store_(options.store != nullptr),
      backend_(backend),
      store_(options.store),
      observer_(std::move(observer)),
      host_pages_(layout.host_pages),
      idle_lease_(options.idle_lease),
      park_after_(options.park_after),
      idle_check_time_(IdleCheckTime(options)),
      costs_(backend, layout.plan_mode),
      pace_(costs_.LeastStepWork()),
      cache_(layout, costs_, options.prefix_cache, options.store),
      batcher_(cache_, layout.rows(), pace_, options.max_queue_wait) {
  stats_ = cache_.stats();
}

absl::Status Engine::Restore(const StoreContents& contents) {
  absl::Status status = cache_.Restore(contents);
  Publish(cache_.stats());
  return status;
}

void Engine::Submit(Request& request, TimePoint now) {
  request.arrival = now;
  const bool is_call = !std::holds_alternative<StoreOp>(request.operation);
  absl::Status refusal;
  {
    const MutexLock lock(mutex_);
    if (is_call || !open_to_store_) refusal = serving_;
    if (refusal.ok()) {
      arrivals_.push_back(&request);
      accepted_ += is_call;
      has_arrivals_ = true;
    }
  }
  if (refusal.ok()) {
    arrived_.NotifyOne();
  } else {
    Answer(request, std::move(refusal));
  }
}

void Engine::Renew(std::vector<std::string> ids) {
  if (ids.empty()) return;
  {
    const MutexLock lock(mutex_);
    if (!serving_.ok()) return;
    if (renewals_.size() > kMaxWaitingRenewals) return RenewAll();
    std::ranges::move(ids, std::back_inserter(renewals_));
    has_arrivals_ = true;
  }
  arrived_.NotifyOne();
}

void Engine::Close(TimePoint deadline) {
  const MutexLock lock(mutex_);
  serving_.Update(
      WithReason(Reason::kNotServing, absl::UnavailableError("the server is shutting down")));
  closing_ = true;
  close_deadline_ = std::min(deadline, close_deadline_.load());
  arrived_.NotifyOne();
}

void Engine::CloseToStore() {
  const MutexLock lock(mutex_);
  open_to_store_ = false;
  arrived_.NotifyOne();
}

void Engine::Abandon(const absl::Status& error) {
  {
    const MutexLock lock(mutex_);
    if (failed_) return;
    serving_ = WithReason(Reason::kDeviceFailed,
                          absl::UnavailableError(absl::StrCat(
                              "the device has failed and the cache is lost: ", error.message())));
    failed_ = true;
    open_to_store_ = false;
    arrived_.NotifyOne();
  }
  if (observer_.on_fault) observer_.on_fault(error);
}

absl::Status Engine::serving() const {
  const MutexLock lock(mutex_);
  return serving_;
}

CacheStats Engine::stats() const {
  const MutexLock lock(mutex_);
  return stats_;
}

int64_t Engine::accepted() const {
  const MutexLock lock(mutex_);
  return accepted_;
}

void Engine::Publish(const CacheStats& stats) {
  const MutexLock lock(mutex_);
  stats_ = stats;
}

bool Engine::WaitForRequests() {
  const MutexLock lock(mutex_);
  if (!has_arrivals_ && (serving_.ok() || open_to_store_)) {
    if (waiting_readers_ > 0) {
      arrived_.WaitUntil(mutex_, Clock::now() + kReaderCheckTime);
    } else if (idle_check_time_ > Clock::duration::zero() && stats_.sequences > 0) {
      arrived_.WaitUntil(mutex_, Clock::now() + idle_check_time_);
    } else {
      arrived_.Wait(mutex_);
    }
  }
  return !arrivals_.empty() || serving_.ok() || open_to_store_ || waiting_readers_ > 0;
}

bool Engine::Poll(TimePoint now) {
  waits_for_store_ = false;
  PassTime(now);
  FinishSteps(now);
  TakeArrivals(now);
  TendIdle(now);
  if (!failed_ && ShouldLaunch()) {
    Launch(now);
    FinishSteps(now);
  }
  if (!withheld_.empty() && !failed_) {
    AnswerLasting();
    waits_for_store_ |= !withheld_.empty() && running_.empty() && batcher_.size() == 0;
  }
  if (host_pages_ > 0 && !failed_) MovePages(now);
  if (failed_) FailAll(now);
  if (batcher_.waiting_readers() > 0 || waiting_readers_ > 0) TendReaders(now);
  return batcher_.size() > 0 || !running_.empty() || !withheld_.empty() ||
         (!page_backlog_.empty() && !failed_);
}

void Engine::MovePages(TimePoint now) {
  const absl::StatusOr<PageBacklog> backlog = backend_.MovePages();
  if (!backlog.ok()) return Abandon(backlog.status());
  const PageBacklog before = std::exchange(page_backlog_, *backlog);
  if (before.empty() && backlog->empty()) return;
  cache_.pages().set_backlog(*backlog);
  waits_for_store_ = false;
  if (before != *backlog) pages_moved_at_ = now;
  if (running_.empty()) busy_since_ = backlog->empty() ? TimePoint::max() : pages_moved_at_;
}

// This follows the launch that wrote their rows, so they come before the writer's next call.
void Engine::TendReaders(TimePoint now) {
  Answers dropped;
  batcher_.WakeReaders(now, dropped);
  // A server that is closing takes no more writes.
  if (closing_ && batcher_.size() == 0 && !has_arrivals_) batcher_.DropReaders(serving(), dropped);
  waiting_readers_ = static_cast<int32_t>(batcher_.waiting_readers());
  AnswerAll(dropped);
}

void Engine::TakeArrivals(TimePoint now) {
  if (has_arrivals_) {
    std::vector<std::string> renewals;
    {
      const MutexLock lock(mutex_);
      taken_.swap(arrivals_);
      renewals.swap(renewals_);
      has_arrivals_ = false;
    }
    for (const std::string& id : renewals) cache_.directory().Renew(id);
    const bool alone = taken_.size() == 1 && batcher_.size() == 0 && running_.empty();
    for (Request* request : taken_) {
      absl::Status added = batcher_.Add(*request, now, alone);
      if (!added.ok()) Answer(*request, std::move(added));
    }
    taken_.clear();
  }
  if (now >= close_deadline_.load()) {
    Answers dropped;
    batcher_.Close(serving(), now, dropped);
    AnswerAll(dropped);
  }
}

void Engine::FinishSteps(TimePoint now) {
  for (; !running_.empty() && !failed_; running_.pop_front()) {
    auto& [batch, report, stats, notes] = running_.front();
    if (report) {
      const absl::StatusOr<std::optional<StepTimes>> times = backend_.Poll();
      if (!times.ok()) return Abandon(times.status());
      if (!times->has_value()) return;
      busy_since_ = now;
      report->times = **times;
      pace_.RecordStep(report->work, report->times.kernel_seconds);
      for (const auto& answer : batch.answers) AddTimes(answer.first->times, **times);
      for (Request* request : batch.unfinished) AddTimes(request->times, **times);
      if (observer_.on_step) observer_.on_step(*report);
      report.reset();
    }
    if (running_.size() == 1) busy_since_ = TimePoint::max();
    Publish(stats);
    AnswerOnceLasting(batch.answers, notes);
  }
}

void Engine::AnswerOnceLasting(Answers& answers, uint64_t notes) {
  if (store_ == nullptr || (withheld_.empty() && notes <= store_->lasting_notes())) {
    return AnswerAll(answers);
  }
  for (auto& answer : answers) {
    withheld_[answer.first->progress.notes.value_or(notes)].push_back(std::move(answer));
  }
  AnswerLasting();
}

void Engine::AnswerLasting() {
  while (!withheld_.empty() && withheld_.begin()->first <= store_->lasting_notes()) {
    AnswerAll(withheld_.extract(withheld_.begin()).mapped());
  }
}

void Engine::PassTime(TimePoint now) {
  const Clock::duration passed = now - std::exchange(last_poll_, now).value_or(now);
  if (idle_lease_ == Clock::duration::zero()) return cache_.directory().PassTime(passed);
  // While the server itself stood still, nobody could have renewed a lease.
  cache_.directory().PassTime(std::min(passed, 2 * idle_lease_ / kChecksInALease));
}

void Engine::TendIdle(TimePoint now) {
  // Once it has closed, the batcher no longer knows which sequences are in use.
  if (idle_check_time_ == Clock::duration::zero() || now >= close_deadline_.load()) return;
  if (now < next_idle_check_) return;
  next_idle_check_ = now + idle_check_time_;

  if (renew_all_.exchange(false)) cache_.directory().RenewAll();
  batcher_.MarkUsed();
  const auto mark_used = [this](const Answers& answers) {
    for (const auto& answer : answers) cache_.directory().Use(answer.first->operation);
  };
  for (const Launched& launched : running_) mark_used(launched.batch.answers);
  for (const auto& [notes, answers] : withheld_) mark_used(answers);
  cache_.BeginStep();
  if (idle_lease_ > Clock::duration::zero()) {
    const std::vector<std::string> expired = cache_.ReleaseIdle(idle_lease_);
    if (!expired.empty() && observer_.on_expired) observer_.on_expired(expired);
  }
  if (park_after_ > Clock::duration::zero()) cache_.ParkIdle(park_after_);
  if (running_.empty()) return Publish(cache_.stats());
  running_.back().stats = cache_.stats();
}

// A free device gets whatever waits, at once. Behind a running step, launching early hides the
// host's work but closes the batch to later arrivals, so it is done only for a batch that is
// already the larger of the two, or slow to stage.
bool Engine::ShouldLaunch() const {
  if (batcher_.size() == 0 || running_.size() >= kMaxRunningBatches) return false;
  return running_.empty() || batcher_.size() > running_.back().batch.answers.size() ||
         batcher_.bytes() >= kEarlyLaunchBytes;
}

// Starts a lone call's queries on their way, if its items will keep the host busy for a while.
bool Engine::Prefetch(TimePoint now) {
  const Request* request = batcher_.lone();
  if (request == nullptr || request->cancelled || now >= request->deadline) return false;
  const auto* op = std::get_if<DecodeOp>(&request->operation);
  if (op == nullptr || op->items.size() < kPrefetchItems || !op->query.data.pinned() ||
      op->max_wait) {
    return false;
  }
  backend_.Prefetch(op->query.data);
  return true;
}

void Engine::Launch(TimePoint now) {
  if (running_.empty()) busy_since_ = page_backlog_.empty() ? now : pages_moved_at_;
  // It is too late to drop a request whose memory the device may be reading.
  const bool prefetched = Prefetch(now);
  Answers dropped;
  Batch batch = batcher_.Gather(now, /*keep_all=*/prefetched, dropped);
  AnswerAll(dropped);
  const Step& step = cache_.builder().step();
  if (batch.answers.empty() && batch.unfinished.empty() && !prefetched && step.empty()) {
    if (running_.empty() && page_backlog_.empty()) busy_since_ = TimePoint::max();
    waits_for_store_ |= running_.empty() && batcher_.size() > 0;
    return;
  }
  Launched& launched = running_.emplace_back(
      Launched{std::move(batch), {}, cache_.stats(), store_ == nullptr ? 0 : store_->notes()});
  if (!prefetched && step.empty()) return;
  launched.report =
      Describe(step, launched.batch.decode_calls, cache_.builder().work(), host_pages_);
  if (const absl::Status status = backend_.Submit(step); !status.ok()) Abandon(status);
}

// The backend writes unpinned outputs only inside its calls, and none is made any more.
void Engine::FailAll(TimePoint now) {
  const absl::Status lost = serving();
  for (const auto& [notes, answers] : std::exchange(withheld_, {})) {
    for (const auto& answer : answers) Answer(*answer.first, lost);
  }
  for (const Launched& launched : std::exchange(running_, {})) {
    for (const auto& answer : launched.batch.answers) Answer(*answer.first, lost);
  }
  TakeArrivals(now);
  Answers dropped;
  batcher_.Abandon(lost, now, dropped);
  AnswerAll(dropped);
}

}  // namespace mla
