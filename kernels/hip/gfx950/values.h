// PV: the transposed values as the A operand against the weights as B. Lane (r, g) gets four
// columns of query r's output from each instruction.
//
// One instruction sums over a *step* of two strips. Quarter g supplies rows 8(g / 2) to
// 8(g / 2) + 7 of strip g % 2, so that a half wave reads from both strips and meets no bank twice.
#pragma once

#include "kernels/hip/gfx950/lanes.h"
#include "kernels/hip/gfx950/ring.h"

namespace mla::gfx950 {

// MXFP4 scales run along a row while PV sums across rows, so they cannot use the instruction's
// scale operand. They go into the weights instead, for each group of 32 columns, as a saturating
// subtraction from the bf16 exponents: exact, and a weight of 0 stays 0. To leave room for it,
// weights are stored times kMxWeightGain; subtracting 255 - e leaves them times 2^(e - 127) / 4.
inline constexpr float kMxWeightGain = 0x1p126f;
inline constexpr float kMxOutputGain = 4;

// Turns a strip's scales into its entries of the table of exponents, [group][step][quarter][8].
template <Shape kShape>
MLA_DEVICE void TabulateExponents(int stage, int strip) {
  // With four panels there is no register to keep these addresses in.
  const int lane = kShape.panels > 1 ? Opaque(Lane()) & (kLanes - 1) : Lane();
  const auto from =
      LdsAddress(stage + strip * kShape.strip_bytes() + 4 * lane) + kShape.scales_offset();
  const int quarter = (lane >> 3 & 1) * 2 + (strip & 1);
  const auto to =
      LdsAddress(kShape.exponents_offset() + (lane >> 4) * kShape.exponent_group_bytes() +
                 2 * ((strip >> 1) * kStepRows + 8 * quarter + (lane & 7)));
  // In each round, each quarter of the wave takes one group of the value's columns.
  constexpr int kRounds = kShape.rows.value_width / (4 * kMxGroupValues);
  Regs<kRounds> scales;
  MLA_UNROLL
  for (int i = 0; i < kRounds; ++i) scales[i] = LdsLoad<uint8_t>(from + i * 4 * kLanes);
  MLA_UNROLL
  for (int i = 0; i < kRounds; ++i) {
    LdsStore(to + 4 * i * kShape.exponent_group_bytes(),
             static_cast<uint16_t>((kE8m0Nan - scales[i]) << 7));
  }
}

// Carries a panel's weights from the waves that scored their rows to all its waves.
template <Shape kShape>
class WeightBuffer {
 public:
  static constexpr int kTerms = kShape.weight_terms();
  using FourWeights = Array<Regs<kShape.weight_bytes()>, kTerms>;
  using EightWeights = Array<Regs<2 * kShape.weight_bytes()>, kTerms>;

  MLA_DEVICE explicit WeightBuffer(int panel)
      : base_(kShape.weights_offset() + panel * kShape.panel_weight_bytes()) {}

  // The weights of a part's `index`th strip.
  MLA_DEVICE void Write(int part, int index, FourWeights weights) const {
    const LdsAddress to =
        Address(part * kShape.part_strips() + index % 2, Quarter()) + index / 2 * kStepBytes;
    MLA_UNROLL
    for (int term = 0; term < kTerms; ++term)
      LdsStore(to + term * kShape.term_bytes(), weights[term]);
  }

  MLA_DEVICE EightWeights Read(int step) const {
    EightWeights weights;
    MLA_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      const int offset = term * kShape.term_bytes() + step * kStepBytes;
      const auto low = LdsLoad<Quad>(Address(Quarter() & 1, Quarter() & 2) + offset);
      const auto high = LdsLoad<Quad>(Address(Quarter() & 1, Quarter() | 1) + offset);
      weights[term] = Join(low, high);
    }
    return weights;
  }

 private:
  using Quad = Regs<kShape.weight_bytes()>;
  static constexpr int kStepBytes = 2 * kLanes * sizeof(Quad);

  // Of the weights of rows 4 * quarter onwards. The XOR keeps a step's strips in different banks.
  MLA_DEVICE LdsAddress Address(int strip, int quarter) const {
    return LdsAddress(base_ +
                      (strip * kLanes + (quarter ^ (strip & 1)) * 16 + LaneRow()) * sizeof(Quad));
  }

  int base_;
};

// One part's columns of a panel's output.
template <Shape kShape>
class Accumulator {
 public:
  static constexpr int kQuads = kShape.part_columns() / 16;  // Runs of four columns in a lane.

  MLA_DEVICE explicit Accumulator(int part) : part_(part) {}

  MLA_DEVICE void Rescale(float factor) {
    MLA_UNROLL
    for (int i = 0; i < 4 * kQuads; ++i) sums_[i / 4][i % 4] *= factor;
  }

  MLA_DEVICE void AddTile(int stage, const WeightBuffer<kShape>& buffer) {
    const int columns =
        stage + (Quarter() & 1) * kShape.strip_bytes() + 8 * (LaneRow() & 1) + part_ * kPartBytes;
    Array<Weights, kShape.steps()> weights;
    Pipeline<kShape.steps() * kSlices, kShape.fp8()    ? 8
                                       : kShape.bf16() ? 5
                                                       : 3>(
        [&](int i) MLA_INLINE_LAMBDA {
          const int step = i / kSlices;
          if (i % kSlices == 0) weights[step] = buffer.Read(step);
          return ReadSlice(columns, step, i % kSlices);
        },
        [&](int i, auto slice)
            MLA_INLINE_LAMBDA { AddSlice(i % kSlices, slice, weights[i / kSlices]); });
  }

  // Quad(index) holds four consecutive columns, from FirstColumn() + QuadOffset(index) on.
  MLA_DEVICE int FirstColumn() const {
    return part_ * kShape.part_columns() + (kShape.mxfp4() ? 8 : 4) * Opaque(Quarter());
  }
  static constexpr int QuadOffset(int index) {
    return kShape.mxfp4() ? 32 * (index / 2) + 4 * (index % 2) : 16 * index;
  }

  MLA_DEVICE Floats<4> Quad(int index) const {
    if constexpr (!kShape.mxfp4()) return sums_[index];
    const Floats<4>& even = sums_[index & ~1];
    const Floats<4>& odd = sums_[index | 1];
    const int i = 2 * (index % 2);
    // Or the compiler pairs up these sums in the main loop too, and moves them for every tile.
    const auto apart = [](float sum) MLA_INLINE_LAMBDA { return FloatOf(Opaque(BitsOf(sum))); };
    return {apart(even[i]), apart(odd[i]), apart(even[i + 1]), apart(odd[i + 1])};
  }

 private:
  using Weights = typename WeightBuffer<kShape>::EightWeights;

  static constexpr int kPartBytes = DataBytes(ToDType(kShape.rows.format), kShape.part_columns());
  // A step is read in slices of 16 columns, or for MXFP4 a group of 32.
  static constexpr int kSlices = kShape.mxfp4() ? kQuads / 2 : kQuads;

  struct Mxfp4Slice {
    Regs<2> bytes;
    Regs<4> exponents;
  };

  MLA_DEVICE auto ReadSlice(int columns, int step, int index) const {
    const int r = LaneRow();
    const int row = 8 * (Quarter() >> 1);
    const int offset = 2 * step * kShape.strip_bytes();
    if constexpr (kShape.bf16()) {
      const auto half = [&](int first) MLA_INLINE_LAMBDA {
        return LdsLoadTransposed<16>(
            ChunkAddress<kShape>(columns, first + (r >> 2), 2 * index, r >> 1 & 1) + offset);
      };
      const Regs<2> low = half(row);
      return Join(low, half(row + 4));
    } else if constexpr (kShape.fp8()) {
      return LdsLoadTransposed<8>(ChunkAddress<kShape>(columns, row + (r >> 1), index) + offset);
    } else {
      // Transposes whole bytes: the 8-bit read is known from working binaries, while sources
      // disagree on the 4-bit one. Even rows land in the first register and odd rows in the second.
      const Regs<2> bytes = LdsLoadTransposed<8>(
          ChunkAddress<kShape>(columns, row + (r & 6) + (r >> 3), index) + offset);
      const auto table = LdsAddress(kShape.exponents_offset() + Quarter() * kChunkBytes +
                                    part_ * kSlices * kShape.exponent_group_bytes());
      return Mxfp4Slice{bytes, LdsLoad<Regs<4>>(table + index * kShape.exponent_group_bytes() +
                                                step * 2 * kStepRows)};
    }
  }

  MLA_DEVICE void AddSlice(int index, Regs<4> values, Weights weights) {
    MLA_UNROLL
    for (int term = 0; term < kShape.weight_terms(); ++term) {
      sums_[index] = MfmaBf16(values, weights[term], sums_[index]);
    }
  }

  MLA_DEVICE void AddSlice(int index, Regs<2> codes, Weights weights) {
    if constexpr (kShape.fp8_weights()) {
      sums_[index] = MfmaFp8(codes, weights[0], sums_[index]);
    } else {
      AddSlice(index, Join(Fp8ToBf16(codes[0]), Fp8ToBf16(codes[1])), weights);
    }
  }

  // Interleaving the registers' low nibbles gives the lane's even column, and the high ones its
  // odd.
  MLA_DEVICE void AddSlice(int index, Mxfp4Slice slice, Weights weights) {
    constexpr uint32_t kLow = 0x0f0f0f0f;
    MLA_UNROLL
    for (int i = 0; i < 4 * kShape.weight_terms(); ++i) {
      weights[i / 4][i % 4] = SubtractHalves(weights[i / 4][i % 4], slice.exponents[i % 4]);
    }
    const Regs<2> bytes = slice.bytes;
    AddSlice(2 * index, Fp4ToBf16((bytes[0] & kLow) | (bytes[1] << 4 & ~kLow)), weights);
    AddSlice(2 * index + 1, Fp4ToBf16((bytes[0] >> 4 & kLow) | (bytes[1] & ~kLow)), weights);
  }

  int part_;
  Array<Floats<4>, kQuads> sums_ = {};
};

}  // namespace mla::gfx950
