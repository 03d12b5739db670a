// The online softmax of one panel, in base 2. Each lane follows query r; each score is
// exponentiated once, by the lane that computed it.
#pragma once

#include "kernels/hip/gfx950/lanes.h"
#include "kernels/hip/gfx950/results.h"
#include "kernels/hip/gfx950/values.h"

namespace mla::gfx950 {

// Reduces a float for each query over a panel's waves: Offer, a barrier, then Collect.
template <Shape kShape, typename Combine>
class Exchange {
 public:
  // `channel` is 0 or 1.
  MLA_DEVICE Exchange(int panel, int channel)
      : base_(LdsAddress(kShape.exchange_offset() + 2 * panel * kShape.parts() * kPartBytes +
                         4 * LaneRow()) +
              channel * kShape.parts() * kPartBytes) {}

  MLA_DEVICE void Offer(int part, float value) const {
    LdsStore(base_ + part * kPartBytes, AcrossQuarters(value, Combine()), Quarter() == 0);
  }

  MLA_DEVICE float Collect() const {
    auto value = LdsLoad<float>(base_);
    MLA_UNROLL
    for (int part = 1; part < kShape.parts(); ++part) {
      value = Combine()(value, LdsLoad<float>(base_ + part * kPartBytes));
    }
    return value;
  }

 private:
  static constexpr int kPartBytes = 4 * kPanelQueries;
  LdsAddress base_;
};

struct Largest {
  MLA_DEVICE float operator()(float a, float b) const { return Max(a, b); }
};

struct Sum {
  MLA_DEVICE float operator()(float a, float b) const { return a + b; }
};

// What turns a query's accumulator into its result.
struct Normaliser {
  float factor;
  Mass mass;

  MLA_DEVICE Floats<4> Apply(Floats<4> sums) const {
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = mass.total == 0 ? 0 : sums[i] * factor;
    return sums;
  }
};

template <Shape kShape>
class Softmax {
 public:
  // Scores are multiplied by `factor`, and rows from `visible` on are masked.
  MLA_DEVICE Softmax(int panel, int part, float factor, int visible)
      : panel_(panel), part_(part), factor_(factor), visible_(visible) {}

  // Takes the raw scores of the wave's `index`th strip, which is at `strip` and starts with `row`.
  MLA_DEVICE void SetScores(int index, Floats<4> scores, LdsAddress strip, int row) {
    if constexpr (kShape.fp8()) {
      scales_[index] = LdsLoad<Floats<4>>(strip.Indexed(16 * Quarter()) + kShape.scales_offset());
    }
    const int seen = visible_ - 4 * Quarter() - row;
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kShape.fp8()) scores[i] *= scales_[index][i];
      scores_[index][i] = i < seen ? scores[i] * factor_ : kMinusInfinity;
    }
  }

  MLA_DEVICE void OfferMaximum() const {
    float score = kLowest;
    float scale = 0;
    MLA_UNROLL
    for (int i = 0; i < 4 * kShape.part_strips(); ++i) {
      score = Max(score, scores_[i / 4][i % 4]);
      if constexpr (kShape.fp8_weights()) scale = Max(scale, Abs(scales_[i / 4][i % 4]));
    }
    Maxima(panel_, 0).Offer(part_, score);
    if constexpr (kShape.fp8_weights()) Maxima(panel_, 1).Offer(part_, scale);
  }

  // After a barrier: writes the wave's weights, and returns the factor for what has accumulated.
  MLA_DEVICE float Weigh(const WeightBuffer<kShape>& buffer) {
    const float tile_maximum = Maxima(panel_, 0).Collect();
    const float maximum = Max(maximum_, tile_maximum);
    float decay = Exp2(maximum_ - maximum);
    maximum_ = maximum;
    total_ *= decay;
    rounded_total_ *= decay;
    if constexpr (kShape.fp8_weights()) {
      decay = ChooseGain(decay, Exp2(tile_maximum - maximum) * Maxima(panel_, 1).Collect());
    }
    MLA_UNROLL
    for (int index = 0; index < kShape.part_strips(); ++index) {
      buffer.Write(part_, index, Weights(index));
    }
    return decay;
  }

  MLA_DEVICE void OfferTotals() const {
    Totals(panel_, 0).Offer(part_, total_);
    if constexpr (kOneTerm) Totals(panel_, 1).Offer(part_, rounded_total_);
  }

  // After a barrier. Weights of one term are divided by their sum as rounded, so that constant rows
  // come back exactly; with two the difference is far below the output's last place.
  MLA_DEVICE Normaliser Finish() const {
    const float total = Totals(panel_, 0).Collect();
    const float rounded_total = kOneTerm ? Totals(panel_, 1).Collect() : total;
    return {(kShape.mxfp4() ? kMxOutputGain : inverse_gain_) / rounded_total, {maximum_, total}};
  }

 private:
  static constexpr bool kOneTerm = kShape.weight_terms() == 1;
  using Maxima = Exchange<kShape, Largest>;
  using Totals = Exchange<kShape, Sum>;

  // fp8 weights span only 17 binades, so each tile's are scaled to peak just under 256, and the
  // accumulator follows. A sink then costs precision in its own tile alone. `bound` is at least
  // every |probability * row scale| of the tile. Returns the accumulator's factor.
  MLA_DEVICE float ChooseGain(float decay, float bound) {
    peak_ = Max(peak_ * decay, bound);
    // The floors keep the accumulator and the gain finite.
    const uint32_t exponent = BitsOf(Max(bound, Max(peak_ * 0x1p-30f, 0x1p-100f))) >> 23;
    const float undo = decay * inverse_gain_;
    gain_ = FloatOf((254 + 7 - exponent) << 23);
    inverse_gain_ = FloatOf((exponent - 7) << 23);
    return undo * gain_;
  }

  // An fp8 row's scale is part of its weight.
  MLA_DEVICE typename WeightBuffer<kShape>::FourWeights Weights(int index) {
    Floats<4> probabilities;
    Floats<4> weights;
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      probabilities[i] = Exp2(scores_[index][i] - maximum_);
      total_ += probabilities[i];
      weights[i] =
          kShape.fp8() ? probabilities[i] * scales_[index][i] * gain_ : probabilities[i] * gain_;
    }
    if constexpr (kShape.weight_terms() == 2) {
      return SplitInTwo(weights);
    } else if constexpr (kShape.fp8_weights()) {
      const uint32_t codes = FloatsToFp8(weights);
      const Floats<4> rounded = Fp8ToFloats(codes);
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) {
        // A weight that underflowed, as with a scale of 0, no longer says what its row counts for.
        const float share = rounded[i] * inverse_gain_ * Reciprocal(scales_[index][i]);
        rounded_total_ += Abs(rounded[i]) >= 0x1p-6f ? share : probabilities[i];
      }
      return {{{codes}}};
    } else {
      const Regs<2> codes = FloatsToBf16(weights);
      const Floats<4> rounded = Bf16ToFloats(codes);
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) rounded_total_ += rounded[i] * inverse_gain_;
      return {codes};
    }
  }

  // The first term is truncated, so that the second has the weight's sign.
  static MLA_DEVICE Array<Regs<2>, 2> SplitInTwo(Floats<4> weights) {
    Floats<4> first;
    Floats<4> second;
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      first[i] = FloatOf(BitsOf(weights[i]) & 0xffff0000);
      second[i] = weights[i] - first[i];
    }
    return {FloatsToBf16(first), FloatsToBf16(second)};
  }

  int panel_;
  int part_;
  float factor_;
  int visible_;
  Array<Floats<4>, kShape.part_strips()> scores_ = {};
  Array<Floats<4>, kShape.part_strips()> scales_ = {};
  float maximum_ = kLowest;
  float total_ = 0;  // The lane's share of the sum of the probabilities.
  float rounded_total_ = 0;
  float gain_ = kShape.mxfp4() ? kMxWeightGain : 1;  // Weights are stored times this power of two.
  float inverse_gain_ = kShape.mxfp4() ? 1 / kMxWeightGain : 1;
  float peak_ = 0;  // The largest `bound` so far, decayed.
};

}  // namespace mla::gfx950
