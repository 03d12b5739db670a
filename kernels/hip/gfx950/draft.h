// The softmax weights of one step, rounded for the value product.
#pragma once

#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950 {

// A lane's eight weights of a step, by term.
template <Shape kShape>
using Weights = Array<Regs<4>, kShape.weight_type() == WeightType::kTwoBf16 ? 2 : 1>;

// A step's weights while they are made. They count only once the softmax has taken them.
template <Shape kShape>
class Draft {
 public:
  static constexpr WeightType kType = kShape.weight_type();
  static constexpr bool kShortRange = kType == WeightType::kF16;

  // Indices come in order, from 0 to 7.
  MLA_DEVICE void Add(int index, float exponential, float weight) {
    sum_ = index == 0 ? exponential : sum_ + exponential;
    exact_[index] = weight;
    if (!kShape.flashmla() && index % 2 == 1) Round(index / 2, exact_[index - 1], weight);
  }

  // FlashMLA's rows have other weights for each group of columns, which this makes.
  MLA_DEVICE void RoundTimes(Floats<8> scales) {
    MLA_UNROLL
    for (int i = 0; i < 8; i += 2)
      Round(i / 2, exact_[i] * scales[i], exact_[i + 1] * scales[i + 1]);
  }

  // Whether this or `other` grew too large. A NaN did not, and so reaches the result.
  MLA_DEVICE bool Overflowed(const Draft& other) const {
    const float sum = Max(sum_, other.sum_);
    if constexpr (!kShortRange) return sum > 0x1p20f;
    return (sum > 0x1p104f) | (Max(peak_, other.peak_) > 65504);
  }
  MLA_DEVICE bool Overflowed() const { return Overflowed(*this); }

  MLA_DEVICE float sum() const { return sum_; }
  MLA_DEVICE const Weights<kShape>& weights() const { return weights_; }

 private:
  // Opaque keeps the rounding here, beside the score product, and not after the check.
  MLA_DEVICE void Round(int pair, float first, float second) {
    if constexpr (kShortRange) peak_ = Max(Max(peak_, Abs(first)), Abs(second));
    if constexpr (kType == WeightType::kF16) {
      weights_[0][pair] = Opaque(PackF16(first, second));
    } else {
      weights_[0][pair] = Opaque(PackBf16(first, second));
    }
    if constexpr (kType == WeightType::kTwoBf16) {
      const Floats<2> rounded = Bf16ToFloats(Regs<1>{weights_[0][pair]});
      weights_[1][pair] = Opaque(PackBf16(first - rounded[0], second - rounded[1]));
    }
  }

  Weights<kShape> weights_ = {};
  float sum_ = 0;
  float peak_ = 0;
  Floats<8> exact_ = {};
};

}  // namespace mla::gfx950
