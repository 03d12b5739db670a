#include "server/cache/cache.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/cache/cache_layout.h"

namespace mla {

Cache::Cache(const BackendOptions& layout, CostModel& costs, bool keep_published, StoreLink* store)
    : layout_(layout),
      costs_(costs),
      store_(store),
      pool_(layout, keep_published, store),
      builder_(layout, costs) {}

void Cache::BeginStep() {
  builder_.Begin();
  step_has_operations_ = false;
}

void Cache::EndStep() {
  builder_.End(pool_.pages().releases());
  for (const SequenceId id : to_trim_) pool_.Trim(*directory_.Peek(id));
  to_trim_.clear();
  pool_.table().pages().EndStep();
}

bool Cache::CanJoin(const Operation& operation) const {
  if (!step_has_operations_) return true;             // Spares a lone call the look-ups.
  if (pool_.pages().withholds_pages()) return false;  // It might be refused for want of those.
  if (const auto* op = std::get_if<DecodeOp>(&operation)) {
    return builder_.SuitsKernel(*op) &&
           std::ranges::all_of(op->items, [&](const DecodeOp::Item& item) {
             return item.write.count == 0 ||
                    CanChange(item.id, item.write.position + item.write.count);
           });
  }
  const auto can_change_all = [this](const auto& op, auto least_length) {
    return std::ranges::all_of(
        op.items, [&](const auto& item) { return CanChange(item.id, least_length(item)); });
  };
  if (const auto* op = std::get_if<WriteOp>(&operation)) {
    return can_change_all(
        *op, [](const WriteItem& item) { return item.write.position + item.write.count; });
  }
  if (const auto* op = std::get_if<KeepOp>(&operation)) {
    return can_change_all(*op, [](const KeptPath&) { return kMaxSequenceTokens; });
  }
  if (const auto* op = std::get_if<Batched<TruncateOp>>(&operation)) {
    return can_change_all(*op, [](const TruncateOp& item) { return item.length; });
  }
  if (const auto* op = std::get_if<Batched<ReleaseOp>>(&operation)) {
    return can_change_all(*op, [](const ReleaseOp&) { return 0; });
  }
  if (const auto* op = std::get_if<ReserveOp>(&operation)) return CanChange(op->id, 0);
  return !std::holds_alternative<StoreOp>(operation);
}

bool Cache::CanChange(SequenceId id, int64_t length) const {
  const Sequence* const sequence = directory_.Peek(id);
  return sequence == nullptr ||
         (!builder_.Uses(*sequence) && !pool_.HoldsPageInTransit(*sequence, length));
}

absl::Status Cache::Apply(const Operation& operation, Progress& progress, int64_t room) {
  MLA_RETURN_IF_ERROR(std::visit([this](const auto& op) { return Run(op); }, operation));
  if (store_ != nullptr) {
    uint64_t notes = 0;
    ForEachSequence(operation, [&](SequenceId id) { notes = std::max(notes, TellStore(id)); });
    // These tell of nothing but the sequences that they name.
    if (std::visit([]<typename Op>(const Op&) { return kNeedsRows<Op>; }, operation)) {
      progress.notes = notes;
    }
  }
  Continue(operation, progress, room);
  return absl::OkStatus();
}

void Cache::Continue(const Operation& operation, Progress& progress, int64_t room) {
  step_has_operations_ = true;
  std::visit(
      [&]<typename Op>(const Op& op) {
        if constexpr (std::is_same_v<Op, DecodeOp>) {
          AddItems(op, progress, room);
        } else if constexpr (requires { op.layers; }) {
          AddRows(op, progress, room);
        } else {
          progress.done = true;
        }
      },
      operation);
  progress.begun = true;
}

int64_t Cache::EstimateWork(const DecodeOp& op) const {
  int64_t work = 0;
  for (const DecodeOp::Item& item : op.items) {
    // One that does not exist, or is too short, will be refused, unless other calls come first.
    const Sequence* const sequence = directory_.Peek(item.id);
    const int64_t length = sequence == nullptr ? 0 : sequence->lengths[op.layer];
    const int64_t rows = item.awaited ? item.awaited->length : length + item.write.count;
    work +=
        costs_.Work(op, item, static_cast<int32_t>(std::min<int64_t>(rows, kMaxSequenceTokens)));
  }
  return work;
}

std::vector<std::string> Cache::ReleaseIdle(Clock::duration lease) {
  std::vector<std::string> idle = directory_.IdleFor(lease);
  for (const std::string& id : idle) Run(ReleaseOp{id}).IgnoreError();
  return idle;
}

CacheStats Cache::stats() const {
  const PageTable& table = pool_.table();
  return {.total_pages = table.total_pages(),
          .free_pages = table.free_pages(),
          .shared_pages = table.shared_pages(),
          .free_table_entries = table.free_entries(),
          .sequences = directory_.size(),
          .draining = directory_.draining(),
          .tiers = pool_.pages().stats(),
          .totals = totals_};
}

}  // namespace mla
