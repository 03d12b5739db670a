// The two matrix products as outer products in vector registers. Include inside a target.
//
// Beyond what tile.h lists, `Isa` has:
//   Broadcast(word), BroadcastStep(words)   one word, or kStepWords of them, repeated over a vector
//   Dot(sum, a, b)                          adds to each lane the product of a's and b's words
//   LoadValues(vectors, rows, column)       a block of columns, each word across successive rows
//   kValueQueries, kValueVectors            the block of the output that stays in registers
#pragma once

#include "kernels/cpu/chores.h"
#include "kernels/cpu/tile.h"

namespace mla::cpu {

template <typename Isa>
class VectorProducts {
 public:
  static constexpr bool TakesChores() {
    return kPanelQueries == 2 * kVectorQueries && kChoreRows == Isa::kStripRows &&
           kPieces * 64 == Isa::kKeyWidth;
  }

  template <typename Chore = NoChore>
  void Score(Panel<Isa>& panel, const Tile<Isa>& tile, int strip, Prefetcher& prefetcher,
             const Chore& chore = {}) {
    static_assert(std::is_same_v<Chore, NoChore> || TakesChores());
    for (int first = 0; first < panel.count; first += 2 * kVectorQueries) {
      if (panel.count - first > kVectorQueries) {
        ScoreBlock<2>(panel, tile, strip, first, prefetcher, chore);
      } else {
        ScoreBlock<1>(panel, tile, strip, first, prefetcher, chore);
      }
    }
  }

  // The queries are the inner loop, so that a block of columns comes from L2 only once.
  void Accumulate(Panel<Isa>& panel, int term, const Tile<Isa>& tile, Pass /*pass*/,
                  Prefetcher& prefetcher) {
    static_assert(RoundUp(Isa::kValueWidth, kBlockColumns) <= Panel<Isa>::kOutputStride);
    for (int column = 0; column < Isa::kValueWidth; column += kBlockColumns) {
      for (int first = 0; first < panel.count; first += Isa::kValueQueries) {
        AccumulateBlock(panel, term, tile, first, column, prefetcher);
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kVectorQueries = kLanes<Isa> / Isa::kStepWords;
  static constexpr int kBlockColumns = Isa::kValueVectors * kLanes<Isa>;
  // Both products take this many steps for each cache line that they prefetch.
  static constexpr int kSteps = Isa::kDepthRows / kWordElements<Isa>;
  static constexpr int kStepElements = Isa::kStepWords * kWordElements<Isa>;
  // A key is scored in pieces of kSteps, and a chore spreads its rows evenly over them. Where that
  // does not come out even there can be no chore, and the pieces are one run.
  static constexpr int kKeyPieces = Isa::kKeyWidth / (kSteps * kStepElements);
  static_assert(kKeyPieces * kSteps * kStepElements == Isa::kKeyWidth);
  static constexpr int kChoreRows = kKeyPieces % Isa::kStripRows == 0 ? Isa::kStripRows : 1;
  static constexpr int kPieces = kKeyPieces / kChoreRows;  // For each row of a chore.

  template <int kVectors, typename Chore>
  [[gnu::noinline]] static void ScoreBlock(Panel<Isa>& panel, const Tile<Isa>& tile, int strip,
                                           int first, Prefetcher& prefetcher, Chore chore) {
    Prefetcher ahead = prefetcher;
    Floats sums[Isa::kStripRows][kVectors] = {};
    const uint32_t* query = panel.queries[0][first];
    const auto* keys = tile.rows[strip];
    for (int chore_row = 0; chore_row < kChoreRows; ++chore_row) {
      chore.BeginRow(chore_row);
      for (int piece = 0; piece < kPieces; ++piece) {
        ahead.Step();
        chore.Step();
        MLA_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          Floats queries[kVectors];
          MLA_UNROLL
          for (int v = 0; v < kVectors; ++v) queries[v] = Load<Floats>(query + v * kLanes<Isa>);
          MLA_UNROLL
          for (int r = 0; r < Isa::kStripRows; ++r) {
            const Floats key = Isa::BroadcastStep(keys + r * Isa::kKeyWidth);
            MLA_UNROLL
            for (int v = 0; v < kVectors; ++v) sums[r][v] = Isa::Dot(sums[r][v], key, queries[v]);
          }
          query += kPanelQueries * Isa::kStepWords;
          keys += kStepElements;
        }
      }
    }
    MLA_UNROLL
    for (int r = 0; r < Isa::kStripRows; ++r) {
      StoreScores<kVectors>(&panel.scores[strip + r][first], sums[r][0], sums[r][kVectors - 1]);
    }
    prefetcher = ahead;
  }

  // Adds up the kStepWords lanes of each query, in one vector of sums or two.
  template <int kVectors>
  static void StoreScores(float* to, Floats a, Floats b) {
    if constexpr (Isa::kStepWords == 1) {
      Store(to, a);
      if (kVectors == 2) Store(to + kLanes<Isa>, b);
    } else {
      // This fills a panel's row, whose queries past the count may hold anything.
      static_assert(Isa::kStepWords == 2 && kLanes<Isa> == kPanelQueries);
      Store(to, __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28,
                                        30) +
                    __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27,
                                            29, 31));
    }
  }

  [[gnu::noinline]] static void AccumulateBlock(Panel<Isa>& panel, int term, const Tile<Isa>& tile,
                                                int first, int64_t column, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    Floats sums[Isa::kValueQueries][Isa::kValueVectors];
    float* output = &panel.output[first][column];
    MLA_UNROLL
    for (int q = 0; q < Isa::kValueQueries; ++q) {
      MLA_UNROLL
      for (int v = 0; v < Isa::kValueVectors; ++v) {
        sums[q][v] = Load<Floats>(output + q * Panel<Isa>::kOutputStride + v * kLanes<Isa>);
      }
    }
    const uint32_t* weights = &panel.weights[term][0][first];
    const auto* rows = tile.rows;
    do {
      ahead.Step();
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Floats values[Isa::kValueVectors];
        Isa::LoadValues(values, rows, column);
        MLA_UNROLL
        for (int q = 0; q < Isa::kValueQueries; ++q) {
          const Floats weight = Isa::Broadcast(weights + q);
          MLA_UNROLL
          for (int v = 0; v < Isa::kValueVectors; ++v) {
            sums[q][v] = Isa::Dot(sums[q][v], weight, values[v]);
          }
        }
        rows += kWordElements<Isa>;
        weights += kPanelQueries;
      }
    } while (rows < tile.rows + tile.count);
    MLA_UNROLL
    for (int q = 0; q < Isa::kValueQueries; ++q) {
      MLA_UNROLL
      for (int v = 0; v < Isa::kValueVectors; ++v) {
        Store(output + q * Panel<Isa>::kOutputStride + v * kLanes<Isa>, sums[q][v]);
      }
    }
    prefetcher = ahead;
  }
};

}  // namespace mla::cpu
