// What callers ask of the cache. An operation borrows its ids, inputs and outputs.
//
// The caller has checked all that does not depend on the cache's contents: layers, heads, query
// tokens and the sizes of tensors. Positions and lengths are as they came, from 0 to 2^32.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "server/base/clock.h"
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
};

struct CreateOp {
  SequenceId id;
  Owner owner = Owner::kNone;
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
};

struct ReleaseOp {
  SequenceId id;
  Owner owner = Owner::kNone;
};

struct ReserveOp {
  SequenceId id;
  int64_t tokens = 0;  // At most kMaxSequenceTokens.
  Owner owner = Owner::kNone;
};

struct SequenceSummary {
  SequenceId id;
  int32_t length;
  int32_t pages;
  Clock::duration idle;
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
};

struct WriteOp {
  SequenceId id;
  int32_t layer = 0;
  NewRows write;
  Owner owner = Owner::kNone;
};

struct ReadOp {
  SequenceId id;
  int32_t layer = 0;
  int64_t position = 0;
  int64_t count = 0;
  HostSpan<uint8_t> data;  // As in RowRead. Unused if `count` is above MaxReadRows.
  uint8_t* scales = nullptr;
  Owner owner = Owner::kNone;
};

// What one query token sees in sparse attention.
struct ListedRows {
  HostSpan<const int32_t> positions;  // As AttendItem::listed, where no caller can change them.
  int32_t count = 0;
  uint32_t largest = 0;  // As unsigned, so that a negative one is past any length.
};

struct DecodeOp {
  struct Item {
    SequenceId id;  // In no other item, if this one writes.
    int32_t query_tokens = 1;
    NewRows write;                            // Ignored if its count is 0.
    std::span<const uint32_t> visible_rows;   // Empty, or [query_tokens].
    std::span<const ListedRows> listed_rows;  // Likewise, but not both.
    Owner owner = Owner::kNone;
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
};

using Operation = std::variant<CreateOp, GetOp, AttachOp, ForkOp, TruncateOp, ReleaseOp, ReserveOp,
                               ListOp, DrainOp, WriteOp, ReadOp, DecodeOp>;

// How much of an operation has joined steps. Writes, reads and decodes may take several.
struct Progress {
  bool begun = false;
  bool done = false;
  int64_t rows = 0;  // Of a write or a read.
  // Of a decode: its next item, that item's next token, and that token's first query.
  int32_t item = 0;
  int32_t token = 0;
  int64_t query = 0;
};

// Calls `visit` with each sequence that `operation` names.
template <typename Visitor>
void ForEachSequence(const Operation& operation, Visitor visit) {
  std::visit(
      [&](const auto& op) {
        if constexpr (requires { op.parent_id; }) visit(op.parent_id);
        if constexpr (requires { op.items; }) {
          for (const auto& item : op.items) visit(item.id);
        } else if constexpr (requires { op.id; }) {
          visit(op.id);
        }
      },
      operation);
}

}  // namespace mla
