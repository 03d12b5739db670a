#include "pieces.h"

#include <algorithm>

#include "chain.h"

namespace mla {
namespace {

DecodePiece PieceAfter(const DecodePiece& last) {
  return {.first_token = last.first_token + last.tokens,
          .first_new_row = last.first_new_row + last.new_rows,
          .first_listed_row = last.first_listed_row + last.listed_rows};
}

}  // namespace

std::vector<DecodePiece> CutDecode(std::span<const Decoder::Item> items,
                                   const PieceLimits& limits) {
  std::vector<DecodePiece> pieces;
  size_t piece_bytes = 0;
  for (size_t index = 0; index < items.size(); ++index) {
    const Decoder::Item& item = items[index];
    const size_t token_bytes = limits.token_bytes + item.listed_rows * sizeof(int32_t);
    const size_t most = IsChain(item.parents) ? std::clamp<size_t>(limits.piece_bytes / token_bytes,
                                                                   1, limits.max_query_tokens)
                                              : item.query_tokens;
    const bool writes = item.new_rows > 0 && limits.row_bytes > 0;
    for (size_t first = 0; first < item.query_tokens; first += most) {
      const size_t count = std::min(most, item.query_tokens - first);
      const size_t rows = writes && first == 0 ? item.new_rows : 0;
      const size_t bytes = count * token_bytes + rows * limits.row_bytes;
      const bool follows_writes = writes && first > 0;
      if (pieces.empty() || pieces.back().follows_writes != follows_writes ||
          pieces.back().parts.size() == limits.max_items ||
          piece_bytes + bytes > limits.piece_bytes) {
        pieces.push_back(pieces.empty() ? DecodePiece() : PieceAfter(pieces.back()));
        pieces.back().follows_writes = follows_writes;
        piece_bytes = 0;
      }
      DecodePiece& piece = pieces.back();
      piece.parts.push_back({index, first, count});
      piece.tokens += count;
      piece.new_rows += rows;
      piece.listed_rows += count * item.listed_rows;
      piece_bytes += bytes;
    }
  }
  return pieces;
}

std::vector<RowPiece> CutRows(std::span<const uint32_t> counts, size_t layers, size_t max_rows,
                              size_t max_items, const std::function<bool(size_t)>& may_join) {
  std::vector<RowPiece> of_a_layer;
  for (size_t item = 0; item < counts.size(); ++item) {
    for (size_t first = 0; first < counts[item];) {
      if (of_a_layer.empty() || of_a_layer.back().rows == max_rows ||
          of_a_layer.back().parts.size() == max_items) {
        of_a_layer.emplace_back();
      }
      RowPiece& piece = of_a_layer.back();
      const size_t count = std::min(counts[item] - first, max_rows - piece.rows);
      piece.parts.push_back({item, first, count});
      piece.rows += count;
      first += count;
    }
  }
  std::vector<RowPiece> pieces;
  for (size_t layer = 0; layer < layers; ++layer) {
    if (layer > 0 && of_a_layer.size() == 1 &&
        pieces.back().rows + of_a_layer[0].rows <= max_rows && may_join(layer)) {
      ++pieces.back().layers;
      pieces.back().rows += of_a_layer[0].rows;
      continue;
    }
    for (const RowPiece& piece : of_a_layer) pieces.emplace_back(piece).first_layer = layer;
  }
  return pieces;
}

}  // namespace mla
