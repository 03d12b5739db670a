// What a Client and its copies share.
#pragma once

#include <grpcpp/client_context.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "access.h"
#include "call_limit.h"
#include "completions.h"
#include "dialer.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "mla/client.h"
#include "slice_writer.h"

namespace mla {

inline std::string MethodPath(const std::string& name) { return "/mla.v1.DecodeService/" + name; }

// Any thread may call.
class ClientConnection {
 public:
  using Clock = std::chrono::steady_clock;
  using Message = google::protobuf::Message;
  using Ticket = std::optional<CallLimit::Ticket>;  // Empty for a call that is not counted.

  // Reads the files, and sends nothing.
  static absl::StatusOr<std::shared_ptr<ClientConnection>> Open(const std::string& target,
                                                                const ClientOptions& options);
  static ClientConnection& Of(const Client& client) { return *client.connection_; }

  ClientConnection(const std::string& target, std::shared_ptr<grpc::ChannelCredentials> credentials,
                   std::shared_ptr<ClientToken> token, const ClientOptions& options,
                   size_t lane = 0);

  // Another connection to the same server, for a lane above 0. It sends nothing, and never spins.
  Client OpenLane(size_t lane) const;

  // Takes note of the server's features, lease and page size, which a restart may have changed.
  void Learn(const v1::GetInfoResponse& info);
  void LearnFrom(const ClientConnection& other);
  bool Supports(v1::Feature feature) const;
  // Fails without the feature, saying `why` it is needed.
  absl::Status Require(v1::Feature feature, absl::string_view why) const;
  std::chrono::microseconds renewal_interval() const { return renewal_interval_; }
  uint32_t page_tokens() const { return page_tokens_; }
  uint64_t direct_stream_key() const { return direct_stream_key_; }  // 0 if it has none.

  absl::Status Call(const std::string& path, const Message& request, Keeper keeper,
                    Message& response, const CallOptions& options);

  template <typename Response>
  absl::StatusOr<Response> Call(const std::string& method, const Message& request,
                                const CallOptions& options, Keeper keeper = nullptr) {
    Response response;
    MLA_RETURN_IF_ERROR(Call(MethodPath(method), request, std::move(keeper), response, options));
    return response;
  }

  // A call that the server has only with `feature`.
  template <typename Response, typename Request>
  absl::StatusOr<Response> CallWith(v1::Feature feature, const char* method, const Request& request,
                                    const CallOptions& options) {
    MLA_RETURN_IF_ERROR(Require(feature, absl::StrCat("the call is ", method)));
    constexpr bool kHasTensors = requires(Response response) { response.times(); };
    if constexpr (kHasTensors) return Transfer<Response>(method, request, options);
    return Call<Response>(method, request, options);
  }

  // A call that carries tensors, which the limit on calls in flight may refuse.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Transfer(const std::string& method, const Request& request,
                                    const CallOptions& options, Keeper keeper = nullptr) {
    MLA_RETURN_IF_ERROR(CheckRowWidth(request.row_width()));
    if (HasIndexKeys(request))
      MLA_RETURN_IF_ERROR(Require(v1::FEATURE_INDEXER, "the call has index keys"));
    MLA_ASSIGN_OR_RETURN(const Ticket ticket, Admit(request, Timeout(options)));
    absl::StatusOr<Response> response = Call<Response>(method, request, options, std::move(keeper));
    Finish(ticket, response.status());
    return response;
  }

  template <typename Request>
  absl::StatusOr<Ticket> Admit(const Request& request, std::chrono::milliseconds timeout) {
    absl::StatusOr<Ticket> ticket = TakeTicket(timeout);
    if (absl::IsResourceExhausted(ticket.status()) && renewal_interval().count() > 0) {
      RenewRefused(SequenceIds(request));
    }
    return ticket;
  }
  void Finish(const Ticket& ticket, const absl::Status& outcome);

  absl::Status CheckSize(const Message& request, size_t bytes) const;
  // An older server would skip the fields that it lacks, and give another result.
  absl::Status CheckSupported(const v1::DecodeRequest& request) const;
  absl::Status CheckSupported(bool has_tree, bool has_reader) const;
  absl::Status CheckRowWidth(uint32_t row_width) const;
  // For a server that an older one has replaced since the last GetInfo.
  static absl::Status CheckOutputType(v1::DType asked, const v1::DecodeResponse& response);

  std::chrono::milliseconds Timeout(const CallOptions& options) const;
  grpc::ClientContext* WithToken(grpc::ClientContext& context) const;

  const std::string target;
  const std::shared_ptr<ClientToken> token;  // Null without one.
  const std::chrono::milliseconds connect_timeout;
  const std::chrono::milliseconds call_timeout;
  const std::chrono::microseconds spin_time;
  Completions& completions;
  Dialer dialer;
  v1::Limits limits;  // Set by Connect, before any other thread has the connection.

 private:
  struct UnaryCall;

  static std::vector<std::string> SequenceIds(const auto& request) {
    std::vector<std::string> ids;
    if constexpr (requires { request.items(); }) {
      for (const auto& item : request.items()) ids.push_back(item.sequence_id());
    } else {
      ids.push_back(request.sequence_id());
    }
    return ids;
  }

  static bool HasIndexKeys(const auto& request) {
    if constexpr (requires { request.index_keys(); }) {
      return request.has_index_keys();
    } else if constexpr (requires { request.return_index_keys(); }) {
      return request.return_index_keys();
    } else {
      return request.has_new_index_keys();
    }
  }

  void Start(UnaryCall& call, const std::string& path, const grpc::ByteBuffer& request,
             std::chrono::milliseconds timeout) const;
  absl::StatusOr<Ticket> TakeTicket(std::chrono::milliseconds timeout);
  // The server never sees a call that we refuse, and its caller must not lose a lease by that.
  void RenewRefused(const std::vector<std::string>& ids);
  // Sends a call, and does not wait for its reply.
  void Post(const std::string& method, const Message& request) const;

  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  const ClientOptions options_;
  std::atomic<uint64_t> feature_bits_ = 0;
  std::atomic<std::chrono::microseconds> renewal_interval_{};
  std::atomic<uint32_t> page_tokens_ = 0;
  std::atomic<uint64_t> direct_stream_key_ = 0;

  Mutex mutex_;
  CallLimit limit_ ABSL_GUARDED_BY(mutex_);
  // What RenewRefused has renewed since `renewed_since_`.
  std::unordered_set<std::string> renewed_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point renewed_since_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
