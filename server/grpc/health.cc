#include "server/grpc/health.h"

#include "grpc/health/v1/health.pb.h"

namespace mla {

enum class Question { kUnknown, kServing, kAccepting };

namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

constexpr size_t kMaxWatches = 1024;

Question QuestionOf(grpc::ByteBuffer& request) {
  const absl::Cleanup clear = [&] { request.Clear(); };
  grpc::Slice whole;
  HealthCheckRequest parsed;
  if (!InflateIfCompressed(request, kMaxHealthRequestBytes).ok() ||
      request.Length() > kMaxHealthRequestBytes || !request.DumpToSingleSlice(&whole).ok() ||
      !parsed.ParseFromArray(whole.begin(), static_cast<int>(whole.size()))) {
    return Question::kUnknown;
  }
  const std::string& service = parsed.service();
  if (service == "accepting") return Question::kAccepting;
  const bool ours =
      service.empty() || service == "serving" || service == RawService::descriptor().full_name();
  return ours ? Question::kServing : Question::kUnknown;
}

}  // namespace

// A Check is, on the wire, a Watch that finishes after its first answer. Owns itself.
class HealthService::Call {
 public:
  static void Expect(HealthService& service, HealthMethod method) {
    auto* call = new Call(service, method);
    grpc::ServerCompletionQueue* queue = service.queue_;
    call->context_.AsyncNotifyWhenDone(&call->on_end_);
    service.RequestAsyncServerStreaming(method, &call->context_, &call->request_, &call->writer_,
                                        queue, queue, &call->on_arrival_);
  }

  // Sends what its caller has not heard yet.
  void Update(HealthService& service) ABSL_EXCLUSIVE_LOCKS_REQUIRED(service.mutex_) {
    const Engine& engine = service.parts_.engine;
    const bool yes =
        engine.serving().ok() && (question_ != Question::kAccepting || !engine.stats().draining);
    auto health = yes ? HealthCheckResponse::SERVING : HealthCheckResponse::NOT_SERVING;
    if (question_ == Question::kUnknown) health = HealthCheckResponse::SERVICE_UNKNOWN;
    if (busy_ || ended_ || health == sent_ || ((method_ == kCheck || refused_) && sent_)) {
      return;
    }
    busy_ = true;
    sent_ = health;
    HealthCheckResponse message;
    message.set_status(health);
    const grpc::Slice slice(message.SerializeAsString());
    const grpc::ByteBuffer response(&slice, 1);
    if (refused_) {
      Fail(Reason::kOverloaded, absl::ResourceExhaustedError(absl::StrCat(
                                    "the server has its most health watches, ", kMaxWatches)));
    } else if (method_ == kWatch) {
      writer_.Write(response, &on_sent_);
    } else if (question_ != Question::kUnknown) {
      writer_.WriteAndFinish(response, {}, grpc::Status::OK, &on_sent_);
    } else {
      Fail(Reason::kInvalidRequest, absl::NotFoundError("the service is unknown"));
    }
  }

 private:
  Call(HealthService& service, HealthMethod method)
      : counted_(service.call_count_), service_(service), method_(method) {}

  void Fail(Reason reason, const absl::Status& error) {
    writer_.Finish(ToGrpc(WithReason(reason, error), service_.parts_.info.instance_id()),
                   &on_sent_);
  }

  void OnArrival(bool ok) {
    if (!ok) {  // The server is shutting down. A call that never began has no end.
      delete this;
      return;
    }
    Expect(service_, method_);
    const Question question = QuestionOf(request_);
    service_.mutex_.Lock();
    question_ = question;
    refused_ = method_ == kWatch && service_.calls_.size() >= kMaxWatches;
    service_.calls_.insert(this);
    busy_ = false;
    AdvanceAndUnlock();
  }

  void OnSent() {
    service_.mutex_.Lock();
    busy_ = false;
    AdvanceAndUnlock();
  }

  void OnEnd() {
    service_.mutex_.Lock();
    ended_ = true;
    AdvanceAndUnlock();
  }

  void AdvanceAndUnlock() ABSL_UNLOCK_FUNCTION(service_.mutex_) {
    Update(service_);
    const bool over = ended_ && !busy_;
    if (over) service_.calls_.erase(this);
    service_.mutex_.Unlock();
    if (over) delete this;
  }

  const Counted counted_;  // First, so that it is destroyed last.
  HealthService& service_;
  const HealthMethod method_;
  grpc::ServerContext context_;
  grpc::ServerAsyncWriter<grpc::ByteBuffer> writer_{&context_};
  grpc::ByteBuffer request_;
  Question question_ = Question::kUnknown;
  bool refused_ = false;
  std::optional<HealthCheckResponse::ServingStatus> sent_;
  bool busy_ = true;  // Its arrival or a write has still to come out of the completion queue.
  bool ended_ = false;

  Completion on_arrival_ = [this](bool ok) { OnArrival(ok); };
  Completion on_sent_ = [this](bool) { OnSent(); };
  Completion on_end_ = [this](bool) { OnEnd(); };
};

HealthService::HealthService(const ServiceParts& parts, std::atomic<int64_t>& calls)
    : parts_(parts), call_count_(calls) {
  using grpc::internal::RpcServiceMethod;
  for (const char* name : {"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"}) {
    AddMethod(new RpcServiceMethod(name, RpcServiceMethod::SERVER_STREAMING, nullptr));
  }
  for (const HealthMethod method : {kCheck, kWatch}) MarkMethodAsync(method);
}

void HealthService::Start(grpc::ServerCompletionQueue* queue) {
  queue_ = queue;
  for (const HealthMethod method : {kCheck, kWatch}) Call::Expect(*this, method);
}

void HealthService::Refresh() {
  const MutexLock lock(mutex_);
  for (Call* call : calls_) call->Update(*this);
}

}  // namespace mla
