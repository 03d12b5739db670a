// A value warpgroup accumulates half of the output's columns, and refills the buffers that it
// frees.
#pragma once

#include <type_traits>

#include "kernels/cuda/sm90/wide/copying_loader.cuh"
#include "kernels/cuda/sm90/wide/results.cuh"
#include "kernels/cuda/sm90/wide/transpose.cuh"
#include "kernels/cuda/sm90/wide/widening_loader.cuh"

namespace mla::sm90::wide {

template <typename V>
class ValueWarp {
 public:
  __device__ ValueWarp(const AttendArgs& args, const CUtensorMap& rows, SharedState<V>& shared,
                       int half, Lane lane)
      : args_(args),
        shared_(shared),
        half_(half),
        lane_(lane),
        loader_(args, rows, shared, (half + V::kHalves) % 2, lane) {}

  // The first rounds only fill the ring. They share the loader's code with the ends of splits,
  // since this kernel and the reduce barely fit the instruction cache together.
  __device__ void Run() {
    int early = (V::kHalvesInUse + half_) / 2;
#pragma unroll 1
    for (int index = blockIdx.x; index != kNoSplit; --early) {
      // The score warps have taken the queries, which frees their rotary buffer.
      if (early <= 0) AwaitNote();
      loader_.LookUp();
      loader_.Prepare();
      if (early <= 0) index = DoSplit(args_.plan.splits[index]);
      loader_.Fill();
      if (early <= 0) EndTurn();
    }
  }

 private:
  static constexpr int kSums = V::kHalfColumns / 2;
  static constexpr int kLapTiles = kLapRows / kTileRows;

  __device__ const Note& note() const { return shared_.notes[turn_.side()][lane_.warp]; }
  __device__ void AwaitNote() { shared_.weighed[turn_.side()][half_].Wait(turn_.side_parity()); }
  __device__ void AwaitWarpgroup() const { BarrierSync(kValueBarrier + half_, kWarpgroupThreads); }

  // Stops in the split's last turn, which is that of its queries if it has no rows, and returns the
  // next split.
  __device__ int DoSplit(const Split& split) {
    SumTiles(Uniform((split.row_end - split.row_begin + kTileRows - 1) / kTileRows));
    lane_.Hide();
    AwaitWarpgroup();  // The others' products read the lines that the results pass through.
    ResultWriter<V>(args_, note(), shared_.Half(turn_, half_), half_, lane_).Write(sums_, split);
    if constexpr (!V::kWidens) FenceAsyncProxy();  // The copy engine may write those lines next.
    AwaitWarpgroup();
    return Uniform(split.next);
  }

  __device__ void SumTiles(const int tiles) {
#pragma unroll
    for (float& sum : sums_) sum = 0;
    // Laps are counted from the split's end, so that one counter serves.
    for (int left = tiles; left > 0; --left) {
      if constexpr (!V::kWidensEarly)
        AwaitWarpgroup();  // Each warp's products read the whole buffer.
      loader_.Fill();
      EndTurn();
      if (Seldom(left % kLapTiles == 0 && left < tiles) && HasCarry()) {
        if (tiles - left > kLapTiles) AddCarry();
        BecomeCarry();
      }
      AddTile();
    }
    if (Seldom(tiles > kLapTiles) && HasCarry()) AddCarry();
  }

  __device__ void EndTurn() {
    if constexpr (V::kLoadsAhead) shared_.note_read[turn_.side()].Arrive();
    turn_.Advance();
  }

  __device__ void AddTile() {
    uint32_t values = shared_.Half(turn_, half_);
    if constexpr (V::kFp8) {
      lane_.Hide();
      shared_.Filled(turn_, half_).Wait(turn_.half(half_).parity);
      TransposeCodes(values + kTileRows * V::kHalfColumns, values, lane_);
      values += kTileRows * V::kHalfColumns;
      AwaitWarpgroup();
    }
    AwaitNote();
    if constexpr (V::kGrouped) {
      if (shared_.groups.factors[turn_.side()].Needed(half_)) MultiplyGroups(values);
    }
    const int32_t rescaled = static_cast<const volatile Note&>(note()).rescaled;
    if constexpr (V::kLooksUpEarly) loader_.LookUp();
    if (Seldom(rescaled != 0)) Rescale();
    Pin(sums_);
    MmaFence();
#pragma unroll
    for (int i = 0; i < V::kTerms * V::kWeightSteps; ++i) {
      const int step = i % V::kWeightSteps;
      MmaShared<V::kOperand>(
          sums_, SlabDescriptor(shared_.Weights(turn_), step, i / V::kWeightSteps * kSlabBytes),
          V::kFp8 ? ShortSlabDescriptor(values, step) : TransposedDescriptor(values, step), true);
    }
    MmaCommit();
    if constexpr (!V::kLooksUpEarly) loader_.LookUp();
    loader_.Prepare();
    MmaWait<0>();
    Pin(sums_);
  }

  // Each warp takes the rows that it widened.
  __device__ void MultiplyGroups(uint32_t values) {
    lane_.Hide();
    const auto& of_values = shared_.groups.factors[turn_.side()].of_values[half_];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int line = lane_.warp * kWarpLines + lane_.g() + 8 * row;
      const uint32_t factors = *reinterpret_cast<const uint32_t*>(of_values[line]);
#pragma unroll
      for (int slab = 0; slab < SharedState<V>::kHalfSlabs; ++slab) {
        const uint32_t first = values + slab * kSlabBytes + SlabOffset(line, 2 * lane_.c());
        const uint4 chunks[2] = {LoadChunk(first), LoadChunk(first ^ kChunkBytes)};
        StoreChunk(first, TimesHalf(chunks[0], factors, slab >= 2));
        StoreChunk(first ^ kChunkBytes, TimesHalf(chunks[1], factors, slab >= 2));
      }
    }
    FenceAsyncProxy();
    AwaitWarpgroup();
  }

  __device__ float* carry_factors() const {
    return shared_.carry_factors[half_][lane_.warp][lane_.g()];
  }

  __device__ void Rescale() {
    lane_.Hide();
    const float* factors = note().rescale[lane_.g()];
    if (lane_.c() < 2) carry_factors()[lane_.c()] *= factors[lane_.c()];
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] *= factors[QueryHalf(i)];
  }

  // A thread reads only the part of the carry that it wrote itself. Constant offsets from one
  // address keep the inner loop from spilling.
  __device__ float4* Carry(int i) const {
    const uint32_t first = (2 * lane_.warp + half_) * kSums / 4 * kWarpThreads + lane_.index;
    return reinterpret_cast<float4*>(CarryOf<V::kRows.value_width>(args_)) + first +
           i / 4 * kWarpThreads;
  }

  // A plan for a narrow kernel has room only for the first warps', and no query for the others.
  __device__ bool HasCarry() const {
    return (V::kCodes || !V::kF16) || lane_.warp * kWarpLines < args_.plan.group_queries;
  }

  __device__ void BecomeCarry() {
    lane_.Hide();
    if (lane_.c() < 2) carry_factors()[lane_.c()] = 1;
#pragma unroll
    for (int i = 0; i < kSums; i += 4)
      *Carry(i) = {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]};
#pragma unroll
    for (float& sum : sums_) sum = 0;
  }

  __device__ void AddCarry() {
    lane_.Hide();
    __syncwarp();
    const float factors[2] = {carry_factors()[0], carry_factors()[1]};
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 old = *Carry(i);
      sums_[i] += old.x * factors[0];
      sums_[i + 1] += old.y * factors[0];
      sums_[i + 2] += old.z * factors[1];
      sums_[i + 3] += old.w * factors[1];
      if (i % 16 == 12) __syncwarp();  // Or all the loads come first, with no registers for them.
    }
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  const int half_;
  Lane lane_;
  std::conditional_t<V::kWidens, WideningLoader<V>, CopyingLoader<V>> loader_;
  Turn<V> turn_;
  float sums_[kSums];
};

}  // namespace mla::sm90::wide
