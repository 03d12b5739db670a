#include "client/cli/bench_decoder.h"

#include <algorithm>

#include "client/lib/bytes.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

template <typename Value>
std::span<const Value> ViewOf(const v1::Tensor& tensor) {
  return {reinterpret_cast<const Value*>(tensor.data().data()),
          tensor.data().size() / sizeof(Value)};
}

TensorRef RefTo(const v1::Tensor& tensor) { return {tensor.dtype(), ViewOf<std::byte>(tensor)}; }

}  // namespace

absl::StatusOr<BenchDecoder> BenchDecoder::Open(const Client& client, const BenchOptions& options,
                                                const v1::DecodeRequest& request) {
  MLA_ASSIGN_OR_RETURN(Decoder decoder,
                       Decoder::Open(client, {.transport = options.transport,
                                              .retry_time = {},
                                              .connections = options.connections}));
  BenchDecoder opened(std::move(decoder));
  for (const v1::DecodeItem& item : request.items()) {
    // Not stoppable: after half a takeover, neither owner would release the sequence.
    MLA_ASSIGN_OR_RETURN(TrackedSequence sequence, opened.decoder_.Attach(item.sequence_id()));
    opened.sequences_.push_back(std::move(sequence));
  }
  MLA_ASSIGN_OR_RETURN(opened.query_, opened.BufferWith(request.query()));
  MLA_ASSIGN_OR_RETURN(opened.index_query_, opened.BufferWith(request.index().query()));
  MLA_RETURN_IF_ERROR(opened.RollBack(request, {}));
  return opened;
}

absl::StatusOr<Decoder::Buffer> BenchDecoder::BufferWith(const v1::Tensor& tensor) const {
  MLA_ASSIGN_OR_RETURN(Decoder::Buffer buffer, decoder_.Allocate(tensor.data().size()));
  CopyBytes(ViewOf<std::byte>(tensor), buffer.bytes());
  return buffer;
}

absl::Status BenchDecoder::RollBack(const v1::DecodeRequest& request, const std::stop_token& stop) {
  const uint32_t position = request.items(0).position();
  if (std::ranges::max(sequences_[0].lengths()) <= position) return absl::OkStatus();
  std::vector<Decoder::Cut> cuts;
  cuts.reserve(sequences_.size());
  for (TrackedSequence& sequence : sequences_) cuts.push_back({&sequence, {position}});
  return decoder_.Truncate(cuts, {.stop = stop});
}

absl::StatusOr<v1::DecodeResponse> BenchDecoder::Decode(const v1::DecodeRequest& request,
                                                        const std::stop_token& stop) {
  Decoder::Batch batch = {.layer = request.layer(),
                          .heads = request.heads(),
                          .softmax_scale = request.softmax_scale(),
                          .query = {request.query().dtype(), query_.bytes()},
                          .new_rows = RefTo(request.new_rows()),
                          .listed_rows = ViewOf<int32_t>(request.listed_rows()),
                          .return_times = true,
                          .new_index_keys = RefTo(request.new_index_keys())};
  if (const v1::Index& index = request.index(); request.has_index()) {
    batch.index = {.heads = index.heads(),
                   .top_k = index.top_k(),
                   .query = {index.query().dtype(), index_query_.bytes()},
                   .weights = ViewOf<float>(index.weights()),
                   .return_rows = index.return_rows()};
  }
  for (const v1::DecodeItem& item : request.items()) {
    batch.items.push_back({&sequences_[batch.items.size()],
                           item.query_tokens(),
                           item.new_rows(),
                           {item.visible_rows().begin(), item.visible_rows().end()},
                           item.listed_rows()});
  }
  results_ = {};  // So that this call can have the same memory.
  MLA_ASSIGN_OR_RETURN(results_, decoder_.DecodeInPlace(batch, {.stop = stop}));
  v1::DecodeResponse reply;
  *reply.mutable_times() = results_.times;
  reply.mutable_chosen_rows()->set_dtype(v1::DTYPE_I32);
  AssignBytes(results_.chosen_rows.bytes(), *reply.mutable_chosen_rows()->mutable_data());
  return reply;
}

}  // namespace mla::cli
