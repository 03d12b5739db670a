#include "mla/decode_stream.h"

#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <atomic>
#include <mutex>

#include "connection.h"
#include "poller.h"
#include "slice_writer.h"

namespace mla {
namespace {

using Wire = google::protobuf::internal::WireFormatLite;

absl::Status StoppedError() { return absl::CancelledError("the stream was stopped"); }

// A DecodeStreamRequest of `bytes`, without first copying `request` into one.
grpc::ByteBuffer Serialise(uint64_t tag, const v1::DecodeRequest& request, size_t bytes,
                           Owner owner) {
  SliceWriter slices(bytes, std::move(owner));
  {
    google::protobuf::io::CodedOutputStream output(&slices);
    output.EnableAliasing(true);
    Wire::WriteUInt64(v1::DecodeStreamRequest::kTagFieldNumber, tag, &output);
    Wire::WriteMessage(v1::DecodeStreamRequest::kRequestFieldNumber, request, &output);
  }
  return slices.ToBuffer();
}

}  // namespace

class DecodeStream::Call {
 public:
  explicit Call(std::shared_ptr<const Client::Connection> connection)
      : connection_(std::move(connection)),
        stream_(grpc::GenericStub(connection_->channel)
                    .PrepareCall(connection_->WithToken(context_), path_, poller_.queue())) {
    stream_->StartCall(write_.Begin());
  }

  static void Close(const std::shared_ptr<Call>& call) {
    if (call == nullptr) return;
    call->context_.TryCancel();
    const auto deadline = Poller::Clock::now() + Poller::kEndingTime;
    for (Poller::Operation* operation : {&call->read_, &call->write_}) {
      if (!call->poller_.Wait(*operation, deadline, {})) call->poller_.Abandon(*operation, call);
    }
  }

  absl::Status Send(uint64_t tag, const v1::DecodeRequest& request, Owner owner,
                    const CallOptions& options) {
    if (absl::Status known = connection_->CheckSupported(request); !known.ok()) return known;
    // Each of the two fields has a key of one byte. This also has protobuf cache the sizes.
    const size_t bytes =
        2 + Wire::UInt64Size(tag) + Wire::LengthDelimitedSize(request.ByteSizeLong());
    if (absl::Status fits = connection_->CheckSize(request, bytes); !fits.ok()) return fits;
    if (absl::Status ready = Wait(write_, options); !ready.ok()) return ready;
    if (!write_.ok()) return absl::UnavailableError("the stream has ended; Receive tells why");
    ++in_flight_;
    stream_->Write(Serialise(tag, request, bytes, std::move(owner)), write_.Begin());
    return absl::OkStatus();
  }

  absl::StatusOr<Reply> Receive(const CallOptions& options) {
    if (absl::Status failure = Failure(); !failure.ok()) return failure;
    stream_->Read(&received_, read_.Begin());
    if (absl::Status ready = Wait(read_, options); !ready.ok()) return ready;
    if (!read_.ok()) {
      stream_->Finish(&end_, read_.Begin());
      if (absl::Status ready = Wait(read_, options); !ready.ok()) return ready;
      return Fail(end_.ok() ? absl::UnavailableError("the server has ended the stream")
                            : StatusFromCode(end_.error_code(), end_.error_message()));
    }
    v1::DecodeStreamResponse reply;
    if (!grpc::SerializationTraits<v1::DecodeStreamResponse>::Deserialize(&received_, &reply)
             .ok()) {
      return Fail(absl::InternalError("the reply is not a valid " + reply.GetTypeName()));
    }
    --in_flight_;
    if (reply.code() != 0) return Reply{reply.tag(), StatusFromCode(reply.code(), reply.message())};
    return Reply{reply.tag(), std::move(*reply.mutable_response())};
  }

  absl::StatusOr<v1::DecodeResponse> Decode(const v1::DecodeRequest& request, Owner owner,
                                            const CallOptions& options) {
    if (absl::Status failure = Failure(); !failure.ok()) return failure;
    if (in_flight_ != 0) {
      return absl::FailedPreconditionError(absl::StrCat("the stream has ", in_flight_.load(),
                                                        " requests in flight, but Decode needs 0"));
    }
    // If the stream has ended, Receive tells why.
    absl::Status sent = Send(0, request, std::move(owner), options);
    if (!sent.ok() && !absl::IsUnavailable(sent)) return sent;
    absl::StatusOr<Reply> reply = Receive(options);
    if (!reply.ok()) return reply.status();
    return std::move(reply->response);
  }

 private:
  // Returns the stream's failure, if it has one by then.
  absl::Status Wait(Poller::Operation& operation, const CallOptions& options) {
    const std::stop_callback cancel(options.stop, [this] { Fail(StoppedError()).IgnoreError(); });
    if (absl::Status failure = Failure(); !failure.ok()) return failure;
    const std::chrono::milliseconds timeout = connection_->Timeout(options);
    const auto deadline = Poller::Clock::now() + timeout;
    if (poller_.Wait(operation, deadline, connection_->spin_time, options.stop)) return Failure();
    if (options.stop.stop_requested()) return Fail(StoppedError());
    return Fail(absl::DeadlineExceededError(
        absl::StrCat("the stream made no progress in ", timeout.count(), " ms")));
  }

  // Ends the stream, and returns its first failure.
  absl::Status Fail(const absl::Status& status) {
    {
      const std::lock_guard lock(mutex_);
      failure_.Update(status);
    }
    context_.TryCancel();
    return Failure();
  }

  absl::Status Failure() {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  const std::shared_ptr<const Client::Connection> connection_;
  Poller& poller_ = Poller::Get();
  const std::string path_ = MethodPath("DecodeStream");
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  std::atomic<int64_t> in_flight_ = 0;

  Poller::Operation write_;  // The sender's.
  Poller::Operation read_;   // The receiver's, as are the next two.
  grpc::ByteBuffer received_;
  grpc::Status end_;

  std::mutex mutex_;
  absl::Status failure_;  // Guarded by mutex_.
};

DecodeStream Client::OpenStream() const {
  return DecodeStream(std::make_shared<DecodeStream::Call>(connection_));
}

DecodeStream& DecodeStream::operator=(DecodeStream&& other) noexcept {
  Call::Close(std::exchange(call_, std::move(other.call_)));
  return *this;
}

DecodeStream::~DecodeStream() { Call::Close(call_); }

absl::Status DecodeStream::Send(uint64_t tag, const v1::DecodeRequest& request,
                                const CallOptions& options) {
  return call_->Send(tag, request, nullptr, options);
}

absl::Status DecodeStream::Send(uint64_t tag,
                                const std::shared_ptr<const v1::DecodeRequest>& request,
                                const CallOptions& options) {
  return call_->Send(tag, *request, request, options);
}

absl::StatusOr<DecodeStream::Reply> DecodeStream::Receive(const CallOptions& options) {
  return call_->Receive(options);
}

absl::StatusOr<v1::DecodeResponse> DecodeStream::Decode(const v1::DecodeRequest& request,
                                                        const CallOptions& options) {
  return call_->Decode(request, nullptr, options);
}

absl::StatusOr<v1::DecodeResponse> DecodeStream::Decode(
    const std::shared_ptr<const v1::DecodeRequest>& request, const CallOptions& options) {
  return call_->Decode(*request, request, options);
}

}  // namespace mla
