// How the value product gets its A operands: 16 columns of a step, transposed. Quarter g supplies
// rows 4g to 4g + 3 of both strips, whose weights it already holds.
//
// A reader gives a step's operands in order, with Read. Before the first it needs Begin, and then
// Prepare(step, i) for each i in [0, kPreparations).
#pragma once

#include "kernels/hip/gfx950/ring.h"
#include "kernels/hip/gfx950/room.h"

namespace mla::gfx950 {

// All but MXFP4 values come straight from the ring.
template <Shape kShape>
class RingReader {
 public:
  // Where there are registers to spare, the first operands are read beside the score product.
  static constexpr int kPreparations = AllowsRoundedQuery(kShape.precision) ? 6
                                       : kShape.short_rows() && kShape.fp8() && !kShape.narrow()
                                           ? 8
                                           : 0;

  MLA_DEVICE explicit RingReader(int /*wave*/) {}
  MLA_DEVICE void Begin(const Step<kShape>& /*step*/) {}
  MLA_DEVICE void Prepare(const Step<kShape>& step, int index) {
    if constexpr (kPreparations > 0) prepared_[index] = Transposed(step, index);
  }

  MLA_DEVICE auto Read(const Step<kShape>& step, int index) const {
    if constexpr (kPreparations > 0) {
      if (index < kPreparations) return prepared_[index];
    }
    return Transposed(step, index);
  }

  static MLA_DEVICE auto Transposed(const Step<kShape>& step, int index) {
    const auto [lane, r, g] = step.place();
    if constexpr (kShape.bf16()) {
      const LdsAddress first = ChunkAddress<kShape>(step.strip(0).Indexed(8 * (r & 1)),
                                                    4 * g + (r >> 2), 2 * index, r >> 1 & 1);
      const Regs<2> low = LdsLoadTransposed<16>(first);
      return Join(low, LdsLoadTransposed<16>(first + kShape.strip_bytes()));
    } else {
      const LdsAddress strip = step.strip(0).Indexed((r >> 3) * kShape.strip_bytes() + 8 * (r & 1));
      return LdsLoadTransposed<8>(ChunkAddress<kShape>(strip, 4 * g + (r >> 1 & 3), index));
    }
  }

  // For fp8 and f16: adds the magnitudes of the `index`th 64 values of strip `s` to their rows'
  // `sizes`. A product with ones leaves each sum where its row's score is.
  MLA_DEVICE Floats<4> Measure(const Step<kShape>& step, int s, int index, Floats<4> sizes) const {
    if constexpr (kShape.f16()) {
      return AddF16Sizes(step.Operand(s, 2 * index + 1),
                         AddF16Sizes(step.Operand(s, 2 * index), sizes));
    }
    const auto ones = static_cast<uint32_t>(Opaque(0x01010101 * FloatToFp8(1)));
    const Regs<4> codes = step.Operand(s, index);
    MLA_UNROLL
    for (int h = 0; h < 4; h += 2) {
      sizes = MfmaFp8({codes[h] & 0x7f7f7f7f, codes[h + 1] & 0x7f7f7f7f}, {ones, ones}, sizes);
    }
    return sizes;
  }

 private:
  Array<Regs<2>, portable::Max(kPreparations, 1)> prepared_ = {};
};

template <Shape kShape>
MLA_DEVICE auto MakeValueReader(int wave) {
  if constexpr (!kShape.mxfp4()) {
    return RingReader<kShape>(wave);
  } else if constexpr (kShape.narrow()) {
    return OwnRoomReader<kShape>(wave);
  } else {
    return SharedRoomReader<kShape>(wave);
  }
}

}  // namespace mla::gfx950
