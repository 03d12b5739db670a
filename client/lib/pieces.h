// How a batch is cut into calls. These are plain functions of values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "mla/decoder.h"

namespace mla {

// Query tokens or rows [first, first + count) of one item.
struct ItemPart {
  size_t item = 0;
  size_t first = 0;
  size_t count = 0;
};

// One call of a decode. An item's new rows all go with its first token.
struct DecodePiece {
  std::vector<ItemPart> parts;
  // It attends to rows that an earlier piece writes, and writes none itself.
  bool follows_writes = false;
  // Its share of each of the batch's tensors.
  size_t first_token = 0;
  size_t tokens = 0;
  size_t first_new_row = 0;
  size_t new_rows = 0;
  size_t first_listed_row = 0;
  size_t listed_rows = 0;
};

struct PieceLimits {
  size_t token_bytes = 0;  // A token's queries and results.
  size_t row_bytes = 0;    // With its index key. 0 for readers, who send no rows.
  // Only a tree, or a single token with its item's rows, makes a larger piece.
  size_t piece_bytes = 0;
  size_t max_items = 0;
  size_t max_query_tokens = 0;
};

// In the order of the batch's tokens. An item with none is left out.
std::vector<DecodePiece> CutDecode(std::span<const Decoder::Item> items, const PieceLimits& limits);

// One call of a write or a read: the same parts of `layers` layers, from the `first_layer`th of
// those that were chosen.
struct RowPiece {
  std::vector<ItemPart> parts;
  size_t first_layer = 0;
  size_t layers = 1;
  size_t rows = 0;  // In all its layers. They start where the last piece's end.
};

// Cuts a tensor of [layers, sum of counts] rows. Whole layers share a piece if `may_join` says, of
// the later one, that it may.
std::vector<RowPiece> CutRows(std::span<const uint32_t> counts, size_t layers, size_t max_rows,
                              size_t max_items, const std::function<bool(size_t)>& may_join);

}  // namespace mla
