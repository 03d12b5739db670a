#include "server/executor/staging.h"

#include <algorithm>

#include "kernels/rows/codec.h"

namespace mla {
namespace {

constexpr size_t kAlignment = 16;
// Room that is never handed out, so that padding between sections always fits.
constexpr size_t kPaddingBytes = 64 * kAlignment;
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

// Keeps the vectors' storage.
void Reset(Chunk& chunk, size_t pools) {
  chunk.transfers.assign(pools, {});
  chunk.launches.clear();
  chunk.direct_inputs.clear();
  chunk.deliveries.clear();
  chunk.direct_outputs.clear();
  chunk = Chunk{.transfers = std::move(chunk.transfers),
                .launches = std::move(chunk.launches),
                .direct_inputs = std::move(chunk.direct_inputs),
                .deliveries = std::move(chunk.deliveries),
                .direct_outputs = std::move(chunk.direct_outputs)};
}

template <typename Byte>
inline void AddRange(std::vector<DirectRange<Byte>>& ranges, DirectRange<Byte> range) {
  if (!ranges.empty()) {
    DirectRange<Byte>& last = ranges.back();
    if (last.host + last.bytes == range.host && last.offset + last.bytes == range.offset) {
      last.bytes += range.bytes;
      return;
    }
  }
  if (range.bytes > 0) ranges.push_back(range);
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
  const size_t each = options_.rows().query_bytes();
  const size_t most = options_.staging_bytes / 4 / each;
  return std::min(PieceQueries(query_bytes / each), most) * each;
}

// Of `items`, as many as are the start of what was prefetched.
size_t Stager::PrefetchedQueries(std::span<const AttendItem> items) const {
  const size_t query_bytes = pools_[chunk_->pool].rows.query_bytes();
  size_t bytes = 0;
  for (const AttendItem& item : items) {
    const size_t end = bytes + item.query_tokens * step_->heads * query_bytes;
    if (end > prefetched_.size() || item.query.data.data() != prefetched_.data() + bytes) {
      break;
    }
    bytes = end;
  }
  return bytes / query_bytes;
}

void Stager::StageNext(uint8_t* input, Chunk& chunk) {
  Reset(chunk, pools_.size());
  chunk.input_bytes = chunk.prefetched_bytes = prefetched_.size();
  input_ = input;
  chunk_ = &chunk;
  cursor_.done = StageRecords(step_->table_updates, cursor_.table_update, chunk.table_updates) &&
                 StageRecords(step_->page_copies, cursor_.page_copy, chunk.page_copies) &&
                 StageMoves() && StageWrites() && StageReads() &&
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

void Stager::PutInput(HostSpan<const uint8_t> from, size_t offset) {
  if (from.pinned()) {
    AddRange(chunk_->direct_inputs, {from.data(), offset, from.size()});
  } else {
    std::copy_n(from.data(), from.size(), input_ + offset);
  }
}

void Stager::GetOutput(HostSpan<uint8_t> to, size_t offset) {
  if (to.pinned()) {
    AddRange(chunk_->direct_outputs, {to.data(), offset, to.size()});
  } else {
    chunk_->deliveries.push_back({to.data(), offset, to.size()});
  }
}

// Only now is it known how long a range is, since neighbours have been joined.
void Stager::StageShortRanges() {
  const size_t least = device_.min_pinned_copy_bytes();
  std::erase_if(chunk_->direct_inputs, [&](const DirectRange<const uint8_t>& range) {
    if (range.bytes < least) PutInput(std::span(range.host, range.bytes), range.offset);
    return range.bytes < least;
  });
  std::erase_if(chunk_->direct_outputs, [&](const DirectRange<uint8_t>& range) {
    if (range.bytes < least) GetOutput(std::span(range.host, range.bytes), range.offset);
    return range.bytes < least;
  });
}

template <typename Record>
Section Stager::Append(std::span<const Record> records) {
  const size_t offset = Take(chunk_->input_bytes, records.size_bytes());
  std::copy(records.begin(), records.end(), reinterpret_cast<Record*>(input_ + offset));
  return {offset, static_cast<int32_t>(records.size())};
}

void Stager::AddTransfer(SequenceLayer where, int32_t row, DType dtype, size_t data,
                         size_t scales) {
  transfers_[where.pool].push_back(
      {MapOf(where), row, dtype, static_cast<uint32_t>(data), static_cast<uint32_t>(scales)});
  transfer_bytes_ += sizeof(RowTransfer);
}

void Stager::AppendTransfers(Section Transfers::* list) {
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    chunk_->transfers[pool].*list = Append<RowTransfer>(transfers_[pool]);
    transfers_[pool].clear();
  }
  transfer_bytes_ = 0;
}

inline size_t Stager::InputRoom(size_t promised) const {
  const size_t size = options_.staging_bytes;
  return size - std::min(size, chunk_->input_bytes + promised + kPaddingBytes);
}

size_t Stager::OutputRoom() const {
  const size_t size = options_.staging_bytes;
  return size - std::min(size, chunk_->output_bytes + kPaddingBytes);
}

inline RowMap Stager::MapOf(SequenceLayer where, int32_t base_layer) const {
  return {where.table_begin, (where.layer - base_layer) * options_.LayerSlots(pools_[where.pool])};
}

template <typename Record>
bool Stager::StageRecords(const std::vector<Record>& records, size_t& next, Section& section) {
  const size_t count = std::min(records.size() - next, InputRoom(0) / sizeof(Record));
  section = Append(std::span(records).subspan(next, count));
  next += count;
  return next == records.size();
}

// A chunk reads all its rows before it writes any, and chunks run in order.
bool Stager::StageMoves() {
  const std::span<const RowMove> left = std::span(step_->moves).subspan(cursor_.move);
  if (left.empty()) return true;
  size_t stride = 0;
  for (const PoolOptions& pool : pools_) stride = std::max(stride, Aligned(pool.rows.row_bytes()));
  const size_t count =
      std::min({left.size(), InputRoom(0) / (2 * sizeof(RowTransfer)), OutputRoom() / stride});
  const auto append = [&](int32_t RowMove::* row, Section Transfers::* list) {
    for (size_t i = 0; i < count; ++i) {
      const RowLayout& rows = pools_[left[i].where.pool].rows;
      AddTransfer(left[i].where, left[i].*row, ToDType(rows.format), i * stride,
                  i * stride + rows.data_bytes());
    }
    AppendTransfers(list);
  };
  append(&RowMove::from, &Transfers::moved_from);
  append(&RowMove::to, &Transfers::moved_to);
  cursor_.move += count;
  return count == left.size();
}

// The scales follow all the rows, so that neighbouring writes' rows stay neighbours.
bool Stager::StageWrites() {
  scales_.clear();
  for (; cursor_.write < step_->writes.size(); ++cursor_.write, cursor_.row = 0) {
    const RowWrite& write = step_->writes[cursor_.write];
    const TensorView& rows = write.rows;
    const size_t data_bytes = rows.data_bytes();
    const size_t row_bytes = data_bytes + rows.scale_stride + sizeof(RowTransfer);
    const size_t room = InputRoom(transfer_bytes_ + scales_.size());
    size_t count = write.count - cursor_.row;
    if (count * row_bytes > room) count = room / row_bytes;
    if (count > 0) {
      const size_t data = Take(chunk_->input_bytes, count * data_bytes);
      PutInput(rows.data.subspan(cursor_.row * data_bytes, count * data_bytes), data);
      const size_t scales = scales_.size();
      if (const size_t last_bytes = rows.scale_bytes(); last_bytes > 0) {
        const size_t scale_bytes = (count - 1) * rows.scale_stride + last_bytes;
        scales_.resize(scales + Aligned(scale_bytes));
        std::copy_n(rows.From(cursor_.row).scales, scale_bytes, scales_.data() + scales);
      }
      for (size_t i = 0; i < count; ++i) {
        AddTransfer(write.where, write.position + cursor_.row++, rows.dtype, data + i * data_bytes,
                    scales + i * rows.scale_stride);
      }
    }
    if (cursor_.row < write.count) break;
  }
  const size_t scales = Append<uint8_t>(scales_).offset;
  for (std::vector<RowTransfer>& transfers : transfers_) {
    for (RowTransfer& transfer : transfers) transfer.scale_offset += scales;
  }
  AppendTransfers(&Transfers::writes);
  return cursor_.write == step_->writes.size();
}

bool Stager::StageReads() {
  for (; cursor_.read < step_->reads.size(); ++cursor_.read, cursor_.row = 0) {
    const RowRead& read = step_->reads[cursor_.read];
    const RowLayout& rows = pools_[read.where.pool].rows;
    const size_t data_bytes = rows.data_bytes();
    const size_t scale_bytes = rows.scale_bytes();
    const size_t count = std::min({static_cast<size_t>(read.count - cursor_.row),
                                   InputRoom(transfer_bytes_) / sizeof(RowTransfer),
                                   OutputRoom() / (data_bytes + scale_bytes)});
    const size_t data = Take(chunk_->output_bytes, count * data_bytes);
    const size_t scales = Take(chunk_->output_bytes, count * scale_bytes);
    GetOutput(read.data.subspan(cursor_.row * data_bytes, count * data_bytes), data);
    GetOutput(std::span(read.scales + cursor_.row * scale_bytes, count * scale_bytes), scales);
    for (size_t i = 0; i < count; ++i) {
      AddTransfer(read.where, read.position + cursor_.row++, ToDType(rows.format),
                  data + i * data_bytes, scales + i * scale_bytes);
    }
    if (cursor_.row < read.count) break;
  }
  AppendTransfers(&Transfers::reads);
  return cursor_.read == step_->reads.size();
}

// The room beside its output that a query needs for its sink. A float32 output changes in place.
size_t Stager::UnroundedBytes(const RowLayout& rows) const {
  const bool apart = step_->has_sinks && step_->output_type != OutputType::kF32;
  return apart ? rows.output_bytes(OutputType::kF32) : 0;
}

size_t Stager::QueriesThatFit(const RowLayout& rows, bool sparse) const {
  const size_t heads = step_->heads;
  // What a token needs beside its queries. Its plan has at most a split for each of them, and then
  // each worker may cut one more.
  size_t token_bytes = sizeof(int32_t) + sizeof(uint64_t) + (sparse ? kListBytes : 0);
  if (step_->has_sinks) token_bytes += heads * sizeof(float);
  if (options_.plan_mode == PlanMode::kFastest) {
    token_bytes += heads * kPlanBytes;
  } else {
    const size_t group = device_.Model(rows, step_->precision, step_->heads).group_queries;
    token_bytes += (heads + group - 1) / group * kMaxInvariantSplits * kPlanBytes;
  }
  const KernelModel widest = device_.Model(rows, step_->precision, kMaxItemQueries);
  const size_t query_bytes = rows.query_bytes() + sizeof(float) + token_bytes / heads + 1;
  const size_t result_bytes =
      rows.output_bytes(step_->output_type) + sizeof(float) + UnroundedBytes(rows);
  return std::min(InputRoom(MaxPartials(widest) / 2 * kPlanBytes) / query_bytes,
                  OutputRoom() / result_bytes);
}

bool Stager::StageItems(const std::vector<AttendItem>& all, size_t& next, bool sparse) {
  if (next == all.size()) return true;
  // A chunk attends over one pool and one page table.
  if (!chunk_->launches.empty()) return false;
  chunk_->pool = all[next].where.pool;
  const size_t room = QueriesThatFit(pools_[chunk_->pool].rows, sparse);
  const size_t prefetched = PrefetchedQueries(std::span(all).subspan(next));
  const size_t most = prefetched > 0 ? prefetched : piece_queries_;
  const size_t begin = next;
  size_t queries = 0;
  for (; next < all.size() && all[next].where.pool == chunk_->pool; ++next) {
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
    const int32_t count = step_->visible[item.first_token];
    const size_t bytes = Aligned(count * sizeof(int32_t));
    const size_t offset = Take(chunk_->input_bytes, bytes);
    PutInput(item.listed.As<const uint8_t>().subspan(0, bytes), offset);
    lists_.push_back(
        {item.where.table_begin, static_cast<int32_t>((offset - begin) / sizeof(int32_t)), count});
  }
  chunk_->row_lists = Append<RowList>(lists_);
}

void Stager::StageQueries(std::span<const AttendItem> items, int32_t queries, bool prefetched) {
  Chunk& chunk = *chunk_;
  const size_t query_bytes = pools_[chunk.pool].rows.query_bytes();
  const size_t output_bytes = pools_[chunk.pool].rows.output_bytes(step_->output_type);
  const int32_t tokens = queries / step_->heads;
  chunk.query = {prefetched ? 0 : Take(chunk.input_bytes, queries * query_bytes), queries};
  chunk.visible = {Take(chunk.input_bytes, tokens * sizeof(int32_t)), tokens};
  if (std::ranges::any_of(items, [](const auto& item) { return item.query.factors != nullptr; })) {
    StageFactors(items, queries);
  }
  if (std::ranges::any_of(items, &AttendItem::hidden)) StageHidden(items, tokens);
  chunk.output_offset = Take(chunk.output_bytes, queries * output_bytes);
  chunk.lse_offset = Take(chunk.output_bytes, queries * sizeof(float));
  if (step_->has_sinks) StageSinks(items, queries);

  auto* visible = reinterpret_cast<int32_t*>(input_ + chunk.visible.offset);
  size_t first = 0;
  for (const AttendItem& item : items) {
    const size_t count = static_cast<size_t>(item.query_tokens) * step_->heads;
    if (!prefetched) {
      PutInput(item.query.data.subspan(0, count * query_bytes),
               chunk.query.offset + first * query_bytes);
    }
    for (const int32_t rows : step_->VisibleTo(item)) *visible++ = rows;
    GetOutput(item.output.subspan(0, count * output_bytes),
              chunk.output_offset + first * output_bytes);
    if (item.lse != nullptr) {
      GetOutput(std::span(item.lse, count * sizeof(float)),
                chunk.lse_offset + first * sizeof(float));
    }
    first += count;
  }
}

void Stager::StageFactors(std::span<const AttendItem> items, int32_t queries) {
  chunk_->query_scales = {Take(chunk_->input_bytes, queries * sizeof(float)), queries};
  auto* to = reinterpret_cast<float*>(input_ + chunk_->query_scales.offset);
  for (const AttendItem& item : items) {
    const QueryView& query = item.query;
    for (int32_t i = 0; i < item.query_tokens * step_->heads; ++i) {
      *to++ = query.factors == nullptr ? 1.0f : LoadF32(query.factors + i * query.factor_stride);
    }
  }
}

void Stager::StageHidden(std::span<const AttendItem> items, int32_t tokens) {
  chunk_->hidden = {Take(chunk_->input_bytes, tokens * sizeof(uint64_t)), tokens};
  auto* to = reinterpret_cast<uint64_t*>(input_ + chunk_->hidden.offset);
  for (const AttendItem& item : items) {
    to = item.hidden == nullptr ? std::fill_n(to, item.query_tokens, 0)
                                : std::copy_n(item.hidden, item.query_tokens, to);
  }
}

void Stager::StageSinks(std::span<const AttendItem> items, int32_t queries) {
  Chunk& chunk = *chunk_;
  chunk.sinks = {Take(chunk.input_bytes, queries * sizeof(float)), queries};
  auto* to = reinterpret_cast<float*>(input_ + chunk.sinks.offset);
  for (const AttendItem& item : items) {
    for (int32_t i = 0; i < item.query_tokens; ++i) to = std::copy_n(item.sinks, step_->heads, to);
  }
  const size_t bytes = queries * UnroundedBytes(pools_[chunk.pool].rows);
  chunk.unrounded_offset = bytes > 0 ? Take(chunk.output_bytes, bytes) : chunk.output_offset;
}

void Stager::StagePlan(std::span<const AttendItem> items) {
  Chunk& chunk = *chunk_;
  chunk.base_layer = items.front().where.layer;
  for (const AttendItem& item : items) {
    chunk.base_layer = std::min(chunk.base_layer, item.where.layer);
  }
  plan_items_.clear();
  for (size_t i = 0; i < items.size(); ++i) {
    RowMap map = MapOf(items[i].where, chunk.base_layer);
    if (!lists_.empty()) map.table_begin = lists_[i].first;
    AppendItems(map, step_->VisibleTo(items[i]), step_->heads, options_.plan_mode, plan_items_);
  }
  const KernelModel model =
      device_.Model(pools_[chunk.pool].rows, step_->precision, MaxQueries(plan_items_));
  KeptPlan& kept = plans_[cursor_.piece++ % kMaxPieces];
  if (model != kept.model || plan_items_ != kept.items) {
    if (options_.plan_mode == PlanMode::kFastest) {
      kept.launches.resize(1);
      PlanSplits(plan_items_, model, kept.launches.front());
    } else {
      PlanInvariantSplits(plan_items_, model, kept.launches);
    }
    kept.model = model;
    kept.items.swap(plan_items_);
  }
  for (const Plan& plan : kept.launches) {
    chunk.launches.push_back({plan, Append<Split>(plan.splits), Append<Merge>(plan.merges)});
  }
}

}  // namespace mla
