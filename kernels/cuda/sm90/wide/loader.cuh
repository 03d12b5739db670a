// What the two loaders share.
//
// A value warpgroup refills each buffer that it has multiplied. If the ring has an odd length, it
// so loads the half of the columns that the other warpgroup will multiply. The rotary columns come
// with the second half, and the rows' scales with the first. A loader has three calls for each
// turn:
//
//   LookUp    asks for its lines' page numbers
//   Prepare   runs while the buffer is being multiplied, but its scores are done
//   Fill      needs the buffer, and marks it as filled once the lines are there
#pragma once

#include "kernels/cuda/sm90/wide/shared_state.cuh"
#include "kernels/cuda/sm90/wide/walk.cuh"

namespace mla::sm90::wide {

template <typename V>
class Loader {
 public:
  __device__ void LookUp() {
    HideLane();
    walk_.Step(args_, lane_);
  }

 protected:
  __device__ Loader(const AttendArgs& args, SharedState<V>& shared, int half, Lane lane)
      : args_(args), shared_(shared), half_(half), lane_(lane) {}

  // Short rows that are widened leave registers to keep addresses in.
  __device__ void HideLane() {
    if constexpr (!V::kShort || !V::kWidens) lane_.Hide();
  }

  __device__ bool loads_rotary() const { return V::kRotaryColumns > 0 && half_ == 1; }
  __device__ Mbarrier& filled() const { return shared_.Filled(turn_, half_); }

  // A few blocks that have the same rows read them at nearly the same time. So L2 need not keep
  // them, and has room for the queries, the results and the code.
  __device__ uint64_t Policy() const {
    constexpr int kFewBlocks = V::kWidens ? 4 : 2;  // Waits for memory let copying blocks drift.
    return CachePolicy(/*read_once=*/args_.plan.max_queries <= kFewBlocks * kWideQueries);
  }

  __device__ void CopyQueries(const Source& source) {
    CopyLines<2>(reinterpret_cast<const uint8_t*>(args_.query), V::kRows.query_bytes(), source);
  }

  // Copies this warp's lines as they are, with eight lanes to a line.
  template <int kValueBytes>
  __device__ void CopyLines(const uint8_t* array, int stride, const Source& source) {
    constexpr int kHalfBytes = V::kHalfColumns * kValueBytes;
    const uint32_t chunk = lane_.index % kLineChunks;
    array += half_ * kHalfBytes + chunk * kChunkBytes;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const uint32_t line = 4 * pass + lane_.index / kLineChunks;
      const int64_t index = source.IndexOf(line);
      const uint8_t* from = array + index * stride;
      const uint32_t to = SlabOffset(lane_.warp * kWarpLines + line, chunk);
#pragma unroll
      for (int slab = 0; slab < kHalfBytes / kSlabLineBytes; ++slab) {
        CopyChunk(shared_.Half(turn_, half_) + slab * kSlabBytes + to,
                  from + slab * kSlabLineBytes);
      }
      if (loads_rotary() && chunk * kChunkBytes < kSlabColumns * kValueBytes) {
        CopyChunk(shared_.Rotary(turn_) + to, from + kHalfBytes);
      }
    }
    filled().ExpectCopies();
    filled().Arrive();
  }

  __device__ const uint8_t* OwnScales(const Source& source) const {
    return args_.cache.ScalesOf(source.index);
  }
  __device__ float* OwnRowScale() const {
    return shared_.RowScales(turn_) + lane_.warp * kWarpLines + OwnLine(lane_);
  }

  __device__ void CopyRowScales(const Source& source, Mbarrier& landed) const {
    if (OwnPart(lane_) == 0) CopyWord(SharedAddress(OwnRowScale()), OwnScales(source));
    landed.ExpectCopies();
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  const int half_;
  Lane lane_;
  Walk walk_;
  Turn<V> turn_;
};

}  // namespace mla::sm90::wide
