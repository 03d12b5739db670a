#include "mla/decode_stream.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <array>
#include <map>

#include "absl/strings/str_cat.h"
#include "completions.h"
#include "connection.h"
#include "forks.h"
#include "local_socket.h"
#include "reasons.h"
#include "slice_writer.h"

namespace mla {
namespace {

absl::Status StoppedError() { return absl::CancelledError("the stream was stopped"); }

// The bytes of a DecodeStreamRequest up to its request's own, so that the request need not be
// copied into one.
std::string StreamRequestHead(uint64_t tag, size_t request_bytes) {
  using Output = google::protobuf::io::CodedOutputStream;
  constexpr uint32_t kVarint = 0;
  constexpr uint32_t kLengthDelimited = 2;
  std::array<uint8_t, 32> head;
  uint8_t* end = head.data();
  end = Output::WriteTagToArray(v1::DecodeStreamRequest::kTagFieldNumber << 3 | kVarint, end);
  end = Output::WriteVarint64ToArray(tag, end);
  end = Output::WriteTagToArray(
      v1::DecodeStreamRequest::kRequestFieldNumber << 3 | kLengthDelimited, end);
  return {head.data(), Output::WriteVarint64ToArray(request_bytes, end)};
}

bool HasOnlySharedResults(const v1::DecodeRequest& request) {
  return request.has_output_to() && (request.has_lse_to() || !request.return_lse()) &&
         (request.index().has_rows_to() || !request.index().return_rows());
}

}  // namespace

class DecodeStream::Call {
 public:
  explicit Call(std::shared_ptr<ClientConnection> connection)
      : connection_(std::move(connection)),
        stream_(grpc::GenericStub(line_->channel)
                    .PrepareCall(connection_->WithToken(context_), path_,
                                 connection_->completions.queue())) {
    stream_->StartCall(write_.Begin());
  }

  static void Close(const std::shared_ptr<Call>& call) {
    if (call == nullptr || InForkedChild()) return;
    call->Fail(StoppedError()).IgnoreError();
    const auto deadline = Poller::Clock::now() + Poller::kEndingTime;
    for (Poller::Operation* operation : {&call->read_, &call->write_}) {
      if (!call->poller_.Wait(*operation, deadline, {})) call->poller_.Abandon(*operation, call);
    }
  }

  absl::Status Send(uint64_t tag, const v1::DecodeRequest& request, Keeper keeper,
                    const CallOptions& options) {
    MLA_RETURN_IF_ERROR(connection_->CheckSupported(request));
    const size_t bytes = request.ByteSizeLong();
    const std::string head = StreamRequestHead(tag, bytes);
    MLA_RETURN_IF_ERROR(connection_->CheckSize(request, head.size() + bytes));
    MLA_RETURN_IF_ERROR(Failure());
    Unanswered unanswered = {.output_dtype = request.output_dtype()};
    if (options.reply_within) {
      MLA_ASSIGN_OR_RETURN(unanswered.ticket, connection_->Admit(request, *options.reply_within));
    }
    absl::Status ready = Wait(write_, options);
    if (ready.ok() && !write_.ok()) {
      ready = absl::UnavailableError("the stream has ended; Receive tells why");
    }
    if (ready.ok()) ready = Expect(tag, unanswered);
    if (!ready.ok()) {
      connection_->Finish(unanswered.ticket, ready);
      return ready;
    }
    stream_->Write(Serialise(head, request, bytes, std::move(keeper)), write_.Begin());
    return absl::OkStatus();
  }

  absl::StatusOr<Reply> Receive(const CallOptions& options) {
    MLA_RETURN_IF_ERROR(Failure());
    stream_->Read(&received_, read_.Begin());
    MLA_RETURN_IF_ERROR(Wait(read_, options));
    if (!read_.ok()) {
      stream_->Finish(&end_, read_.Begin());
      MLA_RETURN_IF_ERROR(Wait(read_, options));
      return Fail(end_.ok() ? absl::UnavailableError("the server has ended the stream")
                            : MakeStatus(end_));
    }
    line_->NoteAnswer();
    v1::DecodeStreamResponse reply;
    if (!grpc::SerializationTraits<v1::DecodeStreamResponse>::Deserialize(&received_, &reply)
             .ok()) {
      return Fail(absl::InternalError("the reply is not a valid mla.v1.DecodeStreamResponse"));
    }
    return Reply{reply.tag(), Settle(TakeUnanswered(reply.tag()), reply)};
  }

  absl::StatusOr<v1::DecodeResponse> Decode(const v1::DecodeRequest& request, Keeper keeper,
                                            CallOptions options) {
    MLA_RETURN_IF_ERROR(CheckIdle());
    options.reply_within = connection_->Timeout(options);
    if (HasOnlySharedResults(request) && HasDirectStream(options)) {
      const size_t bytes = request.ByteSizeLong();
      std::string packet = StreamRequestHead(0, bytes);
      if (packet.size() + bytes <= LocalSocket::kMaxRequestBytes) {
        request.AppendToString(&packet);
        return DecodeDirectly(request, packet, options);
      }
    }
    // If the stream has ended, Receive tells why.
    absl::Status sent = Send(0, request, std::move(keeper), options);
    if (!sent.ok() && !absl::IsUnavailable(sent)) return sent;
    MLA_ASSIGN_OR_RETURN(Reply reply, Receive(options));
    return std::move(reply.response);
  }

  absl::Status Failure() {
    const MutexLock lock(mutex_);
    return failure_;
  }

 private:
  // What is kept of a request until its reply comes.
  struct Unanswered {
    ClientConnection::Ticket ticket;
    v1::DType output_dtype = v1::DTYPE_UNSPECIFIED;
  };

  absl::StatusOr<v1::DecodeResponse> Settle(const Unanswered& request,
                                            v1::DecodeStreamResponse& reply) {
    absl::Status outcome = MakeStatus(reply.code(), reply.message(), reply.reason());
    connection_->Finish(request.ticket, outcome);
    MLA_RETURN_IF_ERROR(outcome);
    MLA_RETURN_IF_ERROR(ClientConnection::CheckOutputType(request.output_dtype, reply.response()));
    return std::move(*reply.mutable_response());
  }

  // Asks the server for one, once. If that fails, the gRPC stream serves or tells what is wrong.
  bool HasDirectStream(const CallOptions& options) {
    const uint64_t key = connection_->direct_stream_key();
    if (key != 0 && !std::exchange(has_asked_for_direct_, true) &&
        !LocalSocket::MayBeProxied(connection_->target)) {
      v1::RegisterRegionRequest request;
      request.set_direct_stream_key(key);
      if (connection_->token) request.set_token(connection_->token->Get());
      if (!direct_.emplace().Open(connection_->target, request, -1, Patience(options)).ok()) {
        direct_.reset();
      }
    }
    return direct_.has_value();
  }

  absl::StatusOr<v1::DecodeResponse> DecodeDirectly(const v1::DecodeRequest& request,
                                                    const std::string& packet,
                                                    const CallOptions& options) {
    MLA_RETURN_IF_ERROR(connection_->CheckSupported(request));
    if (options.stop.stop_requested()) return Fail(StoppedError());
    Unanswered unanswered = {.output_dtype = request.output_dtype()};
    MLA_ASSIGN_OR_RETURN(unanswered.ticket, connection_->Admit(request, *options.reply_within));
    v1::DecodeStreamResponse reply;
    const absl::Status exchanged = direct_->Exchange(packet, reply, Patience(options));
    if (exchanged.ok()) return Settle(unanswered, reply);
    direct_.reset();  // That cancels the request.
    connection_->Finish(unanswered.ticket, exchanged);
    return Fail(exchanged);
  }

  LocalSocket::Patience Patience(const CallOptions& options) const {
    return {LocalSocket::Clock::now() + connection_->Timeout(options), options.stop,
            connection_->spin_time};
  }

  // Returns the stream's failure, if it has one by then.
  absl::Status Wait(Poller::Operation& operation, const CallOptions& options) {
    const std::stop_callback cancel(options.stop, [this] { Fail(StoppedError()).IgnoreError(); });
    MLA_RETURN_IF_ERROR(Failure());
    const std::chrono::milliseconds timeout = connection_->Timeout(options);
    const auto begin = Poller::Clock::now();
    if (poller_.Wait(operation, begin + timeout, connection_->spin_time, options.stop)) {
      return Failure();
    }
    if (options.stop.stop_requested()) return Fail(StoppedError());
    connection_->dialer.NoteTimeout(*line_, begin);
    return Fail(absl::DeadlineExceededError(
        absl::StrCat("the stream made no progress in ", timeout.count(), " ms")));
  }

  // Ends the stream, and returns its first failure.
  absl::Status Fail(const absl::Status& status) {
    std::multimap<uint64_t, Unanswered> abandoned;
    {
      const MutexLock lock(mutex_);
      failure_.Update(status);
      abandoned.swap(unanswered_);
    }
    for (const auto& [tag, request] : abandoned) connection_->Finish(request.ticket, status);
    context_.TryCancel();
    return Failure();
  }

  absl::Status CheckIdle() {
    const MutexLock lock(mutex_);
    if (unanswered_.empty()) return failure_;
    return absl::FailedPreconditionError(absl::StrCat("the stream has ", unanswered_.size(),
                                                      " requests in flight, but Decode needs 0"));
  }

  // Fails, and keeps nothing, if the stream has failed.
  absl::Status Expect(uint64_t tag, const Unanswered& request) {
    const MutexLock lock(mutex_);
    if (failure_.ok()) unanswered_.emplace(tag, request);
    return failure_;
  }

  // Of several with the same tag, the oldest.
  Unanswered TakeUnanswered(uint64_t tag) {
    const MutexLock lock(mutex_);
    const auto oldest = unanswered_.lower_bound(tag);
    if (oldest == unanswered_.end() || oldest->first != tag) return {};
    return unanswered_.extract(oldest).mapped();
  }

  const std::shared_ptr<ClientConnection> connection_;
  const std::shared_ptr<Dialer::Line> line_ = connection_->dialer.line();
  Poller& poller_ = connection_->completions.poller();
  const std::string path_ = MethodPath("DecodeStream");
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;

  Poller::Operation write_;  // Only the sending thread uses this.
  Poller::Operation read_;   // Only the receiving thread uses this and the next two.
  grpc::ByteBuffer received_;
  grpc::Status end_;
  bool has_asked_for_direct_ = false;  // Only Decode uses this and the next.
  std::optional<LocalSocket> direct_;

  Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::multimap<uint64_t, Unanswered> unanswered_ ABSL_GUARDED_BY(mutex_);  // By tag.
};

DecodeStream Client::OpenStream() const {
  if (InForkedChild()) return DecodeStream(nullptr);
  return DecodeStream(MakeForThisProcess<DecodeStream::Call>(connection_));
}

DecodeStream& DecodeStream::operator=(DecodeStream&& other) noexcept {
  Call::Close(std::exchange(call_, std::move(other.call_)));
  return *this;
}

DecodeStream::~DecodeStream() { Call::Close(call_); }

bool DecodeStream::ended() const { return InForkedChild() || !call_->Failure().ok(); }

absl::Status DecodeStream::Send(uint64_t tag, const v1::DecodeRequest& request,
                                const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  return call_->Send(tag, request, nullptr, options);
}

absl::Status DecodeStream::Send(uint64_t tag,
                                const std::shared_ptr<const v1::DecodeRequest>& request,
                                const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  return call_->Send(tag, *request, request, options);
}

absl::StatusOr<DecodeStream::Reply> DecodeStream::Receive(const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  return call_->Receive(options);
}

absl::StatusOr<v1::DecodeResponse> DecodeStream::Decode(const v1::DecodeRequest& request,
                                                        const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  return call_->Decode(request, nullptr, options);
}

absl::StatusOr<v1::DecodeResponse> DecodeStream::Decode(
    const std::shared_ptr<const v1::DecodeRequest>& request, const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  return call_->Decode(*request, request, options);
}

}  // namespace mla
