// Turns a score warp's dot products into weights.
//
// A dot product d has the exponential 2^((d - reference) * factor + shift), where the *reference*
// is the query's largest at the last careful tile. Most tiles are *quick*: they keep the reference,
// and only check afterwards that nothing grew too large.
//
// In f16 and fp8, a weight is the exponential times its row's scale, and has a short
// range. The *shift* puts the largest weight near the top of that range. A sink's weight would push
// all others out of it, so rows count by the size of their values, and one with none does not
// count.
#pragma once

#include "kernels/cuda/sm90/output.cuh"
#include "kernels/cuda/sm90/wide/f16_codecs.cuh"
#include "kernels/cuda/sm90/wide/shared_state.cuh"

namespace mla::sm90::wide {

// Score 4t + 2h + e of a thread is that of query g + 8h and row 8t + 2c + e.
using Scores = float[kTileRows / 2];

template <typename V>
class Softmax {
 public:
  // `factors` turn dot products into base-2 scores, and are positive.
  __device__ Softmax(SharedState<V>& shared, Lane lane, const float (&factors)[2])
      : shared_(shared), lane_(lane), factor_{factors[0], factors[1]} {}

  // Those of this thread's rows, by [t][e]. All 1 if rows have none.
  struct Scales {
    float2 pairs[kTileRows / 8];

    __device__ float of(int i) const {
      return !V::kScaled ? 1 : i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y;
    }

    // In magnitude. Only f16 needs it; otherwise it is 0.
    __device__ float Largest() const {
      float largest[] = {0, 0};
#pragma unroll
      for (int i = 0; i < (V::kF16 ? kTileRows / 8 : 0); ++i) {
        largest[i % 2] = fmaxf(largest[i % 2], fmaxf(fabsf(pairs[i].x), fabsf(pairs[i].y)));
      }
      if constexpr (V::kF16) Pin(largest);
      return fmaxf(largest[0], largest[1]);
    }
  };

  __device__ static Scales LoadScales(const float* by_row, Lane lane) {
    Scales scales;
#pragma unroll
    for (int t = 0; t < (V::kScaled ? kTileRows / 8 : 0); ++t) {
      scales.pairs[t] = LoadFloats(SharedAddress(by_row + 8 * t + 2 * lane.c()));
    }
    return scales;
  }

  // Where this lane points stmatrix for the turn's first step of weights.
  __device__ uint32_t WeightsAddress(Turn<V> turn) const {
    uint32_t address[] = {shared_.Weights(turn) + lane_.warp * kWarpLines * kSlabLineBytes +
                          StepOffset(lane_.index, 0)};
    Pin(address);
    return address[0];
  }

  // Stores the weights of a tile that has no masked row, or returns false.
  __device__ bool WeighQuickly(const Scores& scores, const Scales& scales, float largest_scale,
                               uint32_t to) {
    const float offsets[2] = {fmaf(-reference_[0], factor_[0], shift_[0]),
                              fmaf(-reference_[1], factor_[1], shift_[1])};
    const Tally tally = Weigh(to, scales, [&](int i, int h) {
      return fmaf(scores[i] * KeyScale(scales.of(i)), factor_[h], offsets[h]);
    });
    // Larger offsets have too few bits left for the fraction.
    const bool fits =
        !tally.overflowed(largest_scale) && fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) < 0x1p12f;
    if (!__all_sync(kAllLanes, fits)) return false;
    total_[0] += tally.sums[0];
    total_[1] += tally.sums[1];
    return true;
  }

  // If `masked`, `seen(h)` is the Sight::Tile of query g + 8h. The note gets the output's
  // rescaling.
  template <typename Seen>
  __device__ void WeighCarefully(Scores& scores, Turn<V> turn, bool masked, Seen seen, Note& note) {
    lane_.Hide();
    if constexpr (V::kScaled) {
      MeasureRows(turn);
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        scores[i] = __fmul_rn(scores[i], KeyScale(shared_.RowScales(turn)[Row(i)]));
      }
    }
    if (masked) {
#pragma unroll
      for (int h = 0; h < 2; ++h) Mask(scores, h, seen(h) >> Row(0));
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float rescale = Exp2(Raise(scores, h));
      total_[h] *= rescale;
      if (lane_.c() == 0) note.rescale[lane_.g()][h] = rescale;
    }
    // Never fused: the largest score must cancel exactly, however large it is.
    const Tally tally =
        Weigh(WeightsAddress(turn), LoadScales(shared_.weight_scales[lane_.warp], lane_),
              [&](int i, int h) {
                return fmaf(__fsub_rn(scores[i], reference_[h]), factor_[h], shift_[h]);
              });
    total_[0] += tally.sums[0];
    total_[1] += tally.sums[1];
  }

  __device__ void Finish(Note& note) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float total = QuadSum(total_[h]);
      if (lane_.c() != 0) continue;
      note.factor[lane_.g()][h] = total == 0 ? 0 : Reciprocal(total);
      note.largest[lane_.g()][h] = total == 0 ? kLowestScore : reference_[h] * factor_[h];
      note.total[lane_.g()][h] = total * Exp2(-shift_[h]);
    }
  }

 private:
  static constexpr int kScores = kTileRows / 2;
  // log2 of the largest weight after a careful tile. What is left above it spares later tiles from
  // being careful. In f16 a weight vanishes at 2^-31 of that, where float32 sums lose it anyway.
  static constexpr float kPeak = V::kFp8 ? 5 : 6;
  static constexpr float kMaxShift = 96;

  struct Tally {
    float sums[2] = {};
    uint32_t marks = 0;  // In fp8, bit 7 of a byte that reached 448.

    // f16 has range to spare, so a bound on its weights will do.
    __device__ bool overflowed(float largest_scale) const {
      constexpr float kLargestF16 = 65504;
      const float sum = sums[0] + sums[1];
      const bool weight = V::kF16 ? sum * largest_scale > kLargestF16 : (marks & 0x80808080) != 0;
      return weight || sum > (V::kScaled ? 0x1p104f : 0x1p20f);
    }
  };

  __device__ int Row(int i) const { return i / 4 * 8 + 2 * lane_.c() + i % 2; }

  __device__ static float KeyScale(float row_scale) {
    return V::kGrouped ? F16Codec<KvFormat::kFlashMla>::Unit(row_scale) : row_scale;
  }

  // The index of the jth score of query g + 8h.
  static constexpr int Own(int h, int j) { return j / 2 * 4 + 2 * h + j % 2; }

  // `seen` starts at this thread's first row.
  __device__ static void Mask(Scores& scores, int h, uint64_t seen) {
#pragma unroll
    for (int j = 0; j < kScores / 2; ++j) {
      if ((seen >> (j / 2 * 8 + j % 2) & 1) == 0) scores[Own(h, j)] = -INFINITY;
    }
  }

  template <typename Exponent>
  __device__ Tally Weigh(uint32_t to, const Scales& scales, Exponent exponent) const {
    Tally tally;
    uint32_t terms[V::kWeightSteps][V::kTerms][4];
#pragma unroll
    for (int group = 0; group < kScores / 8; ++group) {
      float weights[8];
#pragma unroll
      for (int i = 8 * group; i < 8 * group + 8; ++i) {
        const int h = i / 2 % 2;
        const float exponential = Exp2(exponent(i, h));
        tally.sums[h] = i == 2 * h ? exponential : tally.sums[h] + exponential;
        weights[i % 8] = exponential * scales.of(i);
      }
      const int step = V::kFp8 ? group / 2 : group;
      Round(terms[step], tally.marks, weights, group);
      if (V::kFp8 && group % 2 == 0) continue;
#pragma unroll
      for (int term = 0; term < V::kTerms; ++term) {
        StoreMatrices((to ^ StepOffset(0, step)) + term * kSlabBytes, terms[step][term]);
      }
    }
    return tally;
  }

  __device__ static void Round(uint32_t (&terms)[V::kTerms][4], uint32_t& marks,
                               const float (&weights)[8], int group) {
#pragma unroll
    for (int i = 0; i < (V::kFp8 ? 2 : 4); ++i) {
      const float* pair = weights + 2 * i;
      if constexpr (V::kFp8) {
        const uint32_t codes = PackFp8(pair[0], pair[1], pair[4], pair[5]);
        terms[0][group % 2 * 2 + i] = codes;
        marks |= (codes + 0x02020202) ^ codes;
      } else if constexpr (V::kF16) {
        terms[0][i] = PackF16(pair[0], pair[1]);
      } else {
        terms[0][i] = PackBf16(pair[0], pair[1]);
        if constexpr (V::kTerms == 2) {
          terms[1][i] = PackBf16(pair[0] - LowBf16(terms[0][i]), pair[1] - HighBf16(terms[0][i]));
        }
      }
    }
  }

  // Moves a query's reference and shift on, and returns log2 of what that does to its sums.
  __device__ float Raise(const Scores& scores, int h) {
    float largest = reference_[h];
#pragma unroll
    for (int j = 0; j < kScores / 2; ++j) largest = fmaxf(largest, scores[Own(h, j)]);
    largest = QuadMax(largest);
    const float fall = reference_[h] == kLowestScore
                           ? -INFINITY
                           : (reference_[h] - largest) * factor_[h] - shift_[h];
    reference_[h] = largest;
    if constexpr (V::kScaled) {
      float peak = fall + kPeak;
#pragma unroll
      for (int j = 0; j < kScores / 2; ++j) {
        peak = fmaxf(peak, fmaf(scores[Own(h, j)] - largest, factor_[h],
                                shared_.log_sizes[lane_.warp][Row(Own(h, j))]));
      }
      shift_[h] = fminf(kPeak - QuadMax(peak), kMaxShift);
    }
    return fall + shift_[h];
  }

  // A row with no value gets no weight. One with small values may take the very top of the range.
  __device__ void MeasureRows(Turn<V> turn) const {
    constexpr float kSmall = F16Codec<V::kRows.format>::kSmall;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTileRows; first += kWarpThreads) {
      const int row = first + lane_.index;
      const float size = V::kF16 ? ValueSize(turn, row, kSmall) : kSmall;
      const float scale = size == 0 ? 0 : shared_.RowScales(turn)[row];
      shared_.weight_scales[lane_.warp][row] = scale;
      shared_.log_sizes[lane_.warp][row] = Log2(fabsf(scale)) - (size < kSmall ? 14 - kPeak : 0);
    }
    __syncwarp();
  }

  // The largest magnitude among a row's f16 values, or the first that is `enough`.
  __device__ float ValueSize(Turn<V> turn, int row, float enough) const {
    constexpr int kHalfChunks = V::kHalfColumns / 8;
    float size = 0;
#pragma unroll 1
    for (int i = 0; i < 2 * kHalfChunks && size < enough; ++i) {
      const uint4 pairs =
          LoadChunk(shared_.Half(turn, i / kHalfChunks) +
                    i % kHalfChunks / kLineChunks * kSlabBytes + SlabOffset(row, i % kLineChunks));
      const uint32_t pair = LargerF16(LargerF16(pairs.x, pairs.y), LargerF16(pairs.z, pairs.w));
      size = fmaxf(size, fmaxf(fabsf(LowF16(pair)), fabsf(HighF16(pair))));
    }
    return size;
  }

  SharedState<V>& shared_;
  Lane lane_;
  const float factor_[2];
  float reference_[2] = {kLowestScore, kLowestScore};
  float shift_[2] = {};
  float total_[2] = {};  // Of the exponentials of this thread's rows.
};

}  // namespace mla::sm90::wide
