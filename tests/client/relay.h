// Stands between a client and the real server, and can misbehave.
#pragma once

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "client/lib/reasons.h"
#include "mla/client.h"
#include "mla/rpc/status.pb.h"
#include "mla/v1/decode.grpc.pb.h"

namespace mla {

class Relay final : public v1::DecodeService::Service {
 public:
  // Sends a call on to the server, at any time and any number of times.
  using Delivery = std::function<absl::Status()>;
  // Gives the status that the caller gets.
  using Fault = std::function<absl::Status(const Delivery&)>;

  explicit Relay(const Client& upstream, const std::string& listen = "127.0.0.1:0")
      : upstream_(upstream) {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort(listen, grpc::InsecureServerCredentials(), &port)
                  .SetMaxReceiveMessageSize(-1)
                  .RegisterService(this)
                  .BuildAndStart();
    address_ = listen.starts_with("unix:") ? listen : "127.0.0.1:" + std::to_string(port);
  }

  const std::string& address() const { return address_; }

  // For one call of `method`, after `skipped` others. A stream's requests count as Decode, and a
  // call for many sequences as that for one.
  void Inject(const std::string& method, Fault fault, int skipped = 0) {
    const std::lock_guard lock(mutex_);
    faults_[{method, calls_[method] + skipped}] = std::move(fault);
  }
  int calls(const std::string& method) {
    const std::lock_guard lock(mutex_);
    return calls_[method];
  }

  // As a NAT does: the unary calls of every connection so far go unanswered. For TCP only.
  void ForgetConnections() {
    const std::lock_guard lock(mutex_);
    forgotten_peers_ = peers_;
  }

  // Each Client asks on its first connection, and on no other. For TCP only.
  bool HasAskedForInfo(const std::string& peer) {
    const std::lock_guard lock(mutex_);
    return informed_peers_.contains(peer);
  }

  static grpc::Status HoldUntilCancelled(const grpc::ServerContext& context) {
    while (!context.IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return grpc::Status::CANCELLED;
  }

  // It then has no features, gives no reasons, and drops the fields that came later.
  std::atomic<bool> imitates_first_release = false;

  // Set these before the first call.
  std::function<void(v1::GetInfoResponse&)> on_info = [](auto&) {};
  std::function<void(v1::Limits&)> on_limits = [](auto&) {};
  // Sees the real answer, and gives the call's status.
  std::function<grpc::Status(grpc::ServerContext&, v1::DecodeResponse&)> on_decode =
      [](auto&, auto&) { return grpc::Status::OK; };

 private:
  using Context = grpc::ServerContext;

  v1::ErrorReason ReasonToSend(const absl::Status& status) const {
    return imitates_first_release ? v1::ERROR_REASON_UNSPECIFIED : ErrorReasonOf(status);
  }

  grpc::Status ToGrpc(const absl::Status& status) const {
    rpc::Status details;
    if (const v1::ErrorReason reason = ReasonToSend(status)) {
      rpc::ErrorInfo info;
      info.set_domain("mla-serve");
      info.set_reason(v1::ErrorReason_Name(reason).substr(std::strlen("ERROR_REASON_")));
      rpc::Detail& detail = *details.add_details();
      detail.set_type_url("type.googleapis.com/google.rpc.ErrorInfo");
      detail.set_value(info.SerializeAsString());
    }
    return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message()),
            details.SerializeAsString()};
  }

  // The request or reply as the server that is imitated would have it.
  template <typename Message>
  Message Known(Message message) const {
    if (!imitates_first_release) return message;
    if constexpr (requires { message.owner(); }) message.clear_owner();
    if constexpr (requires { message.parent_owner(); }) message.clear_parent_owner();
    if constexpr (requires { message.features(); }) message.clear_features();
    if constexpr (requires { message.layer_lengths(); }) message.clear_layer_lengths();
    if constexpr (requires { message.page_keys(); }) message.clear_page_keys();
    if constexpr (requires { message.index_layers(); }) message.clear_index_layers();
    if constexpr (requires { message.output_dtype(); }) {
      message.clear_output_dtype();
      message.clear_sinks();
      for (v1::DecodeItem& item : *message.mutable_items()) {
        item.clear_owner();
        item.clear_parents();
      }
    }
    return message;
  }

  grpc::Status Pass(const Context* context, const std::string& method, const Delivery& delivery) {
    std::unique_lock lock(mutex_);
    peers_.insert(context->peer());
    if (method == "GetInfo") informed_peers_.insert(context->peer());
    const bool forgotten = forgotten_peers_.contains(context->peer());
    const auto fault = faults_.extract({method, calls_[method]++});
    lock.unlock();
    if (forgotten) return HoldUntilCancelled(*context);
    return ToGrpc(fault ? fault.mapped()(delivery) : delivery());
  }
  template <typename Response, typename Call>
  grpc::Status Pass(const Context* context, const std::string& method, Response* response,
                    const Call& call) {
    const auto reply = std::make_shared<absl::StatusOr<Response>>();
    grpc::Status status =
        Pass(context, method, [call, reply] { return (*reply = call()).status(); });
    if (status.ok()) *response = Known(reply->value());
    return status;
  }

  // For the calls that the first release lacks.
  template <typename Request, typename Response, typename Result>
  grpc::Status PassNew(const Context* context, const std::string& method, const Request* request,
                       Response* response,
                       Result (Client::*call)(const Request&, const CallOptions&) const) {
    if (imitates_first_release) return {grpc::UNIMPLEMENTED, ""};
    const auto deliver = [this, call, r = *request] { return (upstream_.*call)(r, {}); };
    if constexpr (std::is_same_v<Result, absl::Status>) {
      return Pass(context, method, deliver);
    } else {
      return Pass(context, method, response, deliver);
    }
  }

  grpc::Status GetInfo(Context* context, const v1::GetInfoRequest*,
                       v1::GetInfoResponse* response) override {
    grpc::Status status =
        Pass(context, "GetInfo", response, [this] { return upstream_.GetInfo(); });
    on_info(*response);
    on_limits(*response->mutable_limits());
    return status;
  }
  grpc::Status CreateSequence(Context* context, const v1::CreateSequenceRequest* request,
                              v1::CreateSequenceResponse* response) override {
    return Pass(context, "Create", response,
                [this, r = Known(*request)] { return upstream_.CreateFromPages(r); });
  }
  grpc::Status ForkSequence(Context* context, const v1::ForkSequenceRequest* request,
                            v1::ForkSequenceResponse*) override {
    return Pass(context, "Fork", [this, r = Known(*request)] { return upstream_.ForkSequence(r); });
  }
  grpc::Status TruncateSequence(Context* context, const v1::TruncateSequenceRequest* request,
                                v1::TruncateSequenceResponse*) override {
    return Pass(context, "Truncate",
                [this, r = Known(*request)] { return upstream_.TruncateSequence(r); });
  }
  grpc::Status ReleaseSequence(Context* context, const v1::ReleaseSequenceRequest* request,
                               v1::ReleaseSequenceResponse*) override {
    return Pass(context, "Release",
                [this, r = Known(*request)] { return upstream_.ReleaseSequence(r); });
  }
  grpc::Status ReservePages(Context* context, const v1::ReservePagesRequest* request,
                            v1::ReservePagesResponse*) override {
    return Pass(context, "Reserve",
                [this, r = Known(*request)] { return upstream_.ReservePages(r); });
  }
  grpc::Status GetSequence(Context* context, const v1::GetSequenceRequest* request,
                           v1::GetSequenceResponse* response) override {
    return Pass(context, "Get", response,
                [this, r = *request] { return upstream_.GetSequence(r.sequence_id()); });
  }
  grpc::Status AttachSequence(Context* context, const v1::AttachSequenceRequest* request,
                              v1::AttachSequenceResponse* response) override {
    return Pass(context, "Attach", response,
                [this, r = *request] { return upstream_.AttachSequence(r); });
  }
  grpc::Status ListSequences(Context* context, const v1::ListSequencesRequest* request,
                             v1::ListSequencesResponse* response) override {
    return Pass(context, "List", response,
                [this, r = *request] { return upstream_.ListSequences(r); });
  }
  grpc::Status WriteKv(Context* context, const v1::WriteKvRequest* request,
                       v1::WriteKvResponse* response) override {
    return Pass(context, "Write", response,
                [this, r = Known(*request)] { return upstream_.WriteKv(r); });
  }
  grpc::Status ReadKv(Context* context, const v1::ReadKvRequest* request,
                      v1::ReadKvResponse* response) override {
    return Pass(context, "Read", response,
                [this, r = Known(*request)] { return upstream_.ReadKv(r); });
  }
  grpc::Status CreateSequences(Context* context, const v1::CreateSequencesRequest* request,
                               v1::CreateSequencesResponse* response) override {
    return PassNew<v1::CreateSequencesRequest>(context, "Create", request, response,
                                               &Client::CreateFromPages);
  }
  grpc::Status PublishPages(Context* context, const v1::PublishPagesRequest* request,
                            v1::PublishPagesResponse* response) override {
    return PassNew(context, "Publish", request, response, &Client::PublishPages);
  }
  grpc::Status FetchSequences(Context* context, const v1::FetchSequencesRequest* request,
                              v1::FetchSequencesResponse* response) override {
    return PassNew(context, "Fetch", request, response, &Client::FetchSequences);
  }
  grpc::Status ResumeSequences(Context* context, const v1::ResumeSequencesRequest* request,
                               v1::ResumeSequencesResponse* response) override {
    return PassNew(context, "Resume", request, response, &Client::ResumeSequences);
  }
  grpc::Status ForkSequences(Context* context, const v1::ForkSequencesRequest* request,
                             v1::ForkSequencesResponse* response) override {
    return PassNew(context, "Fork", request, response, &Client::ForkSequences);
  }
  grpc::Status TruncateSequences(Context* context, const v1::TruncateSequencesRequest* request,
                                 v1::TruncateSequencesResponse* response) override {
    return PassNew(context, "Truncate", request, response, &Client::TruncateSequences);
  }
  grpc::Status ReleaseSequences(Context* context, const v1::ReleaseSequencesRequest* request,
                                v1::ReleaseSequencesResponse* response) override {
    return PassNew(context, "Release", request, response, &Client::ReleaseSequences);
  }
  grpc::Status WriteKvBatch(Context* context, const v1::WriteKvBatchRequest* request,
                            v1::WriteKvBatchResponse* response) override {
    return PassNew(context, "Write", request, response, &Client::WriteKvBatch);
  }
  grpc::Status ReadKvBatch(Context* context, const v1::ReadKvBatchRequest* request,
                           v1::ReadKvBatchResponse* response) override {
    return PassNew(context, "Read", request, response, &Client::ReadKvBatch);
  }
  grpc::Status KeepPaths(Context* context, const v1::KeepPathsRequest* request,
                         v1::KeepPathsResponse* response) override {
    return PassNew(context, "Keep", request, response, &Client::KeepPaths);
  }
  grpc::Status RenewLeases(Context* context, const v1::RenewLeasesRequest* request,
                           v1::RenewLeasesResponse*) override {
    const std::vector ids(request->sequence_ids().begin(), request->sequence_ids().end());
    return Pass(context, "Renew", [this, ids] { return upstream_.RenewLeases(ids); });
  }
  grpc::Status Decode(Context* context, const v1::DecodeRequest* request,
                      v1::DecodeResponse* response) override {
    const grpc::Status status = Pass(context, "Decode", response,
                                     [this, r = Known(*request)] { return upstream_.Decode(r); });
    return status.ok() ? on_decode(*context, *response) : status;
  }
  // UNAVAILABLE ends the stream, as a lost connection does.
  grpc::Status DecodeStream(Context* context,
                            grpc::ServerReaderWriter<v1::DecodeStreamResponse,
                                                     v1::DecodeStreamRequest>* stream) override {
    for (v1::DecodeStreamRequest message; stream->Read(&message);) {
      v1::DecodeStreamResponse reply;
      grpc::Status status = Decode(context, &message.request(), reply.mutable_response());
      if (status.error_code() == grpc::UNAVAILABLE) return status;
      reply.set_tag(message.tag());
      reply.set_code(status.error_code());
      reply.set_message(status.error_message());
      reply.set_reason(ReasonToSend(MakeStatus(status)));
      stream->Write(reply);
    }
    return grpc::Status::OK;
  }

  Client upstream_;
  std::string address_;
  std::mutex mutex_;  // Guards the next five.
  std::set<std::string> peers_;
  std::set<std::string> informed_peers_;
  std::set<std::string> forgotten_peers_;
  std::map<std::string, int> calls_;
  std::map<std::pair<std::string, int>, Fault> faults_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace mla
