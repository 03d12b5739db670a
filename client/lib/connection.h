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

#include "access.h"
#include "call_limit.h"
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
                   std::unique_ptr<ClientToken> token, const ClientOptions& options);

  // Takes note of the server's features and lease, which a restart may have changed.
  void Learn(const v1::GetInfoResponse& info);
  bool Supports(v1::Feature feature) const;
  std::chrono::microseconds renewal_interval() const { return renewal_interval_; }

  absl::Status Call(const std::string& path, const Message& request, Keeper keeper,
                    Message& response, const CallOptions& options);

  template <typename Response>
  absl::StatusOr<Response> Call(const std::string& method, const Message& request,
                                const CallOptions& options, Keeper keeper = nullptr) {
    Response response;
    MLA_RETURN_IF_ERROR(Call(MethodPath(method), request, std::move(keeper), response, options));
    return response;
  }

  // A call that carries tensors, which the limit on calls in flight may refuse.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Transfer(const std::string& method, const Request& request,
                                    const CallOptions& options, Keeper keeper = nullptr) {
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
  // For a server that an older one has replaced since the last GetInfo.
  static absl::Status CheckOutputType(v1::DType asked, const v1::DecodeResponse& response);

  std::chrono::milliseconds Timeout(const CallOptions& options) const;
  grpc::ClientContext* WithToken(grpc::ClientContext& context) const;

  const std::string target;
  const std::unique_ptr<ClientToken> token;  // Null without one.
  const std::chrono::milliseconds connect_timeout;
  const std::chrono::milliseconds call_timeout;
  const std::chrono::microseconds spin_time;
  Dialer dialer;
  v1::Limits limits;  // Set by Connect, before any other thread has the connection.

 private:
  struct UnaryCall;

  static std::vector<std::string> SequenceIds(const v1::DecodeRequest& request);
  static std::vector<std::string> SequenceIds(const auto& request) {
    return {request.sequence_id()};
  }

  void Start(UnaryCall& call, const std::string& path, const grpc::ByteBuffer& request,
             std::chrono::milliseconds timeout) const;
  absl::StatusOr<Ticket> TakeTicket(std::chrono::milliseconds timeout);
  // The server never sees a call that we refuse, and its caller must not lose a lease by that.
  void RenewRefused(const std::vector<std::string>& ids);
  // Sends a call, and does not wait for its reply.
  void Post(const std::string& method, const Message& request) const;

  std::atomic<uint64_t> feature_bits_ = 0;
  std::atomic<std::chrono::microseconds> renewal_interval_{};

  Mutex mutex_;
  CallLimit limit_ ABSL_GUARDED_BY(mutex_);
  // What RenewRefused has renewed since `renewed_since_`.
  std::unordered_set<std::string> renewed_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point renewed_since_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
