#include "carrier.h"

#include <algorithm>
#include <bit>

#include "connection.h"
#include "failures.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

constexpr size_t kPartAlignment = 256;
constexpr size_t kMaxParts = 7;  // A query, rows, the scales of each, a list, an output and an lse.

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

std::span<const std::byte> Carrier::Answer::output() const {
  return shared_output ? shared_output->as<std::byte>()
                       : std::as_bytes(std::span(response.output().data()));
}

std::span<const std::byte> Carrier::Answer::lse() const {
  return shared_lse ? shared_lse->as<std::byte>() : std::as_bytes(std::span(response.lse().data()));
}

v1::DecodeResponse Carrier::Answer::WholeResponse() && {
  if (shared_output) CopyOut(*response.mutable_output(), *shared_output);
  if (shared_lse) CopyOut(*response.mutable_lse(), *shared_lse);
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
absl::Status Carrier::WriteWith(const char* method, Request request, const TensorRef& rows,
                                const CallOptions& options) {
  MLA_RETURN_IF_ERROR(MakeRoom(SizeOf(rows), options));
  Place(*request.mutable_rows(), rows);
  const auto sent = std::make_shared<Request>(std::move(request));
  absl::Status outcome =
      ClientConnection::Of(client_).Transfer<Response>(method, *sent, options, sent).status();
  GiveUpWhatIsUnsafe(outcome);
  return outcome;
}

absl::Status Carrier::Write(v1::WriteKvRequest request, const TensorRef& rows,
                            const CallOptions& options) {
  return WriteWith<v1::WriteKvResponse>("WriteKv", std::move(request), rows, options);
}

absl::Status Carrier::Write(v1::WriteKvBatchRequest request, const TensorRef& rows,
                            const CallOptions& options) {
  return WriteWith<v1::WriteKvBatchResponse>("WriteKvBatch", std::move(request), rows, options);
}

absl::StatusOr<Carrier::Answer> Carrier::Decode(v1::DecodeRequest request, const Inputs& inputs,
                                                size_t output_bytes, size_t lse_bytes,
                                                const CallOptions& options) {
  const TensorRef listed = {v1::DTYPE_I32, std::as_bytes(inputs.listed_rows)};
  MLA_RETURN_IF_ERROR(MakeRoom(
      SizeOf(inputs.query) + SizeOf(inputs.new_rows) + SizeOf(listed) + output_bytes + lse_bytes,
      options));
  Place(*request.mutable_query(), inputs.query);
  if (SizeOf(inputs.new_rows) > 0) Place(*request.mutable_new_rows(), inputs.new_rows);
  if (SizeOf(listed) > 0) Place(*request.mutable_listed_rows(), listed);
  Answer answer;
  if (memory_) {
    *request.mutable_output_to() = answer.shared_output.emplace(Take(output_bytes)).span();
  }
  if (memory_ && lse_bytes > 0) {
    *request.mutable_lse_to() = answer.shared_lse.emplace(Take(lse_bytes)).span();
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
    std::ranges::copy(bytes, part.as<std::byte>().begin());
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
