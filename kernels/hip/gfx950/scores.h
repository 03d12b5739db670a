// The score product: a wave's queries, held in registers as the B operand, against a strip of rows
// as A. Lane (r, g) gets query r's dot products with rows 4g to 4g + 3, so 16 heads fill the
// instruction. Each operand is read and widened once for all the wave's panels.
//
// A scorer fetches its queries in the constructor, before the ring starts, and converts them in
// Prepare, while the first tiles are on their way. Dot products are to be multiplied by factor().
//
// A strip is kOperands operands, which are read kDepth ahead. While it multiplies them, a scorer
// calls `between(turn)` for each turn in [0, kTurns): places where vector work costs least.
// One that kIdles has time to spare during the first strip, and spreads over it whatever came
// before.
#pragma once

#include "kernels/hip/gfx950/fp8_query.h"
#include "kernels/hip/gfx950/ring.h"
#include "kernels/hip/gfx950/room.h"

namespace mla::gfx950 {

template <Shape kShape>
using QueryPointers = Array<const uint16_t*, kShape.panels()>;

// A strip's dot products, by panel.
template <Shape kShape>
using Dots = Array<Floats<4>, kShape.panels()>;

// After a long matrix instruction and the vector work that goes beside it. The instruction is slow
// to read the sums from `before`, so the vector work would stall if it were given their registers.
MLA_DEVICE void EndTurn(Floats<4> before, bool were_zero) {
  Interleave<1, 16>();
  KeepOrder();
  if (!were_zero) Touch(before);
}

// Products of 16-bit numbers. fp8 codes are widened to bf16 in registers, which is exact.
//
// Each group of a FlashMLA row has a sum of its own, which is scaled and added when the next
// operand begins. The rotary operands come last.
template <Shape kShape>
class Bf16Scorer {
  // The operands of fp8 codes, which come first. Widened, each has two *pieces*, and others one.
  static constexpr int kCoded = kShape.fp8_values() ? kShape.row_chunks() / 4 : 0;
  static constexpr int kPieces = kShape.rows.key_width / 32;
  static constexpr int kGroupOperands = kFlashMlaGroupValues / 64;

 public:
  static constexpr int kOperands = kPieces - kCoded;
  static constexpr int kDepth = (kShape.fp8_values() ? 6 : 10) / kShape.panels();
  static constexpr int kTurns = kOperands;
  static constexpr bool kIdles = false;

  template <int kCount>
  struct Keys {
    Array<Regs<4>, kCount> pieces;
    Floats<4> scales;  // Of the group that this operand follows, if any.
  };

  MLA_DEVICE Bf16Scorer(QueryPointers<kShape> queries, int /*wave*/) {
    const int g = Place().g;
    MLA_UNROLL
    for (int p = 0; p < kShape.panels(); ++p) {
      MLA_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const int chunk = i < 2 * kCoded ? (i / 2 * 4 + g) * 2 + i % 2 : 4 * i + g;
        queries_[p][i] = Load<Regs<4>>(queries[p] + 8 * chunk);
      }
    }
  }

  MLA_DEVICE void Prepare(int /*wave*/) {
    MLA_UNROLL
    for (int p = 0; p < kShape.panels(); ++p) {
      MLA_UNROLL
      for (int i = 0; i < kPieces; ++i) queries_[p][i] = SetAside(queries_[p][i]);
    }
  }

  MLA_DEVICE float factor(int /*panel*/) const { return 1; }

  static MLA_DEVICE Keys<1> Read(const Step<kShape>& step, int s, int i) {
    Keys<1> keys = {};
    if (FollowsGroup(i)) keys.scales = step.GroupScales(s, i / kGroupOperands - 1);
    keys.pieces[0] =
        kShape.flashmla() && i >= kCoded ? step.RotaryOperand(s, i - kCoded) : step.Operand(s, i);
    return keys;
  }

  static MLA_DEVICE Keys<2> Widen(const Step<kShape>& /*step*/, int /*s*/, int i, Keys<1> read) {
    const Regs<4> codes = read.pieces[0];
    if (i >= kCoded) return {{codes}, read.scales};
    return {{Join(Fp8ToBf16(codes[0]), Fp8ToBf16(codes[1])),
             Join(Fp8ToBf16(codes[2]), Fp8ToBf16(codes[3]))},
            read.scales};
  }

  MLA_DEVICE void Multiply(Dots<kShape>& dots, int /*s*/, int i, Keys<2> keys, auto between) {
    const bool coded = i < kCoded;
    MLA_UNROLL
    for (int j = 0; j < 4 * kShape.panels() && FollowsGroup(i); ++j) {
      dots[j / 4][j % 4] = Fma(group_[j / 4][j % 4], keys.scales[j % 4], dots[j / 4][j % 4]);
    }
    if (i % kGroupOperands == 0) group_ = {};
    MLA_UNROLL
    for (int h = 0; h < 2; ++h) {
      MLA_UNROLL
      for (int p = 0; p < kShape.panels() && (coded || h == 0); ++p) {
        const Regs<4> query = queries_[p][coded ? 2 * i + h : kCoded + i];
        Floats<4>& sums = kShape.flashmla() && coded ? group_[p] : dots[p];
        sums = kShape.f16() ? MfmaF16(keys.pieces[h], query, sums)
                            : MfmaBf16(keys.pieces[h], query, sums);
      }
    }
    between(i);
    Interleave<(kCoded > 0 ? 2 : 1) * kShape.panels(), 2>();
    KeepOrder();
  }

 private:
  static constexpr bool FollowsGroup(int i) {
    return kShape.flashmla() && i > 0 && i <= kCoded && i % kGroupOperands == 0;
  }

  Array<Array<Regs<4>, kPieces>, kShape.panels()> queries_;
  Dots<kShape> group_ = {};
};

// fp8 rows against a query that is rounded to fp8, with a scale for each head.
template <Shape kShape>
class Fp8Scorer {
 public:
  static constexpr int kOperands = (kShape.rows.key_width + kSpanColumns - 1) / kSpanColumns;
  static constexpr int kDepth = kOperands;
  static constexpr int kTurns = kOperands * kShape.panels();
  static constexpr bool kIdles = true;

  MLA_DEVICE Fp8Scorer(QueryPointers<kShape> queries, int /*wave*/) {
    const int g = Place().g;
    MLA_UNROLL
    for (int p = 0; p < kShape.panels(); ++p) {
      MLA_UNROLL
      for (int i = 0; i < kRuns; ++i) fetched_[p][i] = FetchRun(queries[p] + 16 * g + 64 * i);
    }
  }

  MLA_DEVICE void Prepare(int /*wave*/) {
    MLA_UNROLL
    for (int p = 0; p < kShape.panels(); ++p) {
      uint32_t largest = 0;
      MLA_UNROLL
      for (int i = 0; i < kRuns; ++i) largest = LargestOf(fetched_[p][i], largest);
      const uint32_t scale = Fp8QueryScale(largest);
      factors_[p] = E8m0ToFloat(scale);
      const auto run = [&](int i) MLA_INLINE_LAMBDA {
        return i < kRuns ? ToFp8Terms<1>(fetched_[p][i], scale).first : Regs<4>{};
      };
      MLA_UNROLL
      for (int i = 0; i < kOperands; ++i) codes_[p][i] = SetAside(Join(run(2 * i), run(2 * i + 1)));
    }
  }

  MLA_DEVICE float factor(int panel) const { return factors_[panel]; }

  // If 64 columns are left at the end, they come twice and meet zeros the second time. That is as
  // quick as two short instructions, and relies on no forwarding of sums between two kinds.
  static MLA_DEVICE Regs<8> Read(const Step<kShape>& step, int s, int i) {
    const Regs<4> low = step.Operand(s, 2 * i);
    return Join(low,
                2 * i + 1 < kRuns ? step.Operand(s, 2 * i + 1) : step.Afresh().Operand(s, 2 * i));
  }

  static MLA_DEVICE Regs<8> Widen(const Step<kShape>& /*step*/, int /*s*/, int /*i*/,
                                  Regs<8> read) {
    return read;
  }

  MLA_DEVICE void Multiply(Dots<kShape>& dots, int s, int i, Regs<8> keys, auto between) const {
    MLA_UNROLL
    for (int p = 0; p < kShape.panels(); ++p) {
      const Floats<4> before = dots[p];
      dots[p] = MfmaLong<kE4m3, kE4m3>(keys, codes_[p][i], dots[p]);
      between(i * kShape.panels() + p);
      if (s == 0 && i * kShape.panels() + p < kTurns - 1) {
        Interleave<1, 5>();
      } else {
        EndTurn(before, i == 0);
      }
    }
  }

 private:
  static constexpr int kRuns = kShape.rows.key_width / 64;
  Array<Array<Regs<8>, kRuns>, kShape.panels()> fetched_;
  Array<Array<Regs<8>, kOperands>, kShape.panels()> codes_;
  Floats<kShape.panels()> factors_;
};

// The packed rows and their scales go straight into the block-scaled instruction, a span at a time.
// The query is two fp8 terms, or one where it may be rounded, with a scale for each span. If 64
// columns are left for a last *half span*, the row's come twice, and meet both terms at once.
template <Shape kShape>
class Mxfp4Scorer {
  static constexpr int kTerms = AllowsRoundedQuery(kShape.precision) ? 1 : 2;
  static constexpr int kWholeSpans = kShape.rows.key_width / kSpanColumns;

 public:
  static constexpr int kOperands = (kShape.rows.key_width + kSpanColumns - 1) / kSpanColumns;
  // Short rows leave registers for more, which in the report pays only with 128 queries.
  static constexpr bool kRoomy = kShape.short_rows() && kShape.members() == 1;
  static constexpr int kDepth = kTerms * kShape.panels() > 2 && !kRoomy ? 2 : 6;
  static constexpr int kTurns = (kOperands + (kTerms - 1) * kWholeSpans) * kShape.panels();
  static constexpr bool kIdles = false;

  // Second terms are scaled down through the rows' side, once for all panels.
  struct Keys {
    Regs<4> codes;
    Regs<2> scales;  // By term.
  };

  MLA_DEVICE Mxfp4Scorer(QueryPointers<kShape> queries, int wave) {
    const int g = Place().g;
    MLA_UNROLL
    for (int p = 0; p < kShape.panels(); ++p) {
      MLA_UNROLL
      for (int i = kFirstOwn; i < kOperands; ++i) {
        const uint16_t* from =
            queries[p] + 16 * g + kSpanColumns * (kShared && i < kWaves ? wave : i);
        fetched_[p][i] = {FetchRun(from), FetchRun(from + (i < kWholeSpans ? 64 : 0))};
      }
    }
  }

  MLA_DEVICE void Prepare(int wave) {
    MLA_UNROLL
    for (int p = 0; p < kShape.panels(); ++p) {
      MLA_UNROLL
      for (int i = kFirstOwn; i < kOperands; ++i) {
        spans_[p][i] = Convert(fetched_[p][i], i == kWholeSpans);
        if constexpr (kPacked > 0) {
          if (i > 0 && i < kPacked) spans_[p][0].scale |= spans_[p][i].scale << 8 * i;
        }
      }
    }
    if constexpr (kShared) TradeSpans(wave);
  }

  MLA_DEVICE float factor(int /*panel*/) const { return 1; }

  static MLA_DEVICE Regs<4> Read(const Step<kShape>& step, int s, int i) {
    return step.Operand(s, i);
  }

  static MLA_DEVICE Keys Widen(const Step<kShape>& step, int s, int i, Regs<4> read) {
    const uint32_t scale = step.ChunkScale(s, i);
    return {read, {scale, portable::Max<uint32_t>(scale, kSecondTermShift) - kSecondTermShift}};
  }

  MLA_DEVICE void Multiply(Dots<kShape>& dots, int /*s*/, int i, Keys keys, auto between) {
    const int terms = i < kWholeSpans ? kTerms : 1;
    MLA_UNROLL
    for (int j = 0; j < kTerms * kShape.panels(); ++j) {
      const int p = j % kShape.panels();
      const int term = j / kShape.panels();
      if (term >= terms) continue;
      const uint32_t scale = i < kPacked ? spans_[p][0].scale : spans_[p][i].scale;
      const Floats<4> before = dots[p];
      dots[p] = MfmaScaled<kE2m1, kE4m3>(Join(keys.codes, Regs<4>{}), keys.scales[term],
                                         spans_[p][i].terms[term], scale, dots[p]);
      if (i < kPacked && term == terms - 1) spans_[p][0].scale = Opaque(scale >> 8 | scale << 24);
      between(i * kTerms * kShape.panels() + j);
      EndTurn(before, i + term == 0);
    }
  }

 private:
  // Where all waves have the same queries, each converts one of the first spans for all.
  static constexpr bool kShared = kShape.narrow() && kWholeSpans >= kWaves;
  static constexpr int kFirstOwn = kShared ? kWaves - 1 : 0;
  // Registers are scarce with two terms of two panels. The scales of this many spans share the
  // first's, which turns by a byte after each.
  static constexpr int kPacked = kTerms * kShape.panels() > 2 && kOperands >= 4 ? 4 : 0;

  struct Span {
    Array<Regs<8>, kTerms> terms;
    uint32_t scale;
  };

  static MLA_DEVICE Span Convert(const Array<Regs<8>, 2>& runs, bool half) {
    const uint32_t scale = Fp8QueryScale(LargestOf(runs[1], LargestOf(runs[0], 0)));
    const Fp8Terms low = ToFp8Terms<kTerms>(runs[0], scale);
    if (half) {
      return {{SetAside(Join(low.first, low.second))},
              Place().g >= 2 ? scale - kSecondTermShift : scale};
    }
    const Fp8Terms high = ToFp8Terms<kTerms>(runs[1], scale);
    Span span = {{SetAside(Join(low.first, high.first))}, scale};
    if constexpr (kTerms == 2) span.terms[1] = SetAside(Join(low.second, high.second));
    return span;
  }

  // Through the waves' rooms, which are idle until the first step.
  MLA_DEVICE void TradeSpans(int wave) {
    const auto field = [lane = Place().lane](int owner, int index) MLA_INLINE_LAMBDA {
      return LdsAddress(RoomOf<kShape>(owner) + lane * kChunkBytes) + index * kLanes * kChunkBytes;
    };
    const Span own = spans_[0][kFirstOwn];
    MLA_UNROLL
    for (int i = 0; i < 2 * kTerms; ++i) LdsStore(field(wave, i), Half(own.terms[i / 2], i % 2));
    LdsStore(field(wave, 4), own.scale);
    Barrier();  // Publishes the spans.
    MLA_UNROLL
    for (int s = 0; s < kWaves; ++s) {
      MLA_UNROLL
      for (int i = 0; i < kTerms; ++i) {
        const auto low = LdsLoad<Regs<4>>(field(s, 2 * i));
        spans_[0][s].terms[i] = SetAside(Join(low, LdsLoad<Regs<4>>(field(s, 2 * i + 1))));
      }
      spans_[0][s].scale = LdsLoad<uint32_t>(field(s, 4));
    }
    Barrier();  // Frees the rooms.
  }

  Array<Array<Array<Regs<8>, 2>, kOperands>, kShape.panels()> fetched_;
  Array<Array<Span, kOperands>, kShape.panels()> spans_ = {};
};

template <Shape kShape>
MLA_DEVICE auto MakeScorer(QueryPointers<kShape> queries, int wave) {
  if constexpr (kShape.mxfp4()) {
    return Mxfp4Scorer<kShape>(queries, wave);
  } else if constexpr (AllowsRoundedQuery(kShape.precision)) {
    static_assert(kShape.fp8());
    return Fp8Scorer<kShape>(queries, wave);
  } else {
    static_assert(kShape.bf16() || kShape.fp8_values());
    return Bf16Scorer<kShape>(queries, wave);
  }
}

}  // namespace mla::gfx950
