#include "server/executor/pools.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/portable/launch.h"

namespace mla {
namespace {

// The indexer scores as many tokens at once as fit in this: 64 that see 131,072 rows each.
constexpr size_t kIndexScratchBytes = ChooseScratchBytes(64, 1 << 17);

}  // namespace

absl::Status AllocateInto(Device& device, Buffer& buffer, const char* what, Memory memory,
                          size_t bytes) {
  absl::StatusOr<Buffer> result = device.Allocate(memory, std::max<size_t>(bytes, 1));
  if (!result.ok()) {
    return absl::Status(result.status().code(),
                        absl::StrCat("no room for ", what, ": ", result.status().message()));
  }
  buffer = *std::move(result);
  return absl::OkStatus();
}

absl::Status Pools::Allocate(HostTier& host_tier) {
  MLA_RETURN_IF_ERROR(AllocateInto(device_, page_table_, "the page table", Memory::kDevice,
                                   options_.table_entries * sizeof(int32_t)));
  size_t scratch_bytes = 0;
  for (const PoolOptions& options : options_.pools()) {
    Pool& pool = pools_.emplace_back(Pool{options.layers, options_.LayerSlots(options)});
    const RowLayout& rows = options.rows;
    const size_t count = static_cast<size_t>(pool.layer_slots) * pool.layers;
    MLA_RETURN_IF_ERROR(
        AllocateInto(device_, pool.rows, "the cache", Memory::kDevice, count * rows.row_stride));
    MLA_RETURN_IF_ERROR(AllocateInto(device_, pool.scales, "the cache's scales", Memory::kDevice,
                                     count * rows.scale_stride));
    pool.view = {pool.rows.get(), pool.scales.get(), page_table(), rows};
    host_tier.AddPool(pool.view, pool.layers, pool.layer_slots);
    if (!options.attended) {
      scratch_bytes = std::max(scratch_bytes, kIndexScratchBytes);
      continue;
    }
    for (const Precision precision : kPrecisions) {
      const KernelModel widest = device_.Model(rows, precision, kMaxItemQueries);
      scratch_bytes =
          std::max<size_t>(scratch_bytes, MaxScratchBytes(rows, widest, options_.plan_mode));
    }
  }
  for (Buffer& scratch : std::span(scratch_).first(device_.attention_streams() ? 2 : 1)) {
    MLA_RETURN_IF_ERROR(AllocateInto(device_, scratch, "scratch", Memory::kDevice, scratch_bytes));
  }
  return absl::OkStatus();
}

absl::Status Pools::LaunchRowKernels(const StagedChunk& staged) {
  const Chunk& chunk = staged.chunk;
  const Stream stream = staged.stream;
  if (const Section updates = chunk.table_updates; updates.count > 0) {
    MLA_RETURN_IF_ERROR(device_.UpdateTable(
        stream, {page_table(), staged.Input<TableUpdate>(updates), updates.count}));
  }
  const auto transfer = [&](auto kernel, const Pool& pool, Section rows, uint8_t* buffer) {
    if (rows.count == 0) return absl::OkStatus();
    return (device_.*kernel)(stream,
                             {pool.view, staged.Input<RowTransfer>(rows), buffer, rows.count});
  };
  for (size_t i = 0; i < pools_.size(); ++i) {
    const Pool& pool = pools_[i];
    if (const Section copies = chunk.page_copies; copies.count > 0) {
      MLA_RETURN_IF_ERROR(device_.CopyPages(stream, {pool.view, staged.Input<PageCopy>(copies),
                                                     copies.count, pool.layers, pool.layer_slots}));
    }
    const Transfers& lists = chunk.transfers[i];
    MLA_RETURN_IF_ERROR(transfer(&Device::ReadRows, pool, lists.moved_from, staged.output));
    MLA_RETURN_IF_ERROR(transfer(&Device::WriteRows, pool, lists.moved_to, staged.output));
    MLA_RETURN_IF_ERROR(transfer(&Device::WriteRows, pool, lists.writes, staged.input));
  }
  // Only now, since every pool's moves pass through the bytes that reads fill.
  for (size_t i = 0; i < pools_.size(); ++i) {
    MLA_RETURN_IF_ERROR(
        transfer(&Device::ReadRows, pools_[i], chunk.transfers[i].reads, staged.output));
  }
  return absl::OkStatus();
}

absl::Status Pools::LaunchIndexer(const Step& step, const StagedChunk& staged, int32_t* slots) {
  const Choices& choices = staged.chunk.choices;
  const size_t token_bytes = ChooseScratchBytes(1, std::max(choices.max_visible, 1));
  const auto most = static_cast<int32_t>(kIndexScratchBytes / token_bytes);
  const std::optional<size_t> positions = choices.positions_offset;
  for (int32_t token = 0; token < choices.maps.count; token += most) {
    const int64_t head = int64_t{token} * step.index_heads;
    const int64_t entry = int64_t{token} * choices.list_stride;
    MLA_RETURN_IF_ERROR(device_.ChooseRows(
        staged.stream,
        {.keys = pools_[options_.key_pool()].view,
         .maps = staged.Input<RowMap>(choices.maps) + token,
         .visible = staged.Input<int32_t>(choices.visible) + token,
         .hidden = staged.Input<uint64_t>(choices.hidden) + token,
         .query = staged.Input<uint16_t>(choices.query) + head * kIndexKeyWidth,
         .query_scales = staged.Input<float>(choices.query_scales) + head,
         .weights = staged.Input<float>(choices.weights) + head,
         .tokens = std::min(most, choices.maps.count - token),
         .heads = step.index_heads,
         .top_k = step.top_k,
         .max_visible = choices.max_visible,
         .positions =
             positions ? reinterpret_cast<int32_t*>(staged.output + *positions) + entry : nullptr,
         .slots = slots + entry,
         .list_stride = choices.list_stride,
         .scratch = ScratchOf(staged.chunk)}));
  }
  return absl::OkStatus();
}

absl::Status Pools::LaunchAttention(const Step& step, const StagedChunk& staged) {
  const Chunk& chunk = staged.chunk;
  if (chunk.launches.empty()) return absl::OkStatus();
  const Stream stream = staged.stream;
  const Pool& pool = pools_[chunk.pool];
  CacheView cache = CacheFrom(pool.view, int64_t{chunk.base_layer} * pool.layer_slots);
  if (const Section lists = chunk.row_lists; lists.count > 0) {
    cache.page_table = reinterpret_cast<int32_t*>(staged.input + chunk.listed_rows_offset);
    cache.layout = cache.layout.Paged(1);
    MLA_RETURN_IF_ERROR(device_.LocateRows(
        stream, {pool.view, staged.Input<RowList>(lists), cache.page_table, lists.count}));
  } else if (chunk.choices.maps.count > 0) {
    cache.page_table = reinterpret_cast<int32_t*>(staged.output + chunk.choices.slots_offset);
    cache.layout = cache.layout.Paged(1);
    MLA_RETURN_IF_ERROR(LaunchIndexer(step, staged, cache.page_table));
  }
  AttendArgs args = {.cache = cache,
                     .query = staged.Input<uint16_t>(chunk.query),
                     .query_scales = staged.Input<float>(chunk.query_scales),
                     .visible = staged.Input<int32_t>(chunk.visible),
                     .output = staged.output + chunk.output_offset,
                     .lse = reinterpret_cast<float*>(staged.output + chunk.lse_offset),
                     .output_type = step.output_type,
                     .heads = step.heads,
                     .softmax_scale = step.softmax_scale,
                     .precision = step.precision,
                     .hidden = staged.Input<uint64_t>(chunk.hidden)};
  std::optional<portable::JoinResults::Args> join;
  if (const Section sinks = chunk.sinks; sinks.count > 0) {
    join = portable::JoinAfter(args, sinks.count, staged.output + chunk.unrounded_offset,
                               staged.Input<float>(sinks), sinks.count);
  }
  for (const AttendLaunch& launch : chunk.launches) {
    args.plan = {launch.counts, staged.Input<Split>(launch.splits),
                 staged.Input<Merge>(launch.merges), reinterpret_cast<float*>(ScratchOf(chunk))};
    MLA_RETURN_IF_ERROR(device_.Attend(stream, args));
  }
  return join ? portable::LaunchOverQueries(device_, stream, *join) : absl::OkStatus();
}

}  // namespace mla
