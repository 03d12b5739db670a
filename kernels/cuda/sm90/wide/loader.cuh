// What the two loaders share.
//
// A value warpgroup refills each buffer that it has multiplied. If the ring has an odd length, it
// so loads the half of the columns that the other warpgroup will multiply. The rotary columns come
// with the second half, and the rows' scales with the first. A loader has two calls for each turn:
//
//   Advance   looks up its lines, while the buffer is still being multiplied
//   Fill      needs the buffer, and marks it as filled once the lines are there
#pragma once

#include "kernels/cuda/sm90/wide/shared_state.cuh"
#include "kernels/cuda/sm90/wide/walk.cuh"

namespace mla::sm90::wide {

template <typename V>
class Loader {
 protected:
  __device__ Loader(const AttendArgs& args, SharedState<V>& shared, int half, Lane lane)
      : args_(args), shared_(shared), half_(half), lane_(lane) {}

  __device__ bool loads_rotary() const { return V::kRotaryColumns > 0 && half_ == 1; }
  __device__ Mbarrier& filled() const { return shared_.Filled(turn_, half_); }

  // For a copy that serves this many blocks.
  __device__ uint64_t Policy(int blocks = 1) const {
    return CachePolicy(/*read_once=*/args_.plan.max_queries <= blocks * kWideQueries);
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
      const int64_t index = __shfl_sync(kAllLanes, source.index[pass / 2], line % 8 * 4);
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

  // Lanes c = 0 and 1 of each quad look after the scales of its two rows.
  __device__ int32_t OwnSlot(const Source& source) const {
    return lane_.c() % 2 == 0 ? source.index[0] : source.index[1];
  }
  __device__ const uint8_t* OwnScales(const Source& source) const {
    return args_.cache.ScalesOf(OwnSlot(source));
  }
  __device__ float* OwnRowScale() const {
    return shared_.RowScales(turn_) + lane_.warp * kWarpLines + lane_.g() + lane_.c() % 2 * 8;
  }

  __device__ void CopyRowScales(const Source& source, Mbarrier& landed) const {
    if (lane_.c() < 2) CopyWord(SharedAddress(OwnRowScale()), OwnScales(source));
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
