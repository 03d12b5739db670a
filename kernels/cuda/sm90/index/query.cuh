// A token's index query as the matrix instruction's B operand, and its weights.
//
// Each head is multiplied by a power of two that takes its largest value to the top of f16's range,
// and by the sign of its scale. Its weight takes the rest. That rounds only values below 2^-31 of
// the head's largest.
#pragma once

#include "kernels/cuda/sm90/index/key_queue.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace mla::sm90::indexer {

// Heads beyond the last are zero.
template <int kHeads>
struct Query {
  static constexpr int kSlabs = kIndexKeyWidth / kSlabColumns;

  // The columns are in the order in which KeyQueue::Read gives a key's: word c of a line's chunk i
  // is word 8c + i of that half of the head.
  alignas(kSlabAlignment) uint8_t slabs[kSlabs][kHeads * kSlabLineBytes];
  float weights[kHeads];

  // For the whole block. A quad takes a head at a time. Calls `meanwhile` once the loads are on
  // their way.
  template <typename Meanwhile>
  __device__ void Load(const ChooseRowsArgs& args, int32_t token, Lane lane,
                       const Meanwhile& meanwhile) {
    constexpr int kQuads = kWarpgroupThreads / 4;
    constexpr int kTurns = portable::DivideUp(kHeads, kQuads);
    Head heads[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      heads[turn] = Fetch(args, token, turn * kQuads + lane.thread() / 4, lane);
    }
    meanwhile();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int head = turn * kQuads + lane.thread() / 4;
      if (head < kHeads) Store(heads[turn], head, lane);
    }
    FenceAsyncProxy();
    __syncthreads();
  }

  __device__ uint64_t Descriptor(int step) const {
    return SlabDescriptor(SharedAddress(slabs), step % kSlabSteps,
                          step / kSlabSteps * sizeof(slabs[0]));
  }

 private:
  using Words = portable::Vector<uint32_t, kLineChunks>;

  struct Head {
    Words words[kSlabs];
    float scale;
    float weight;
  };

  static __device__ Head Fetch(const ChooseRowsArgs& args, int32_t token, int head, Lane lane) {
    if (head >= args.heads) return {};
    const int64_t query = int64_t{token} * args.heads + head;
    const auto* words = reinterpret_cast<const Words*>(args.query + query * kIndexKeyWidth);
    return {{words[lane.c()], words[4 + lane.c()]},
            args.query_scales == nullptr ? 1 : args.query_scales[query],
            args.weights[query]};
  }

  __device__ void Store(const Head& from, int head, Lane lane) {
    constexpr int kTopExponent = 14;
    constexpr int kBias = 127;
    uint32_t pair = 0;
#pragma unroll
    for (const Words& words : from.words) {
#pragma unroll
      for (const uint32_t word : words.values) pair = LargerBf16(pair, word);
    }
    const float largest = QuadMax(fmaxf(fabsf(LowBf16(pair)), fabsf(HighBf16(pair))));
    const int shift = min(kTopExponent + kBias - (__float_as_int(largest) >> 23), kBias - 1);
    const float factor = copysignf(__int_as_float((kBias + shift) << 23), from.scale);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kLineChunks; ++i) {
        const uint32_t word = from.words[slab].values[i];
        reinterpret_cast<uint32_t*>(slabs[slab] + SlabOffset(head, i))[lane.c()] =
            PackF16(LowBf16(word) * factor, HighBf16(word) * factor);
      }
    }
    if (lane.c() > 0) return;
    weights[head] = from.weight * (fabsf(from.scale) * __int_as_float((kBias - shift) << 23));
  }
};

}  // namespace mla::sm90::indexer
