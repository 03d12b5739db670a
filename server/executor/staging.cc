#include "server/executor/staging.h"

#include <algorithm>

namespace mla {
namespace {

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

void Stager::Begin(const Step& step, std::span<const uint8_t> prefetched, Load load) {
  step_ = &step;
  cursor_ = {};
  prefetched_ = prefetched;
  if (step.attends()) work_ = step.work;
  queries_ = (step.sparse_items.size() + step.indexed_items.size()) * step.heads;
  for (const AttendItem& item : step.items) queries_ += item.query_tokens * step.heads;
  cut_ = &CutFor(queries_, load);
}

size_t Stager::StageNext(uint8_t* input, size_t room, Chunk& chunk) {
  Reset(chunk, pools_.size());
  chunk.input_bytes = chunk.prefetched_bytes = prefetched_.size();
  input_ = input;
  room_ = room;
  chunk_ = &chunk;
  const bool rows_are_staged =
      StageRecords(step_->table_updates, cursor_.table_update, chunk.table_updates) &&
      StageRecords(step_->page_copies, cursor_.page_copy, chunk.page_copies) && StageMoves() &&
      StageWrites() && StageReads();
  chunk.row_input_end = chunk.input_bytes;
  cursor_.done = rows_are_staged && StageItems(step_->items, cursor_.item, Rows::kFirst) &&
                 StageItems(step_->sparse_items, cursor_.sparse_item, Rows::kListed) &&
                 StageItems(step_->indexed_items, cursor_.indexed_item, Rows::kChosen);
  prefetched_ = {};
  StageShortRanges();
  const size_t used = std::max(chunk.input_bytes, chunk.output_bytes);
  // What nobody takes, such as unwanted log-sum-exps at the end, need not be copied.
  chunk.output_bytes = 0;
  for (const Delivery& delivery : chunk.deliveries) {
    chunk.output_bytes = std::max(chunk.output_bytes, Aligned(delivery.offset + delivery.bytes));
  }
  for (const DirectRange<uint8_t>& range : chunk.direct_outputs) {
    chunk.output_bytes = std::max(chunk.output_bytes, range.offset + range.bytes);
  }
  return used;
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

}  // namespace mla
