// The life of one unary call on the completion queue. For rpc_server.cc only.
#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/grpcpp.h>

#include <atomic>
#include <memory>
#include <new>
#include <type_traits>

#include "kernels/status_macros.h"
#include "mla/v1/decode.grpc.pb.h"
#include "server/log.h"
#include "server/service/convert.h"
#include "server/service/rpc_server.h"

namespace mla {

// Hands over each request as bytes. Left to itself, gRPC would answer one that does not parse with
// INTERNAL, and we would never hear of it.
class RawService final : public v1::DecodeService::Service {
 public:
  static const google::protobuf::ServiceDescriptor& descriptor() {
    return *v1::DecodeRequest::descriptor()->file()->FindServiceByName("DecodeService");
  }

  using Service::MarkMethodRaw;
  using Service::RequestAsyncUnary;
};

// What all calls share.
struct CallEnvironment {
  ServiceParts parts;
  v1::GetInfoResponse info;
  RawService service;
  std::unique_ptr<grpc::ServerCompletionQueue> completions;
  // Calls that were given to the engine and whose answers are not yet sent.
  std::atomic<int64_t> owed_replies = 0;
  // Calls that exist, whether or not they have arrived. None starts work on the completion queue
  // once this is 0.
  std::atomic<int64_t> calls = 0;
};

struct Method {
  int index;  // In the service.
  std::string name;
  MethodMetrics metrics;
};

// What the completion queue's tags point to.
using Completion = std::function<void(bool ok)>;

// Owns itself, from the moment that it is offered to gRPC until both its reply and its end have
// come out of the completion queue.
template <typename RequestMessage, typename ResponseMessage>
class UnaryCall {
 public:
  // Makes room for one more call of `method` to arrive.
  static void Expect(CallEnvironment& environment, Method& method) {
    auto* call = new UnaryCall(environment, method);
    grpc::ServerCompletionQueue* completions = environment.completions.get();
    call->context_.AsyncNotifyWhenDone(&call->on_end_);
    environment.service.RequestAsyncUnary(method.index, &call->context_, &call->serialised_,
                                          &call->responder_, completions, completions,
                                          &call->on_arrival_);
  }

 private:
  // gRPC's and our own state for a call, charged to the queue beside its tensors. An estimate.
  static constexpr int64_t kOverheadBytes = 16 << 10;

  struct Counted {
    explicit Counted(std::atomic<int64_t>& count) : count(count) { ++count; }
    ~Counted() { --count; }
    std::atomic<int64_t>& count;
  };

  UnaryCall(CallEnvironment& environment, Method& method)
      : counted_(environment.calls), environment_(environment), method_(method) {}

  void OnArrival(bool ok) {
    if (!ok) {  // The server is shutting down. A call that never began has no end.
      delete this;
      return;
    }
    arrival_ = Clock::now();
    Expect(environment_, method_);
    absl::Status status;
    try {
      status = Prepare();
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("the server has no memory for this call");
    }
    if (!status.ok() || std::is_same_v<RequestMessage, v1::GetInfoRequest>) return Reply(status);

    work_.on_done = [this](absl::Status answer) {
      answer_ = std::move(answer);
      reservation_.reset();
      // Serialising and sending are slow, so they are handed back to the queue's threads.
      alarm_.Set(environment_.completions.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &on_answer_);
    };
    owed_.emplace(environment_.owed_replies);
    environment_.parts.engine.Submit(work_, Clock::now());
  }

  absl::Status Parse() {
    if constexpr (std::is_same_v<RequestMessage, v1::DecodeRequest>) {
      grpc::ProtoBufferReader reader(&serialised_);
      if (reader.status().ok()) MLA_RETURN_IF_ERROR(CheckItemCount(reader));
    }
    if (grpc::SerializationTraits<RequestMessage>::Deserialize(&serialised_, &request_).ok()) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError("the request is not a valid " + request_.GetTypeName() +
                                      ": it is cut short, corrupt, or has an id that is not UTF-8");
  }

  absl::Status Prepare() {
    const ServiceParts& parts = environment_.parts;
    const int64_t request_bytes = serialised_.Length();
    MLA_RETURN_IF_ERROR(Parse());
    if constexpr (std::is_same_v<RequestMessage, v1::GetInfoRequest>) {
      response_ = environment_.info;
      response_.set_free_pages(parts.engine.stats().free_pages);
      return parts.engine.serving();
    } else {
      MLA_ASSIGN_OR_RETURN(const int64_t reply_bytes, Validate(request_, parts.layout));
      work_.bytes = request_bytes + reply_bytes;
      MLA_ASSIGN_OR_RETURN(reservation_, parts.queue.Reserve(work_.bytes + kOverheadBytes));
      work_.operation = ToOperation(request_, parts.layout, response_);
      if (const auto deadline = context_.deadline(); deadline != decltype(deadline)::max()) {
        // Clamped so that the sum cannot overflow.
        const Clock::duration left = deadline - std::chrono::system_clock::now();
        work_.deadline = Clock::now() + std::min<Clock::duration>(left, std::chrono::years(1));
      }
      return absl::OkStatus();
    }
  }

  void Reply(absl::Status status) {
    serialised_.Clear();
    RequestMessage().Swap(&request_);
    grpc::ByteBuffer reply;
    if (bool owned = false;
        status.ok() &&
        !grpc::SerializationTraits<ResponseMessage>::Serialize(response_, &reply, &owned).ok()) {
      status = absl::InternalError("the reply could not be serialised");
    }
    ResponseMessage().Swap(&response_);
    reservation_.reset();

    method_.metrics.Record(status.code(), Clock::now() - arrival_, work_.queue_wait);
    if (status.ok()) return responder_.Finish(reply, grpc::Status::OK, &on_sent_);
    const std::string message(status.message());
    if (IsLogged(LogLevel::kDebug)) {
      Log(LogLevel::kDebug, "refused a call",
          {{"method", method_.name},
           {"status", absl::StatusCodeToString(status.code())},
           {"error", message},
           {"peer", context_.peer()}});
    }
    // The two libraries number their codes alike.
    responder_.FinishWithError({static_cast<grpc::StatusCode>(status.code()), message}, &on_sent_);
  }

  void OnEnd() {
    if (context_.IsCancelled()) work_.cancelled = true;
    Release();
  }

  void Release() {
    if (--events_left_ == 0) delete this;
  }

  const Counted counted_;  // First, so that it is destroyed last.
  std::optional<Counted> owed_;
  CallEnvironment& environment_;
  Method& method_;
  grpc::ServerContext context_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> responder_{&context_};
  grpc::ByteBuffer serialised_;
  grpc::Alarm alarm_;
  TimePoint arrival_;
  RequestMessage request_;
  ResponseMessage response_;
  QueueBudget::Reservation reservation_;
  Request work_;
  absl::Status answer_;
  std::atomic<int> events_left_ = 2;  // on_sent_ and on_end_, in either order.

  Completion on_arrival_ = [this](bool ok) { OnArrival(ok); };
  Completion on_answer_ = [this](bool) { Reply(std::move(answer_)); };
  Completion on_sent_ = [this](bool) { Release(); };
  Completion on_end_ = [this](bool) { OnEnd(); };
};

}  // namespace mla
