#include "mla/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "mla/v1/decode.grpc.pb.h"

namespace mla {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are copied without swapping");

using Stub = v1::DecodeService::Stub;

// Longer timeouts, such as milliseconds::max(), would overflow the clock.
constexpr std::chrono::milliseconds kLongestTimeout = std::chrono::years(100);

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& target) {
  grpc::ChannelArguments arguments;
  // The server's own limit bounds the replies; gRPC's default of 4 MiB is far below it.
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Otherwise an http_proxy variable meant for downloads would capture even loopback calls.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default a server that comes back may go unnoticed for two minutes.
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2'000);
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

struct Client::Connection {
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, const CallOptions& options) const {
    const size_t bytes = request.ByteSizeLong();
    if (limits.max_message_bytes() > 0 && bytes > limits.max_message_bytes()) {
      return absl::ResourceExhaustedError(absl::StrCat(
          request.GetTypeName(), " has ", bytes, " bytes, above the server's max_message_bytes of ",
          limits.max_message_bytes()));
    }
    if (options.stop.stop_requested()) return absl::CancelledError("the call was stopped");

    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() +
                         std::min(options.timeout.value_or(call_timeout), kLongestTimeout));
    const std::stop_callback cancel(options.stop, [&context] { context.TryCancel(); });
    Response response;
    const grpc::Status status = (stub.get()->*method)(&context, request, &response);
    if (status.ok()) return response;
    // gRPC and Abseil number their codes alike.
    return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  }

  std::unique_ptr<Stub> stub;
  std::chrono::milliseconds call_timeout;
  v1::Limits limits;
};

Client::Client(std::shared_ptr<const Connection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(const std::string& target, const ClientOptions& options) {
  if (target.empty()) {
    return absl::InvalidArgumentError("target is empty, expected HOST:PORT or unix:PATH");
  }
  const auto connection = std::make_shared<Connection>();
  connection->stub = v1::DecodeService::NewStub(OpenChannel(target));
  connection->call_timeout = options.call_timeout;
  Client client(connection);
  const auto info = client.GetInfo({.timeout = options.connect_timeout});
  if (absl::IsDeadlineExceeded(info.status())) {
    return absl::UnavailableError(absl::StrCat("cannot reach a server at ", target,
                                               ": no answer in ", options.connect_timeout.count(),
                                               " ms"));
  }
  if (!info.ok()) {
    return absl::Status(info.status().code(), absl::StrCat("cannot reach a server at ", target,
                                                           ": ", info.status().message()));
  }
  connection->limits = info->limits();
  return client;
}

const v1::Limits& Client::limits() const { return connection_->limits; }

absl::StatusOr<v1::GetInfoResponse> Client::GetInfo(const CallOptions& options) const {
  return connection_->Call(&Stub::GetInfo, v1::GetInfoRequest(), options);
}

absl::Status Client::CreateSequence(const std::string& sequence_id,
                                    const CallOptions& options) const {
  v1::CreateSequenceRequest request;
  request.set_sequence_id(sequence_id);
  return connection_->Call(&Stub::CreateSequence, request, options).status();
}

absl::StatusOr<v1::GetSequenceResponse> Client::GetSequence(const std::string& sequence_id,
                                                            const CallOptions& options) const {
  v1::GetSequenceRequest request;
  request.set_sequence_id(sequence_id);
  return connection_->Call(&Stub::GetSequence, request, options);
}

absl::Status Client::ForkSequence(const std::string& parent_id, const std::string& sequence_id,
                                  std::optional<uint32_t> length,
                                  const CallOptions& options) const {
  v1::ForkSequenceRequest request;
  request.set_parent_id(parent_id);
  request.set_sequence_id(sequence_id);
  if (length) request.set_length(*length);
  return connection_->Call(&Stub::ForkSequence, request, options).status();
}

absl::Status Client::TruncateSequence(const std::string& sequence_id, uint32_t length,
                                      uint64_t revision, const CallOptions& options) const {
  v1::TruncateSequenceRequest request;
  request.set_sequence_id(sequence_id);
  request.set_length(length);
  request.set_revision(revision);
  return connection_->Call(&Stub::TruncateSequence, request, options).status();
}

absl::Status Client::ReleaseSequence(const std::string& sequence_id,
                                     const CallOptions& options) const {
  v1::ReleaseSequenceRequest request;
  request.set_sequence_id(sequence_id);
  return connection_->Call(&Stub::ReleaseSequence, request, options).status();
}

absl::StatusOr<v1::WriteKvResponse> Client::WriteKv(const v1::WriteKvRequest& request,
                                                    const CallOptions& options) const {
  return connection_->Call(&Stub::WriteKv, request, options);
}

absl::StatusOr<v1::ReadKvResponse> Client::ReadKv(const v1::ReadKvRequest& request,
                                                  const CallOptions& options) const {
  return connection_->Call(&Stub::ReadKv, request, options);
}

absl::StatusOr<v1::DecodeResponse> Client::Decode(const v1::DecodeRequest& request,
                                                  const CallOptions& options) const {
  return connection_->Call(&Stub::Decode, request, options);
}

v1::Tensor MakeTensor(std::span<const float> values) {
  v1::Tensor tensor;
  tensor.set_dtype(v1::DTYPE_F32);
  tensor.mutable_data()->assign(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  return tensor;
}

absl::StatusOr<std::vector<float>> ToFloats(const v1::Tensor& tensor) {
  if (tensor.dtype() != v1::DTYPE_BF16 && tensor.dtype() != v1::DTYPE_F32) {
    return absl::InvalidArgumentError(absl::StrCat("dtype is ", v1::DType_Name(tensor.dtype()),
                                                   ", expected DTYPE_BF16 or DTYPE_F32"));
  }
  const size_t width = tensor.dtype() == v1::DTYPE_BF16 ? 2 : 4;
  const std::string& data = tensor.data();
  if (data.size() % width != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("data has ", data.size(), " bytes, expected a multiple of ", width));
  }
  // A bf16 is the upper half of a float.
  std::vector<float> values(data.size() / width);
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(reinterpret_cast<char*>(&values[i]) + sizeof(float) - width, &data[i * width],
                width);
  }
  return values;
}

}  // namespace mla
