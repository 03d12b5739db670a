#include "carrier.h"

#include "connection.h"
#include "failures.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

bool IsSet(const TensorRef& tensor) { return !tensor.data.empty() || !tensor.scales.empty(); }

void AddTensors(Cargo& cargo, v1::DecodeRequest& request, const Carrier::Tensors& tensors) {
  cargo.AddInput(*request.mutable_query(), tensors.query);
  if (IsSet(tensors.new_rows)) cargo.AddRows(*request.mutable_new_rows(), tensors.new_rows);
  if (IsSet(tensors.listed_rows))
    cargo.AddInput(*request.mutable_listed_rows(), tensors.listed_rows);
  if (IsSet(tensors.new_index_keys))
    cargo.AddRows(*request.mutable_new_index_keys(), tensors.new_index_keys);
  if (request.has_index()) {
    cargo.AddInput(*request.mutable_index()->mutable_query(), tensors.index_query);
    cargo.AddInput(*request.mutable_index()->mutable_weights(), tensors.index_weights);
  }
}

}  // namespace

template <typename Response, typename Request>
absl::Status Carrier::WriteWith(const char* method, Request request, const IndexedRows& rows,
                                const CallOptions& options) {
  const auto sent = std::make_shared<Request>(std::move(request));
  Cargo cargo(lender_);
  cargo.AddRows(*sent->mutable_rows(), rows.rows);
  if (IsSet(rows.index_keys)) cargo.AddRows(*sent->mutable_index_keys(), rows.index_keys);
  MLA_RETURN_IF_ERROR(cargo.Load(options));
  absl::Status outcome =
      ClientConnection::Of(client_).Transfer<Response>(method, *sent, options, sent).status();
  GiveUpWhatIsUnsafe(outcome, cargo);
  return outcome;
}

absl::Status Carrier::Write(v1::WriteKvRequest request, const IndexedRows& rows,
                            const CallOptions& options) {
  return WriteWith<v1::WriteKvResponse>("WriteKv", std::move(request), rows, options);
}

absl::Status Carrier::Write(v1::WriteKvBatchRequest request, const IndexedRows& rows,
                            const CallOptions& options) {
  return WriteWith<v1::WriteKvBatchResponse>("WriteKvBatch", std::move(request), rows, options);
}

absl::Status Carrier::Decode(v1::DecodeRequest request, const Tensors& tensors,
                             const CallOptions& options, const Receiver& receive) {
  const auto sent = std::make_shared<v1::DecodeRequest>(std::move(request));
  Cargo cargo(lender_);
  AddTensors(cargo, *sent, tensors);
  ByResult<v1::RegionSpan*> destinations = {};
  for (size_t result = 0; lender_.shares() && result < kDecodeResults; ++result) {
    if (tensors.result_bytes[result] == 0) continue;
    destinations[result] = &DestinationIn(*sent, result);
    cargo.AddResult(*destinations[result], tensors.result_bytes[result],
                    tensors.result_places[result]);
  }
  MLA_RETURN_IF_ERROR(cargo.Load(options));

  absl::StatusOr<v1::DecodeResponse> response = transport_ == Transport::kUnary
                                                    ? client_.Decode(sent, options)
                                                    : Stream().Decode(sent, options);
  GiveUpWhatIsUnsafe(response.status(), cargo);
  MLA_RETURN_IF_ERROR(response.status());
  ByResult<std::span<const std::byte>> results;
  for (size_t result = 0; result < kDecodeResults; ++result) {
    results[result] = destinations[result] != nullptr
                          ? cargo.ResultAt(*destinations[result])
                          : std::as_bytes(std::span(ResultIn(*response, result).data()));
  }
  return receive(*response, results);
}

DecodeStream& Carrier::Stream() {
  const std::shared_ptr<Dialer::Line> line = ClientConnection::Of(client_).dialer.line();
  if (!stream_ || stream_line_.lock() != line) {
    stream_ = client_.OpenStream();
    stream_line_ = line;
  }
  return *stream_;
}

void Carrier::GiveUpWhatIsUnsafe(const absl::Status& outcome, Cargo& cargo) {
  // The first release gave no reasons, so what it did not find may be a region too.
  if (absl::IsNotFound(outcome) && ErrorReasonOf(outcome) != v1::ERROR_REASON_SEQUENCE_NOT_FOUND) {
    cargo.ForgetRegions();
  }
  // The error that ends a stream says nothing of the request on it, even if it looks like a
  // refusal.
  const bool stream_ended = stream_ && stream_->ended();
  if ((outcome.ok() || WasRefused(outcome)) && !stream_ended) return;
  stream_.reset();
  cargo.GiveUp();
}

}  // namespace mla
