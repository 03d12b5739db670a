#include "carrier.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "connection.h"
#include "failures.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

constexpr size_t kPartAlignment = 256;
// A decode's six inputs, the scales of four of them, and its results.
constexpr size_t kMaxParts = 6 + 4 + kDecodeResults;

size_t SizeOf(const TensorRef& view) { return view.data.size() + view.scales.size(); }

template <typename Byte>
void CopyTo(std::string& text, std::span<Byte> bytes) {
  text.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

void CopyOut(v1::Tensor& tensor, const SharedBuffer& buffer) {
  tensor.clear_shared_data();
  CopyTo(*tensor.mutable_data(), buffer.bytes());
}

}  // namespace

std::span<const std::byte> Carrier::Answer::bytes(size_t result) const {
  if (const std::optional<SharedBuffer>& buffer = shared[result]) return buffer->as<std::byte>();
  return std::as_bytes(std::span(ResultIn(response, result).data()));
}

v1::DecodeResponse Carrier::Answer::WholeResponse() && {
  for (size_t result = 0; result < kDecodeResults; ++result) {
    if (const std::optional<SharedBuffer>& buffer = shared[result]) {
      CopyOut(MutableResultIn(response, result), *buffer);
    }
  }
  return std::move(response);
}

absl::Status Carrier::MakeRoom(size_t bytes, const CallOptions& options) {
  taken_bytes_ = 0;
  bytes += kMaxParts * kPartAlignment;
  if (transport_ != Transport::kShared || (memory_ && memory_->bytes().size() >= bytes)) {
    return absl::OkStatus();
  }
  memory_.reset();
  region_.reset();
  // Doubling keeps a growing batch from registering often.
  bytes = std::max(bytes, std::min(std::bit_ceil(bytes), client_.limits().max_shared_bytes() / 4));
  MLA_ASSIGN_OR_RETURN(region_, client_.RegisterRegion(bytes, options));
  MLA_ASSIGN_OR_RETURN(memory_, region_->Allocate(bytes));
  return absl::OkStatus();
}

template <typename Response, typename Request>
absl::Status Carrier::WriteWith(const char* method, Request request, const IndexedRows& rows,
                                const CallOptions& options) {
  MLA_RETURN_IF_ERROR(MakeRoom(SizeOf(rows.rows) + SizeOf(rows.index_keys), options));
  Place(*request.mutable_rows(), rows.rows);
  if (SizeOf(rows.index_keys) > 0) Place(*request.mutable_index_keys(), rows.index_keys);
  const auto sent = std::make_shared<Request>(std::move(request));
  absl::Status outcome =
      ClientConnection::Of(client_).Transfer<Response>(method, *sent, options, sent).status();
  GiveUpWhatIsUnsafe(outcome);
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

absl::StatusOr<Carrier::Answer> Carrier::Decode(v1::DecodeRequest request, const Inputs& inputs,
                                                const ByResult<size_t>& result_bytes,
                                                const CallOptions& options) {
  const auto& [query, new_rows, listed_rows, new_index_keys, index_query, index_weights] = inputs;
  const size_t input_bytes = SizeOf(query) + SizeOf(new_rows) + SizeOf(listed_rows) +
                             SizeOf(new_index_keys) + SizeOf(index_query) + SizeOf(index_weights);
  MLA_RETURN_IF_ERROR(
      MakeRoom(std::accumulate(result_bytes.begin(), result_bytes.end(), input_bytes), options));
  Place(*request.mutable_query(), query);
  if (SizeOf(new_rows) > 0) Place(*request.mutable_new_rows(), new_rows);
  if (SizeOf(listed_rows) > 0) Place(*request.mutable_listed_rows(), listed_rows);
  if (SizeOf(new_index_keys) > 0) Place(*request.mutable_new_index_keys(), new_index_keys);
  if (request.has_index()) {
    Place(*request.mutable_index()->mutable_query(), index_query);
    Place(*request.mutable_index()->mutable_weights(), index_weights);
  }
  Answer answer;
  for (size_t result = 0; memory_ && result < kDecodeResults; ++result) {
    if (result_bytes[result] == 0) continue;
    DestinationIn(request, result) =
        answer.shared[result].emplace(Take(result_bytes[result])).span();
  }

  const auto sent = std::make_shared<v1::DecodeRequest>(std::move(request));
  absl::StatusOr<v1::DecodeResponse> response = transport_ == Transport::kUnary
                                                    ? client_.Decode(sent, options)
                                                    : Stream().Decode(sent, options);
  GiveUpWhatIsUnsafe(response.status());
  MLA_ASSIGN_OR_RETURN(answer.response, std::move(response));
  return answer;
}

SharedBuffer Carrier::Take(size_t bytes) {
  SharedBuffer part = memory_->Part(taken_bytes_, bytes).value();
  taken_bytes_ += (bytes + kPartAlignment - 1) / kPartAlignment * kPartAlignment;
  return part;
}

void Carrier::Place(v1::Tensor& tensor, const TensorRef& view) {
  tensor.set_dtype(view.dtype);
  if (!memory_) {
    CopyTo(*tensor.mutable_data(), view.data);
    CopyTo(*tensor.mutable_scales(), view.scales);
    return;
  }
  const auto share = [&](std::span<const std::byte> bytes) {
    const SharedBuffer part = Take(bytes.size());
    CopyBytes(bytes, part.as<std::byte>());
    return part.span();
  };
  *tensor.mutable_shared_data() = share(view.data);
  if (!view.scales.empty()) *tensor.mutable_shared_scales() = share(view.scales);
}

DecodeStream& Carrier::Stream() {
  const std::shared_ptr<Dialer::Line> line = ClientConnection::Of(client_).dialer.line();
  if (!stream_ || stream_line_.lock() != line) {
    stream_ = client_.OpenStream();
    stream_line_ = line;
  }
  return *stream_;
}

void Carrier::GiveUpWhatIsUnsafe(const absl::Status& outcome) {
  // The error that ends a stream says nothing of the request on it, even if it looks like a
  // refusal.
  const bool stream_ended = stream_ && stream_->ended();
  // What was not found may be the region, which a restart forgets.
  const bool settled = outcome.ok() || (WasRefused(outcome) && !absl::IsNotFound(outcome));
  if (settled && !stream_ended) return;
  stream_.reset();
  memory_.reset();
  region_.reset();
}

}  // namespace mla
