// QK: a panel's queries, held in registers as the B operand, against one strip of rows as A. Lane
// (r, g) gets query r's scores for rows 4g to 4g + 3, so 16 heads fill the instruction.
//
// Each class fetches its query in the constructor, before the ring starts, and converts it in
// Prepare, while the first tiles are on their way. Scores are to be multiplied by factor().
#pragma once

#include "kernels/hip/gfx950/lanes.h"
#include "kernels/hip/gfx950/ring.h"

namespace mla::gfx950 {

// 16 values of a query.
MLA_DEVICE Regs<8> FetchRun(const uint16_t* values) {
  return Join(Load<Regs<4>>(values), Load<Regs<4>>(values + 8));
}

// The greatest of `largest` and the MagnitudeBits of `run`.
MLA_DEVICE uint32_t LargestOf(Regs<8> run, uint32_t largest) {
  const Floats<16> values = Bf16ToFloats(run);
  MLA_UNROLL
  for (int i = 0; i < 16; ++i) largest = Greater(largest, MagnitudeBits(values[i]));
  return largest;
}

// What an fp8 term leaves of a bf16 is at most 8 in 256, so the second term is scaled up by 2^5.
inline constexpr int kSecondTermShift = 5;

// The E8M0 scale that brings the largest magnitude of a row's four lanes into [128, 256).
MLA_DEVICE uint32_t Fp8QueryScale(uint32_t largest) {
  largest = AcrossQuarters(largest, [](uint32_t a, uint32_t b) { return Greater(a, b); });
  if (largest >= kInfinityBits) return kE8m0Nan;
  return Greater<int>((largest >> 23) - 7, kSecondTermShift + 1);
}

// Two terms of four significant bits each hold all eight of a bf16.
struct Fp8Terms {
  Regs<4> first;
  Regs<4> second;
};

MLA_DEVICE Fp8Terms ToFp8Terms(Regs<8> run, uint32_t scale) {
  const float inverse = FloatOf((254 - scale) << 23);
  Fp8Terms terms;
  MLA_UNROLL
  for (int i = 0; i < 4; ++i) {
    Floats<4> values = Bf16ToFloats(Regs<2>{run[2 * i], run[2 * i + 1]});
    MLA_UNROLL
    for (int j = 0; j < 4; ++j) values[j] *= inverse;
    terms.first[i] = FloatsToFp8(values);
    const Floats<4> rounded = Fp8ToFloats(terms.first[i]);
    MLA_UNROLL
    for (int j = 0; j < 4; ++j) values[j] = (values[j] - rounded[j]) * (1 << kSecondTermShift);
    terms.second[i] = FloatsToFp8(values);
  }
  return terms;
}

// The lane's chunk of the `index`th 64 bytes of its row.
template <Shape kShape>
MLA_DEVICE Regs<4> ReadOperand(LdsAddress strip, int index) {
  return LdsLoad<Regs<4>>(ChunkAddress<kShape>(strip, LaneRow(), 4 * index, Quarter()));
}

template <Shape kShape>
class Bf16Scorer {
 public:
  MLA_DEVICE Bf16Scorer(const uint16_t* query, int /*part*/) {
    MLA_UNROLL
    for (int i = 0; i < kOperands; ++i) query_[i] = Load<Regs<4>>(query + 8 * Quarter() + 32 * i);
  }

  MLA_DEVICE void Prepare(int /*part*/) {}
  MLA_DEVICE float factor() const { return 1; }

  MLA_DEVICE Floats<4> Score(LdsAddress strip) const {
    Floats<4> scores = {};
    Pipeline<kOperands, 6>([&](int i) MLA_INLINE_LAMBDA { return ReadOperand<kShape>(strip, i); },
                           [&](int i, Regs<4> row)
                               MLA_INLINE_LAMBDA { scores = MfmaBf16(row, query_[i], scores); });
    return scores;
  }

 private:
  static constexpr int kOperands = kShape.rows.key_width / 32;
  Array<Regs<4>, kOperands> query_;
};

// By default the rows are widened to bf16 in registers, which is exact. At fp8 precision the query
// is rounded instead, with a scale for each head.
template <Shape kShape>
class Fp8Scorer {
 public:
  MLA_DEVICE Fp8Scorer(const uint16_t* query, int /*part*/) {
    MLA_UNROLL
    for (int i = 0; i < kRuns; ++i) query_[i] = FetchRun(query + 16 * Quarter() + 64 * i);
  }

  MLA_DEVICE void Prepare(int /*part*/) {
    if constexpr (kShape.precision != Precision::kDefault) {
      uint32_t largest = 0;
      MLA_UNROLL
      for (int i = 0; i < kRuns; ++i) largest = LargestOf(query_[i], largest);
      const uint32_t scale = Fp8QueryScale(largest);
      factor_ = E8m0ToFloat(scale);
      MLA_UNROLL
      for (int i = 0; i < kRuns; ++i) codes_[i] = ToFp8Terms(query_[i], scale).first;
    }
  }

  MLA_DEVICE float factor() const { return factor_; }

  MLA_DEVICE Floats<4> Score(LdsAddress strip) const {
    Floats<4> scores = {};
    Regs<4> last = {};
    Pipeline<kRuns, 5>([&](int i) MLA_INLINE_LAMBDA { return ReadOperand<kShape>(strip, i); },
                       [&](int i, Regs<4> row) MLA_INLINE_LAMBDA {
                         if constexpr (kShape.precision == Precision::kDefault) {
                           const Regs<4> low = Join(Fp8ToBf16(row[0]), Fp8ToBf16(row[1]));
                           const Regs<4> high = Join(Fp8ToBf16(row[2]), Fp8ToBf16(row[3]));
                           scores = MfmaBf16(low, Half(query_[i], 0), scores);
                           scores = MfmaBf16(high, Half(query_[i], 1), scores);
                         } else if (i == kRuns - 1 && i % 2 == 0) {
                           // Half empty, and as quick as two short instructions. A sum that
                           // stays with one opcode relies on no forwarding between two kinds.
                           scores = MfmaLong<kE4m3, kE4m3>(Join(row, Regs<4>{}),
                                                           Join(codes_[i], Regs<4>{}), scores);
                         } else if (i % 2 == 1) {
                           scores = MfmaLong<kE4m3, kE4m3>(Join(last, row),
                                                           Join(codes_[i - 1], codes_[i]), scores);
                         }
                         last = row;
                       });
    return scores;
  }

 private:
  static constexpr int kRuns = kShape.rows.key_width / 64;
  Array<Regs<8>, kRuns> query_;
  Array<Regs<4>, kRuns> codes_;
  float factor_ = 1;
};

// The packed rows and their scales go straight into the block-scaled instruction, 128 columns (a
// *span*) at a time. The query is two fp8 terms by default, one at fp8 precision, and MXFP4 at
// MXFP4 precision. If 64 columns are left for a last *half span*, the row's are read twice, and
// meet both terms in one instruction.
template <Shape kShape>
class Mxfp4Scorer {
 public:
  MLA_DEVICE Mxfp4Scorer(const uint16_t* query, int part) {
    const int quarter = Opaque(Quarter()) & 3;
    MLA_UNROLL
    for (int i = 0; i < kOwnSpans; ++i) {
      const int span = kShared ? Lesser(part, kSpans - 1) : i;
      MLA_UNROLL
      for (int run = 0; run < 2; ++run) {
        const int column = kFp4 ? 32 * quarter + 16 * run : 64 * run + 16 * quarter;
        fetched_[i][run] =
            FetchRun(query + 128 * span + (span < kWholeSpans ? column : column & 63));
      }
    }
  }

  MLA_DEVICE void Prepare(int part) {
    if constexpr (kShared) {
      // The ring's last stage is idle until the first tile has been scored.
      constexpr int kFieldBytes = kLanes * kChunkBytes;
      constexpr int kSpanBytes = 5 * kFieldBytes;
      static_assert(kSpans * kSpanBytes <= kShape.stage_bytes());
      const auto scratch =
          LdsAddress((kShape.stages() - 1) * kShape.stage_bytes() + Lane() * kChunkBytes);
      if (part < kSpans) {
        const Span span = Convert(fetched_[0], part == kWholeSpans);
        const LdsAddress to = scratch + part * kSpanBytes;
        MLA_UNROLL
        for (int i = 0; i < kFields; ++i) LdsStore(to + i * kFieldBytes, span.fields[i]);
        LdsStore(to + 4 * kFieldBytes, span.scale);
      }
      Barrier();  // Publishes the converted spans.
      MLA_UNROLL
      for (int s = 0; s < kSpans; ++s) {
        const LdsAddress from = scratch + s * kSpanBytes;
        spans_[s] = {};
        MLA_UNROLL
        for (int i = 0; i < kFields; ++i) {
          spans_[s].fields[i] = LdsLoad<Regs<4>>(from + i * kFieldBytes);
        }
        spans_[s].scale = LdsLoad<uint32_t>(from + 4 * kFieldBytes);
      }
    } else {
      MLA_UNROLL
      for (int s = 0; s < kSpans; ++s) spans_[s] = Convert(fetched_[s], s == kWholeSpans);
    }
  }

  MLA_DEVICE float factor() const { return 1; }

  MLA_DEVICE Floats<4> Score(LdsAddress strip) const {
    Floats<4> scores = {};
    struct Operand {
      Regs<4> codes;
      uint32_t scale;
    };
    Pipeline<kSpans, kShared ? kSpans : 3>(
        [&](int s) MLA_INLINE_LAMBDA {
          const int quarter = s == kWholeSpans ? Quarter() & 1 : Quarter();
          const auto scales = strip.Indexed(4 * (quarter * kStripRows + LaneRow()));
          const auto codes =
              LdsLoad<Regs<4>>(ChunkAddress<kShape>(strip, LaneRow(), 4 * s, quarter));
          return Operand{codes,
                         LdsLoad<uint32_t>(scales + kShape.scales_offset() + 4 * s * kLanes)};
        },
        [&](int s, Operand operand) MLA_INLINE_LAMBDA {
          const Regs<8> row = Join(operand.codes, Regs<4>{});
          const Span& span = spans_[s];
          scores = MfmaScaled<kE2m1, kFp4 ? kE2m1 : kE4m3>(
              row, operand.scale, Join(span.fields[0], span.fields[1]), span.scale, scores);
          if (kTwoTerms && s < kWholeSpans) {
            scores =
                MfmaScaled<kE2m1, kE4m3>(row, operand.scale, Join(span.fields[2], span.fields[3]),
                                         span.scale - kSecondTermShift, scores);
          }
        });
    return scores;
  }

 private:
  static constexpr bool kFp4 = kShape.precision == Precision::kMxfp4;
  static constexpr bool kTwoTerms = kShape.precision == Precision::kDefault;
  static constexpr int kSpans = (kShape.rows.key_width + 127) / 128;
  static constexpr int kWholeSpans = kShape.rows.key_width / 128;
  static constexpr int kFields = kFp4 ? 1 : kTwoTerms ? 4 : 2;
  // With a wave for each span, each converts one and they trade through LDS.
  static constexpr bool kShared = kShape.parts() >= kSpans;
  static constexpr int kOwnSpans = kShared ? 1 : kSpans;

  struct Span {
    Array<Regs<4>, 4> fields;  // The halves of the first operand, then of the second.
    uint32_t scale;
  };

  static MLA_DEVICE Span Convert(const Array<Regs<8>, 2>& runs, bool half) {
    const uint32_t largest = LargestOf(runs[1], LargestOf(runs[0], 0));
    const bool repeated = half && Quarter() >= 2;  // Whether its k are the row's second reading.
    Span span = {};
    if constexpr (kFp4) {
      span.scale = MxScale(largest);
      const Floats<32> values = Bf16ToFloats(Join(runs[0], runs[1]));
      MLA_UNROLL
      for (int i = 0; i < 32; ++i) {
        span.fields[0][i / 8] |= uint32_t{QuantiseFp4(values[i], span.scale)} << (i % 8 * 4);
      }
      if (repeated) span.fields[0] = {};
    } else {
      const uint32_t scale = Fp8QueryScale(largest);
      const Fp8Terms low = ToFp8Terms(runs[0], scale);
      const Fp8Terms high = ToFp8Terms(runs[1], scale);
      span.fields = {low.first, high.first, low.second, high.second};
      if (half) span.fields[1] = kTwoTerms ? low.second : Regs<4>{};
      span.scale = repeated ? scale - kSecondTermShift : scale;
    }
    return span;
  }

  Array<Array<Regs<8>, 2>, kOwnSpans> fetched_;
  Array<Span, kSpans> spans_;
};

template <Shape kShape>
MLA_DEVICE auto MakeScorer(const uint16_t* query, int part) {
  if constexpr (kShape.bf16()) {
    return Bf16Scorer<kShape>(query, part);
  } else if constexpr (kShape.fp8()) {
    return Fp8Scorer<kShape>(query, part);
  } else {
    static_assert(kShape.mxfp4());
    return Mxfp4Scorer<kShape>(query, part);
  }
}

}  // namespace mla::gfx950
