// Loads rows of codes, and stores them as f16.
//
// Each warp has a private *stage* for the codes of its 16 rows. As soon as it has widened one
// tile's codes, it asks for the next one's. A thread widens *pieces* of 16 bytes, and
// neighbouring lanes share a slab's line.
#pragma once

#include <cuda.h>

#include "kernels/cuda/sm90/wide/wideners.cuh"

namespace mla::sm90::wide {

template <typename V>
class WideningLoader : Widener<V> {
 public:
  // `rows` describes the cache in boxes of one stage.
  __device__ WideningLoader(const AttendArgs& args, const CUtensorMap& rows, SharedState<V>& shared,
                            int half, Lane lane)
      : Widener<V>(args, shared, half, lane), rows_(rows) {
    this->walk_.Step(args, lane);
    source_ = this->walk_.Found(args.cache, lane);
  }

  using Loader<V>::LookUp;

  __device__ void Prepare() {
    this->HideLane();
    this->ReadScales(source_);
    if constexpr (V::kWidensEarly) {
      if (source_.has_rows()) WidenTile();
    } else if (kEarlyRotary && source_.has_rows() && widens_rotary()) {
      staged().Wait(staged_parity_);
      WidenRotary();
    }
  }

  __device__ void Fill() {
    this->HideLane();
    if (source_.has_rows()) {
      if constexpr (!V::kWidensEarly) WidenTile();
      FenceAsyncProxy();
      this->filled().Arrive();
    } else if (source_.content == Content::kQueries) {
      this->CopyQueries(source_);
    }
    turn_.Advance();
    source_ = this->walk_.Found(args_.cache, lane_);
    if (source_.has_rows()) Request();
  }

 private:
  using Loader<V>::args_;
  using Loader<V>::shared_;
  using Loader<V>::half_;
  using Loader<V>::lane_;
  using Loader<V>::turn_;
  using StagingLoader<V>::kSlabs;
  using StagingLoader<V>::kHalfBytes;
  using StagingLoader<V>::staged;
  using StagingLoader<V>::StageLine;
  using StagingLoader<V>::kLinePieces;
  using Codec = F16Codec<V::kRows.format>;

  // The rotary buffer is free before the half is, so it can be filled while the products run. Short
  // rows are widened whole, either then or afterwards: see kWidensEarly.
  static constexpr bool kEarlyRotary = !V::kShort;

  __device__ bool widens_rotary() const { return !V::kGrouped && this->loads_rotary(); }
  __device__ void WidenRotary() { WidenSlabs<kSlabs, kSlabs + 1>(shared_.Rotary(turn_)); }

  __device__ void WidenTile() {
    staged().Wait(staged_parity_);
    staged_parity_ ^= 1;
    this->BeginTile();
    WidenSlabs<0, kSlabs>(shared_.Half(turn_, half_));
    if (!kEarlyRotary && widens_rotary()) WidenRotary();
  }

  __device__ void Request() {
    __syncwarp();  // Until then other lanes are still reading the stage.
    this->RequestScales(source_);
    if (!V::kGrouped && source_.content == Content::kRun) {
      if (ElectOne()) {
        staged().ExpectBytes(kWarpLines * V::kStageLineBytes);
        CopyBox(SharedAddress(StageLine(0)), rows_, half_ * kHalfBytes / kBoxUnitBytes,
                source_.FirstSlot(lane_), staged(), this->Policy());
      }
      return staged().Arrive();
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int offset = lane_.c() * kChunkBytes;
      const uint8_t* from =
          args_.cache.DataOf(source_.IndexOf(lane_.g() + 8 * row)) + half_ * kHalfBytes + offset;
      const uint32_t to = SharedAddress(StageLine(lane_.g() + 8 * row)) + offset;
#pragma unroll
      for (int byte = 0; byte < V::kStageLineBytes; byte += 4 * kChunkBytes) {
        if (byte < kHalfBytes || (widens_rotary() && byte + offset < V::kStageLineBytes)) {
          CopyChunk(to + byte, from + byte);
        }
      }
    }
    staged().ExpectCopies();
    staged().Arrive();
  }

  // Reads each piece a slab ahead of the one that it widens.
  template <int kBegin, int kEnd>
  __device__ void WidenSlabs(uint32_t to) {
    constexpr int kPassLines = kWarpThreads / kLinePieces;
    constexpr int kRows = kWarpLines / kPassLines;  // Of a lane.
    const uint32_t line = lane_.index / kLinePieces;
    const uint32_t place = lane_.index % kLinePieces;
    const uint4* first = reinterpret_cast<const uint4*>(StageLine(line)) + place;
    const uint32_t offset =
        lane_.warp * kWarpLines * kSlabLineBytes + SlabOffset(line, Codec::kChunks * place);
    uint4 codes[kRows * kEnd];
#pragma unroll
    for (int piece = kRows * (kBegin - 1); piece < kRows * kEnd; ++piece) {
      const int slab = (piece + kRows) / kRows - 1;
      const int row = (piece + kRows) % kRows;
      if (slab + 1 < kEnd) {
        codes[piece + kRows] =
            first[row * kPassLines * V::kStageLineBytes / kChunkBytes + (slab + 1) * kLinePieces];
      }
      if (slab < kBegin) continue;
#pragma unroll
      for (int chunk = 0; chunk < Codec::kChunks; ++chunk) {
        StoreChunk(to + (offset ^ chunk * kChunkBytes) + (slab - kBegin) * kSlabBytes +
                       row * kPassLines * kSlabLineBytes,
                   this->Widen(codes[piece], chunk, slab, row));
      }
    }
  }

  const CUtensorMap& rows_;
  Source source_;  // Of the turn that Fill fills next. LookUp takes the walk one further.
  uint32_t staged_parity_ = 0;
};

}  // namespace mla::sm90::wide
