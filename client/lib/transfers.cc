// The calls of a Decoder that write, read and fetch rows of many sequences and layers.
#include <algorithm>
#include <numeric>

#include "bytes.h"
#include "decoder_core.h"
#include "failures.h"
#include "kernels/base/status_macros.h"
#include "mla/decoder.h"
#include "pieces.h"
#include "vectors.h"

namespace mla {
namespace {

template <typename Item>
std::vector<uint32_t> CountsOf(const std::vector<Item>& items) {
  std::vector<uint32_t> counts(items.size());
  std::ranges::transform(items, counts.begin(), &Item::count);
  return counts;
}

// A request for the piece's layers, with no items yet.
template <typename Request>
Request ForLayersOf(const RowPiece& piece, std::span<const uint32_t> layers, RowShape shape) {
  Request request;
  request.set_row_width(shape.key_width);
  for (const uint32_t layer : layers.subspan(piece.first_layer, piece.layers)) {
    request.add_layers(layer);
  }
  return request;
}

bool IsSingle(const RowPiece& piece) { return piece.layers == 1 && piece.parts.size() == 1; }

absl::Status WritePiece(DecoderCore& core, const std::vector<Decoder::Append>& items,
                        std::span<const uint32_t> layers, const RowPiece& piece,
                        const IndexedRows& rows, const CallOptions& options) {
  const uint32_t layer = layers[piece.first_layer];
  auto request = ForLayersOf<v1::WriteKvBatchRequest>(piece, layers, core.shape);
  std::vector<TrackedSequence*> sequences;
  for (const ItemPart& part : piece.parts) {
    TrackedSequence& sequence = *sequences.emplace_back(items[part.item].sequence);
    const uint32_t position = sequence.lengths()[layer] + part.first;
    if (IsSingle(piece)) return core.WriteRows(sequence, layer, position, rows, options);
    ++DecoderCore::RecordOf(sequence).revision;
    v1::WriteKvItem& item = *request.add_items();
    DecoderCore::Stamp(item, sequence);
    item.set_position(position);
    item.set_count(part.count);
  }
  return core.RunWrite(sequences, request, rows, options);
}

absl::StatusOr<v1::ReadKvBatchResponse> ReadPiece(DecoderCore& core,
                                                  const std::vector<Decoder::Range>& items,
                                                  std::span<const uint32_t> layers,
                                                  const RowPiece& piece, bool with_keys,
                                                  const CallOptions& options) {
  auto request = ForLayersOf<v1::ReadKvBatchRequest>(piece, layers, core.shape);
  request.set_return_index_keys(with_keys);
  v1::ReadKvRequest single;
  single.set_return_index_keys(with_keys);
  single.set_row_width(request.row_width());
  single.set_layer(request.layers(0));
  std::vector<TrackedSequence*> sequences;
  for (const ItemPart& part : piece.parts) {
    const Decoder::Range& range = items[part.item];
    sequences.push_back(range.sequence);
    const auto describe = [&](auto& item) {
      DecoderCore::Name(item, *range.sequence);
      item.set_position(range.position + part.first);
      item.set_count(part.count);
    };
    IsSingle(piece) ? describe(single) : describe(*request.add_items());
  }
  v1::ReadKvBatchResponse read;
  const auto take = [&](auto response) {
    MLA_RETURN_IF_ERROR(response.status());
    read.mutable_rows()->Swap(response->mutable_rows());
    read.mutable_index_keys()->Swap(response->mutable_index_keys());
    return absl::OkStatus();
  };
  MLA_RETURN_IF_ERROR(core.Run(sequences, options, [&] {
    return IsSingle(piece) ? take(core.client.ReadKv(single, options))
                           : take(core.client.ReadKvBatch(request, options));
  }));
  return read;
}

void Extend(v1::Tensor& tensor, const v1::Tensor& more) {
  tensor.mutable_data()->append(more.data());
  tensor.mutable_scales()->append(more.scales());
}

absl::StatusOr<v1::ReadKvBatchResponse> ReadRanges(DecoderCore& core,
                                                   const std::vector<Decoder::Range>& items,
                                                   const std::vector<uint32_t>& layers,
                                                   bool with_keys, const CallOptions& options) {
  MLA_ASSIGN_OR_RETURN(const std::vector<uint32_t> chosen, core.ChooseLayers(layers));
  MLA_ASSIGN_OR_RETURN(const auto sequences, core.Gather(items, [&](const Decoder::Range& item) {
    for (const uint32_t layer : chosen) {
      MLA_RETURN_IF_ERROR(CheckRange("position + count", int64_t{item.position} + item.count, 0,
                                     item.sequence->lengths()[layer], "the layer's length"));
    }
    return DecoderCore::CheckNotReader(*item.sequence);
  }));
  MLA_RETURN_IF_ERROR(DecoderCore::CheckNoneIsLost(sequences));

  with_keys = with_keys && core.CountIndexLayers(chosen) > 0;
  const v1::DType key_dtype = with_keys ? v1::DTYPE_FP8_E4M3 : v1::DTYPE_UNSPECIFIED;
  const std::vector<uint32_t> counts = CountsOf(items);
  const size_t rows = chosen.size() * std::accumulate(counts.begin(), counts.end(), size_t{0});
  v1::ReadKvBatchResponse all;
  MLA_RETURN_IF_ERROR(core.WithBatchCalls(options, [&](size_t max_items) {
    all.Clear();
    all.mutable_rows()->set_dtype(core.kv_format);
    ReserveBytes(*all.mutable_rows()->mutable_data(),
                 rows * VectorBytes(core.shape, core.kv_format));
    all.mutable_index_keys()->set_dtype(key_dtype);
    // No cache has wider rows than bf16, whatever a restart makes of it.
    for (const RowPiece& piece :
         CutRows(counts, chosen.size(), core.ChunkRows(v1::DTYPE_BF16, key_dtype), max_items,
                 [&](size_t) { return max_items > 1; })) {
      core.holdings.RenewIfDue(options.stop);
      MLA_ASSIGN_OR_RETURN(const auto more,
                           ReadPiece(core, items, chosen, piece, with_keys, options));
      all.mutable_rows()->set_dtype(more.rows().dtype());
      Extend(*all.mutable_rows(), more.rows());
      Extend(*all.mutable_index_keys(), more.index_keys());
    }
    return absl::OkStatus();
  }));
  return all;
}

}  // namespace

absl::Status Decoder::Write(const std::vector<Append>& items, const TensorRef& rows,
                            const std::vector<uint32_t>& layers, const CallOptions& options) const {
  return Write(items, IndexedRows(rows, {}), layers, options);
}

absl::Status Decoder::Write(const std::vector<Append>& items, const IndexedRows& rows,
                            const std::vector<uint32_t>& layers, const CallOptions& options) const {
  MLA_ASSIGN_OR_RETURN(const std::vector<uint32_t> chosen, core_->ChooseLayers(layers));
  MLA_ASSIGN_OR_RETURN(const auto sequences, core_->Gather(items, [&](const Append& item) {
    for (const uint32_t layer : chosen) {
      MLA_RETURN_IF_ERROR(core_->CheckRoom(*item.sequence, layer, item.count));
      if (item.count > 0) MLA_RETURN_IF_ERROR(DecoderCore::CheckNoTree(*item.sequence, layer));
    }
    return DecoderCore::CheckNotReader(*item.sequence);
  }));
  MLA_RETURN_IF_ERROR(DecoderCore::CheckDistinct(sequences));
  const std::vector<uint32_t> counts = CountsOf(items);
  const size_t layer_rows = std::accumulate(counts.begin(), counts.end(), size_t{0});
  MLA_RETURN_IF_ERROR(CheckVectors(core_->shape, "rows", rows.rows, chosen.size() * layer_rows));
  MLA_RETURN_IF_ERROR(core_->CheckIndexKeys("index_keys", rows.index_keys, chosen, layer_rows));
  MLA_RETURN_IF_ERROR(DecoderCore::CheckNoneIsLost(sequences));
  for (const auto& [sequence, count] : items) {
    for (const uint32_t layer : chosen) sequence->record_.unfinished[layer] = {};
    if (count > 0) sequence->record_.EndReaders();
  }

  uint64_t rewinds = 0;
  const auto was_rewound = [&] { return DecoderCore::CountRewinds(sequences) != rewinds; };
  const auto write_all = [&](size_t max_items) {
    rewinds = DecoderCore::CountRewinds(sequences);
    const auto has_same_positions = [&](size_t later) {
      return max_items > 1 && std::ranges::all_of(sequences, [&](const TrackedSequence* sequence) {
               return sequence->lengths()[chosen[later]] == sequence->lengths()[chosen[later - 1]];
             });
    };
    const size_t max_rows = core_->ChunkRows(rows.rows.dtype, rows.index_keys.dtype);
    size_t first = 0;
    size_t first_key = 0;
    for (const RowPiece& piece :
         CutRows(counts, chosen.size(), max_rows, max_items, has_same_positions)) {
      const size_t keys =
          piece.rows / piece.layers *
          core_->CountIndexLayers(std::span(chosen).subspan(piece.first_layer, piece.layers));
      const IndexedRows chunk(SomeVectors(core_->shape, rows.rows, first, piece.rows),
                              SomeIndexVectors(rows.index_keys, first_key, keys));
      MLA_RETURN_IF_ERROR(WritePiece(*core_, items, chosen, piece, chunk, options));
      if (was_rewound()) break;
      first += piece.rows;
      first_key += keys;
    }
    return absl::OkStatus();
  };
  absl::Status outcome = core_->WithBatchCalls(options, write_all);
  while (outcome.ok() && was_rewound()) {
    DecoderCore::DisownRows(sequences);
    outcome = core_->WithBatchCalls(options, write_all);
  }
  if (KindOf(outcome) == FailureKind::kCacheFull) core_->FreeUnrecordedRows(sequences);
  if (!outcome.ok()) DecoderCore::DisownRows(sequences);
  MLA_RETURN_IF_ERROR(outcome);
  for (const auto& [sequence, count] : items) {
    for (const uint32_t layer : chosen) sequence->record_.lengths[layer] += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Tensor> Decoder::Read(const std::vector<Range>& items,
                                         const std::vector<uint32_t>& layers,
                                         const CallOptions& options) const {
  MLA_ASSIGN_OR_RETURN(auto read, ReadRanges(*core_, items, layers, /*with_keys=*/false, options));
  return std::move(*read.mutable_rows());
}

absl::StatusOr<v1::ReadKvBatchResponse> Decoder::ReadIndexed(const std::vector<Range>& items,
                                                             const std::vector<uint32_t>& layers,
                                                             const CallOptions& options) const {
  return ReadRanges(*core_, items, layers, /*with_keys=*/true, options);
}

absl::Status Decoder::Fetch(const std::vector<TrackedSequence*>& sequences,
                            const CallOptions& options) const {
  MLA_RETURN_IF_ERROR(core_->CheckAreOurs(sequences));
  return core_->InGroups(sequences.size(), options, [&](size_t first, size_t size) {
    const DecoderCore::Sequences group = std::span(sequences).subspan(first, size);
    v1::FetchSequencesRequest request;
    for (const TrackedSequence* sequence : group)
      DecoderCore::Name(*request.add_items(), *sequence);
    return core_->Run(group, options, [&] {
      MLA_RETURN_IF_ERROR(core_->KnowServer(group, options));
      if (!core_->client.Supports(v1::FEATURE_FETCH_SEQUENCES)) return absl::OkStatus();
      return core_->client.FetchSequences(request, options);
    });
  });
}

}  // namespace mla
