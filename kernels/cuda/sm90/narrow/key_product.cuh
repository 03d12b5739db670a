// One warpgroup's share of K * Q^T.
#pragma once

#include "kernels/cuda/sm90/narrow/widen.cuh"
#include "kernels/cuda/sm90/output.cuh"

namespace mla::sm90::narrow {

// A thread holds the scores of two positions, eight apart, for a quarter of the queries. Score i is
// of its query OwnQuery(i) and its position OwnRow(i).
constexpr int OwnQuery(int i) { return i / 4 * 2 + i % 2; }
constexpr int OwnRow(int i) { return i / 2 % 2; }
__device__ inline int QueryOf(Lane lane, int own) { return own / 2 * 8 + 2 * lane.c() + own % 2; }

// Covers slabs [kBegin, kEnd) of 64 columns, and alone uses those slabs of the shared query.
template <typename V, int kBegin, int kEnd>
class KeyProduct {
 public:
  using Scores = float[V::kQueries / 2];

  __device__ KeyProduct(const AttendArgs& args, SharedState<V>& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      offsets_[i] = Layout::MatrixOffset(16 * lane.warp, 2 * i, lane.index);
    }
    Pin(offsets_);
  }

  // The warpgroup must meet at a barrier between this and a Multiply, in either order.
  __device__ void LoadQueries(const Split& split) {
    if (split.query_begin == loaded_) return;  // As in most splits of a batch-invariant plan.
    loaded_ = split.query_begin;
    lane_.Forget();
#pragma unroll 1
    for (int line = lane_.thread() / 8; line < V::kQueries; line += kWarpgroupThreads / 8) {
      // Spare lines repeat the last query. Their results are never stored.
      LoadQuery(line, split.query_begin + min(line, split.query_count - 1));
    }
    FenceAsyncProxy();
  }

  // Gives base-2 scores, but for an fp8 row's scale.
  __device__ void Multiply(Scores& scores, int stage) {
    if constexpr (V::kBf16) {
      MultiplyInPlace(scores, stage);
    } else {
      WidenAndMultiply(scores, stage);
    }
    MmaWait<0>();
    Pin(scores);
#pragma unroll
    for (int i = 0; i < V::kQueries / 2; ++i) {
      // Never fused with a later subtraction: the largest score must cancel exactly, however large.
      scores[i] = __fmul_rn(scores[i], factors()[QueryOf(lane_, OwnQuery(i))]);
    }
  }

 private:
  using Codec = Widen<V::kFormat>;
  using Layout = Tile<V::kRows>;
  static constexpr int kSlabs = kEnd - kBegin;

  __device__ float* factors() const { return shared_.score_factor[kEnd == V::kKeySlabs]; }

  __device__ uint64_t Query(int slab, int step) const {
    return SlabDescriptor(SharedAddress(shared_.query), step, slab * SharedState<V>::kSlabBytes);
  }

  // Eight lanes share a query.
  __device__ void LoadQuery(int line, int query) {
    const int piece = lane_.index % 8;
    const auto* from = reinterpret_cast<const uint4*>(args_.query + int64_t{query} * V::kKeyWidth);
    uint4 pairs[kSlabs];
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) pairs[i] = __ldg(from + 8 * (kBegin + i) + piece);
    float factor = args_.softmax_scale * kLog2E * Codec::kScoreFactor;
    if (args_.query_scales != nullptr) factor *= __ldg(args_.query_scales + query);
    if constexpr (Codec::kKeyOperand != Operand::kBf16) factor *= Narrow(pairs);
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      Codec::StoreQuery(shared_.query[kBegin + i], line, piece, pairs[i]);
    }
    if (piece == 0) factors()[line] = factor;
  }

  // Scales a query by the power of two that puts its largest value just under 2^15, and returns
  // the inverse. In f16, values down to 2^-31 of the largest then keep all their bits.
  template <int kCount>
  __device__ static float Narrow(uint4 (&pairs)[kCount]) {
    constexpr uint32_t kTop = 15;
    uint32_t largest = 0;
#pragma unroll
    for (const uint4& four : pairs) {
      largest = __vimax3_u16x2(largest, four.x & 0x7fff7fff, four.y & 0x7fff7fff);
      largest = __vimax3_u16x2(largest, four.z & 0x7fff7fff, four.w & 0x7fff7fff);
    }
    uint32_t exponent = max(max(largest >> 23, (largest & 0xffff) >> 7), kTop);
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
      exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, step));
    }
    const float factor = __uint_as_float((253 + kTop - exponent) << 23);
    const auto narrow = [&](uint32_t pair) {
      return PackF16(LowBf16(pair) * factor, HighBf16(pair) * factor);
    };
#pragma unroll
    for (uint4& four : pairs) {
      four = {narrow(four.x), narrow(four.y), narrow(four.z), narrow(four.w)};
    }
    return __uint_as_float((exponent + 1 - kTop) << 23);
  }

  __device__ void MultiplyInPlace(Scores& scores, int stage) const {
    const uint32_t keys = SharedAddress(shared_.tiles[stage].slabs);
    FenceAsyncProxy();  // The tile came by ordinary copies.
    MmaFence();
#pragma unroll
    for (int i = 0; i < kSlabs * kSlabSteps; ++i) {
      const int slab = kBegin + i / kSlabSteps;
      MmaShared<Operand::kBf16>(scores,
                                SlabDescriptor(keys, i % kSlabSteps, slab * Layout::kSlabBytes),
                                Query(slab, i % kSlabSteps), i > 0);
    }
    MmaCommit();
  }

  // Loads one slab and widens the one before, while the tensor cores multiply the one before that.
  __device__ void WidenAndMultiply(Scores& scores, int stage) const {
    const uint32_t keys = SharedAddress(shared_.tiles[stage].slabs);
    uint32_t raw[V::kKeySlabs][Codec::kLoads][4];
    uint2 scales[V::kKeySlabs + 3] = {};
#pragma unroll
    for (int slab = kBegin - 1; slab < kEnd; ++slab) {
      if (const int next = slab + 1; next < kEnd) {
#pragma unroll
        for (int i = 0; i < Codec::kLoads; ++i) {
          const int load = next * Codec::kLoads + i;
          LoadMatrices(raw[next][i], keys + offsets_[load % 4] + load / 4 * Layout::kSlabBytes);
        }
        if (next == kBegin || next % 4 == 0) LoadScales(&scales[next / 4 * 4], stage, next / 4);
      }
      if (slab < kBegin) continue;
      Operands a;
      Codec::Keys(a, raw[slab], scales[slab]);
      Pin(a);
      MmaFence();
#pragma unroll
      for (int step = 0; step < kSlabSteps; ++step) {
        Mma<Codec::kKeyOperand>(scores, a[step], Query(slab, step), slab > kBegin || step > 0);
      }
      MmaCommit();
      if (slab + 1 < kEnd) MmaWait<1>();
    }
  }

  // Those of four slabs.
  __device__ void LoadScales(uint2* scales, int stage, int quad) const {
    if constexpr (V::kFormat == KvFormat::kMxfp4) {
      const int position = 16 * lane_.warp + lane_.g();
      const uint4 first = shared_.scales[stage].keys[position][quad];
      const uint4 second = shared_.scales[stage].keys[position + 8][quad];
      scales[0] = {first.x, second.x};
      scales[1] = {first.y, second.y};
      scales[2] = {first.z, second.z};
      scales[3] = {first.w, second.w};
    }
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  Lane lane_;
  uint32_t offsets_[4];  // Of this lane's first four loads in a tile.
  int32_t loaded_ = -1;  // The first of the queries that are in shared memory.
};

}  // namespace mla::sm90::narrow
