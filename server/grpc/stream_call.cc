#include "server/grpc/stream_call.h"

#include <algorithm>
#include <deque>

namespace mla {
namespace {

// A stream is not read while its unsent replies and their requests come to this many, to this many
// bytes, or to this share of the queue.
constexpr size_t kWindowRequests = 256;
constexpr int64_t kWindowBytes = int64_t{64} << 20;
constexpr int64_t kWindowsInQueue = 16;
// A stream keeps a request up to this size, to parse the next one into without allocating.
constexpr size_t kKeptRequestBytes = 64 << 10;

// Requests are submitted one at a time, and replied to in the same order, but for readers that are
// still unanswered. Owns itself, until it has finished and its end has come out of the completion
// queue.
class StreamCall {
 public:
  StreamCall(CallEnvironment& environment, const Method& method)
      : counted_(environment.calls),
        environment_(environment),
        method_(method),
        window_bytes_(std::clamp<int64_t>(environment.parts.queue.limit_bytes() / kWindowsInQueue,
                                          1, kWindowBytes)) {}

  void Offer() {
    grpc::ServerCompletionQueue* queue = environment_.queue->get();
    context_.AsyncNotifyWhenDone(&on_end_);
    environment_.service.RequestAsyncBidiStreaming(method_.index, &context_, &stream_, queue, queue,
                                                   &on_arrival_);
  }

 private:
  using Message = std::unique_ptr<v1::DecodeStreamRequest>;

  struct Entry {
    Entry(CallEnvironment& environment, const Method& method)
        : exchange(environment, method, *environment.loop) {}

    Message message;
    uint64_t tag = 0;
    bool keep_message = false;
    Exchange<v1::DecodeRequest, v1::DecodeResponse> exchange;
    std::optional<absl::Status> answer;  // Guarded by the stream's mutex until it is set.
  };

  int64_t max_streams() const { return environment_.parts.info.limits().max_streams(); }

  void OnArrival(bool ok) {
    if (!ok) {  // The server is shutting down. A call that never began has no end.
      delete this;
      return;
    }
    ExpectStream(environment_, method_);
    const bool room = ++environment_.streams <= max_streams();
    environment_.parts.metrics.CountStreams(+1);
    absl::Status status = Authenticate(context_, environment_.parts.tokens);
    if (status.ok() && !room) {
      environment_.parts.engine.RenewAll();
      status = WithReason(Reason::kOverloaded,
                          absl::ResourceExhaustedError(absl::StrCat(
                              "the stream would be above max_streams, ", max_streams())));
    }
    if (!status.ok()) {
      method_.Record(status, &context_);
      return stream_.Finish(environment_.ToGrpc(status), &on_finished_);
    }
    deadline_ = DeadlineOf(context_);
    stream_.Read(&serialised_, &on_read_);
  }

  void OnRead(bool ok) {
    if (ok) last_status_ = CheckMessageSize(serialised_);
    if (!last_status_.ok()) {  // Its tag is unknown, so the whole stream fails.
      serialised_.Clear();
      method_.Record(last_status_, &context_);
      return EndRead(false);
    }
    if (ok && MayReach(serialised_, kHugeRequestBytes)) {
      return environment_.loop->RunSlowly(on_turn_);
    }
    EndRead(ok);
  }

  void EndRead(bool ok) {
    if (ok) Accept();
    mutex_.Lock();
    reading_ = false;
    if (!ok) reads_over_ = true;
    UnlockAndAdvance();
  }

  void Accept() {
    auto owned = std::make_unique<Entry>(environment_, method_);
    Entry& entry = *owned;
    {
      const MutexLock lock(mutex_);
      entry.message = std::move(kept_message_);
      if (broken_) entry.exchange.Cancel();
    }
    if (entry.message == nullptr) entry.message = std::make_unique<v1::DecodeStreamRequest>();
    absl::Status status = entry.exchange.Parse(serialised_, *entry.message);
    if (status.ok()) status = entry.exchange.Prepare(entry.message->request());
    entry.tag = entry.message->tag();
    entry.keep_message = status.ok() && entry.exchange.request_bytes() <= kKeptRequestBytes;
    if (!status.ok()) {  // The queue does not count it, and its reply may wait a long time.
      entry.exchange.Drop();
      entry.message.reset();
    }
    {
      const MutexLock lock(mutex_);
      if (!status.ok()) entry.answer = status;
      if (broken_) entry.exchange.Cancel();
      unsent_bytes_ += entry.exchange.charged_bytes();
      unsent_.push_back(std::move(owned));
    }
    if (!status.ok()) return;
    entry.exchange.Submit(deadline_, [this, &entry](absl::Status answer) {
      mutex_.Lock();
      entry.answer = std::move(answer);
      const bool write = TakeTurnToWrite();
      mutex_.Unlock();
      if (write) environment_.loop->Post(on_answer_);  // Too slow for the engine's thread.
    });
  }

  bool TakeTurnToWrite() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (writing_) return false;
    const auto next = std::ranges::find_if(
        unsent_, [](const auto& entry) { return entry->answer || !entry->exchange.may_wait(); });
    if (next == unsent_.end() || !(*next)->answer) return false;
    std::rotate(unsent_.begin(), next, next + 1);
    writing_ = true;
    return true;
  }

  // This also serves a broken stream: the write fails at once, and the reply is counted and
  // dropped.
  void WriteOldest() {
    mutex_.Lock();
    Entry& entry = *unsent_.front();
    mutex_.Unlock();
    const absl::Status& status = *entry.answer;
    WireReply reply = StreamReply(entry.tag, status, entry.exchange.Finish(status, &context_));
    sending_ = environment_.sends.Begin(context_);
    stream_.Write(std::move(reply).ToBuffer(), &on_written_);
  }

  void OnWritten(bool ok) {
    environment_.sends.End(sending_);
    mutex_.Lock();
    std::unique_ptr<Entry> entry = std::move(unsent_.front());
    unsent_.pop_front();
    unsent_bytes_ -= entry->exchange.charged_bytes();
    if (!ok) Break();
    mutex_.Unlock();

    Message kept;
    if (entry->keep_message) {
      kept = std::move(entry->message);
      ClearForReuse(*kept);
    }
    entry.reset();

    mutex_.Lock();
    if (kept_message_ == nullptr) kept_message_ = std::move(kept);
    writing_ = false;
    UnlockAndAdvance();
  }

  void OnEnd() {
    if (context_.IsCancelled()) {
      const MutexLock lock(mutex_);
      Break();
    }
    Release();
  }

  void Break() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    broken_ = true;
    for (const std::unique_ptr<Entry>& entry : unsent_) entry->exchange.Cancel();
  }

  // Starts whatever can start. Each flag that it sets keeps the call alive until that is over.
  void UnlockAndAdvance() ABSL_UNLOCK_FUNCTION(mutex_) {
    const bool write = TakeTurnToWrite();
    const bool wants_more = !reads_over_ && !broken_;
    const bool read = wants_more && !reading_ && unsent_.size() < kWindowRequests &&
                      unsent_bytes_ < window_bytes_;
    if (read) reading_ = true;
    const bool finish = !wants_more && !reading_ && !writing_ && unsent_.empty();
    mutex_.Unlock();
    if (write) WriteOldest();
    if (read) stream_.Read(&serialised_, &on_read_);
    if (finish) stream_.Finish(environment_.ToGrpc(last_status_), &on_finished_);
  }

  void Release() {
    if (--events_left_ > 0) return;
    --environment_.streams;
    environment_.parts.metrics.CountStreams(-1);
    delete this;
  }

  const Counted counted_;  // First, so that it is destroyed last.
  CallEnvironment& environment_;
  const Method& method_;
  const int64_t window_bytes_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
  grpc::ByteBuffer serialised_;
  TimePoint deadline_;
  absl::Status last_status_;          // What the stream will end with.
  SendWatch::Handle sending_;         // While a reply is being written.
  std::atomic<int> events_left_ = 2;  // on_finished_ and on_end_, in either order.

  Mutex mutex_;
  std::deque<std::unique_ptr<Entry>> unsent_ ABSL_GUARDED_BY(mutex_);
  int64_t unsent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Message kept_message_ ABSL_GUARDED_BY(mutex_);
  bool reading_ ABSL_GUARDED_BY(mutex_) = true;  // Until the request that was read is submitted.
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool reads_over_ ABSL_GUARDED_BY(mutex_) = false;
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;  // Cancelled, expired or disconnected.

  Completion on_arrival_ = [this](bool ok) { OnArrival(ok); };
  Completion on_read_ = [this](bool ok) { OnRead(ok); };
  Completion on_turn_ = [this](bool) { EndRead(true); };
  Completion on_answer_ = [this](bool) { WriteOldest(); };
  Completion on_written_ = [this](bool ok) { OnWritten(ok); };
  Completion on_finished_ = [this](bool) { Release(); };
  Completion on_end_ = [this](bool) { OnEnd(); };
};

}  // namespace

void ExpectStream(CallEnvironment& environment, const Method& method) {
  (new StreamCall(environment, method))->Offer();
}

WireReply StreamReply(uint64_t tag, const absl::Status& status, WireReply response) {
  v1::DecodeStreamResponse envelope;
  envelope.set_tag(tag);
  if (status.ok()) {
    response.Enclose(v1::DecodeStreamResponse::kResponseFieldNumber);
  } else {
    envelope.set_code(static_cast<uint32_t>(status.code()));
    envelope.set_message(std::string(status.message()));
    envelope.set_reason(static_cast<v1::ErrorReason>(ReasonOf(status)));
  }
  response.AddFields(envelope);
  return response;
}

void ClearForReuse(v1::DecodeStreamRequest& message) {
  v1::DecodeRequest* request = message.release_request();
  message.Clear();
  if (request != nullptr) request->Clear();
  message.set_allocated_request(request);
}

}  // namespace mla
