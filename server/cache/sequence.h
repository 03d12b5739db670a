// One sequence's state, and the rules for what may be asked of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "server/cache/cache_layout.h"
#include "server/cache/operation.h"
#include "server/cache/page_table.h"
#include "server/cache/rollbacks.h"
#include "server/cache/stored.h"

namespace mla {

// The fields by which a request names a sequence and gives its owner, for messages.
struct NamingFields {
  FieldPrefix prefix;
  const char* id = "sequence_id";
  const char* owner = "owner";
};

struct Sequence {
  Sequence(int32_t layers, Owner first_owner)
      : owner(first_owner), lengths(layers), fences(layers) {}

  int32_t LongestLayer() const;
  int32_t LongestLayerBut(std::span<const int32_t> layers) const;

  SequenceState State() const;
  bool Admits(Owner caller) const { return caller == Owner::kNone || caller == owner; }

  // These return what the wire contract says for a call that the sequence's state does not allow.
  absl::Status CheckRevision(SequenceId id, int32_t layer, uint64_t revision,
                             FieldPrefix prefix = {}) const;
  absl::Status CheckWrite(SequenceId id, int32_t layer, const NewRows& write,
                          FieldPrefix prefix = {}) const;
  // The write, and the rows that the item asks to see. A reader's need not be there yet.
  absl::Status CheckItem(int32_t layer, const DecodeOp::Item& item, FieldPrefix prefix) const;
  absl::Status CheckPath(std::span<const int32_t> layers, const KeptPath& item,
                         FieldPrefix prefix) const;

  // Whether `item` just appends rows, as nearly all do, and so is sure to pass CheckItem.
  bool Appends(int32_t layer, const DecodeOp::Item& item) const {
    const NewRows& write = item.write;
    return write.position == lengths[layer] && write.count > 0 &&
           write.position + write.count <= kMaxSequenceTokens &&
           write.revision >= fences[layer].revision && item.visible_rows.empty() &&
           item.listed_rows.empty() && item.tree == nullptr;
  }
  // Whether a reader of `layer` would get another answer by waiting.
  bool Lacks(int32_t layer, AwaitedRows awaited) const;
  absl::Status NotWrittenError(int32_t layer, const DecodeOp::Item& item, FieldPrefix prefix) const;
  // Whether `item` repeats the last change to these layers.
  bool HasKept(std::span<const int32_t> layers, const KeptPath& item) const;

  // Takes the length and revision of a write that has passed CheckWrite. A caller that gives no
  // owner and raises the revision has taken the sequence over.
  void Accept(int32_t layer, const NewRows& write, Owner caller) {
    if (write.position < lengths[layer] || write.epoch > fences[layer].epoch) {
      NoteRollback(layer, write);
    }
    if (saved) FallBehind(layer, static_cast<int32_t>(write.position));
    lengths[layer] = static_cast<int32_t>(write.position + write.count);
    Fence& fence = fences[layer];
    if (caller == Owner::kNone && write.revision > fence.revision) owner = Owner::kNone;
    fence = {write.revision, std::max(fence.epoch, write.epoch)};
  }
  // Likewise for a path that has passed CheckPath. Its rows have still to be moved.
  void AcceptPath(int32_t layer, const KeptPath& item);
  // For a saved one whose `layer` changes from `position` on.
  void FallBehind(int32_t layer, int32_t position);

  Owner owner;
  bool behind = false;  // It may lack rows that its caller thinks it has. A truncation ends that.
  bool hidden = false;  // It is behind, and has not been resumed.
  PageList list;        // Just enough pages for the longest layer, and for what is reserved.
  int32_t reserved_tokens = 0;
  Clock::duration last_named{};  // On the directory's clock.
  Clock::duration last_used{};   // Likewise, but a mere renewal of its lease does not count.
  std::vector<int32_t> lengths;
  std::vector<Fence> fences;  // By layer.
  uint64_t last_step = 0;     // The last step that uses its pages or entries.
  Rollbacks rollbacks;
  bool moving_rows = false;  // For a path. Until that ends, it keeps the whole tree's pages.
  std::optional<Standing> saved;
  bool fell_further = false;  // Since the store was last told of `saved`.
  uint64_t notes = 0;         // The store's, when it was made or the store was last told.

 private:
  void NoteRollback(int32_t layer, const NewRows& write);
};

// How many of the path's first rows are already where it wants them.
int32_t RowsInPlace(const KeptPath& item);

// "`field` is `given`, but sequence `id` has another owner", or has none.
absl::Status NotOwnerError(absl::string_view field, Owner given, SequenceId id, Owner actual);

// "`field` is `value`, past the length ...", with the given code.
absl::Status PastLengthError(absl::StatusCode code, absl::string_view field, int64_t value,
                             SequenceId id, int32_t layer, int64_t length);

}  // namespace mla
