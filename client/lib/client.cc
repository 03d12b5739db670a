#include "mla/client.h"

#include <google/protobuf/wrappers.pb.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "connection.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are copied without swapping");

absl::StatusOr<v1::DecodeResponse> DecodeOn(ClientConnection& connection,
                                            const v1::DecodeRequest& request, Keeper keeper,
                                            const CallOptions& options) {
  MLA_RETURN_IF_ERROR(connection.CheckSupported(request));
  MLA_ASSIGN_OR_RETURN(auto response, connection.Transfer<v1::DecodeResponse>(
                                          "Decode", request, options, std::move(keeper)));
  MLA_RETURN_IF_ERROR(ClientConnection::CheckOutputType(request.output_dtype(), response));
  return response;
}

absl::Status CheckHoldsValues(const v1::Tensor& tensor, size_t value_bytes) {
  if (tensor.has_shared_data()) {
    return absl::InvalidArgumentError("the data is in shared memory: read it from its buffer");
  }
  if (tensor.data().size() % value_bytes == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("data has ", tensor.data().size(),
                                                 " bytes, expected a multiple of ", value_bytes));
}

}  // namespace

Client::Client(std::shared_ptr<ClientConnection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(const std::string& target, const ClientOptions& options) {
  MLA_ASSIGN_OR_RETURN(const auto connection, ClientConnection::Open(target, options));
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
  MLA_ASSIGN_OR_RETURN(const auto connection, ClientConnection::Open(target, anonymous));
  absl::StatusOr<bool> serving =
      Client(connection).CheckHealth(service, {.timeout = options.connect_timeout});
  if (serving.ok() || absl::IsNotFound(serving.status())) return serving;
  return ExplainFirstFailure(serving.status(), target, anonymous);
}

const v1::Limits& Client::limits() const { return connection_->limits; }

bool Client::Supports(v1::Feature feature) const { return connection_->Supports(feature); }

std::chrono::microseconds Client::renewal_interval() const {
  return connection_->renewal_interval();
}

absl::StatusOr<v1::GetInfoResponse> Client::GetInfo(const CallOptions& options) const {
  auto info = connection_->Call<v1::GetInfoResponse>("GetInfo", v1::GetInfoRequest(), options);
  if (info.ok()) connection_->Learn(*info);
  return info;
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
  return CreateSequence(request, options);
}

absl::Status Client::CreateSequence(const v1::CreateSequenceRequest& request,
                                    const CallOptions& options) const {
  return CreateFromPages(request, options).status();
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
  return ForkSequence(request, options);
}

absl::Status Client::ForkSequence(const v1::ForkSequenceRequest& request,
                                  const CallOptions& options) const {
  return connection_->Call<v1::ForkSequenceResponse>("ForkSequence", request, options).status();
}

absl::Status Client::TruncateSequence(const std::string& sequence_id, uint32_t length,
                                      uint64_t revision, const CallOptions& options) const {
  v1::TruncateSequenceRequest request;
  request.set_sequence_id(sequence_id);
  request.set_length(length);
  request.set_revision(revision);
  return TruncateSequence(request, options);
}

absl::Status Client::TruncateSequence(const v1::TruncateSequenceRequest& request,
                                      const CallOptions& options) const {
  if (!request.layer_lengths().empty()) {
    MLA_RETURN_IF_ERROR(connection_->Require(v1::FEATURE_BATCH_CALLS, "layer_lengths is set"));
  }
  return connection_->Call<v1::TruncateSequenceResponse>("TruncateSequence", request, options)
      .status();
}

absl::Status Client::ReleaseSequence(const std::string& sequence_id,
                                     const CallOptions& options) const {
  v1::ReleaseSequenceRequest request;
  request.set_sequence_id(sequence_id);
  return ReleaseSequence(request, options);
}

absl::Status Client::ReleaseSequence(const v1::ReleaseSequenceRequest& request,
                                     const CallOptions& options) const {
  return connection_->Call<v1::ReleaseSequenceResponse>("ReleaseSequence", request, options)
      .status();
}

absl::Status Client::ReservePages(const std::string& sequence_id, uint32_t tokens,
                                  const CallOptions& options) const {
  v1::ReservePagesRequest request;
  request.set_sequence_id(sequence_id);
  request.set_tokens(tokens);
  return ReservePages(request, options);
}

absl::Status Client::ReservePages(const v1::ReservePagesRequest& request,
                                  const CallOptions& options) const {
  return connection_->Call<v1::ReservePagesResponse>("ReservePages", request, options).status();
}

absl::StatusOr<v1::AttachSequenceResponse> Client::AttachSequence(
    const v1::AttachSequenceRequest& request, const CallOptions& options) const {
  return connection_->Call<v1::AttachSequenceResponse>("AttachSequence", request, options);
}

absl::Status Client::RenewLeases(std::span<const std::string> sequence_ids,
                                 const CallOptions& options) const {
  if (!Supports(v1::FEATURE_RENEW_LEASES)) {
    for (const std::string& id : sequence_ids) {
      absl::Status outcome = GetSequence(id, options).status();
      if (!outcome.ok() && !absl::IsNotFound(outcome)) return outcome;
    }
    return absl::OkStatus();
  }
  while (!sequence_ids.empty()) {
    const size_t count = std::clamp<size_t>(limits().max_items(), 1, sequence_ids.size());
    v1::RenewLeasesRequest request;
    for (const std::string& id : sequence_ids.first(count)) request.add_sequence_ids(id);
    MLA_RETURN_IF_ERROR(
        connection_->Call<v1::RenewLeasesResponse>("RenewLeases", request, options).status());
    sequence_ids = sequence_ids.subspan(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::ListSequencesResponse> Client::ListSequences(
    const v1::ListSequencesRequest& request, const CallOptions& options) const {
  return connection_->Call<v1::ListSequencesResponse>("ListSequences", request, options);
}

absl::StatusOr<v1::WriteKvResponse> Client::WriteKv(const v1::WriteKvRequest& request,
                                                    const CallOptions& options) const {
  return connection_->Transfer<v1::WriteKvResponse>("WriteKv", request, options);
}

absl::StatusOr<v1::ReadKvResponse> Client::ReadKv(const v1::ReadKvRequest& request,
                                                  const CallOptions& options) const {
  return connection_->Transfer<v1::ReadKvResponse>("ReadKv", request, options);
}

absl::StatusOr<v1::DecodeResponse> Client::Decode(const v1::DecodeRequest& request,
                                                  const CallOptions& options) const {
  return DecodeOn(*connection_, request, nullptr, options);
}

absl::StatusOr<v1::WriteKvResponse> Client::WriteKv(
    const std::shared_ptr<const v1::WriteKvRequest>& request, const CallOptions& options) const {
  return connection_->Transfer<v1::WriteKvResponse>("WriteKv", *request, options, request);
}

absl::StatusOr<v1::DecodeResponse> Client::Decode(
    const std::shared_ptr<const v1::DecodeRequest>& request, const CallOptions& options) const {
  return DecodeOn(*connection_, *request, request, options);
}

absl::Status Client::CreateSequences(const v1::CreateSequencesRequest& request,
                                     const CallOptions& options) const {
  return CreateFromPages(request, options).status();
}

absl::Status Client::ForkSequences(const v1::ForkSequencesRequest& request,
                                   const CallOptions& options) const {
  return connection_
      ->CallWith<v1::ForkSequencesResponse>(v1::FEATURE_BATCH_CALLS, "ForkSequences", request,
                                            options)
      .status();
}

absl::Status Client::TruncateSequences(const v1::TruncateSequencesRequest& request,
                                       const CallOptions& options) const {
  return connection_
      ->CallWith<v1::TruncateSequencesResponse>(v1::FEATURE_BATCH_CALLS, "TruncateSequences",
                                                request, options)
      .status();
}

absl::StatusOr<v1::ReleaseSequencesResponse> Client::ReleaseSequences(
    const v1::ReleaseSequencesRequest& request, const CallOptions& options) const {
  return connection_->CallWith<v1::ReleaseSequencesResponse>(v1::FEATURE_BATCH_CALLS,
                                                             "ReleaseSequences", request, options);
}

absl::StatusOr<v1::WriteKvBatchResponse> Client::WriteKvBatch(
    const v1::WriteKvBatchRequest& request, const CallOptions& options) const {
  return connection_->CallWith<v1::WriteKvBatchResponse>(v1::FEATURE_BATCH_CALLS, "WriteKvBatch",
                                                         request, options);
}

absl::StatusOr<v1::ReadKvBatchResponse> Client::ReadKvBatch(const v1::ReadKvBatchRequest& request,
                                                            const CallOptions& options) const {
  return connection_->CallWith<v1::ReadKvBatchResponse>(v1::FEATURE_BATCH_CALLS, "ReadKvBatch",
                                                        request, options);
}

absl::Status Client::KeepPaths(const v1::KeepPathsRequest& request,
                               const CallOptions& options) const {
  return connection_
      ->CallWith<v1::KeepPathsResponse>(v1::FEATURE_KEEP_PATHS, "KeepPaths", request, options)
      .status();
}

absl::StatusOr<v1::PublishPagesResponse> Client::PublishPages(
    const v1::PublishPagesRequest& request, const CallOptions& options) const {
  return connection_->CallWith<v1::PublishPagesResponse>(v1::FEATURE_PAGE_KEYS, "PublishPages",
                                                         request, options);
}

absl::StatusOr<v1::FindPagesResponse> Client::FindPages(const v1::FindPagesRequest& request,
                                                        const CallOptions& options) const {
  return connection_->CallWith<v1::FindPagesResponse>(v1::FEATURE_PAGE_KEYS, "FindPages", request,
                                                      options);
}

absl::StatusOr<v1::KeyPagesResponse> Client::KeyPages(const v1::KeyPagesRequest& request,
                                                      const CallOptions& options) const {
  return connection_->CallWith<v1::KeyPagesResponse>(v1::FEATURE_PAGE_KEYS, "KeyPages", request,
                                                     options);
}

absl::StatusOr<v1::CreateSequenceResponse> Client::CreateFromPages(
    const v1::CreateSequenceRequest& request, const CallOptions& options) const {
  return connection_->Call<v1::CreateSequenceResponse>("CreateSequence", request, options);
}

absl::StatusOr<v1::CreateSequencesResponse> Client::CreateFromPages(
    const v1::CreateSequencesRequest& request, const CallOptions& options) const {
  return connection_->CallWith<v1::CreateSequencesResponse>(v1::FEATURE_BATCH_CALLS,
                                                            "CreateSequences", request, options);
}

absl::Status Client::FetchSequences(const v1::FetchSequencesRequest& request,
                                    const CallOptions& options) const {
  return connection_
      ->CallWith<v1::FetchSequencesResponse>(v1::FEATURE_FETCH_SEQUENCES, "FetchSequences", request,
                                             options)
      .status();
}

absl::StatusOr<v1::SaveCacheResponse> Client::SaveCache(const v1::SaveCacheRequest& request,
                                                        const CallOptions& options) const {
  auto reply = connection_->Call<v1::SaveCacheResponse>("SaveCache", request, options);
  // A server that is too old for the call gives no words of its own.
  if (absl::IsUnimplemented(reply.status()) && reply.status().message().empty()) {
    MLA_RETURN_IF_ERROR(connection_->Require(v1::FEATURE_STORE, "SaveCache was called"));
  }
  return reply;
}

absl::StatusOr<v1::ResumeSequencesResponse> Client::ResumeSequences(
    const v1::ResumeSequencesRequest& request, const CallOptions& options) const {
  return connection_->Call<v1::ResumeSequencesResponse>("ResumeSequences", request, options);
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
  MLA_RETURN_IF_ERROR(CheckHoldsValues(tensor, width));
  const std::string& data = tensor.data();
  // A bf16 is the upper half of a float.
  std::vector<float> values(data.size() / width);
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(reinterpret_cast<char*>(&values[i]) + sizeof(float) - width, &data[i * width],
                width);
  }
  return values;
}

absl::StatusOr<std::vector<int32_t>> ToPositions(const v1::Tensor& tensor) {
  if (tensor.dtype() != v1::DTYPE_I32) {
    return absl::InvalidArgumentError(
        absl::StrCat("dtype is ", v1::DType_Name(tensor.dtype()), ", expected DTYPE_I32"));
  }
  MLA_RETURN_IF_ERROR(CheckHoldsValues(tensor, sizeof(int32_t)));
  std::vector<int32_t> positions(tensor.data().size() / sizeof(int32_t));
  tensor.data().copy(reinterpret_cast<char*>(positions.data()), tensor.data().size());
  return positions;
}

}  // namespace mla
