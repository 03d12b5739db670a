// The life of one unary call on the completion queue. For rpc_server.cc only.
#pragma once

#include "server/grpc/exchange.h"

namespace mla {

// Owns itself, from the moment that it is offered to gRPC until both its reply and its end have
// come out of the completion queue.
template <typename RequestMessage, typename ResponseMessage>
class UnaryCall {
 public:
  // Makes room for one more call of `method` to arrive.
  static void Expect(CallEnvironment& environment, const Method& method) {
    auto* call = new UnaryCall(environment, method);
    grpc::ServerCompletionQueue* queue = environment.queue->get();
    call->context_.AsyncNotifyWhenDone(&call->on_end_);
    environment.service.RequestAsyncUnary(method.index, &call->context_, &call->serialised_,
                                          &call->responder_, queue, queue, &call->on_arrival_);
  }

 private:
  // Up to this size, a request or a reply is not worth freeing or watching before the call ends.
  static constexpr size_t kSmallBytes = 64 << 10;

  UnaryCall(CallEnvironment& environment, const Method& method)
      : counted_(environment.calls),
        environment_(environment),
        method_(method),
        exchange_(environment, method, *environment.loop) {}

  void OnArrival(bool ok) {
    if (!ok) {  // The server is shutting down. A call that never began has no end.
      delete this;
      return;
    }
    Expect(environment_, method_);
    absl::Status status = Authenticate(context_, environment_.parts.tokens);
    status.Update(CheckMessageSize(serialised_));
    if (!status.ok()) {
      serialised_.Clear();
      method_.Record(status, &context_);
      return responder_.FinishWithError(environment_.ToGrpc(status), &on_sent_);
    }
    if (MayReach(serialised_, kHugeRequestBytes)) return environment_.loop->RunSlowly(on_turn_);
    Accept();
  }

  void Accept() {
    absl::Status status = exchange_.Parse(serialised_, *request_);
    if (status.ok()) status = exchange_.Prepare(*request_);
    if (!status.ok() || !exchange_.kQueued) return Reply(status);

    exchange_.Submit(DeadlineOf(context_), [this](absl::Status answer) {
      answer_ = std::move(answer);
      environment_.loop->Post(on_answer_);  // Sending is too slow for the engine's thread.
    });
  }

  void Reply(const absl::Status& status) {
    if (std::is_same_v<RequestMessage, v1::DrainRequest>) environment_.refresh_health();
    const grpc::ByteBuffer reply = exchange_.Finish(status, &context_).ToBuffer();
    if (exchange_.request_bytes() > kSmallBytes) request_.reset();
    if (reply.Length() > kSmallBytes) {
      sending_ = environment_.sends.Begin(context_);
    } else {
      exchange_.Refund();  // Now, so that the caller's next call cannot find this one in its way.
    }
    if (status.ok()) return responder_.Finish(reply, grpc::Status::OK, &on_sent_);
    responder_.FinishWithError(environment_.ToGrpc(status), &on_sent_);
  }

  void OnSent() {
    if (sending_) environment_.sends.End(*sending_);
    exchange_.Refund();
    Release();
  }

  void OnEnd() {
    if (context_.IsCancelled()) exchange_.Cancel();
    Release();
  }

  void Release() {
    if (--events_left_ == 0) delete this;
  }

  const Counted counted_;  // First, so that it is destroyed last.
  CallEnvironment& environment_;
  const Method& method_;
  grpc::ServerContext context_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> responder_{&context_};
  grpc::ByteBuffer serialised_;
  std::optional<RequestMessage> request_{std::in_place};
  Exchange<RequestMessage, ResponseMessage> exchange_;
  absl::Status answer_;
  std::optional<SendWatch::Handle> sending_;
  std::atomic<int> events_left_ = 2;  // on_sent_ and on_end_, in either order.

  Completion on_arrival_ = [this](bool ok) { OnArrival(ok); };
  Completion on_turn_ = [this](bool) { Accept(); };
  Completion on_answer_ = [this](bool) { Reply(answer_); };
  Completion on_sent_ = [this](bool) { OnSent(); };
  Completion on_end_ = [this](bool) { OnEnd(); };
};

}  // namespace mla
