#include "server/engine/batcher.h"

#include <algorithm>

#include "server/base/errors.h"

namespace mla {
namespace {

// A transfer up to this size joins a step however much that already moves.
constexpr int64_t kSmallTransferBytes = 64 << 10;
// What a row counts as that moves within the device, and so crosses no bus. A guess.
constexpr int64_t kMovedRowBytes = 128;

// A step takes no more batch calls once those in it have this many items, since the host works
// through each item's layers while all else waits.
constexpr size_t kStepBatchItems = 1024;

// What a transfer has still to move. Other operations have no rows.
struct RowsLeft {
  int64_t rows = 0;
  int64_t row_bytes = 1;
};

RowsLeft TransferLeft(const Request& request, const RowLayout& rows) {
  const int64_t done = request.progress.rows;
  if (const auto* op = std::get_if<WriteOp>(&request.operation)) {
    return {op->row_count() - done, op->items.front().write.rows.data_bytes()};
  }
  if (const auto* op = std::get_if<ReadOp>(&request.operation)) {
    return {op->row_count() - done, rows.data_bytes()};
  }
  if (const auto* op = std::get_if<KeepOp>(&request.operation)) {
    return {op->row_count() - done, kMovedRowBytes};
  }
  return {};
}

size_t BatchItems(const Request& request) {
  return std::visit(
      [](const auto& op) -> size_t {
        if constexpr (requires { op.numbered; }) return op.numbered ? op.items.size() : 0;
        return 0;
      },
      request.operation);
}

bool IsDecode(const Request& request) {
  return std::holds_alternative<DecodeOp>(request.operation);
}

void EndWait(Request& request, TimePoint now) {
  if (!request.queue_wait) request.queue_wait = std::max(now - request.arrival, {});
}

absl::Status CheckWanted(const Request& request, TimePoint now) {
  const char* when = request.progress.begun ? " after its rows were written"
                                            : " in the queue; nothing was changed";
  if (now >= request.deadline) {
    return WithReason(Reason::kAbandoned,
                      absl::DeadlineExceededError(absl::StrCat("the deadline passed", when)));
  }
  return request.cancelled
             ? WithReason(Reason::kAbandoned, absl::CancelledError(absl::StrCat("cancelled", when)))
             : absl::OkStatus();
}

}  // namespace

absl::Status Batcher::Add(Request& request, TimePoint now, bool alone) {
  if (const auto* op = std::get_if<DecodeOp>(&request.operation); op != nullptr && !alone) {
    absl::Status admitted =
        backlog_.Admit(request, cache_.EstimateWork(*op), order_.Ahead(request), now);
    if (!admitted.ok()) {
      cache_.directory().Renew(request.operation);  // Its caller is alive.
      return admitted;
    }
  }
  ++size_;
  bytes_ += request.bytes;
  if (order_.Enter(request)) MakeReady(request);
  return absl::OkStatus();
}

void Batcher::MakeReady(Request& request) {
  backlog_.MarkReady(request);
  ready_.push_back(&request);
}

const Request* Batcher::lone() const {
  const bool one = size() == 1 && !ready_.empty() && !ready_.front()->progress.begun;
  return one ? ready_.front() : nullptr;
}

Batch Batcher::Gather(TimePoint now, bool keep_all, Answers& dropped) {
  Batch batch;
  cache_.BeginStep();
  const bool any_begun = !begun_decodes_.empty();
  begun_decodes_first_ = any_begun && !begun_decodes_first_;
  if (begun_decodes_first_) ContinueDecode(now, batch);
  GatherReady(now, keep_all, batch, dropped);
  if (any_begun && !begun_decodes_first_) ContinueDecode(now, batch);
  cache_.EndStep();
  return batch;
}

void Batcher::GatherReady(TimePoint now, bool keep_all, Batch& batch, Answers& dropped) {
  std::vector<Request*> overtaken;
  const int64_t earlier_work = cache_.builder().work();
  int64_t transfer_room = kStepTransferBytes;
  size_t batch_items = 0;
  for (; !ready_.empty(); ready_.pop_front()) {
    Request& request = *ready_.front();
    const bool begun = request.progress.begun;
    if (absl::Status wanted = CheckWanted(request, now); !begun && !keep_all && !wanted.ok()) {
      Leave(request, std::move(wanted), now, dropped);
      continue;
    }
    const RowsLeft left = TransferLeft(request, rows_);
    const bool small = left.rows <= kSmallTransferBytes / left.row_bytes;
    const int64_t rows = small ? left.rows : std::min(left.rows, transfer_room / left.row_bytes);
    const int64_t work = cache_.builder().work() - earlier_work;
    const size_t items = begun ? 0 : BatchItems(request);
    const bool full = IsDecode(request)
                          ? work > 0 && work + request.work > pace_.step_work()
                          : (!small && rows <= 0) || (items > 0 && batch_items >= kStepBatchItems);
    if (full || (!begun && !cache_.CanJoin(request.operation))) {
      overtaken.push_back(&request);
      continue;
    }
    const absl::StatusOr<bool> awake = begun ? true : cache_.Wake(request.operation);
    if (!awake.ok()) {
      Leave(request, awake.status(), now, batch.answers);
      continue;
    }
    if (!*awake) {
      overtaken.push_back(&request);
      continue;
    }
    batch_items += items;
    const bool unfinished = Run(request, IsDecode(request) ? pace_.step_work() : rows, now, batch);
    if (request.progress.begun) transfer_room -= rows * left.row_bytes;
    if (unfinished && IsDecode(request)) {
      begun_decodes_.push_back(&request);
    } else if (unfinished) {
      overtaken.push_back(&request);
    }
  }
  ready_.assign(overtaken.begin(), overtaken.end());
}

void Batcher::ContinueDecode(TimePoint now, Batch& batch) {
  Request& request = *begun_decodes_.front();
  absl::Status wanted = closed_;
  wanted.Update(CheckWanted(request, now));
  if (wanted.ok() && !cache_.builder().SuitsKernel(std::get<DecodeOp>(request.operation))) return;
  begun_decodes_.pop_front();
  if (!wanted.ok()) {
    Leave(request, std::move(wanted), now, batch.answers);
  } else if (Run(request, pace_.step_work(), now, batch)) {
    begun_decodes_.push_back(&request);
  }
}

bool Batcher::Run(Request& request, int64_t room, TimePoint now, Batch& batch) {
  EndWait(request, now);
  const int64_t earlier_work = cache_.builder().work();
  absl::Status status;
  if (request.progress.begun) {
    cache_.Continue(request.operation, request.progress, room);
  } else {
    status = cache_.Apply(request.operation, request.progress, room);
  }
  if (!status.ok() && ReasonOf(status) == Reason::kRowsNotWritten &&
      WaitingReaders::MayWait(request, now)) {
    if (readers_.size() < WaitingReaders::kMost) {
      Dequeue(request, now);
      readers_.Add(request);
      return false;
    }
    status = WithReason(Reason::kOverloaded,
                        absl::ResourceExhaustedError(absl::StrCat(
                            "the queue is full: ", readers_.size(), " readers already wait")));
  }
  if (status.ok() && IsDecode(request)) ++batch.decode_calls;
  if (!status.ok() || request.progress.done) {
    Leave(request, std::move(status), now, batch.answers);
    return false;
  }
  backlog_.Remove(request, cache_.builder().work() - earlier_work);
  batch.unfinished.push_back(&request);
  return true;
}

void Batcher::Leave(Request& request, absl::Status status, TimePoint now, Answers& answers) {
  if (!status.ok()) cache_.directory().Renew(request.operation);  // Its caller is alive.
  Dequeue(request, now);
  answers.emplace_back(&request, std::move(status));
}

void Batcher::Dequeue(Request& request, TimePoint now) {
  EndWait(request, now);
  backlog_.Remove(request);
  request.ready = false;
  order_.Leave(request, [this](Request& next) { MakeReady(next); });
  --size_;
  bytes_ -= request.bytes;
}

void Batcher::WakeReaders(TimePoint now, Answers& dropped) {
  for (Request* request : readers_.TakeDue(now)) {
    absl::Status added = Add(*request, now, /*alone=*/false);
    if (!added.ok()) dropped.emplace_back(request, std::move(added));
  }
}

void Batcher::DropReaders(const absl::Status& status, Answers& dropped) {
  for (Request* request : readers_.TakeAll()) dropped.emplace_back(request, status);
}

// No request is added after this, so those that stay need no order.
void Batcher::Close(const absl::Status& status, TimePoint now, Answers& dropped) {
  closed_ = status;
  DropReaders(status, dropped);
  for (Request* request : order_.Dissolve()) Leave(*request, status, now, dropped);
  std::erase_if(ready_, [&](Request* request) {
    if (!request->progress.begun) Leave(*request, status, now, dropped);
    return !request->progress.begun;
  });
}

void Batcher::Abandon(const absl::Status& status, TimePoint now, Answers& dropped) {
  Close(status, now, dropped);
  for (Request* request : std::exchange(begun_decodes_, {})) Leave(*request, status, now, dropped);
  for (Request* request : std::exchange(ready_, {})) Leave(*request, status, now, dropped);
}

void Batcher::MarkUsed() {
  order_.ForEachNamedSequence([this](SequenceId id) { cache_.directory().Use(id); });
  readers_.ForEach([this](const Request& request) { cache_.directory().Use(request.operation); });
}

}  // namespace mla
