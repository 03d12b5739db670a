// What a Client and its copies share. For the library's own files only.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "access.h"
#include "mla/client.h"
#include "slice_writer.h"

namespace mla {

inline std::string MethodPath(const std::string& name) { return "/mla.v1.DecodeService/" + name; }

// gRPC and Abseil number their codes alike.
inline absl::Status StatusFromCode(uint32_t code, const std::string& message) {
  return {static_cast<absl::StatusCode>(code), message};
}

struct Client::Connection {
  // Reads the files, and sends nothing.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& target,
                                                          const ClientOptions& options);

  grpc::ClientContext* WithToken(grpc::ClientContext& context) const {
    if (token) context.AddMetadata("authorization", "Bearer " + token->Get());
    return &context;
  }

  absl::Status Call(const std::string& path, const google::protobuf::Message& request, Owner owner,
                    google::protobuf::Message& response, const CallOptions& options) const;

  template <typename Response>
  absl::StatusOr<Response> Call(const std::string& method, const google::protobuf::Message& request,
                                const CallOptions& options, Owner owner = nullptr) const {
    Response response;
    absl::Status status = Call(MethodPath(method), request, std::move(owner), response, options);
    if (!status.ok()) return status;
    return response;
  }

  absl::Status CheckSize(const google::protobuf::Message& request, size_t bytes) const {
    if (limits.max_message_bytes() == 0 || bytes <= limits.max_message_bytes()) {
      return absl::OkStatus();
    }
    return absl::ResourceExhaustedError(absl::StrCat(
        request.GetTypeName(), " has ", bytes, " bytes, above the server's max_message_bytes of ",
        limits.max_message_bytes()));
  }

  // A server from before sparse attention would skip the fields, and attend over every row.
  absl::Status CheckSupported(const v1::DecodeRequest& request) const {
    if (limits.max_listed_rows() > 0 || !request.has_listed_rows()) return absl::OkStatus();
    return absl::InvalidArgumentError("listed_rows is set, but the server's max_listed_rows is 0");
  }

  std::chrono::milliseconds Timeout(const CallOptions& options) const {
    // Longer ones, such as milliseconds::max(), would overflow the clock.
    return std::clamp<std::chrono::milliseconds>(options.timeout.value_or(call_timeout), {},
                                                 std::chrono::years(100));
  }

  std::string target;
  std::shared_ptr<grpc::Channel> channel;
  std::chrono::milliseconds call_timeout;
  std::chrono::microseconds spin_time;
  std::unique_ptr<ClientToken> token;  // Null without one.
  v1::Limits limits;
};

}  // namespace mla
