// A score warp's 16 queries, as the A operand of the scores.
#pragma once

#include "kernels/cuda/sm90/wide/shared_state.cuh"

namespace mla::sm90::wide {

template <typename V>
class Queries {
 public:
  __device__ Queries(SharedState<V>& shared, Lane lane) : shared_(shared), lane_(lane) {}

  // Takes them from the turn's tile. `factors` are those of queries g and g + 8. Their signs go
  // into the queries, and they are left positive. The warpgroup must all call this.
  __device__ void Take(Turn<V> turn, float (&factors)[2]) {
    lane_.Hide();
    int exponents[2] = {};
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) Load(operands_[step], turn, step);
    if constexpr (V::kCodes) FindExponents(exponents, turn);
    float multipliers[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      multipliers[h] = factors[h] == 0 ? 0 : copysignf(PowerOfTwo(-exponents[h]), factors[h]);
      factors[h] = factors[h] == 0 ? 1 : fabsf(factors[h]) * PowerOfTwo(exponents[h]);
    }
#pragma unroll
    for (int step = V::kKeySteps - 1; step >= V::kRegisterSteps; --step) {
      uint32_t operand[4];
      Convert(operand, turn, step, multipliers);
      const int spare = step - V::kRegisterSteps;
      StoreMatrices(SharedAddress(shared_.queries) + spare / kSlabSteps * kSlabBytes + OwnLines() +
                        StepOffset(lane_.index, spare % kSlabSteps),
                    operand);
    }
#pragma unroll
    for (int step = 0; step < V::kRegisterSteps; ++step)
      Convert(operands_[step], turn, step, multipliers);
    Pin(operands_);
    FenceAsyncProxy();
    BarrierSync(kScoreBarrier, kWarpgroupThreads);
  }

  // Queues one step of the scores of the turn's rows.
  __device__ void Multiply(float (&scores)[kTileRows / 2], Turn<V> turn, int step) const {
    const Place place = PlaceOf(turn, step, V::kHalfSteps);
    const uint64_t keys = SlabDescriptor(tiles(), place.step, place.offset);
    if (const int spare = step - V::kRegisterSteps; spare < 0) {
      Mma<V::kOperand>(scores, operands_[step], keys, step > 0);
    } else {
      const uint64_t queries = SlabDescriptor(SharedAddress(shared_.queries), spare % kSlabSteps,
                                              spare / kSlabSteps * kSlabBytes);
      if (V::KeyOperand(step) == V::kOperand) {
        MmaShared<V::kOperand>(scores, queries, keys, true);
      } else {
        MmaShared<Operand::kBf16>(scores, queries, keys, true);
      }
    }
  }

 private:
  static constexpr int kBf16Steps = V::kRows.key_width / 16;
  static constexpr int kHeldSteps = V::kWidens ? V::kRegisterSteps : 0;  // Read once, used twice.

  struct Place {
    uint32_t offset;  // Of the slab, from the first half's.
    int step;         // Within it.
  };

  __device__ static float PowerOfTwo(int exponent) {
    return __int_as_float((127 + exponent) << 23);
  }
  __device__ uint32_t tiles() const { return SharedAddress(shared_.halves); }
  __device__ uint32_t OwnLines() const { return lane_.warp * kWarpLines * kSlabLineBytes; }

  __device__ Place PlaceOf(Turn<V> turn, int step, int half_steps) const {
    const int part = step / half_steps;
    const uint32_t first = part < 2 ? shared_.HalfOffset(turn, part) : shared_.RotaryOffset(turn);
    return {first + step % half_steps / kSlabSteps * kSlabBytes, step % kSlabSteps};
  }

  // Loads 16 columns of 16 bits.
  __device__ void Load(uint32_t (&pairs)[4], Turn<V> turn, int step) const {
    const Place place = PlaceOf(turn, step, V::kHalfColumns / 16);
    LoadMatrices(pairs, tiles() + place.offset + OwnLines() + StepOffset(lane_.index, place.step));
  }

  // Dividing a query by 2^exponent puts its largest value just under 2^15 for f16, or 2^8 for fp8.
  // In f16, values down to 2^-31 of the largest then keep all their bits.
  __device__ void FindExponents(int (&exponents)[2], Turn<V> turn) const {
    constexpr int kTop = V::kFp8 ? 8 : 15;
    uint32_t largest[4] = {};
#pragma unroll
    for (int step = 0; step < kBf16Steps; ++step) {
      uint32_t pairs[4];
      if (step >= kHeldSteps) Load(pairs, turn, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        largest[i] = LargerBf16(largest[i], step < kHeldSteps ? operands_[step][i] : pairs[i]);
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint32_t pair = LargerBf16(largest[h], largest[h + 2]);
      const float magnitude = QuadMax(fmaxf(fabsf(LowBf16(pair)), fabsf(HighBf16(pair))));
      exponents[h] = max((__float_as_int(magnitude) >> 23) - 126 - kTop, -80);
    }
  }

  __device__ void Convert(uint32_t (&operand)[4], Turn<V> turn, int step,
                          const float (&multipliers)[2]) const {
    if constexpr (V::kFp8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Place place = PlaceOf(turn, 2 * step + i / 2, V::kHalfColumns / 16);
        const uint2 pairs =
            LoadHalfChunk(tiles() + place.offset + OwnLines() + lane_.c() % 2 * 8 +
                          SlabOffset(lane_.g() + i % 2 * 8, 2 * place.step + lane_.c() / 2));
        const float by = multipliers[i % 2];
        operand[i] = PackFp8(LowBf16(pairs.x) * by, HighBf16(pairs.x) * by, LowBf16(pairs.y) * by,
                             HighBf16(pairs.y) * by);
      }
    } else {
      if (step >= kHeldSteps) Load(operand, turn, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float by = multipliers[i % 2];
        operand[i] = V::kF16 && !V::kCodes ? MultiplyF16(operand[i], PackF16(by, by))
                                           : MultiplyBf16(operand[i], PackBf16(by, by));
        if (V::kWidens && V::KeyOperand(step) == Operand::kF16) {
          operand[i] = PackF16(LowBf16(operand[i]), HighBf16(operand[i]));
        }
      }
    }
  }

  SharedState<V>& shared_;
  Lane lane_;
  uint32_t operands_[V::kRegisterSteps][4];
};

}  // namespace mla::sm90::wide
