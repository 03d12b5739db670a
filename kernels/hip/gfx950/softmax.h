// The online softmax of one panel, in base 2. Lane (r, g) has query r's scores for rows 4g to
// 4g + 3 of both strips, and their weights are its share of the value product's B operand.
//
// A score s has the exponential 2^(s - reference + shift). The *reference* is the query's largest
// score at the last time that it was raised. Most steps are *quick*: they keep it, and only check
// afterwards that nothing grew too large.
//
// A row's scale, if it has one, is part of its weight. f16 weights have a short range, so the
// *shift* puts the largest at a fixed place in it. A sink's would push all others out, so a row
// whose values are all zero does not count, and one whose values are small may take the very top.
#pragma once

#include "kernels/hip/gfx950/draft.h"
#include "kernels/hip/gfx950/results.h"

namespace mla::gfx950 {

inline constexpr int kMeasuredColumns = 64;  // That a reader's Measure takes at a time.

// What turns a query's sums into its result.
struct alignas(16) Normaliser {
  Mass mass;
  float factor = 0;
  float padding = 0;
};

template <Shape kShape>
class Softmax {
 public:
  Softmax() = default;
  // Dot products times `factor` are scores.
  MLA_DEVICE explicit Softmax(float factor) : factor_(factor) {}

  // These overflow unless the reference allows a quick step. The first takes one row of the first
  // strip. The other takes a whole strip, in packed instructions, which are half as many but
  // cannot run beside a matrix instruction.
  MLA_DEVICE void Quickly(Draft<kShape>& draft, int index, float dot, float scale) const {
    const float exponential = Exp2(Fma(Dot(dot, scale), factor_, offset_));
    draft.Add(index, exponential, exponential * scale);
  }

  MLA_DEVICE void Quickly(Draft<kShape>& draft, int strip, Floats<4> dots, Floats<4> scales) const {
    const Quad exponents = FmaQuad(Dot(ToQuad(dots), ToQuad(scales)), factor_,
                                   Quad{offset_, offset_, offset_, offset_});
    const Quad exponentials = {Exp2(exponents[0]), Exp2(exponents[1]), Exp2(exponents[2]),
                               Exp2(exponents[3])};
    const Quad weights = exponentials * ToQuad(scales);
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) draft.Add(4 * strip + i, exponentials[i], weights[i]);
  }

  MLA_DEVICE Floats<8> Scores(Floats<8> dots, Floats<8> scales) const {
    MLA_UNROLL
    for (int i = 0; i < 8; ++i) dots[i] = Dot(dots[i], scales[i]) * factor_;
    return dots;
  }

  // Replaces `draft`, and returns the factor for the sums so far. Masked scores are minus infinity.
  // `measure(s, i, sizes)` adds the magnitudes of the ith kMeasuredColumns values of strip s to
  // their rows' sizes.
  MLA_DEVICE float Carefully(Draft<kShape>& draft, Floats<8> scores, Floats<8> scales,
                             auto measure) {
    draft = Exactly(scores, scales);
    if (!Any(draft.Overflowed())) return 1;
    const float decay = Raise(scores, scales, measure);
    draft = Exactly(scores, scales);
    return decay;
  }

  MLA_DEVICE void Take(const Draft<kShape>& draft) { total_ += draft.sum(); }

  MLA_DEVICE Normaliser Finish() const {
    const float total = AcrossQuarters(total_, [](float a, float b) { return a + b; });
    return {{reference_, total * Exp2(-shift_)}, total == 0 ? 0 : Reciprocal(total)};
  }

 private:
  static constexpr bool kShortRange = Draft<kShape>::kShortRange;
  // log2 of the largest weight just after a raise, and of the largest that a small row may have.
  // The room above spares later steps from being careful. Below, a weight vanishes at 2^-27 of the
  // peak, so a lap loses at most 2^-13 of it.
  // Float16 rows have no scale to even out their sizes, so they need more room below.
  static constexpr float kPeak = kShape.f16() ? 8 : 2;
  static constexpr float kTop = 14;
  static constexpr float kMaxShift = 96;
  static constexpr float kSmallSize = kShape.f16() ? 16 : 64;  // Our writer's codes have thousands.

  // MXFP4 scales are in the dot product already.
  template <typename T>
  static MLA_DEVICE T Dot(T raw, T scale) {
    return kShape.fp8() ? raw * scale : raw;
  }

  static MLA_DEVICE float LargestOfQuery(float value) {
    return AcrossQuarters(value, [](float a, float b) { return Max(a, b); });
  }

  // Never fused: the largest score must cancel exactly, however large it is.
  MLA_DEVICE Draft<kShape> Exactly(Floats<8> scores, Floats<8> scales) const {
    Draft<kShape> draft;
    MLA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float exponential = Exp2(scores[i] - reference_ + shift_);
      draft.Add(i, exponential, exponential * scales[i]);
    }
    return draft;
  }

  // Moves the reference and the shift on, and takes the scale from rows that have no value.
  MLA_DEVICE float Raise(Floats<8> scores, Floats<8>& scales, auto measure) {
    float largest = reference_;
    MLA_UNROLL
    for (int i = 0; i < 8; ++i) largest = Max(largest, scores[i]);
    largest = LargestOfQuery(largest);
    const bool fresh = reference_ == kLowest;
    const float fall = fresh ? kMinusInfinity : reference_ - largest - shift_;
    reference_ = largest;
    if constexpr (kShortRange) {
      const Floats<8> sizes = ValueSizes(measure);
      float peak = fall + kPeak;
      MLA_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (sizes[i] == 0) scales[i] = 0;
        const float room = sizes[i] < kSmallSize ? kTop - kPeak : 0;
        peak = Max(peak, scores[i] - largest + Log2(Abs(scales[i])) - room);
      }
      shift_ = -Max(LargestOfQuery(peak) - kPeak, -kMaxShift);
    }
    // A larger reference leaves too few bits for the fraction in a fused exponent.
    offset_ = Abs(reference_) < 0x1p12f ? shift_ - reference_ : -kMinusInfinity;
    const float decay = fresh ? 1 : Exp2(fall + shift_);
    total_ *= decay;
    return decay;
  }

  // For the lane's rows, the sum of the values' magnitudes before the row's scale, or enough of it
  // to show that none is small.
  static MLA_DEVICE Floats<8> ValueSizes(auto measure) {
    Array<Floats<4>, 2> sizes = {};
    bool small = true;
    MLA_ROLLED
    for (int index = 0; index < kShape.rows.value_width / kMeasuredColumns && Any(small); ++index) {
      MLA_UNROLL
      for (int s = 0; s < 2; ++s) sizes[s] = measure(s, index, sizes[s]);
      small = false;
      MLA_UNROLL
      for (int i = 0; i < 8; ++i) small |= sizes[i / 4][i % 4] < kSmallSize;
    }
    return Join(sizes[0], sizes[1]);
  }

  float factor_ = 1;
  float reference_ = kLowest;
  float shift_ = 0;
  float offset_ = -kMinusInfinity;  // What a quick step adds to a score.
  float total_ = 0;                 // Of the exponentials of the lane's rows.
};

}  // namespace mla::gfx950
