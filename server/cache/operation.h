// What callers ask of the cache. An operation borrows its ids, inputs and outputs.
//
// The caller has checked all that does not depend on the cache's contents: layers, heads, query
// tokens and the sizes of tensors. Positions and lengths are as they came, from 0 to 2^32.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "server/base/clock.h"
#include "server/base/errors.h"
#include "server/cache/page_keys.h"
#include "server/executor/step.h"

namespace mla {

using SequenceId = absl::string_view;

// An id as messages show it: in quotes, with all but printable ASCII escaped.
inline std::string Quoted(SequenceId id) { return absl::StrCat("\"", absl::CEscape(id), "\""); }

// Who may use a sequence. A call that gives kNone is not checked.
enum class Owner : uint64_t { kNone = 0 };

// What a caller needs to take a sequence over. It borrows from the sequence.
struct SequenceState {
  std::span<const int32_t> lengths;  // By layer.
  uint64_t revision;                 // The highest of any layer.
  Owner owner;
  uint32_t epoch;  // The highest of any layer.
};

// A field of the request, for messages: "position", or "items[3].position".
struct FieldPrefix {
  int32_t item = -1;

  std::string operator+(absl::string_view field) const {
    return item < 0 ? std::string(field) : absl::StrCat("items[", item, "].", field);
  }
};

// The same operation on several sequences. One that it changes is in no other item.
template <typename Item>
struct Batched {
  Batched() = default;
  // A call that has no list of items is a batch of one.
  Batched(Item item) : items{std::move(item)}, numbered(false) {}

  FieldPrefix PrefixOf(size_t item) const { return {numbered ? static_cast<int32_t>(item) : -1}; }

  std::vector<Item> items;
  bool numbered = true;
};

struct CreateOp {
  SequenceId id;
  Owner owner = Owner::kNone;
  std::span<const PageKey> keys;                       // Of the pages to start with.
  std::function<void(const SequenceState&)> on_state;  // Required with those.
};

struct GetOp {
  SequenceId id;
  std::function<void(const SequenceState&)> on_state;
};

struct AttachOp {
  SequenceId id;
  Owner owner = Owner::kNone;
  Owner previous_owner = Owner::kNone;
  std::function<void(const SequenceState&)> on_state;
};

struct ForkOp {
  SequenceId parent_id;
  SequenceId id;
  std::optional<int64_t> length;
  Owner owner = Owner::kNone;  // Of the new sequence.
  Owner parent_owner = Owner::kNone;
};

struct TruncateOp {
  SequenceId id;
  int64_t length = 0;
  uint64_t revision = 0;
  Owner owner = Owner::kNone;
  uint32_t epoch = 0;
  std::span<const uint32_t> layer_lengths;  // Empty, or by layer in place of `length`.

  int64_t LengthOf(int32_t layer) const {
    return layer_lengths.empty() ? length : layer_lengths[layer];
  }
};

struct ReleaseOp {
  SequenceId id;
  Owner owner = Owner::kNone;
  std::function<void()> on_not_owner;  // In place of a refusal. Required in a batch of several.
};

struct ReserveOp {
  SequenceId id;
  int64_t tokens = 0;  // At most kMaxSequenceTokens.
  Owner owner = Owner::kNone;
};

// It has no effect but to wake the sequence.
struct FetchOp {
  SequenceId id;
  Owner owner = Owner::kNone;
};

struct ResumeOp {
  SequenceId id;
  Owner owner = Owner::kNone;
  uint64_t revision = 0;
  uint32_t epoch = 0;
  // With the reason why not, or else Reason::kUnspecified and what it holds.
  std::function<void(Reason, std::span<const int32_t> lengths, bool behind)> on_result;
};

class Cache;

// The store's work on the cache. It begins a step, so all earlier calls' rows are in place.
struct StoreOp {
  SequenceId id;  // Of the sequence whose calls it must not come in the middle of, if any.
  std::function<void(Cache&)> run;
};

struct PublishOp {
  SequenceId id;
  std::span<const PageKey> keys;
  Owner owner = Owner::kNone;
  std::function<void(int32_t)> on_pages;
  uint64_t revision = 0;
};

struct FindOp {
  std::span<const PageKey> keys;
  std::function<void(int32_t pages, int32_t free_pages)> on_found;
};

struct KeyPagesOp {
  SequenceId id;
  Owner owner = Owner::kNone;
  std::function<void(std::span<const PageKey>, const SequenceState&)> on_keys;
};

struct SequenceSummary {
  SequenceId id;
  int32_t length;
  int32_t pages;
  Clock::duration idle;
  int32_t own_pages;
};

struct ListOp {
  absl::string_view prefix;
  absl::string_view after;
  int32_t most = 0;
  // Called in order. `more` is set for the last if others follow.
  std::function<void(const SequenceSummary&, bool more)> on_sequence;
};

struct DrainOp {
  bool draining = true;
  std::function<void(int32_t)> on_sequences;  // Optional: told how many are left.
};

struct NewRows {
  int64_t position = 0;
  int64_t count = 0;
  uint64_t revision = 0;
  TensorView rows;
  uint32_t epoch = 0;
};

// An operation on some rows of each item, in each of several layers. Its rows are counted layer by
// layer, and within a layer item by item.
template <typename Item>
struct Transfer : Batched<Item> {
  Transfer() = default;
  Transfer(Item item, int32_t layer)
      : Batched<Item>(item), layers{layer}, layer_rows(item.row_count()) {}

  void Add(const Item& item) {
    this->items.push_back(item);
    layer_rows += item.row_count();
  }
  int64_t row_count() const { return layer_rows * std::ssize(layers); }

  std::vector<int32_t> layers;  // Each once.
  int64_t layer_rows = 0;       // The sum over the items.
};

struct WriteItem {
  int64_t row_count() const { return write.count; }

  SequenceId id;
  NewRows write;  // Its rows are those of the first layer. The next layer's lie `layer_rows` on.
  Owner owner = Owner::kNone;
};

struct WriteOp : Transfer<WriteItem> {
  WriteOp() = default;
  WriteOp(SequenceId id, int32_t layer, const NewRows& write, Owner owner = Owner::kNone)
      : Transfer({id, write, owner}, layer) {}

  TensorView keys;  // Of its rows in the index layers, in the same order.
};

struct ReadItem {
  int64_t row_count() const { return count; }

  SequenceId id;  // May be in other items too.
  int64_t position = 0;
  int64_t count = 0;
  Owner owner = Owner::kNone;
};

struct ReadOp : Transfer<ReadItem> {
  ReadOp() = default;
  ReadOp(const ReadItem& item, int32_t layer, HostSpan<uint8_t> data_to = {},
         uint8_t* scales_to = nullptr)
      : Transfer(item, layer), data(data_to), scales(scales_to) {}

  HostSpan<uint8_t> data;  // As in RowRead. Unused if there are more than MaxReadRows.
  uint8_t* scales = nullptr;
  HostSpan<uint8_t> keys;  // Empty, or as WriteOp's.
  uint8_t* key_scales = nullptr;
};

// Row `position + path[i]` becomes row `position + i`, and the rows after the path are dropped.
struct KeptPath {
  int64_t row_count() const { return std::ssize(path); }

  SequenceId id;
  int64_t position = 0;
  std::span<const uint32_t> path;  // Rising, and below kMaxTreeTokens.
  uint64_t revision = 0;
  Owner owner = Owner::kNone;
  uint32_t epoch = 0;
};

using KeepOp = Transfer<KeptPath>;

// What one query token sees in sparse attention.
struct ListedRows {
  HostSpan<const int32_t> positions;  // As AttendItem::listed, where no caller can change them.
  int32_t count = 0;
  uint32_t largest = 0;  // As unsigned, so that a negative one is past any length.
};

// An item's last rows, of which each query token sees only its ancestors and itself.
struct DraftTree {
  int32_t tokens = 0;            // At least the item's query tokens, which are the last of them.
  std::vector<uint64_t> hidden;  // By query token, as AttendArgs::hidden. Empty for a chain.
};

// What a reader attends over: the first `length` rows, as the writer has them in `epoch`.
struct AwaitedRows {
  int32_t length = 0;
  uint32_t epoch = 0;
};

// How the device chooses the rows that each token of a decode attends over.
struct Indexer {
  int32_t heads = 0;
  int32_t top_k = 0;
  QueryView query;                   // [tokens, heads, kIndexKeyWidth]
  const uint8_t* weights = nullptr;  // float32 [tokens, heads]
  uint8_t* positions = nullptr;      // int32 [tokens, top_k], or null.
};

struct DecodeOp {
  struct Item {
    SequenceId id;  // In no other item, if this one writes.
    int32_t query_tokens = 1;
    NewRows write;                            // Ignored if its count is 0.
    std::span<const uint32_t> visible_rows;   // Empty, or [query_tokens].
    std::span<const ListedRows> listed_rows;  // Likewise, but not both.
    Owner owner = Owner::kNone;
    const DraftTree* tree = nullptr;     // Only if it has neither of those lists.
    std::optional<AwaitedRows> awaited;  // Makes it a reader. Then no item writes.

    // How many rows `token` sees of a layer that holds `length`, hidden ones included.
    int32_t VisibleRows(int32_t token, int32_t length) const {
      if (!listed_rows.empty()) return listed_rows[token].count;
      if (!visible_rows.empty()) return static_cast<int32_t>(visible_rows[token]);
      return std::max(0, length - (query_tokens - 1 - token));
    }
  };

  int32_t layer = 0;
  int32_t heads = 0;
  float softmax_scale = 0;
  Precision precision = Precision::kDefault;
  std::vector<Item> items;
  QueryView query;           // [tokens, heads, key_width]
  HostSpan<uint8_t> output;  // [tokens, heads, value_width]
  uint8_t* lse = nullptr;    // float32 [tokens, heads], or null.
  OutputType output_type = OutputType::kBf16;
  // Set if it has readers: how long after its arrival it may wait for their rows.
  std::optional<Clock::duration> max_wait;
  const float* sinks = nullptr;    // [heads], or null.
  TensorView new_keys;             // In an index layer, of all the items' new rows.
  std::optional<Indexer> indexer;  // Then no item has listed rows.
};

using Operation =
    std::variant<Batched<CreateOp>, GetOp, AttachOp, Batched<ForkOp>, Batched<TruncateOp>,
                 Batched<ReleaseOp>, ReserveOp, ListOp, DrainOp, WriteOp, ReadOp, KeepOp, DecodeOp,
                 Batched<FetchOp>, PublishOp, FindOp, KeyPagesOp, Batched<ResumeOp>, StoreOp>;

// Whether its items' sequences must be on the device.
template <typename Op>
inline constexpr bool kNeedsRows =
    std::is_same_v<Op, DecodeOp> || std::is_same_v<Op, Batched<FetchOp>> ||
    requires(Op op) { op.layers; };

// How much of an operation has joined steps. Transfers and decodes may take several.
struct Progress {
  bool begun = false;
  bool done = false;
  int64_t rows = 0;  // Of a transfer.
  int64_t keys = 0;  // How many of those have index keys.
  // The next item, which a transfer counts on through its layers, and that item's next token.
  int32_t item = 0;
  int32_t token = 0;
  int64_t query = 0;  // Of a decode: that token's first.
  // How many of the store's notes its answer could tell of. Unset: all so far.
  std::optional<uint64_t> notes;
};

// Calls `visit` with each sequence that `operation` names.
template <typename Visitor>
void ForEachSequence(const Operation& operation, Visitor visit) {
  const auto visit_ids = [&](const auto& part) {
    if constexpr (requires { part.parent_id; }) visit(part.parent_id);
    if constexpr (requires { part.id; }) visit(part.id);
  };
  std::visit(
      [&](const auto& op) {
        if constexpr (requires { op.items; }) std::ranges::for_each(op.items, visit_ids);
        visit_ids(op);
      },
      operation);
}

}  // namespace mla
