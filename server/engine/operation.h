// What callers ask of the cache. An operation borrows its ids, inputs and outputs.
//
// The caller has checked all that does not depend on the cache's contents: layers, heads, query
// tokens and the sizes of tensors. Positions and lengths are as they came, from 0 to 2^32.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "kernels/backend.h"

namespace mla {

using SequenceId = absl::string_view;

// An id as messages show it: in quotes, with all but printable ASCII escaped.
inline std::string Quoted(SequenceId id) { return absl::StrCat("\"", absl::CEscape(id), "\""); }

struct CreateOp {
  SequenceId id;
};

struct GetOp {
  SequenceId id;
  uint32_t* lengths;  // [layers]
};

struct ForkOp {
  SequenceId parent_id;
  SequenceId id;
  std::optional<int64_t> length;
};

struct TruncateOp {
  SequenceId id;
  int64_t length = 0;
  uint64_t revision = 0;
};

struct ReleaseOp {
  SequenceId id;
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
};

struct ReadOp {
  SequenceId id;
  int32_t layer = 0;
  int64_t position = 0;
  int64_t count = 0;
  uint8_t* data = nullptr;  // As in RowRead. Unused if `count` is above MaxReadRows.
  uint8_t* scales = nullptr;
  bool pinned = false;
};

struct DecodeOp {
  struct Item {
    SequenceId id;  // In no other item, if this one writes.
    int32_t query_tokens = 1;
    NewRows write;                           // Ignored if its count is 0.
    std::span<const uint32_t> visible_rows;  // Empty, or [query_tokens].
  };

  int32_t layer = 0;
  int32_t heads = 0;
  float softmax_scale = 0;
  Precision precision = Precision::kDefault;
  std::vector<Item> items;
  TensorView query;           // [tokens, heads, 576]
  uint8_t* output = nullptr;  // bf16 [tokens, heads, 512]
  uint8_t* lse = nullptr;     // float32 [tokens, heads], or null.
  bool output_pinned = false;
};

using Operation =
    std::variant<CreateOp, GetOp, ForkOp, TruncateOp, ReleaseOp, WriteOp, ReadOp, DecodeOp>;

// Calls `visit` with each sequence that `operation` names.
template <typename Visitor>
void ForEachSequence(const Operation& operation, Visitor visit) {
  std::visit(
      [&](const auto& op) {
        if constexpr (requires { op.parent_id; }) visit(op.parent_id);
        if constexpr (requires { op.items; }) {
          for (const auto& item : op.items) visit(item.id);
        } else {
          visit(op.id);
        }
      },
      operation);
}

}  // namespace mla
