// The online softmax in base 2, with one query in each lane. Include inside a target.
#pragma once

#include "kernels/cpu/tile.h"

namespace mla::cpu {

// For x <= 0, within 3e-6. Exactly 1 at 0, and 0 from -127 down; NaN stays NaN.
template <typename Isa, typename Floats = typename Isa::Floats>
Floats Exp2(Floats x) {
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kAnchor = 0x1.8p23f + 127;
  x = x < -127.0f ? Floats{} - 127.0f : x;
  const Floats anchored = x + kAnchor;
  const Floats f = x - (anchored - kAnchor);
  const Floats taylor =
      1.0f + f * (0.69314718f +
                  f * (0.24022651f + f * (0.05550411f + f * (0.00961813f + f * 0.00133336f))));
  return taylor * Floats(typename Isa::Words(anchored) << 23);
}

// Turns the dot products of one vector of queries into scores, and moves those queries' sums onto
// their new largest scores, which it returns.
template <bool kFactors, typename Isa, typename Floats = typename Isa::Floats>
Floats RaiseLargest(Panel<Isa>& panel, const Tile<Isa>& tile, int first) {
  const auto to_log2 = Load<Floats>(&panel.to_log2[first]);
  const auto before = Load<Floats>(&panel.largest[first]);
  Floats largest = before;
  Floats other = before;  // Of every second row, to halve the chain of maxima.
  const int count = tile.count;
  MLA_PRAGMA(GCC unroll 2)
  for (int row = 0; row < count; ++row) {
    Floats score = Load<Floats>(&panel.scores[row][first]);
    if constexpr (kFactors) score *= tile.factors[row];
    score *= to_log2;
    Store(&panel.scores[row][first], score);
    const Floats raised = score > other ? score : other;
    other = largest;
    largest = raised;
  }
  largest = other > largest ? other : largest;
  Store(&panel.largest[first], largest);

  const Floats shrink = Exp2<Isa>(before - largest);
  for (int lane = 0; lane < std::min(kLanes<Isa>, panel.count - first); ++lane) {
    const float factor = shrink[lane];
    if (factor == 1) continue;
    panel.total[first + lane] *= factor;
    float* output = panel.output[first + lane];
    for (int c = 0; c < Isa::kValueWidth; c += kLanes<Isa>) {
      Store(output + c, Load<Floats>(output + c) * factor);
    }
  }
  return largest;
}

// Fills the panel's weights, each with its row's factor folded in, from its dot products.
// Without kFactors, every factor is 1.
template <int kTerms, bool kFactors, typename Isa>
void UpdateSoftmax(Panel<Isa>& panel, const Tile<Isa>& tile, Prefetcher& prefetcher) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  const int count = tile.count;
  const int padded_rows = RoundUp(count, Isa::kDepthRows);
  Prefetcher ahead = prefetcher;

  for (int first = 0; first < panel.count; first += kLanes<Isa>) {
    const Floats largest = RaiseLargest<kFactors>(panel, tile, first);
    Floats total = {};
    for (int row = 0; row < padded_rows; row += kWordElements<Isa>) {
      Words words[kTerms] = {};
      MLA_UNROLL
      for (int i = 0; i < kWordElements<Isa>; ++i) {
        if (row + i >= count) break;
        ahead.Step();
        const float factor = kFactors ? tile.factors[row + i] : 1;
        const Floats weight = Exp2<Isa>(Load<Floats>(&panel.scores[row + i][first]) - largest);
        const Floats folded = weight * factor;
        if constexpr (kWordElements<Isa> == 1) {
          words[0] = Words(folded);
          total += weight;
        } else {
          Floats rounded = {};
          MLA_UNROLL
          for (int term = 0; term < kTerms; ++term) {
            const Words bits = (Words(term == 0 ? folded : folded - rounded) + 0x8000) & 0xffff0000;
            words[term] |= i == 0 ? bits >> 16 : bits;
            rounded = term == 0 ? Floats(bits) : rounded + Floats(bits);
          }
          // Summing the weights as rounded makes equal rows come back exactly. A row whose factor
          // is too small for that, as a row of zeros has, must still count.
          const auto magnitude = Floats(Words(folded) & 0x7fffffff);
          total += magnitude > 0x1p-120f ? rounded * (1 / factor) : weight;
        }
      }
      MLA_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        Store(&panel.weights[term][row / kWordElements<Isa>][first], words[term]);
      }
    }
    Store(&panel.total[first], Load<Floats>(&panel.total[first]) + total);
  }
  prefetcher = ahead;
}

}  // namespace mla::cpu
