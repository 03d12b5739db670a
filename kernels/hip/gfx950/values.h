// The value product: 16 columns of a step as the A operand, against the weights as B. Lane (r, g)
// gets columns 4g to 4g + 3 of query r's output.
#pragma once

#include "kernels/hip/gfx950/draft.h"

namespace mla::gfx950 {

// A wave's weighted sums of values.
template <Shape kShape>
class Sums {
 public:
  static constexpr WeightType kType = kShape.weight_type();
  static constexpr int kOperands = kShape.rows.value_width / 16;
  static constexpr int kTerms = kType == WeightType::kTwoBf16 ? 2 : 1;
  static constexpr int kProducts = kTerms * kShape.panels();  // For each operand.

  // Columns 16 * index + 4g onwards.
  MLA_DEVICE Quad At(int panel, int index) const { return quads_[panel][index]; }

  MLA_DEVICE void Rescale(int panel, float factor) {
    MLA_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      quads_[panel][i] *= factor;
      KeepOrder();
    }
  }

  // To the weights' type, which is exact.
  template <typename Operand>
  static MLA_DEVICE auto Widen(Operand operand) {
    if constexpr (!kShape.fp8_values()) {
      return operand;
    } else if constexpr (kType == WeightType::kF16) {
      return Join(Fp8ToF16(operand[0]), Fp8ToF16(operand[1]));
    } else {
      return Join(Fp8ToBf16(operand[0]), Fp8ToBf16(operand[1]));
    }
  }

  template <typename Operand>
  MLA_DEVICE void Add(int index, Operand values,
                      const Array<Draft<kShape>, kShape.panels()>& drafts) {
    MLA_UNROLL
    for (int i = 0; i < kProducts; ++i) {
      const int p = i % kShape.panels();
      const auto weights = drafts[p].weights()[i / kShape.panels()];
      quads_[p][index] = ToQuad(Multiply(values, weights, ToFloats(At(p, index))));
    }
  }

 private:
  template <typename Operand>
  static MLA_DEVICE Floats<4> Multiply(Operand values, Operand weights, Floats<4> sums) {
    if constexpr (kType == WeightType::kF16) {
      return MfmaF16(values, weights, sums);
    } else {
      return MfmaBf16(values, weights, sums);
    }
  }

  Array<Array<Quad, kOperands>, kShape.panels()> quads_ = {};
};

}  // namespace mla::gfx950
