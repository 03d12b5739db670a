// Loads rows that the tensor cores take as they are stored.
//
// Two blocks of a cluster that have the same rows each fetch every second slab, for both. That
// halves the traffic from L2, and the power that it saves comes back as clock speed.
#pragma once

#include <cuda.h>

#include "kernels/cuda/sm90/wide/loader.cuh"

namespace mla::sm90::wide {

template <typename V>
class CopyingLoader : Loader<V> {
 public:
  // `rows` describes the cache in boxes of one slab.
  __device__ CopyingLoader(const AttendArgs& args, const CUtensorMap& rows, SharedState<V>& shared,
                           int half, Lane lane)
      : Loader<V>(args, shared, half, lane), rows_(rows) {
    if (V::kPairs && ClusterBlocks() == 2) this->walk_.Pair(args);
  }

  using Loader<V>::LookUp;

  __device__ void Prepare() { source_ = this->walk_.Found(args_.cache, lane_); }

  __device__ void Fill() {
    this->HideLane();
    if (paired() && source_.content != Content::kNothing) AwaitOtherBlock();
    if (V::kCodes && half_ == 0 && source_.has_rows()) this->CopyRowScales(source_, this->filled());
    if (source_.content == Content::kRun) {
      CopyRun();
      this->filled().Arrive();
    } else if (source_.content == Content::kRows) {
      this->template CopyLines<V::kValueBytes>(args_.cache.rows, args_.cache.layout.row_stride,
                                               source_);
    } else if (source_.content == Content::kQueries) {
      this->CopyQueries(source_);
    }
    turn_.Advance();
  }

 private:
  using Loader<V>::args_;
  using Loader<V>::shared_;
  using Loader<V>::half_;
  using Loader<V>::lane_;
  using Loader<V>::turn_;
  static constexpr int kHalfBytes = V::kHalfColumns * V::kValueBytes;
  static constexpr int kSlabs = kHalfBytes / kSlabLineBytes;

  __device__ bool paired() const { return V::kPairs && this->walk_.paired(); }

  // Until then the other block is still reading its own copy of this buffer.
  __device__ void AwaitOtherBlock() const {
    const auto [buffer, parity] = turn_.half(half_);
    if (lane_.thread() == 0) shared_.other_is_ready[buffer].ArriveInBlock(blockIdx.x % 2 ^ 1);
    shared_.other_is_ready[buffer].Wait(parity);
  }

  // The copy engine does it. That takes many instructions, so each warp asks for one slab.
  __device__ void CopyRun() {
    if (!ElectOne()) return;
    const bool own = lane_.warp < kSlabs;
    const bool rotary = lane_.warp == kGroupWarps - 1 && this->loads_rotary();
    this->filled().ExpectBytes((own + rotary) * kSlabBytes);
    if (own)
      CopySlab(shared_.Half(turn_, half_) + lane_.warp * kSlabBytes, half_ * kSlabs + lane_.warp);
    if (rotary) CopySlab(shared_.Rotary(turn_), 2 * kSlabs);
  }

  __device__ void CopySlab(uint32_t to, int slab) {
    const int x = slab * (kSlabLineBytes / kBoxUnitBytes);
    const int y = source_.FirstSlot(lane_) - lane_.warp * kWarpLines;
    if (!paired()) {
      CopyBox(to, rows_, x, y, this->filled(), this->Policy());
    } else if ((slab + blockIdx.x + turn_.count) % 2 == 0) {
      CopyBoxToPair(to, rows_, x, y, this->filled(), this->Policy());
    }
  }

  const CUtensorMap& rows_;
  Source source_;
};

}  // namespace mla::sm90::wide
