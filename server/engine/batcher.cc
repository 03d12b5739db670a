#include "server/engine/batcher.h"
#include "server/base/errors.h"

#include <algorithm>

namespace mla {
namespace {

// How many requests that cannot join a step may be overtaken. Without a bound, a long run of calls
// on one sequence would cost the square of its length.
constexpr size_t kMaxOvertaken = 256;
// A write or a read up to this size joins a step however much that already moves.
constexpr int64_t kSmallTransferBytes = 64 << 10;

using SequenceSet = absl::flat_hash_set<SequenceId>;

// What a write or a read has still to move. Other operations have no rows.
struct Transfer {
  int64_t rows = 0;
  int64_t row_bytes = 1;
};

Transfer TransferLeft(const Request& request, KvFormat format) {
  if (const auto* op = std::get_if<WriteOp>(&request.operation)) {
    return {op->write.count - request.progress.rows, DataBytes(op->write.rows.dtype)};
  }
  if (const auto* op = std::get_if<ReadOp>(&request.operation)) {
    return {op->count - request.progress.rows, DataBytes(format)};
  }
  return {};
}

bool IsDecode(const Request& request) {
  return std::holds_alternative<DecodeOp>(request.operation);
}

bool NamesAny(const Request& request, const SequenceSet& ids) {
  bool any = false;
  if (!ids.empty()) {
    ForEachSequence(request.operation, [&](SequenceId id) { any = any || ids.contains(id); });
  }
  return any;
}

void AddNames(const Request& request, SequenceSet& ids) {
  ForEachSequence(request.operation, [&](SequenceId id) { ids.insert(id); });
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
    if (absl::Status admitted = backlog_.Admit(request, cache_.EstimateWork(*op), now);
        !admitted.ok()) {
      cache_.Renew(request.operation);  // Its caller is alive.
      return admitted;
    }
  }
  waiting_.push_back(&request);
  bytes_ += request.bytes;
  return absl::OkStatus();
}

const Request* Batcher::lone() const {
  const bool one = size() == 1 && !waiting_.empty() && !waiting_.front()->progress.begun;
  return one ? waiting_.front() : nullptr;
}

Batch Batcher::Gather(TimePoint now, bool keep_all, Answers& dropped) {
  Batch batch;
  cache_.BeginStep();
  const bool any_begun = !begun_decodes_.empty();
  begun_decodes_first_ = any_begun && !begun_decodes_first_;
  if (begun_decodes_first_) ContinueDecode(now, batch);
  GatherWaiting(now, keep_all, batch, dropped);
  if (any_begun && !begun_decodes_first_) ContinueDecode(now, batch);
  return batch;
}

void Batcher::GatherWaiting(TimePoint now, bool keep_all, Batch& batch, Answers& dropped) {
  std::vector<Request*> overtaken;
  SequenceSet held_back;
  const auto hold_back = [&](Request& request) {
    AddNames(request, held_back);
    overtaken.push_back(&request);
  };
  const int64_t earlier_work = cache_.step_work();
  int64_t transfer_room = kStepTransferBytes;
  for (; !waiting_.empty() && overtaken.size() < kMaxOvertaken; waiting_.pop_front()) {
    Request& request = *waiting_.front();
    const bool begun = request.progress.begun;
    if (absl::Status wanted = CheckWanted(request, now); !begun && !keep_all && !wanted.ok()) {
      cache_.Renew(request.operation);
      Leave(request, std::move(wanted), now, dropped);
      continue;
    }
    const bool behind = !begun && NamesAny(request, held_back);
    if (!begun && !behind && NamesAny(request, blocked_)) {
      AddNames(request, blocked_);
      parked_.push_back(&request);
      continue;
    }
    const Transfer left = TransferLeft(request, format_);
    const bool small = left.rows * left.row_bytes <= kSmallTransferBytes;
    const int64_t rows = small ? left.rows : std::min(left.rows, transfer_room / left.row_bytes);
    const int64_t work = cache_.step_work() - earlier_work;
    const bool full = IsDecode(request) ? work > 0 && work + request.work > backlog_.step_work()
                                        : !small && rows <= 0;
    if (behind || full || (!begun && !cache_.CanJoin(request.operation))) {
      hold_back(request);
      continue;
    }
    const bool unfinished =
        Run(request, IsDecode(request) ? backlog_.step_work() : rows, now, batch);
    if (request.progress.begun) transfer_room -= rows * left.row_bytes;
    if (unfinished && IsDecode(request)) {
      AddNames(request, blocked_);
      begun_decodes_.push_back(&request);
    } else if (unfinished) {
      hold_back(request);
    }
  }
  waiting_.insert(waiting_.begin(), overtaken.begin(), overtaken.end());
}

void Batcher::ContinueDecode(TimePoint now, Batch& batch) {
  Request& request = *begun_decodes_.front();
  absl::Status wanted = closed_;
  wanted.Update(CheckWanted(request, now));
  if (wanted.ok() && !cache_.SuitsKernel(std::get<DecodeOp>(request.operation))) return;
  begun_decodes_.pop_front();
  if (!wanted.ok()) {
    Leave(request, std::move(wanted), now, batch.answers);
  } else if (Run(request, backlog_.step_work(), now, batch)) {
    return begun_decodes_.push_back(&request);
  }
  Unpark();
}

bool Batcher::Run(Request& request, int64_t room, TimePoint now, Batch& batch) {
  EndWait(request, now);
  const int64_t earlier_work = cache_.step_work();
  absl::Status status;
  if (request.progress.begun) {
    cache_.Continue(request.operation, request.progress, room);
  } else {
    status = cache_.Apply(request.operation, request.progress, room);
  }
  if (status.ok() && IsDecode(request)) ++batch.decode_calls;
  if (!status.ok() || request.progress.done) {
    if (!status.ok()) cache_.Renew(request.operation);  // It may have stopped at its first item.
    Leave(request, std::move(status), now, batch.answers);
    return false;
  }
  backlog_.Remove(request, cache_.step_work() - earlier_work);
  batch.unfinished.push_back(&request);
  return true;
}

void Batcher::Leave(Request& request, absl::Status status, TimePoint now, Answers& answers) {
  EndWait(request, now);
  backlog_.Remove(request);
  bytes_ -= request.bytes;
  answers.emplace_back(&request, std::move(status));
}

// Nothing in `waiting_` is both older than a parked request and on one of its sequences.
void Batcher::Unpark() {
  waiting_.insert(waiting_.begin(), parked_.begin(), parked_.end());
  parked_.clear();
  blocked_.clear();
  for (const Request* request : begun_decodes_) AddNames(*request, blocked_);
}

void Batcher::Close(const absl::Status& status, TimePoint now, Answers& dropped) {
  closed_ = status;
  Unpark();
  std::erase_if(waiting_, [&](Request* request) {
    if (!request->progress.begun) Leave(*request, status, now, dropped);
    return !request->progress.begun;
  });
}

void Batcher::Abandon(const absl::Status& status, TimePoint now, Answers& dropped) {
  for (Request* request : std::exchange(begun_decodes_, {})) Leave(*request, status, now, dropped);
  Unpark();
  for (Request* request : std::exchange(waiting_, {})) Leave(*request, status, now, dropped);
}

void Batcher::Renew() {
  for (const Request* request : waiting_) cache_.Renew(request->operation);
  for (const Request* request : parked_) cache_.Renew(request->operation);
  for (const Request* request : begun_decodes_) cache_.Renew(request->operation);
}

}  // namespace mla
