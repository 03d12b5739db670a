#include "server/executor/staging.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"

namespace mla {
namespace {

constexpr size_t kAlignment = 16;
constexpr size_t kQueryBytes = DataBytes(DType::kBf16);
constexpr size_t kOutputBytes = kLatentValues * sizeof(uint16_t);
// Room that is never handed out, so that padding between sections always fits.
constexpr size_t kPaddingBytes = 16 * kAlignment;
// The most that one split adds to a plan.
constexpr size_t kPlanBytes = sizeof(Split) + sizeof(Merge);
// The most that one sparse item's list takes.
constexpr size_t kListBytes = kMaxListedRows * sizeof(int32_t) + sizeof(RowList);

// The least queries that are worth a piece of their own: their copies must take longer than the
// host needs to launch them.
constexpr size_t kPieceQueries = 2048;

size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// Takes `bytes` from a buffer of which `used` are in use, and returns their offset.
size_t Take(size_t& used, size_t bytes) {
  const size_t offset = used;
  used += Aligned(bytes);
  return offset;
}

// An fp8 query keeps its scale apart, because its codes are exact in bf16 and the products are not.
void StageQuery(uint8_t* to, float* scale, const TensorView& query) {
  static constexpr std::array<uint8_t, 4> kUnitScale = {0x00, 0x00, 0x80, 0x3f};
  const bool fp8 = query.dtype == DType::kFp8;
  StoreRow(KvFormat::kBf16, to, nullptr, query.dtype, query.data,
           fp8 ? kUnitScale.data() : query.scales);
  if (scale != nullptr) *scale = fp8 ? LoadF32(query.scales) : 1.0f;
}

template <typename Byte>
void AddRange(std::vector<DirectRange<Byte>>& ranges, DirectRange<Byte> range) {
  if (range.bytes == 0) return;
  if (!ranges.empty()) {
    DirectRange<Byte>& last = ranges.back();
    if (last.host + last.bytes == range.host && last.offset + last.bytes == range.offset) {
      last.bytes += range.bytes;
      return;
    }
  }
  ranges.push_back(range);
}

}  // namespace

void Stager::Begin(const Step& step, std::span<const uint8_t> prefetched) {
  step_ = &step;
  cursor_ = {};
  prefetched_ = prefetched;
  size_t queries = 0;
  for (const AttendItem& item : step.items) queries += item.query_tokens * step.heads;
  piece_queries_ = PieceQueries(queries + step.sparse_items.size() * step.heads);
}

size_t Stager::PieceQueries(size_t queries) const {
  const size_t pieces =
      device_.copy_streams() ? std::clamp<size_t>(queries / kPieceQueries, 1, kMaxPieces) : 1;
  return (queries + pieces - 1) / pieces;
}

size_t Stager::PrefetchBytes(size_t query_bytes) const {
  const size_t most = options_.staging_bytes / 4 / kQueryBytes;
  return std::min(PieceQueries(query_bytes / kQueryBytes), most) * kQueryBytes;
}

// Of `items`, as many as are the start of what was prefetched.
size_t Stager::PrefetchedQueries(std::span<const AttendItem> items) const {
  size_t bytes = 0;
  for (const AttendItem& item : items) {
    const size_t end = bytes + item.query_tokens * step_->heads * kQueryBytes;
    if (end > prefetched_.size() || item.query.dtype != DType::kBf16 ||
        item.query.data != prefetched_.data() + bytes) {
      break;
    }
    bytes = end;
  }
  return bytes / kQueryBytes;
}

void Stager::StageNext(uint8_t* input, Chunk& chunk) {
  chunk.direct_inputs.clear();
  chunk.deliveries.clear();
  chunk.direct_outputs.clear();
  chunk = Chunk{.direct_inputs = std::move(chunk.direct_inputs),
                .deliveries = std::move(chunk.deliveries),
                .direct_outputs = std::move(chunk.direct_outputs)};
  chunk.input_bytes = chunk.prefetched_bytes = prefetched_.size();
  input_ = input;
  chunk_ = &chunk;
  cursor_.done = StageRecords(step_->table_updates, cursor_.table_update, chunk.table_updates) &&
                 StageRecords(step_->page_copies, cursor_.page_copy, chunk.page_copies) &&
                 StageWrites() && StageReads() &&
                 StageItems(step_->items, cursor_.item, /*sparse=*/false) &&
                 StageItems(step_->sparse_items, cursor_.sparse_item, /*sparse=*/true);
  prefetched_ = {};
  StageShortRanges();
  // What nobody takes, such as unwanted log-sum-exps at the end, need not be copied.
  chunk.output_bytes = 0;
  for (const Delivery& delivery : chunk.deliveries) {
    chunk.output_bytes = std::max(chunk.output_bytes, Aligned(delivery.offset + delivery.bytes));
  }
  for (const DirectRange<uint8_t>& range : chunk.direct_outputs) {
    chunk.output_bytes = std::max(chunk.output_bytes, range.offset + range.bytes);
  }
}

void Stager::PutInput(const uint8_t* from, bool pinned, size_t offset, size_t bytes) {
  if (pinned) {
    AddRange(chunk_->direct_inputs, {from, offset, bytes});
  } else {
    std::copy_n(from, bytes, input_ + offset);
  }
}

void Stager::GetOutput(uint8_t* to, bool pinned, size_t offset, size_t bytes) {
  if (pinned) {
    AddRange(chunk_->direct_outputs, {to, offset, bytes});
  } else {
    chunk_->deliveries.push_back({to, offset, bytes});
  }
}

// Only now is it known how long a range is, since neighbours have been joined.
void Stager::StageShortRanges() {
  const size_t least = device_.min_pinned_copy_bytes();
  std::erase_if(chunk_->direct_inputs, [&](const DirectRange<const uint8_t>& range) {
    if (range.bytes < least) PutInput(range.host, /*pinned=*/false, range.offset, range.bytes);
    return range.bytes < least;
  });
  std::erase_if(chunk_->direct_outputs, [&](const DirectRange<uint8_t>& range) {
    if (range.bytes < least) GetOutput(range.host, /*pinned=*/false, range.offset, range.bytes);
    return range.bytes < least;
  });
}

template <typename Record>
Section Stager::Append(std::span<const Record> records) {
  const size_t offset = Take(chunk_->input_bytes, records.size_bytes());
  std::copy(records.begin(), records.end(), reinterpret_cast<Record*>(input_ + offset));
  return {offset, static_cast<int32_t>(records.size())};
}

size_t Stager::InputRoom(size_t promised) const {
  const size_t size = options_.staging_bytes;
  return size - std::min(size, chunk_->input_bytes + promised + kPaddingBytes);
}

size_t Stager::OutputRoom() const {
  const size_t size = options_.staging_bytes;
  return size - std::min(size, chunk_->output_bytes + kPaddingBytes);
}

RowMap Stager::MapOf(SequenceLayer where, int32_t base_layer) const {
  return {where.table_begin, (where.layer - base_layer) * options_.pages * options_.page_tokens};
}

template <typename Record>
bool Stager::StageRecords(const std::vector<Record>& records, size_t& next, Section& section) {
  const size_t count = std::min(records.size() - next, InputRoom(0) / sizeof(Record));
  section = Append(std::span(records).subspan(next, count));
  next += count;
  return next == records.size();
}

// The scales follow all the rows, so that neighbouring writes' rows stay neighbours.
bool Stager::StageWrites() {
  transfers_.clear();
  scales_.clear();
  for (; cursor_.write < step_->writes.size(); ++cursor_.write, cursor_.row = 0) {
    const RowWrite& write = step_->writes[cursor_.write];
    const TensorView rows = write.rows.From(cursor_.row);
    const size_t data_bytes = DataBytes(rows.dtype);
    const size_t room = InputRoom(transfers_.size() * sizeof(RowTransfer) + scales_.size());
    const size_t count = std::min<size_t>(
        write.count - cursor_.row, room / (data_bytes + rows.scale_stride + sizeof(RowTransfer)));
    if (count > 0) {
      const size_t scale_bytes = (count - 1) * rows.scale_stride + ScaleBytes(rows.dtype);
      const size_t data = Take(chunk_->input_bytes, count * data_bytes);
      PutInput(rows.data, rows.pinned, data, count * data_bytes);
      size_t scales_end = scales_.size();
      const size_t scales = Take(scales_end, scale_bytes);
      scales_.resize(scales_end);
      std::copy_n(rows.scales, scale_bytes, scales_.data() + scales);
      for (size_t i = 0; i < count; ++i) {
        transfers_.push_back({MapOf(write.where), write.position + cursor_.row++, rows.dtype,
                              static_cast<uint32_t>(data + i * data_bytes),
                              static_cast<uint32_t>(scales + i * rows.scale_stride)});
      }
    }
    if (cursor_.row < write.count) break;
  }
  const size_t scales = Append<uint8_t>(scales_).offset;
  for (RowTransfer& transfer : transfers_) transfer.scale_offset += scales;
  chunk_->writes = Append<RowTransfer>(transfers_);
  return cursor_.write == step_->writes.size();
}

bool Stager::StageReads() {
  const size_t data_bytes = DataBytes(options_.format);
  const size_t scale_bytes = ScaleBytes(options_.format);
  transfers_.clear();
  for (; cursor_.read < step_->reads.size(); ++cursor_.read, cursor_.row = 0) {
    const RowRead& read = step_->reads[cursor_.read];
    const size_t room = InputRoom(transfers_.size() * sizeof(RowTransfer));
    const size_t count =
        std::min({static_cast<size_t>(read.count - cursor_.row), room / sizeof(RowTransfer),
                  OutputRoom() / (data_bytes + scale_bytes)});
    const size_t data = Take(chunk_->output_bytes, count * data_bytes);
    const size_t scales = Take(chunk_->output_bytes, count * scale_bytes);
    GetOutput(read.data + cursor_.row * data_bytes, read.pinned, data, count * data_bytes);
    chunk_->deliveries.push_back(
        {read.scales + cursor_.row * scale_bytes, scales, count * scale_bytes});
    for (size_t i = 0; i < count; ++i) {
      transfers_.push_back({MapOf(read.where), read.position + cursor_.row++,
                            ToDType(options_.format), static_cast<uint32_t>(data + i * data_bytes),
                            static_cast<uint32_t>(scales + i * scale_bytes)});
    }
    if (cursor_.row < read.count) break;
  }
  chunk_->reads = Append<RowTransfer>(transfers_);
  return cursor_.read == step_->reads.size();
}

bool Stager::StageItems(const std::vector<AttendItem>& all, size_t& next, bool sparse) {
  if (next == all.size()) return true;
  if (chunk_->splits.count > 0) return false;  // A chunk has one launch, and one page table.
  // A plan has at most a split for each query, and one more for each worker.
  const KernelModel widest =
      device_.Model(PackedLayout(options_.format), step_->precision, kMaxQueryTokens * kMaxHeads);
  const size_t query_bytes = kQueryBytes + sizeof(float) + sizeof(int32_t) + kPlanBytes +
                             (sparse ? kListBytes / step_->heads + 1 : 0);
  const size_t room = std::min(InputRoom(MaxPartials(widest) / 2 * kPlanBytes) / query_bytes,
                               OutputRoom() / (kOutputBytes + sizeof(float)));
  const size_t prefetched = PrefetchedQueries(std::span(all).subspan(next));
  const size_t most = prefetched > 0 ? prefetched : piece_queries_;
  const size_t begin = next;
  size_t queries = 0;
  for (; next < all.size(); ++next) {
    const size_t more = static_cast<size_t>(all[next].query_tokens) * step_->heads;
    if (queries + more > room || queries >= most) break;
    queries += more;
  }
  if (queries > 0) {
    const auto items = std::span(all).subspan(begin, next - begin);
    StageQueries(items, static_cast<int32_t>(queries), prefetched > 0);
    lists_.clear();
    if (sparse) StageLists(items);
    StagePlan(items);
  }
  return next == all.size();
}

void Stager::StageLists(std::span<const AttendItem> items) {
  const size_t begin = chunk_->listed_rows_offset = chunk_->input_bytes;
  for (const AttendItem& item : items) {
    const size_t bytes = Aligned(item.visible[0] * sizeof(int32_t));
    const size_t offset = Take(chunk_->input_bytes, bytes);
    PutInput(reinterpret_cast<const uint8_t*>(item.listed), item.listed_pinned, offset, bytes);
    lists_.push_back({item.where.table_begin,
                      static_cast<int32_t>((offset - begin) / sizeof(int32_t)), item.visible[0]});
  }
  chunk_->row_lists = Append<RowList>(lists_);
}

void Stager::StageQueries(std::span<const AttendItem> items, int32_t queries, bool prefetched) {
  Chunk& chunk = *chunk_;
  const int32_t tokens = queries / step_->heads;
  chunk.query = {prefetched ? 0 : Take(chunk.input_bytes, queries * kQueryBytes), queries};
  chunk.visible = {Take(chunk.input_bytes, tokens * sizeof(int32_t)), tokens};
  float* scales = nullptr;
  if (std::ranges::any_of(items,
                          [](const auto& item) { return item.query.dtype == DType::kFp8; })) {
    chunk.query_scales = {Take(chunk.input_bytes, queries * sizeof(float)), queries};
    scales = reinterpret_cast<float*>(input_ + chunk.query_scales.offset);
  }
  chunk.output_offset = Take(chunk.output_bytes, queries * kOutputBytes);
  chunk.lse_offset = Take(chunk.output_bytes, queries * sizeof(float));

  auto* visible = reinterpret_cast<int32_t*>(input_ + chunk.visible.offset);
  size_t first = 0;
  for (const AttendItem& item : items) {
    const size_t count = static_cast<size_t>(item.query_tokens) * step_->heads;
    const size_t offset = chunk.query.offset + first * kQueryBytes;
    if (item.query.dtype == DType::kBf16) {
      if (!prefetched) PutInput(item.query.data, item.query.pinned, offset, count * kQueryBytes);
      if (scales != nullptr) std::fill_n(scales + first, count, 1.0f);
    } else {
      for (size_t i = 0; i < count; ++i) {
        StageQuery(input_ + offset + i * kQueryBytes,
                   scales == nullptr ? nullptr : scales + first + i, item.query.From(i));
      }
    }
    visible = std::copy_n(item.visible.begin(), item.query_tokens, visible);
    GetOutput(item.output, item.output_pinned, chunk.output_offset + first * kOutputBytes,
              count * kOutputBytes);
    if (item.lse != nullptr) {
      chunk.deliveries.push_back(
          {item.lse, chunk.lse_offset + first * sizeof(float), count * sizeof(float)});
    }
    first += count;
  }
}

void Stager::StagePlan(std::span<const AttendItem> items) {
  Chunk& chunk = *chunk_;
  chunk.base_layer = items.front().where.layer;
  for (const AttendItem& item : items) {
    chunk.base_layer = std::min(chunk.base_layer, item.where.layer);
  }
  plan_items_.clear();
  int32_t max_queries = 0;
  for (const AttendItem& item : items) {
    const int32_t rows = std::ranges::max(std::span(item.visible).first(item.query_tokens));
    const int32_t queries = item.query_tokens * step_->heads;
    RowMap map = MapOf(item.where, chunk.base_layer);
    if (!lists_.empty()) map.table_begin = lists_[plan_items_.size()].first;
    plan_items_.push_back({map, rows, queries});
    max_queries = std::max(max_queries, queries);
  }
  const KernelModel model =
      device_.Model(PackedLayout(options_.format), step_->precision, max_queries);
  KeptPlan& kept = plans_[cursor_.piece++ % kMaxPieces];
  if (model != kept.model || plan_items_ != kept.items) {
    PlanSplits(plan_items_, model, kept.plan);
    kept.model = model;
    kept.items.swap(plan_items_);
  }
  chunk.splits = Append<Split>(kept.plan.splits);
  chunk.merges = Append<Merge>(kept.plan.merges);
  chunk.plan = kept.plan;
}

}  // namespace mla
