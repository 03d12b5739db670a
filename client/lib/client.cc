#include "mla/client.h"

#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/security/credentials.h>
#include <sched.h>

#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "connection.h"
#include "kernels/base/status_macros.h"
#include "poller.h"
#include "proto/transport.h"

namespace mla {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are copied without swapping");

// All that gRPC uses until `finish` is done, which can be after its caller has given up.
struct UnaryCall {
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
  Poller::Operation finish;
  grpc::ByteBuffer reply;
  grpc::Status status;
};

// Polling costs a core, which a small machine cannot spare.
std::chrono::microseconds DefaultSpinTime() {
  cpu_set_t cores;
  const bool few = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) < 4;
  return std::chrono::microseconds(few ? 0 : 5000);
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const std::string& target,
                                                           const std::optional<TlsOptions>& tls) {
  MLA_ASSIGN_OR_RETURN(const auto credentials, ClientCredentials(tls));
  grpc::ChannelArguments arguments;
  if (tls && !tls->server_name.empty()) arguments.SetSslTargetNameOverride(tls->server_name);
  // The server's own limit bounds the replies; gRPC's default of 4 MiB is far below it.
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Otherwise an http_proxy variable meant for downloads would capture even loopback calls.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default a server that comes back may go unnoticed for two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2'000);
  TuneTransport(arguments);
  return grpc::CreateCustomChannel(target, credentials, arguments);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Client::Connection>> Client::Connection::Open(
    const std::string& target, const ClientOptions& options) {
  if (target.empty()) {
    return absl::InvalidArgumentError("target is empty, expected HOST:PORT or unix:PATH");
  }
  auto connection = std::make_shared<Connection>();
  if (!options.token_file.empty()) {
    MLA_ASSIGN_OR_RETURN(connection->token, ClientToken::Open(options.token_file));
  }
  connection->target = target;
  MLA_ASSIGN_OR_RETURN(connection->channel, OpenChannel(target, options.tls));
  connection->spin_time = options.spin_time.value_or(DefaultSpinTime());
  connection->call_timeout = options.call_timeout;
  return connection;
}

absl::Status Client::Connection::Call(const std::string& path,
                                      const google::protobuf::Message& request, Owner owner,
                                      google::protobuf::Message& response,
                                      const CallOptions& options) const {
  const size_t bytes = request.ByteSizeLong();
  if (absl::Status fits = CheckSize(request, bytes); !fits.ok()) return fits;
  if (options.stop.stop_requested()) return absl::CancelledError("the call was stopped");
  SliceWriter slices(bytes, std::move(owner));
  {
    google::protobuf::io::CodedOutputStream output(&slices);
    output.EnableAliasing(true);
    request.SerializeWithCachedSizes(&output);
  }

  const auto call = std::make_shared<UnaryCall>();
  grpc::ClientContext& context = call->context;
  const std::chrono::milliseconds timeout = Timeout(options);
  context.set_deadline(std::chrono::system_clock::now() + timeout);
  const std::stop_callback cancel(options.stop, [&context] { context.TryCancel(); });
  const auto unanswered = [&](const char* why) {
    if (options.stop.stop_requested()) return absl::CancelledError(why);
    const bool late = std::chrono::system_clock::now() >= context.deadline();
    return late ? absl::DeadlineExceededError(why) : absl::UnavailableError(why);
  };
  Poller& poller = Poller::Get();
  call->reader = grpc::GenericStub(channel).PrepareUnaryCall(WithToken(context), path,
                                                             slices.ToBuffer(), poller.queue());
  call->reader->StartCall();
  call->reader->Finish(&call->reply, &call->status, call->finish.Begin());
  const auto give_up = Poller::Clock::now() + timeout + Poller::kEndingTime;
  if (!poller.Wait(call->finish, give_up, spin_time, options.stop)) {
    context.TryCancel();
    poller.Abandon(call->finish, call);
    return unanswered("the call ended before the server had answered");
  }
  const grpc::Status& status = call->status;
  grpc::ByteBuffer& reply = call->reply;
  if (!status.ok()) return StatusFromCode(status.error_code(), status.error_message());
  // gRPC can keep the status of a call that it ends just as the reply comes.
  if (!reply.Valid()) return unanswered("the call took effect, but its reply was lost");
  if (grpc::SerializationTraits<google::protobuf::Message>::Deserialize(&reply, &response).ok()) {
    return absl::OkStatus();
  }
  return absl::InternalError("the reply is not a valid " + response.GetTypeName());
}

Client::Client(std::shared_ptr<const Connection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(const std::string& target, const ClientOptions& options) {
  MLA_ASSIGN_OR_RETURN(const auto connection, Connection::Open(target, options));
  Client client(connection);
  const auto info = client.GetInfo({.timeout = options.connect_timeout});
  if (!info.ok()) return ExplainFirstFailure(info.status(), target, options);
  connection->limits = info->limits();
  return client;
}

absl::StatusOr<bool> Client::CheckHealthAt(const std::string& target, const std::string& service,
                                           const ClientOptions& options) {
  ClientOptions anonymous = options;
  anonymous.token_file.clear();
  MLA_ASSIGN_OR_RETURN(const auto connection, Connection::Open(target, anonymous));
  absl::StatusOr<bool> serving =
      Client(connection).CheckHealth(service, {.timeout = options.connect_timeout});
  if (serving.ok() || absl::IsNotFound(serving.status())) return serving;
  return ExplainFirstFailure(serving.status(), target, anonymous);
}

const v1::Limits& Client::limits() const { return connection_->limits; }

absl::StatusOr<v1::GetInfoResponse> Client::GetInfo(const CallOptions& options) const {
  return connection_->Call<v1::GetInfoResponse>("GetInfo", v1::GetInfoRequest(), options);
}

absl::StatusOr<bool> Client::CheckHealth(const std::string& service,
                                         const CallOptions& options) const {
  // On the wire these are grpc.health.v1's messages, which a caller may also link in.
  google::protobuf::StringValue request;
  google::protobuf::Int32Value response;
  constexpr int kServing = 1;
  request.set_value(service);
  MLA_RETURN_IF_ERROR(
      connection_->Call("/grpc.health.v1.Health/Check", request, nullptr, response, options));
  return response.value() == kServing;
}

absl::StatusOr<uint32_t> Client::Drain(const CallOptions& options) const {
  MLA_ASSIGN_OR_RETURN(const auto response,
                       connection_->Call<v1::DrainResponse>("Drain", v1::DrainRequest(), options));
  return response.sequences();
}

absl::StatusOr<uint32_t> Client::Resume(const CallOptions& options) const {
  v1::DrainRequest request;
  request.set_resume(true);
  MLA_ASSIGN_OR_RETURN(const auto response,
                       connection_->Call<v1::DrainResponse>("Drain", request, options));
  return response.sequences();
}

absl::Status Client::CreateSequence(const std::string& sequence_id,
                                    const CallOptions& options) const {
  v1::CreateSequenceRequest request;
  request.set_sequence_id(sequence_id);
  return connection_->Call<v1::CreateSequenceResponse>("CreateSequence", request, options).status();
}

absl::StatusOr<v1::GetSequenceResponse> Client::GetSequence(const std::string& sequence_id,
                                                            const CallOptions& options) const {
  v1::GetSequenceRequest request;
  request.set_sequence_id(sequence_id);
  return connection_->Call<v1::GetSequenceResponse>("GetSequence", request, options);
}

absl::Status Client::ForkSequence(const std::string& parent_id, const std::string& sequence_id,
                                  std::optional<uint32_t> length,
                                  const CallOptions& options) const {
  v1::ForkSequenceRequest request;
  request.set_parent_id(parent_id);
  request.set_sequence_id(sequence_id);
  if (length) request.set_length(*length);
  return connection_->Call<v1::ForkSequenceResponse>("ForkSequence", request, options).status();
}

absl::Status Client::TruncateSequence(const std::string& sequence_id, uint32_t length,
                                      uint64_t revision, const CallOptions& options) const {
  v1::TruncateSequenceRequest request;
  request.set_sequence_id(sequence_id);
  request.set_length(length);
  request.set_revision(revision);
  return connection_->Call<v1::TruncateSequenceResponse>("TruncateSequence", request, options)
      .status();
}

absl::Status Client::ReleaseSequence(const std::string& sequence_id,
                                     const CallOptions& options) const {
  v1::ReleaseSequenceRequest request;
  request.set_sequence_id(sequence_id);
  return connection_->Call<v1::ReleaseSequenceResponse>("ReleaseSequence", request, options)
      .status();
}

absl::Status Client::ReservePages(const std::string& sequence_id, uint32_t tokens,
                                  const CallOptions& options) const {
  v1::ReservePagesRequest request;
  request.set_sequence_id(sequence_id);
  request.set_tokens(tokens);
  return connection_->Call<v1::ReservePagesResponse>("ReservePages", request, options).status();
}

absl::StatusOr<v1::ListSequencesResponse> Client::ListSequences(
    const v1::ListSequencesRequest& request, const CallOptions& options) const {
  return connection_->Call<v1::ListSequencesResponse>("ListSequences", request, options);
}

absl::StatusOr<v1::WriteKvResponse> Client::WriteKv(const v1::WriteKvRequest& request,
                                                    const CallOptions& options) const {
  return connection_->Call<v1::WriteKvResponse>("WriteKv", request, options);
}

absl::StatusOr<v1::ReadKvResponse> Client::ReadKv(const v1::ReadKvRequest& request,
                                                  const CallOptions& options) const {
  return connection_->Call<v1::ReadKvResponse>("ReadKv", request, options);
}

absl::StatusOr<v1::DecodeResponse> Client::Decode(const v1::DecodeRequest& request,
                                                  const CallOptions& options) const {
  MLA_RETURN_IF_ERROR(connection_->CheckSupported(request));
  return connection_->Call<v1::DecodeResponse>("Decode", request, options);
}

absl::StatusOr<v1::WriteKvResponse> Client::WriteKv(
    const std::shared_ptr<const v1::WriteKvRequest>& request, const CallOptions& options) const {
  return connection_->Call<v1::WriteKvResponse>("WriteKv", *request, options, request);
}

absl::StatusOr<v1::DecodeResponse> Client::Decode(
    const std::shared_ptr<const v1::DecodeRequest>& request, const CallOptions& options) const {
  MLA_RETURN_IF_ERROR(connection_->CheckSupported(*request));
  return connection_->Call<v1::DecodeResponse>("Decode", *request, options, request);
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
  if (tensor.has_shared_data()) {
    return absl::InvalidArgumentError("the data is in shared memory: read it from its buffer");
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
