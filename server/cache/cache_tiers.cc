// Parks idle sequences, so that their pages may move to the host, and wakes them for their calls.
#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/cache/cache.h"

namespace mla {

void Cache::ParkIdle(Clock::duration idle) {
  directory_.ForEachUnused(idle, [&](Sequence& sequence) {
    if (sequence.reserved_tokens == 0) pool_.table().Park(sequence.list);
  });
}

// Nothing for an operation that Apply will refuse for a sequence's name or owner.
std::vector<Sequence*> Cache::Sleepers(const Operation& operation) {
  std::vector<Sequence*> sleepers;
  const auto add = [&](const auto& item) {
    const absl::StatusOr<Sequence*> sequence = directory_.Open(item.id, item.owner);
    if (sequence.ok() && !(*sequence)->list.awake()) sleepers.push_back(*sequence);
    return sequence.ok();
  };
  const bool opened = std::visit(
      [&]<typename Op>(const Op& op) {
        if constexpr (std::is_same_v<Op, ReserveOp>) return op.tokens == 0 || add(op);
        if constexpr (kNeedsRows<Op>) return std::ranges::all_of(op.items, add);
        return true;
      },
      operation);
  if (!opened) sleepers.clear();
  return sleepers;
}

// For the operations that can take many pages at once: the fewest that it will.
int64_t Cache::NewPages(const Operation& operation) {
  const auto growth = [&](const Sequence& sequence, int64_t tokens) {
    return pool_.PagesFor(std::min<int64_t>(tokens, kMaxSequenceTokens)) -
           std::ssize(sequence.list.pages);
  };
  if (const auto* op = std::get_if<ReserveOp>(&operation)) {
    const absl::StatusOr<Sequence*> sequence = directory_.Open(op->id, op->owner);
    return sequence.ok() ? growth(**sequence, op->tokens) : 0;
  }
  const auto* op = std::get_if<WriteOp>(&operation);
  if (op == nullptr) return 0;
  int64_t pages = 0;
  for (const WriteItem& item : op->items) {
    const absl::StatusOr<Sequence*> sequence = directory_.Open(item.id, item.owner);
    if (!sequence.ok()) return 0;
    for (const int32_t layer : op->layers) {
      if (!(*sequence)->CheckWrite(item.id, layer, item.write, {}).ok()) return 0;
    }
    pages += growth(**sequence, item.write.position + item.write.count);
  }
  return pages;
}

absl::StatusOr<bool> Cache::Wake(const Operation& operation) {
  MLA_ASSIGN_OR_RETURN(const bool awake, WakeSleepers(operation));
  if (awake &&
      (layout_.host_pages == 0 || !pages().MakeRoom(NewPages(operation), builder_.edits()))) {
    return true;
  }
  step_has_operations_ |= !builder_.step().empty();  // Or a wait would keep out what it waits for.
  return false;
}

// The operation waits for the next step, since its own table updates could clash with these.
absl::StatusOr<bool> Cache::WakeSleepers(const Operation& operation) {
  if (pool_.table().sleeping_lists() == 0) return true;
  const std::vector<Sequence*> sleepers = Sleepers(operation);
  if (sleepers.empty()) return true;
  std::vector<PageList*> lists(sleepers.size());
  std::ranges::transform(sleepers, lists.begin(), [](Sequence* each) { return &each->list; });
  absl::StatusOr<bool> ready = pool_.table().Wake(lists, builder_.edits());
  if (!ready.ok()) ++totals_.refused_wakes;
  if (!ready.ok() || *ready) return ready;
  for (Sequence* const sequence : sleepers) builder_.Use(*sequence);
  return false;
}

absl::Status Cache::Run(const Batched<FetchOp>& op) {
  for (size_t i = 0; i < op.items.size(); ++i) {
    const FetchOp& item = op.items[i];
    MLA_RETURN_IF_ERROR(directory_.Open(item.id, item.owner, {op.PrefixOf(i)}).status());
  }
  return absl::OkStatus();
}

}  // namespace mla
