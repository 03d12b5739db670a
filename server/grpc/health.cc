#include "server/grpc/health.h"

#include <google/protobuf/unknown_field_set.h>

namespace mla {

enum class Question { kUnknown, kServing, kAccepting };

namespace {

constexpr size_t kMaxWatches = 1024;

// The service is field 1 of a HealthCheckRequest.
Question QuestionOf(grpc::ByteBuffer& request) {
  const absl::Cleanup clear = [&] { request.Clear(); };
  using google::protobuf::UnknownField;
  grpc::Slice whole;
  google::protobuf::UnknownFieldSet fields;
  if (!InflateIfCompressed(request, kMaxHealthRequestBytes).ok() ||
      request.Length() > kMaxHealthRequestBytes || !request.DumpToSingleSlice(&whole).ok() ||
      !fields.ParseFromArray(whole.begin(), static_cast<int>(whole.size()))) {
    return Question::kUnknown;
  }
  std::string service;
  for (int i = 0; i < fields.field_count(); ++i) {
    const UnknownField& field = fields.field(i);
    if (field.number() == 1 && field.type() == UnknownField::TYPE_LENGTH_DELIMITED) {
      service = field.length_delimited();
    }
  }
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

  // Sends what its caller has not heard yet. The service's mutex is held.
  void Update() {
    const Engine& engine = service_.parts_.engine;
    const bool yes =
        engine.serving().ok() && (question_ != Question::kAccepting || !engine.stats().draining);
    Health health = yes ? Health::kServing : Health::kNotServing;
    if (question_ == Question::kUnknown) health = Health::kServiceUnknown;
    if (busy_ || ended_ || health == sent_ ||
        ((method_ == kCheck || refused_) && sent_ != Health::kUnsent)) {
      return;
    }
    busy_ = true;
    sent_ = health;
    const grpc::Slice slice(std::string{'\x08', static_cast<char>(health)});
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
  // HealthCheckResponse.ServingStatus, which is that message's field 1.
  enum class Health : char { kUnsent = 0, kServing = 1, kNotServing = 2, kServiceUnknown = 3 };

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
    Change([&] {
      question_ = QuestionOf(request_);
      refused_ = method_ == kWatch && service_.calls_.size() >= kMaxWatches;
      service_.calls_.insert(this);
      busy_ = false;
    });
  }

  template <typename Changer>
  void Change(Changer change) {
    std::unique_lock lock(service_.mutex_);
    change();
    Update();
    if (busy_ || !ended_) return;
    service_.calls_.erase(this);
    lock.unlock();
    delete this;
  }

  const Counted counted_;  // First, so that it is destroyed last.
  HealthService& service_;
  const HealthMethod method_;
  grpc::ServerContext context_;
  grpc::ServerAsyncWriter<grpc::ByteBuffer> writer_{&context_};
  grpc::ByteBuffer request_;
  Question question_ = Question::kUnknown;
  bool refused_ = false;
  Health sent_ = Health::kUnsent;
  bool busy_ = true;  // Its arrival or a write has still to come out of the completion queue.
  bool ended_ = false;

  Completion on_arrival_ = [this](bool ok) { OnArrival(ok); };
  Completion on_sent_ = [this](bool) { Change([&] { busy_ = false; }); };
  Completion on_end_ = [this](bool) { Change([&] { ended_ = true; }); };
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
  const std::lock_guard lock(mutex_);
  for (Call* call : calls_) call->Update();
}

}  // namespace mla
