// Scores index keys in float32 with no matrix instruction, for a GPU that has no kernel of its own.
//
// The token's query lies in the notes, column by column. A thread takes two rows and 32 heads at a
// time, so each 16 bytes that it reads of the notes serve 8 multiply-adds. A row costs 4,096 of
// those for up to 32 heads and 8,192 above, so arithmetic is the limit.
#pragma once

#include "kernels/portable/ranks.h"

namespace mla::portable {

struct ScoreKeys {
  static constexpr int kRows = 2;
  static constexpr int kHeads = 32;
  static constexpr int kThreads = ScoreArgs::kGrainRows / kRows;

  using Args = ScoreArgs;

  // Heads beyond the last are zero.
  struct alignas(16) Notes {
    float query[kIndexKeyWidth][kMaxIndexHeads];
    float scales[kMaxIndexHeads];
    float weights[kMaxIndexHeads];
  };

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& notes) {
    const int32_t token = args.TokenOf(block.index());
    const RowRange rows = args.RowsOf(block.index(), args.visible[token]);
    if (rows.begin == rows.end) return;
    ForEach(block, kMaxIndexHeads * kRuns,
            [&](int i) { LoadQuery(args, token, i % kMaxIndexHeads, i / kMaxIndexHeads, notes); });
    ForEach(block, DivideUp(rows.end - rows.begin, kRows), [&](int32_t i) {
      const int32_t first = rows.begin + i * kRows;
      Score(args, token, {first, Min(first + kRows, rows.end)}, notes);
    });
  }

 private:
  static constexpr int kRunColumns = 8;
  static constexpr int kRuns = kIndexKeyWidth / kRunColumns;

  static MLA_PORTABLE void LoadQuery(const Args& args, int32_t token, int head, int run,
                                     Notes& notes) {
    using Codes = Vector<uint16_t, kRunColumns>;
    const bool used = head < args.heads;
    const int64_t query = int64_t{token} * args.heads + head;
    Codes codes = {};
    if (used) codes = reinterpret_cast<const Codes*>(args.query)[query * kRuns + run];
    for (int i = 0; i < kRunColumns; ++i) {
      notes.query[run * kRunColumns + i][head] = Bf16ToFloat(codes.values[i]);
    }
    if (run > 0) return;
    notes.scales[head] = used && args.query_scales != nullptr ? args.query_scales[query] : 1;
    notes.weights[head] = used ? args.weights[query] : 0;
  }

  static MLA_PORTABLE void Score(const Args& args, int32_t token, RowRange rows,
                                 const Notes& notes) {
    const RowMap map = args.maps[token];
    IndexKey keys[kRows];
    for (int r = 0; r < kRows; ++r) {
      const int32_t row = Min(rows.begin + r, rows.end - 1);
      keys[r] = KeyAt(args, map, *EntryOf(args, map, row), row);
    }
    float scores[kRows] = {};
    for (int first = 0; first < args.heads; first += kHeads) {
      float dots[kRows][kHeads] = {};
      Multiply(dots, keys, notes, first);
      MLA_PORTABLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float scale = *reinterpret_cast<const float*>(keys[r].scale);
        MLA_PORTABLE_UNROLL
        for (int h = 0; h < kHeads; ++h) {
          scores[r] +=
              IndexTerm(dots[r][h], notes.scales[first + h], scale, notes.weights[first + h]);
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      if (rows.begin + r < rows.end) RanksOf(args, token)[rows.begin + r] = RankOf(scores[r]);
    }
  }

  static MLA_PORTABLE void Multiply(float (&dots)[kRows][kHeads], const IndexKey (&keys)[kRows],
                                    const Notes& notes, int first_head) {
    for (int run = 0; run < kRuns; ++run) {
      uint64_t codes[kRows];
      for (int r = 0; r < kRows; ++r) {
        codes[r] = reinterpret_cast<const uint64_t*>(keys[r].codes)[run];
      }
      MLA_PORTABLE_ROLLED
      for (int column = run * kRunColumns; column < (run + 1) * kRunColumns; ++column) {
        const float* query = &notes.query[column][first_head];
        MLA_PORTABLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const float value = Fp8ToFloat(static_cast<uint8_t>(codes[r]));
          codes[r] >>= 8;
          MLA_PORTABLE_UNROLL
          for (int h = 0; h < kHeads; ++h) dots[r][h] += value * query[h];
        }
      }
    }
  }
};

}  // namespace mla::portable
