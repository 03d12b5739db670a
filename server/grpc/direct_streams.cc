#include "server/grpc/direct_streams.h"

#include <sys/socket.h>

#include "server/grpc/stream_call.h"

namespace mla {
namespace {

constexpr int kMaxDirectRequestBytes = 64 << 10;

// So that a reply always fits in one packet.
absl::Status CheckResultsAreShared(const v1::DecodeRequest& request) {
  const char* missing = nullptr;
  if (request.index().return_rows() && !request.index().has_rows_to()) missing = "index.rows_to";
  if (request.return_lse() && !request.has_lse_to()) missing = "lse_to";
  if (!request.has_output_to()) missing = "output_to";
  if (missing == nullptr) return absl::OkStatus();
  return InvalidRequest(missing, " is not set, but a direct stream's results go to shared memory");
}

}  // namespace

// Serves one request at a time. Owns itself, until its socket has ended and the engine has
// answered.
class DirectStreams::Stream {
 public:
  Stream(DirectStreams& all, File socket)
      : counted_(all.environment_.calls), all_(all), socket_(std::move(socket)) {}

  ~Stream() {
    const MutexLock lock(all_.mutex_);
    all_.sockets_.erase(socket_.get());
  }

  absl::Status Start() { return all_.queue_.Watch(socket_.get(), on_readable_); }

 private:
  void OnReadable() {
    mutex_.Lock();
    if (exchange_) {  // The caller has hung up, or has not waited for its reply.
      exchange_->Cancel();
      abandoned_ = true;
      return mutex_.Unlock();
    }
    const bool goes_on = Receive();
    mutex_.Unlock();
    if (goes_on) return all_.queue_.WatchAgain(socket_.get(), on_readable_);
    delete this;
  }

  // Returns false at the socket's end.
  bool Receive() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    thread_local std::vector<char> packet(kMaxDirectRequestBytes + 1);
    const ssize_t size = recv(socket_.get(), packet.data(), packet.size(), 0);
    if (size <= 0) return false;
    const grpc::Slice slice(packet.data(), size, grpc::Slice::STATIC_SLICE);
    exchange_.emplace(all_.environment_, all_.method_, all_.loop_);
    if (const absl::Status status = Submit({&slice, 1}); !status.ok()) Reply(status);
    return true;
  }

  absl::Status Submit(grpc::ByteBuffer serialised) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (MayReach(serialised, kMaxDirectRequestBytes + 1)) {
      return WithReason(Reason::kMessageTooLarge,
                        absl::ResourceExhaustedError(
                            absl::StrCat("a request on a direct stream may have at most ",
                                         kMaxDirectRequestBytes, " bytes, with no compression")));
    }
    MLA_RETURN_IF_ERROR(exchange_->Parse(serialised, message_));
    MLA_RETURN_IF_ERROR(CheckResultsAreShared(message_.request()));
    MLA_RETURN_IF_ERROR(exchange_->Prepare(message_.request()));
    exchange_->Submit(TimePoint::max(), [this](absl::Status answer) {
      answer_ = std::move(answer);
      all_.loop_.Post(on_answer_);  // Sending is too slow for the engine's thread.
    });
    return absl::OkStatus();
  }

  void OnAnswer() {
    mutex_.Lock();
    Reply(answer_);
    const bool abandoned = abandoned_;
    mutex_.Unlock();
    if (abandoned) delete this;
  }

  void Reply(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const WireReply reply = StreamReply(message_.tag(), status, exchange_->Finish(status, nullptr));
    exchange_->Refund();  // Now, so that the caller's next call cannot find this one in its way.
    // The socket is full only if the caller leaves its replies unread.
    if (send(socket_.get(), reply.head().data(), reply.head().size(), MSG_NOSIGNAL) < 0) {
      shutdown(socket_.get(), SHUT_RDWR);
    }
    exchange_.reset();
    ClearForReuse(message_);
  }

  const Counted counted_;  // First, so that it is destroyed last.
  DirectStreams& all_;
  const File socket_;
  absl::Status answer_;

  Mutex mutex_;
  v1::DecodeStreamRequest message_ ABSL_GUARDED_BY(mutex_);
  std::optional<Exchange<v1::DecodeRequest, v1::DecodeResponse>> exchange_ ABSL_GUARDED_BY(mutex_);
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;  // The socket is then no longer watched.

  Completion on_readable_ = [this](bool) { OnReadable(); };
  Completion on_answer_ = [this](bool) { OnAnswer(); };
};

absl::Status DirectStreams::Start(int threads) {
  MLA_RETURN_IF_ERROR(queue_.Open());
  loop_.Start(threads);
  return absl::OkStatus();
}

absl::Status DirectStreams::Add(File socket) {
  {
    const MutexLock lock(mutex_);
    if (std::ssize(sockets_) == kMaxDirectStreams) {
      return WithReason(Reason::kOverloaded,
                        absl::ResourceExhaustedError(absl::StrCat(
                            "the server has its limit of ", kMaxDirectStreams, " direct streams")));
    }
    sockets_.insert(socket.get());
  }
  auto* stream = new Stream(*this, std::move(socket));
  absl::Status started = stream->Start();
  if (!started.ok()) delete stream;
  return started;
}

void DirectStreams::HangUp() {
  const MutexLock lock(mutex_);
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
}

}  // namespace mla
