// One thread's pass over some of a token's index keys, for every instruction set. Include inside a
// target.
//
// The index heads are the queries of attention's own score product. A tile of keys is widened once
// and scored against one panel of heads after another, since all of them together would fill L1. A
// key of 132 bytes costs 2,048 multiply-adds for each panel, so arithmetic is the limit.
#pragma once

#include "kernels/cpu/tile.h"

namespace mla::cpu {

template <typename Base, template <typename> typename Products>
class KeyPass {
 public:
  static void Score(const ChooseRowsArgs& args, int32_t token, portable::RowRange rows,
                    void* scratch) {
    auto* pass = new (scratch) KeyPass(args, token);
    pass->Run(rows);
    pass->~KeyPass();
  }

 private:
  using Isa = Shaped<Base, kIndexKeyRows.shape()>;
  using Element = typename Isa::Element;
  using Floats = typename Isa::Floats;
  static constexpr int kKeyLines = 3;  // Two of codes, and the scale's.

  // Leaves the arrays uninitialised.
  KeyPass(const ChooseRowsArgs& args, int32_t token)
      : args_(args), token_(token), heads_(RoundUp(args.heads, kPanelQueries)) {}

  void Run(portable::RowRange rows) {
    for (int head = 0; head < heads_; ++head) LoadHead(head);
    for (int r = 0; r < Isa::kTileRows; ++r) tile_.rows[r] = tile_.buffer[r];
    Locate(rows.begin, rows.end);
    for (int begin = rows.begin; begin < rows.end; begin += Isa::kTileRows) {
      Widen(std::min(rows.end - begin, int{Isa::kTileRows}));
      Prefetcher prefetcher = Locate(begin + tile_.count, rows.end);
      for (int first = 0; first < heads_; first += kPanelQueries) {
        for (int strip = 0; strip < tile_.count; strip += Isa::kStripRows) {
          products_.Score(panels_[first / kPanelQueries], tile_, strip, prefetcher);
        }
      }
      uint32_t* ranks = portable::RanksOf(args_, token_) + begin;
      for (int r = 0; r < tile_.count; ++r) ranks[r] = portable::RankOf(SumHeads(r));
    }
  }

  // Past the token's heads, pads the last panel with zeros.
  void LoadHead(int head) {
    const int64_t index = int64_t{token_} * args_.heads + head;
    const bool used = head < args_.heads;
    Element elements[kIndexKeyWidth] = {};
    if (used) {
      const auto* data = reinterpret_cast<const uint8_t*>(args_.query + index * kIndexKeyWidth);
      Isa::template Widen<kIndexKeyWidth>(elements, KvFormat::kBf16, data, nullptr);
    }
    panels_[head / kPanelQueries].SetQuery(head % kPanelQueries, elements);
    panels_[head / kPanelQueries].count = kPanelQueries;
    scales_[head] = used && args_.query_scales != nullptr ? args_.query_scales[index] : 1;
    weights_[head] = used ? args_.weights[index] : 0;
  }

  // Finds the keys of the tile that starts at `begin`.
  Prefetcher Locate(int begin, int end) {
    const RowMap map = args_.maps[token_];
    const uint8_t** line = lines_;
    for (int row = begin; row < std::min(begin + Isa::kTileRows, end); ++row) {
      const portable::IndexKey key =
          portable::KeyAt(args_, map, *portable::EntryOf(args_, map, row), row);
      *line++ = key.codes;
      *line++ = key.codes + kLineBytes;
      *line++ = key.scale;
    }
    return {lines_, line == lines_ ? line : line - 1};
  }

  void Widen(int count) {
    tile_.count = count;
    for (int r = 0; r < count; ++r) {
      const uint8_t* const* lines = &lines_[r * kKeyLines];
      tile_.factors[r] = Isa::template Widen<kIndexKeyWidth>(tile_.buffer[r], KvFormat::kFp8,
                                                             lines[0], lines[kKeyLines - 1]);
    }
    for (int r = count; r < RoundUp(count, Isa::kStripRows); ++r) {
      std::memset(tile_.buffer[r], 0, sizeof(tile_.buffer[r]));
    }
  }

  float SumHeads(int r) const {
    using Quad [[gnu::vector_size(16)]] = float;
    Floats sums = {};
    for (int head = 0; head < heads_; head += kLanes<Isa>) {
      const float* dots = &panels_[head / kPanelQueries].scores[r][head % kPanelQueries];
      const Floats products = Load<Floats>(dots) * Load<Floats>(&scales_[head]) * tile_.factors[r];
      sums += Load<Floats>(&weights_[head]) * (Floats{} > products ? Floats{} : products);
    }
    Quad quad = {};
    MLA_UNROLL
    for (int i = 0; i < kLanes<Isa>; i += 4) {
      quad += Quad{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
  }

  Tile<Isa> tile_;
  Panel<Isa> panels_[kMaxIndexHeads / kPanelQueries];
  Products<Isa> products_;
  alignas(64) float scales_[kMaxIndexHeads];
  alignas(64) float weights_[kMaxIndexHeads];
  const uint8_t* lines_[Isa::kTileRows * kKeyLines];
  const ChooseRowsArgs& args_;
  const int32_t token_;
  const int heads_;  // With the padding.
};

}  // namespace mla::cpu
