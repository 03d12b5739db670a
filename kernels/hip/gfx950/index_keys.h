// Scores index keys: one wave takes a part of one token's rows, 64 in each step.
//
// The heads are the rows of the matrix instruction, and stay in registers: 16 for each 16 heads,
// and 8 for their weights and scales. Keys are its columns. They come straight from memory, since
// no other wave wants them, and are widened to bf16, which is exact. A lane then has four heads'
// dots with one key, so it adds up heads by itself, and three swaps finish all 64 rows.
//
// A step's keys are loaded during the step before, and their pages during the one before that. With
// two waves on each SIMD, a CU then has 66 KiB on its way. A row is 132 bytes, and one matrix
// instruction for each 64 heads.
#pragma once

#include "kernels/hip/gfx950/lanes.h"
#include "kernels/portable/ranks.h"

namespace mla::gfx950 {

template <int kHeads>
class IndexPass {
 public:
  MLA_DEVICE IndexPass(const ChooseRowsArgs& args, int32_t token, portable::RowRange rows)
      : args_(args), token_(token), rows_(rows), map_(LoadUniform(args.maps + token)) {}

  MLA_DEVICE void Run() {
    Keys next = LoadKeys(rows_.begin, LoadPages(rows_.begin));
    Pages pages = LoadPages(rows_.begin + kLanes);
    LoadHeads();
    MLA_ROLLED
    for (int32_t first = rows_.begin; first < rows_.end; first += kLanes) {
      const Keys keys = next;
      next = LoadKeys(first + kLanes, pages);
      pages = LoadPages(first + 2 * kLanes);
      KeepOrder();
      const float score =
          SumQuarters({Score(keys[0]), Score(keys[1]), Score(keys[2]), Score(keys[3])});
      const int32_t row = first + place_.lane;
      if (row < rows_.end) Store(portable::RanksOf(args_, token_) + row, portable::RankOf(score));
    }
  }

 private:
  static constexpr int kSide = 16;  // Of a product: its heads, and its keys.
  static constexpr int kGroups = kHeads / kSide;
  static constexpr int kStrips = kLanes / kSide;
  static constexpr int kDepths = kIndexKeyWidth / 32;

  // A lane has 16 columns from 16g of each half of a key, and the same columns of a head.
  struct Key {
    Array<Regs<4>, 2> halves;
    float scale;
  };
  using Keys = Array<Key, kStrips>;
  using Pages = Array<int32_t, kStrips>;

  // Rows beyond the end repeat the last.
  MLA_DEVICE int32_t RowOf(int32_t first, int strip) const {
    return portable::Min(first + strip * kSide + place_.r, rows_.end - 1);
  }

  MLA_DEVICE Pages LoadPages(int32_t first) const {
    Pages pages;
    MLA_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      pages[s] = Load<int32_t>(portable::EntryOf(args_, map_, RowOf(first, s)));
    }
    return pages;
  }

  MLA_DEVICE Keys LoadKeys(int32_t first, const Pages& pages) const {
    Keys keys;
    MLA_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      const portable::IndexKey key = portable::KeyAt(args_, map_, pages[s], RowOf(first, s));
      const uint8_t* codes = key.codes + kChunkBytes * place_.g;
      keys[s] = {{Load<Regs<4>>(codes), Load<Regs<4>>(codes + kIndexKeyWidth / 2)},
                 Load<float>(key.scale)};
    }
    return keys;
  }

  // Heads beyond the last are zero.
  MLA_DEVICE void LoadHeads() {
    const int64_t first = int64_t{token_} * args_.heads;
    const int last = args_.heads - 1;
    MLA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const int own = group * kSide + place_.r;
      const uint16_t* query = args_.query + (first + portable::Min(own, last)) * kIndexKeyWidth;
      MLA_UNROLL
      for (int d = 0; d < kDepths; ++d) {
        const auto codes = Load<Regs<4>>(query + d / 2 * 64 + 16 * place_.g + d % 2 * 8);
        MLA_UNROLL
        for (int i = 0; i < 4; ++i) queries_[group][d][i] = own <= last ? codes[i] : 0;
      }
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int head = group * kSide + 4 * place_.g + i;
        const int64_t index = first + portable::Min(head, last);
        const float weight = Load<float>(args_.weights + index);
        weights_[group][i] = head <= last ? weight : 0;
        scales_[group][i] =
            args_.query_scales == nullptr ? 1 : Load<float>(args_.query_scales + index);
      }
    }
  }

  // What this quarter's heads add to the score of the lane's key.
  MLA_DEVICE float Score(const Key& key) const {
    Array<Floats<4>, kGroups> dots = {};
    MLA_UNROLL
    for (int d = 0; d < kDepths; ++d) {
      const Regs<2> codes = Half(key.halves[d / 2], d % 2);
      const Regs<4> values = Join(Fp8ToBf16(codes[0]), Fp8ToBf16(codes[1]));
      MLA_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        dots[group] = MfmaBf16(queries_[group][d], values, dots[group]);
      }
    }
    float sum = 0;
    MLA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) {
        sum +=
            portable::IndexTerm(dots[group][i], scales_[group][i], key.scale, weights_[group][i]);
      }
    }
    return sum;
  }

  template <int kDistance>
  static MLA_DEVICE float SwapAndAdd(float a, float b) {
    const Regs<2> pair = Swap<kDistance>(BitsOf(a), BitsOf(b));
    return FloatOf(pair[0]) + FloatOf(pair[1]);
  }

  // Gives quarter g the total of strip g. Every strip's is added in the same order.
  static MLA_DEVICE float SumQuarters(Floats<kStrips> sums) {
    const float low = SwapAndAdd<16>(sums[0], sums[1]);
    return SwapAndAdd<32>(low, SwapAndAdd<16>(sums[2], sums[3]));
  }

  const ChooseRowsArgs& args_;
  const int32_t token_;
  const portable::RowRange rows_;
  const RowMap map_;
  const Place place_;
  Array<Array<Regs<4>, kDepths>, kGroups> queries_;
  Array<Floats<4>, kGroups> scales_;
  Array<Floats<4>, kGroups> weights_;
};

template <int kHeads>
MLA_DEVICE void ScoreIndexKeys(const portable::ScoreArgs& args) {
  const int32_t token = args.TokenOf(WorkgroupIndex());
  const portable::RowRange rows = args.RowsOf(WorkgroupIndex(), LoadUniform(args.visible + token));
  if (rows.begin < rows.end) IndexPass<kHeads>(args, token, rows).Run();
}

}  // namespace mla::gfx950
