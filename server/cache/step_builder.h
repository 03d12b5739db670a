// The step that is being gathered, and the rules for what may still join it.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/cache/cost_model.h"
#include "server/cache/operation.h"
#include "server/cache/sequence.h"
#include "server/executor/step.h"

namespace mla {

// A step runs its page moves and table updates, then its copies, moves, writes and reads, whatever
// order they were asked for in. Two rules make that the same as running the operations one by one:
//
// 1. A sequence that the step already uses cannot be changed in it. So its pages and entries stay
//    held until the step ends, and nothing overwrites a row that an earlier operation reads or
//    writes. Nor is a page copied after it was written: only a fork or a page key could make it
//    shared, and the step would then use both of its holders.
// 2. The source of a page copy cannot be given up in the step, or it might become the destination
//    of another. Rule 1 does not cover this, since the step need not use the source's holders.
//    Pages keeps the list of those, and of the pages that the step brings back from the host.
//
// Engine thread only.
class StepBuilder {
 public:
  StepBuilder(const BackendOptions& layout, CostModel& costs);

  // Begins an empty step. The last one must have been submitted.
  void Begin();
  // `releases` is what Pages has counted so far.
  void End(int64_t releases);
  const Step& step() const { return step_; }
  int64_t work() const { return step_.work; }

  // The page pool adds its table updates and copies to this.
  Step& edits() { return step_; }

  bool Uses(const Sequence& sequence) const { return sequence.last_step == number_; }
  // A step launches one kind of attention kernel.
  bool SuitsKernel(const DecodeOp& op) const;

  void Use(Sequence& sequence) const { sequence.last_step = number_; }
  // These add part of an operation that has passed its checks.
  void AddWrite(Sequence& sequence, int32_t layer, int64_t position, int32_t count,
                const TensorView& rows) {
    writes_attended_ |= sequence.last_step >= last_attention_.number;
    step_.writes.push_back({Locate(sequence, layer), static_cast<int32_t>(position), count, rows});
  }
  // If the last write was to an index layer, gives it `keys` from `next` on, and moves that on.
  void AddKeys(const TensorView& keys, int64_t& next) {
    const RowWrite& write = step_.writes.back();
    if (!HasKeys(write.where)) return;
    const int64_t first = std::exchange(next, next + write.count);
    step_.writes.push_back({KeysOf(write.where), write.position, write.count, keys.From(first)});
  }
  // The rows go to `op`'s outputs, where `progress` says. It counts the keys, but not the rows.
  void AddRead(Sequence& sequence, int32_t layer, int64_t position, int32_t count, const ReadOp& op,
               Progress& progress);
  // Of `item.path[first]` and the `count - 1` after it, those that the layer keeps.
  void AddMoves(Sequence& sequence, int32_t layer, const KeptPath& item, int32_t first,
                int32_t count);
  // Adds the next tokens of `op`, for as long as their work stays within `room`, and at least one.
  // `sequence_of` takes an item's number.
  void AddAttention(const DecodeOp& op, Progress& progress, int64_t room,
                    absl::FunctionRef<Sequence&(int32_t)> sequence_of);

 private:
  // Some tokens of an item, which share a pass over its rows.
  struct Pass {
    int32_t tokens;
    int64_t work;
  };

  Pass NextPass(const DecodeOp& op, const DecodeOp::Item& item, int32_t first, int32_t length,
                int64_t room);
  SequenceLayer Locate(Sequence& sequence, int32_t layer) const {
    Use(sequence);
    return {sequence.list.extent.begin, layer};
  }

  bool HasKeys(SequenceLayer rows) const { return key_layers_[rows.layer] >= 0; }
  SequenceLayer KeysOf(SequenceLayer rows) const {
    return {rows.table_begin, key_layers_[rows.layer], key_pool_};
  }
  void AddChoice(const Indexer& indexer, int64_t token, AttendItem& item);

  const RowLayout rows_;
  const int32_t key_pool_;
  std::vector<int32_t> key_layers_;  // By layer: that pool's, or -1.
  CostModel& costs_;
  Step step_;
  uint64_t number_ = 1;
  struct {
    uint64_t number = 0;
    int64_t releases = 0;  // At its end.
  } last_attention_;       // The last step that attends.
  // This step writes to a sequence that was used in that one, or since.
  bool writes_attended_ = false;
};

}  // namespace mla
