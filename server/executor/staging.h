// Lays a step out in staging buffers, in as many chunks as it needs. Pure host code.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/device.h"
#include "kernels/plan/plan.h"
#include "server/executor/backend_options.h"
#include "server/executor/step.h"

namespace mla {

// `count` records at byte `offset` of a staging buffer.
struct Section {
  size_t offset = 0;
  int32_t count = 0;
};

// Output bytes, and where the caller wants them.
struct Delivery {
  uint8_t* to;
  size_t offset;
  size_t bytes;
};

// Bytes of a device buffer that travel straight from or to the caller's pinned memory.
template <typename Byte>
struct DirectRange {
  Byte* host;
  size_t offset;
  size_t bytes;
};

// One pool's lists of RowTransfer.
struct Transfers {
  // Moved rows pass through the start of the output buffer, before anything else uses it.
  Section moved_from;
  Section moved_to;
  Section writes;  // Of rows in the input buffer.
  Section reads;   // Of rows to the output buffer.
};

// One plan, with its tables in the input buffer.
struct AttendLaunch {
  PlanCounts counts;
  Section splits;
  Section merges;
};

// What the indexer needs for a chunk's tokens, as in ChooseRowsArgs.
struct Choices {
  // In the input buffer.
  Section maps;
  Section visible;
  Section hidden;
  Section query;
  Section query_scales;
  Section weights;
  // In the output buffer.
  std::optional<size_t> positions_offset;
  size_t slots_offset = 0;

  int32_t list_stride = 0;
  int32_t max_visible = 0;
};

// As much of a step as fits one input and one output buffer.
struct Chunk {
  size_t input_bytes = 0;
  size_t output_bytes = 0;

  // In the input buffer.
  size_t prefetched_bytes = 0;  // At its start, and not in staging.
  Section table_updates;
  Section page_copies;
  std::vector<Transfers> transfers;    // By pool.
  size_t row_input_end = 0;            // The row kernels read nothing after this.
  std::vector<AttendLaunch> launches;  // Several only if the plan is batch-invariant.
  Section query;
  Section query_scales;  // Empty unless some query has a factor.
  Section visible;
  Section hidden;     // Empty unless some token hides rows.
  Section sinks;      // One for each query, if the step has sinks.
  Section row_lists;  // Empty unless the items are sparse.
  size_t listed_rows_offset = 0;
  Choices choices;                                        // Empty unless they are indexed.
  std::vector<DirectRange<const uint8_t>> direct_inputs;  // By offset. Not filled in staging.

  // In the output buffer.
  size_t output_offset = 0;
  size_t lse_offset = 0;
  size_t unrounded_offset = 0;  // With sinks: of attention's float32 output, before it meets them.
  std::vector<Delivery> deliveries;
  std::vector<DirectRange<uint8_t>> direct_outputs;  // By offset.

  int32_t pool = 0;        // That its items attend over.
  int32_t base_layer = 0;  // The splits' slots count from the start of this layer.

  std::optional<size_t> turn;  // Which of the device's attention streams it takes, if any.
  bool overlaps = false;       // As Stager::overlaps.
};

// What a step finds the device doing.
enum class Load : uint8_t {
  kIdle,
  kBusy,
  kBusyApart,  // With work that the step need not wait for.
};

class Stager {
 public:
  // A large step's items are cut into at most this many pieces, so that one's copies overlap the
  // next one's kernels. Only the lack of room makes more.
  static constexpr int kMaxPieces = 4;

  Stager(const Device& device, const BackendOptions& options)
      : device_(device), options_(options), pools_(options.pools()), transfers_(pools_.size()) {}

  // `step` must stay valid until it is done.
  // The device's input buffer for the first chunk starts with `prefetched`, which may be queries.
  void Begin(const Step& step, std::span<const uint8_t> prefetched, Load load);
  // Whether the step's row kernels and first piece may start during the last step's attention.
  bool overlaps() const;
  // How much of a step's `query_bytes` its first chunk would take. None if sending that early would
  // not pay.
  size_t PrefetchBytes(size_t query_bytes, Load load) const;
  // Fills `input` with the next part of the step and describes it in `chunk`. Each buffer has
  // `room` bytes, at least kMinStagingBytes. Returns how many of those it uses, in the fuller one.
  size_t StageNext(uint8_t* input, size_t room, Chunk& chunk);
  bool done() const { return cursor_.done; }

 private:
  static constexpr size_t kAlignment = 16;
  // Room that is never handed out, so that padding between sections always fits.
  static constexpr size_t kPaddingBytes = 64 * kAlignment;

  struct Cut;

  // Which an item's tokens see.
  enum class Rows : uint8_t { kFirst, kListed, kChosen };

  // A plan and what it was made for: the layers of one token all have the same.
  struct KeptPlan {
    std::vector<Plan> launches;
    KernelModel model{};
    std::vector<PlanItem> items;
  };

  // How far the step has been staged.
  struct Cursor {
    size_t table_update = 0;
    size_t page_copy = 0;
    size_t move = 0;
    size_t write = 0;
    size_t read = 0;
    size_t item = 0;
    size_t sparse_item = 0;
    size_t indexed_item = 0;
    int32_t piece = 0;
    int32_t row = 0;  // Within the current write or read.
    bool done = false;
  };

  // Each returns whether its whole list has now been staged.
  template <typename Record>
  bool StageRecords(const std::vector<Record>& records, size_t& next, Section& section);
  bool StageMoves();
  bool StageWrites();
  bool StageReads();
  bool StageItems(const std::vector<AttendItem>& all, size_t& next, Rows seen);

  // In staging_items.cc, with that last one.
  void StageQueries(std::span<const AttendItem> items, int32_t queries, bool prefetched);
  void StageFactors(std::span<const AttendItem> items, int32_t queries);
  void StageHidden(std::span<const AttendItem> items, int32_t tokens);
  void StageSinks(std::span<const AttendItem> items, int32_t queries);
  void StageLists(std::span<const AttendItem> items);
  void StagePositions(std::span<const RowChoice> choices);
  void StageChoices(std::span<const RowChoice> choices);
  int32_t ListStride() const { return Aligned(step_->top_k * sizeof(int32_t)) / sizeof(int32_t); }
  size_t PrefetchedQueries(std::span<const AttendItem> items) const;
  const Cut& CutFor(size_t queries, Load load) const;
  size_t UnroundedBytes(const RowLayout& rows) const;
  size_t QueriesThatFit(const RowLayout& rows, Rows seen) const;
  void StagePlan(std::span<const AttendItem> items);

  void PutInput(HostSpan<const uint8_t> from, size_t offset);
  void GetOutput(HostSpan<uint8_t> to, size_t offset);
  void StageShortRanges();

  static size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }
  // Takes `bytes` from a buffer of which `used` are in use, and returns their offset.
  static size_t Take(size_t& used, size_t bytes) {
    return std::exchange(used, used + Aligned(bytes));
  }
  // Makes `section` the next `count` records of the input buffer, for the caller to fill.
  template <typename Record>
  Record* Room(Section& section, size_t count) {
    section = {Take(chunk_->input_bytes, count * sizeof(Record)), static_cast<int32_t>(count)};
    return reinterpret_cast<Record*>(input_ + section.offset);
  }
  template <typename Record>
  Section Append(std::span<const Record> records) {
    Section section;
    std::copy_n(records.data(), records.size(), Room<Record>(section, records.size()));
    return section;
  }
  void AppendTransfers(Section Transfers::* list);
  void AddTransfer(SequenceLayer where, int32_t row, DType dtype, size_t data, size_t scales);
  size_t Left(size_t used) const { return room_ - std::min(room_, used + kPaddingBytes); }
  size_t InputRoom(size_t promised) const { return Left(chunk_->input_bytes + promised); }
  size_t OutputRoom() const { return Left(chunk_->output_bytes); }
  RowMap MapOf(SequenceLayer where, int32_t base_layer = 0) const {
    return {where.table_begin,
            (where.layer - base_layer) * options_.LayerSlots(pools_[where.pool])};
  }

  const Device& device_;
  const BackendOptions options_;
  const std::vector<PoolOptions> pools_;

  const Step* step_ = nullptr;
  Cursor cursor_;
  size_t queries_ = 0;
  // Of the last step that attends. A prefetch goes by it, since the layers of a token are alike.
  int64_t work_ = 0;
  const Cut* cut_ = nullptr;
  std::span<const uint8_t> prefetched_;
  uint8_t* input_ = nullptr;
  size_t room_ = 0;
  Chunk* chunk_ = nullptr;

  std::vector<std::vector<RowTransfer>> transfers_;  // By pool.
  size_t transfer_bytes_ = 0;                        // What those will take.
  std::vector<uint8_t> scales_;                      // Of the chunk's writes.
  std::vector<RowList> lists_;                       // Of the chunk's items, if they are not dense.
  std::vector<PlanItem> plan_items_;
  std::array<KeptPlan, kMaxPieces> plans_;
};

}  // namespace mla
