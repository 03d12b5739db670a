// The value warps accumulate the output as V^T * P, and store it when a split ends.
#pragma once

#include "kernels/cuda/sm90/narrow/key_product.cuh"

namespace mla::sm90::narrow {

// A warp holds 64 columns of every query's output, as four matrix instructions' results.
template <typename V>
class ValueWarp {
 public:
  __device__ ValueWarp(const AttendArgs& args, SharedState<V>& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane) {
    // bf16 matrices are operands as they are, once the middle two have changed places.
    const uint32_t as_lane =
        V::kBf16 ? lane.index % 8 + lane.index / 16 * 8 + lane.index / 8 % 2 * 16 : lane.index;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      offsets_[i] = Layout::MatrixOffset(i / kLoads * Layout::kBundles,
                                         2 * (lane.warp * kLoads + i % kLoads), as_lane);
    }
    Pin(offsets_);
  }

  __device__ void Run(Split split) {
    for (;; split = args_.plan.splits[split.next]) {
#pragma unroll
      for (int i = 0; i < 4 * kSums; ++i) sums_[i / kSums][i % kSums] = 0;
      // Laps are counted from the split's end, so that one counter serves.
      for (int tiles = (split.row_end - split.row_begin + kTileRows - 1) / kTileRows; tiles > 0;) {
        do {
          AddTile();
        } while (--tiles % (kLapRows / kTileRows) != 0);
        if (tiles > 0 || __any_sync(kAllLanes, carry_factor_ != 0)) EndLap(tiles == 0);
      }
      StoreResult(split);
      if (split.next == kNoSplit) return;
    }
  }

 private:
  using Codec = Widen<V::kFormat>;
  using Layout = Tile<V::kRows>;
  static constexpr int kWidth = V::kRows.value_width;
  static constexpr int kRun = RunValues(V::kFormat);
  static constexpr int kLoads = Codec::kLoads;
  static constexpr int kTermSums = V::kQueries / 2;
  static constexpr int kSums = kTermSums * (V::kTermsSideBySide ? kTerms : 1);
  static constexpr int kPasses = V::kTermsSideBySide ? 1 : kTerms;

  // Widens 16 rows while the tensor cores multiply the 16 before.
  __device__ void AddTile() {
    shared_.tile_ring.WaitFilled(stage_);
    uint32_t raw[kLoads][4];
    uint4 scales = {};
    if constexpr (!V::kBf16) Load(raw, scales, 0);
#pragma unroll
    for (int step = 0; step < kSlabSteps; ++step) {
      const bool last = step + 1 == kSlabSteps;
      if constexpr (V::kBf16) Load(raw, scales, step);
      Operands a;
      Codec::Values(a, raw, scales);
      Pin(a);
      if (!V::kBf16 && !last) Load(raw, scales, step + 1);
      if (step == 0) AwaitWeights();
      MmaFence();
#pragma unroll
      for (int i = 0; i < 4 * kPasses; ++i) {
        const uint32_t weights = SharedAddress(shared_.weights[note_.buffer][i / 4]);
        Mma<Operand::kBf16>(sums_[i % 4], a[i % 4], SlabDescriptor(weights, step), true);
      }
      MmaCommit();
      // These rows are in registers, and the weights prove that the other warps are done with them.
      if (last) shared_.tile_ring.MarkDrained(stage_);
      MmaWait<1>();
    }
    MmaWait<0>();
    Pin(sums_);
    shared_.note_ring.MarkDrained(note_);
    stage_.Advance();
    note_.Advance();
  }

  __device__ void Load(uint32_t (&raw)[kLoads][4], uint4& scales, int step) const {
    const int position = 16 * step;
    const uint32_t lines = SharedAddress(shared_.tiles[stage_.buffer].slabs) +
                           position % Layout::kBundles * kSlabLineBytes;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      LoadMatricesTransposed(raw[i], lines + offsets_[position / Layout::kBundles * kLoads + i]);
    }
    if constexpr (V::kFormat == KvFormat::kMxfp4) {
      scales = shared_.scales[stage_.buffer].values[lane_.warp][step][lane_.c()];
    }
  }

  __device__ void AwaitWeights() {
    shared_.note_ring.WaitFilled(note_);
    const Note<V::kQueries>& note = shared_.notes[note_.buffer];
    if (note.rescaled != 0) {
      carry_factor_ *= note.factor[lane_.index % V::kQueries];
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        const float rescale = note.factor[QueryOf(lane_, OwnQuery(sum % kTermSums))];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[i][sum] *= rescale;
      }
    }
    Pin(sums_);
  }

  // Adds the carry, if there is one, to the sums. Unless this is the split's last lap, they then
  // become the carry. A thread reads only what it wrote itself.
  __device__ void EndLap(bool last) {
    lane_.Forget();
    constexpr int kThreads = V::kValueWarps * kWarpThreads;
    // Volatile, or all the loads would come first, and there are no registers for them.
    volatile float* carry = CarryOf<kWidth>(args_) + lane_.thread();
#pragma unroll
    for (int sum = 0; sum < kTermSums; ++sum, carry += 4 * kThreads) {
      const float factor = __shfl_sync(kAllLanes, carry_factor_, QueryOf(lane_, OwnQuery(sum)));
      float old[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) old[i] = carry[i * kThreads];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& own = sums_[i][sum];
        if constexpr (kSums > kTermSums) {
          own += sums_[i][kTermSums + sum];
          sums_[i][kTermSums + sum] = 0;
        }
        if (factor != 0) own += old[i] * factor;
        carry[i * kThreads] = own;
        if (!last) own = 0;
      }
    }
    carry_factor_ = last ? 0 : 1;
  }

  __device__ Result ResultOf(int own) const {
    const Note<V::kQueries>& note = shared_.notes[note_.buffer];
    const int query = QueryOf(lane_, own);
    Result result = {
        .factor = note.factor[query], .largest = note.largest[query], .total = note.total[query]};
#pragma unroll
    for (int i = 0; i < kOctetValues; ++i) {
      const int sum = own / 2 * 4 + own % 2 + i % 2 * 2;
      result.octet.values[i] = sums_[i / 2][sum];
      if constexpr (kSums > kTermSums) result.octet.values[i] += sums_[i / 2][kTermSums + sum];
    }
    return result;
  }

  __device__ void StoreResult(const Split& split) {
    lane_.Forget();
    shared_.note_ring.WaitFilled(note_);
    const uint32_t octet = lane_.warp * kWarpOctets + lane_.g();
    const auto as_it_is = [](const Result& result) { return result; };
    if (split.partial != kUnsplit) {
      const auto pack = [](const Result& result) { return Pack(result); };
      StoreEach(split, pack, [&](int query, const PackedOctet& packed) {
        (PartialsOf<kWidth>(args_) + split.partial)[query].Store(octet, packed);
      });
    } else if (args_.output_type == OutputType::kBf16) {
      StoreEach(split, as_it_is, [&](int query, const Result& result) {
        StoreOutput<kWidth, OutputType::kBf16, kRun>(args_, split.query_begin + query, octet,
                                                     result);
      });
    } else {
      StoreEach(split, as_it_is, [&](int query, const Result& result) {
        StoreOutput<kWidth, OutputType::kF32, kRun>(args_, split.query_begin + query, octet,
                                                    result);
      });
    }
    shared_.note_ring.MarkDrained(note_);
    note_.Advance();
  }

  // Four queries at a time, in steps with no branch between them, so that their latencies overlap.
  template <typename Convert, typename Store>
  __device__ void StoreEach(const Split& split, Convert convert, Store store) const {
#pragma unroll
    for (int first = 0; first < V::kQueries / 4; first += 4) {
      decltype(convert(Result{})) converted[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) converted[i] = convert(ResultOf(first + i));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int query = QueryOf(lane_, first + i);
        if (query < split.query_count) store(query, converted[i]);
      }
    }
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  Lane lane_;
  RingCursor<V::kStages> stage_;
  RingCursor<V::kNotes> note_;
  uint32_t offsets_[4];  // Of this lane's loads from each row of the first 16 bundles.
  float sums_[4][kSums];
  // In lane q, the product of query q's rescalings since the last lap. 0 if there is no carry.
  float carry_factor_ = 0;
};

}  // namespace mla::sm90::narrow
