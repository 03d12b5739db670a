// One request and its reply, on a unary call or a stream. For the files that use gRPC only.
#pragma once

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <memory>
#include <new>
#include <optional>
#include <type_traits>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "kernels/base/status_macros.h"
#include "mla/v1/decode.grpc.pb.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"
#include "server/grpc/completion_loop.h"
#include "server/grpc/inflate.h"
#include "server/grpc/rich_status.h"
#include "server/grpc/rpc_server.h"
#include "server/grpc/send_watch.h"
#include "server/grpc/server_queue.h"
#include "server/grpc/wire.h"
#include "server/log.h"
#include "server/service/convert.h"

namespace mla {

// Hands over each request as bytes. Left to itself, gRPC would copy the tensors, and answer a
// request that does not parse with INTERNAL without our ever hearing of it.
class RawService final : public v1::DecodeService::Service {
 public:
  static const google::protobuf::ServiceDescriptor& descriptor() {
    return *v1::DecodeRequest::descriptor()->file()->FindServiceByName("DecodeService");
  }

  using Service::MarkMethodRaw;
  using Service::RequestAsyncBidiStreaming;
  using Service::RequestAsyncUnary;
};

// Counts itself while it lives.
class Counted {
 public:
  explicit Counted(std::atomic<int64_t>& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  std::atomic<int64_t>& count_;
};

// What all calls share.
struct CallEnvironment {
  grpc::Status ToGrpc(const absl::Status& status) const {
    return mla::ToGrpc(status, parts.info.instance_id());
  }

  ServiceParts parts;
  RawService service;
  std::optional<ServerQueue> queue;
  std::optional<CompletionLoop> loop;
  // Requests that were given to the engine and whose answers are not yet sent.
  std::atomic<int64_t> owed_replies = 0;
  // Calls that exist, whether or not they have arrived. None starts work on the completion queue
  // once this is 0.
  std::atomic<int64_t> calls = 0;
  std::atomic<int64_t> streams = 0;
  std::atomic<int64_t> inflate_bytes = kMaxMessageBytes;  // As in CallBounds.
  SendWatch sends;
  std::function<void()> refresh_health;
};

struct Method {
  // `context` is null on a direct stream.
  void Record(const absl::Status& status, const grpc::ServerContext* context,
              Clock::duration duration = {}, std::optional<Clock::duration> queue_wait = {}) const {
    metrics.Record(status.code(), duration, queue_wait);
    if (status.ok() || !IsLogged(LogLevel::kDebug)) return;
    Log(LogLevel::kDebug, "refused a call",
        {{"method", name},
         {"status", absl::StatusCodeToString(status.code())},
         {"error", std::string(status.message())},
         {"peer", context != nullptr ? context->peer() : "a direct stream"}});
  }

  int index;  // In the service.
  std::string name;
  MethodMetrics metrics;
};

inline absl::Status Authenticate(const grpc::ServerContext& context, const Tokens* tokens) {
  if (tokens == nullptr) return absl::OkStatus();
  const auto denied = [](const char* why) {
    return WithReason(Reason::kAccessDenied, absl::UnauthenticatedError(why));
  };
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) {
    return denied("the server needs a token: send authorization: Bearer TOKEN");
  }
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view value(found->second.data(), found->second.size());
  if (absl::StartsWithIgnoreCase(value, kScheme) && tokens->Accepts(value.substr(kScheme.size()))) {
    return absl::OkStatus();
  }
  return denied("the bearer token is wrong");
}

// gRPC receives all of a message before it applies a limit of its own, and its error has no reason.
// So the limit is applied here, in gRPC's words, which released clients look for.
inline absl::Status CheckMessageSize(const grpc::ByteBuffer& message) {
  if (message.Length() <= kMaxMessageBytes) return absl::OkStatus();
  return WithReason(
      Reason::kMessageTooLarge,
      absl::ResourceExhaustedError(absl::StrCat("Received message larger than max (",
                                                message.Length(), " vs. ", kMaxMessageBytes, ")")));
}

inline TimePoint DeadlineOf(const grpc::ServerContext& context) {
  const auto deadline = context.deadline();
  if (deadline == decltype(deadline)::max()) return TimePoint::max();
  // Clamped so that the sum cannot overflow.
  const Clock::duration left = deadline - std::chrono::system_clock::now();
  return Clock::now() + std::min<Clock::duration>(left, std::chrono::years(1));
}

// A request that may be this large goes through CompletionLoop::RunSlowly. Parsing it is slow, and
// takes memory that the queue has not counted yet.
inline constexpr size_t kHugeRequestBytes = 16 << 20;

// Parse, then Prepare, then Submit; and Finish after the engine's answer or the first error.
template <typename RequestMessage, typename ResponseMessage>
class Exchange {
 public:
  // Otherwise Prepare makes the whole answer, and there is nothing to Submit.
  static constexpr bool kQueued = !std::is_same_v<RequestMessage, v1::GetInfoRequest> &&
                                  !std::is_same_v<RequestMessage, v1::RenewLeasesRequest> &&
                                  !std::is_same_v<RequestMessage, v1::SaveCacheRequest>;

  // `loop` is the one whose threads call Parse and Prepare.
  Exchange(CallEnvironment& environment, const Method& method, CompletionLoop& loop)
      : environment_(environment),
        method_(method),
        loop_(loop),
        tensors_(std::in_place, environment.parts.buffers, environment.parts.regions) {}

  // `message` is the request, or holds it. It must stay as it is until Finish.
  absl::Status Parse(grpc::ByteBuffer& serialised, google::protobuf::Message& message) {
    arrival_ = Clock::now();
    return UnlessOutOfMemory([&] {
      const absl::Cleanup clear = [&] { serialised.Clear(); };
      if (work_.cancelled) {
        return WithReason(Reason::kAbandoned,
                          absl::CancelledError("cancelled before it was parsed"));
      }
      MLA_RETURN_IF_ERROR(InflateIfCompressed(serialised, environment_.inflate_bytes));
      request_bytes_ = static_cast<int64_t>(serialised.Length());
      if (request_bytes_ >= kSlowBytes) loop_.ExpectDelay();
      ShareTheMoving(request_bytes_);
      return ParseRequest(serialised, message, *tensors_);
    });
  }

  absl::Status Prepare(const RequestMessage& request) {
    const ServiceParts& parts = environment_.parts;
    if constexpr (std::is_same_v<RequestMessage, v1::GetInfoRequest>) {
      response_ = parts.info;
      const CacheStats stats = parts.engine.stats();
      response_.set_free_pages(stats.free_pages);
      response_.set_cached_pages(stats.tiers.cached_pages);
      response_.set_held_host_pages(stats.tiers.host_held_pages);
      response_.set_sequences(stats.sequences);
      response_.set_draining(stats.draining);
      return parts.engine.serving();
    } else if constexpr (std::is_same_v<RequestMessage, v1::RenewLeasesRequest>) {
      MLA_RETURN_IF_ERROR(Validate(request, {parts.layout, *tensors_}).status());
      parts.engine.Renew(NamedSequences(request));
      return parts.engine.serving();
    } else if constexpr (std::is_same_v<RequestMessage, v1::SaveCacheRequest>) {
      MLA_RETURN_IF_ERROR(parts.engine.serving());
      return AnswerSave(request, parts.saver, parts.layout.page_bytes(), response_);
    } else {
      absl::Status prepared = UnlessOutOfMemory([&]() -> absl::Status {
        const Conversion conversion = {parts.layout, *tensors_};
        MLA_ASSIGN_OR_RETURN(const int64_t more_bytes, Validate(request, conversion));
        // Beyond this, what is not a tensor was unknown and has been dropped.
        const int64_t fields = std::min(request_bytes_ - tensors_->inline_bytes(), kMaxFieldBytes);
        const int64_t bytes = request_bytes_ + more_bytes + kOverheadBytes + kParsedGrowth * fields;
        may_wait_ = HasReaders(request);
        MLA_ASSIGN_OR_RETURN(reservation_, may_wait_ ? parts.queue.ReserveForReader(bytes)
                                                     : parts.queue.Reserve(bytes));
        work_.bytes = request_bytes_ + more_bytes + tensors_->shared_bytes();
        if (more_bytes >= kSlowBytes) loop_.ExpectDelay();
        work_.operation = ToOperation(request, conversion, response_);
        if constexpr (kHasTimes) return_times_ = request.return_times();
        return absl::OkStatus();
      });
      if (!prepared.ok()) parts.engine.Renew(NamedSequences(request));  // Its caller is alive.
      return prepared;
    }
  }

  // `on_done` is as in Request.
  void Submit(TimePoint deadline, std::function<void(absl::Status)> on_done) {
    work_.deadline = deadline;
    work_.on_done = std::move(on_done);
    owed_.emplace(environment_.owed_replies);
    environment_.parts.engine.Submit(work_, Clock::now());
  }

  void Cancel() { work_.cancelled = true; }  // Any thread may call.

  // Records the outcome, and returns the response if that is OK.
  WireReply Finish(const absl::Status& status, const grpc::ServerContext* context) {
    WireReply reply = status.ok() ? Serialise() : WireReply();
    tensors_.reset();
    method_.Record(status, context, Clock::now() - arrival_, work_.queue_wait);
    return reply;
  }

  // Whether it may wait for another caller's write, once it has been prepared.
  bool may_wait() const { return may_wait_; }
  size_t request_bytes() const { return request_bytes_; }
  // What the queue's budget holds for it, from Prepare until Refund or its destruction.
  int64_t charged_bytes() const { return reservation_ ? reservation_.get_deleter().bytes : 0; }
  // For one that has been refused.
  void Drop() {
    tensors_.reset();
    Refund();
  }
  void Refund() { reservation_.reset(); }

 private:
  // gRPC's and our own state for a call, charged to the queue beside its tensors. An estimate.
  static constexpr int64_t kOverheadBytes = 16 << 10;
  // The most that a byte of the other fields takes once it is parsed: an empty unknown string.
  static constexpr int64_t kParsedGrowth = 32;
  // Copying this much holds up other calls for longer than a few steps do.
  static constexpr int64_t kSlowBytes = 2 << 20;
  static constexpr int64_t kLargeBytes = 256 << 10;
  static constexpr bool kHasTimes = requires(ResponseMessage response) { response.times(); };

  template <typename Work>
  absl::Status UnlessOutOfMemory(Work work) {
    try {
      return work();
    } catch (const std::bad_alloc&) {
      environment_.parts.engine.RenewAll();
      return WithReason(Reason::kOverloaded,
                        absl::ResourceExhaustedError("the server has no memory for this call"));
    }
  }

  // Large messages of several calls, such as one decode's pieces, are more than a thread can move.
  // A lone call is sooner done on one, whose core has its bytes.
  void ShareTheMoving(int64_t bytes) {
    if (bytes >= kLargeBytes && environment_.owed_replies > (owed_ ? 1 : 0)) loop_.ExpectDelays();
  }

  WireReply Serialise() {
    ShareTheMoving(std::ssize(tensors_->reply_data().bytes));
    WireReply reply(tensors_->reply_data());
    const auto add_tensor = [&](int field_number, v1::Tensor* released) {
      const std::unique_ptr<v1::Tensor> tensor(released);
      if (!tensors_->reply_data().bytes.empty()) reply.Enclose(v1::Tensor::kDataFieldNumber);
      reply.AddFields(*tensor);
      reply.Enclose(field_number);
    };
    if constexpr (std::is_same_v<ResponseMessage, v1::DecodeResponse>) {
      add_tensor(ResponseMessage::kOutputFieldNumber, response_.release_output());
    } else if constexpr (requires { response_.rows(); }) {
      add_tensor(ResponseMessage::kRowsFieldNumber, response_.release_rows());
    }
    if constexpr (kHasTimes) {
      if (return_times_) DescribeTimes(work_, Clock::now() - arrival_, *response_.mutable_times());
    }
    reply.AddFields(response_);
    return reply;
  }

  std::optional<Counted> owed_;
  CallEnvironment& environment_;
  const Method& method_;
  CompletionLoop& loop_;
  TimePoint arrival_;
  std::optional<CallTensors> tensors_;
  ResponseMessage response_;
  QueueBudget::Reservation reservation_;
  Request work_;
  int64_t request_bytes_ = 0;
  bool may_wait_ = false;
  bool return_times_ = false;
};

}  // namespace mla
