// Loads rows of codes, and stores them as f16.
//
// Each warp has a private *stage* for the codes of its 16 rows. As soon as it has widened one
// tile's codes, it asks for the next one's. A thread widens *pieces* of 16 values, so that a quad
// has one slab's worth of a row.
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
      : Widener<V>(args, shared, half, lane), rows_(rows), next_(this->walk_.Next(args, lane)) {}

  __device__ void Advance() {
    lane_.Hide();
    const Source source = next_;
    content_ = source.content;
    queries_[0] = source.index[0];
    queries_[1] = source.index[1];
    // The scales and the next page number are on their way at the same time.
    auto scales = this->FetchScales(source);
    next_ = this->walk_.Next(args_, lane_);
    this->ShareScales(scales);
  }

  __device__ void Fill() {
    lane_.Hide();
    if (content_ >= Content::kRows) {
      WidenStage();
      FenceAsyncProxy();
      this->filled().Arrive();
    } else if (content_ == Content::kQueries) {
      this->CopyQueries({content_, {queries_[0], queries_[1]}});
    }
    turn_.Advance();
    if (next_.has_rows()) Request();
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
  using Codes = typename StagingLoader<V>::Codes;

  __device__ bool widens_rotary() const { return !V::kGrouped && this->loads_rotary(); }

  __device__ void Request() {
    __syncwarp();  // Until then other lanes are still reading the stage.
    this->RequestScales(next_);
    if (!V::kGrouped && next_.content == Content::kRun) {
      if (ElectOne()) {
        staged().ExpectBytes(kWarpLines * V::kStageLineBytes);
        CopyBox(SharedAddress(StageLine(0)), rows_, half_ * kHalfBytes / kBoxUnitBytes,
                next_.first_slot, staged(), this->Policy());
      }
      return staged().Arrive();
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int offset = lane_.c() * kChunkBytes;
      const uint8_t* from = args_.cache.DataOf(next_.index[row]) + half_ * kHalfBytes + offset;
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

  // Reads each piece a few ahead of the one that it widens.
  __device__ void WidenStage() {
    constexpr int kAhead = 2;
    constexpr int kPieces = 2 * kSlabs + 2;
    staged().Wait(staged_parity_);
    staged_parity_ ^= 1;
    this->BeginTile();
    const auto* first = reinterpret_cast<const Codes*>(StageLine(lane_.g())) + lane_.c();
    const uint32_t offset =
        lane_.warp * kWarpLines * kSlabLineBytes + SlabOffset(lane_.g(), 2 * lane_.c());
    Codes codes[kPieces];
#pragma unroll
    for (int piece = -kAhead; piece < kPieces; ++piece) {
      if (const int later = piece + kAhead; later < kPieces) {
        codes[later] = first[later % 2 * 8 * V::kStageLineBytes / sizeof(Codes) + later / 2 * 4];
      }
      if (piece < 0) continue;
      const int slab = piece / 2;
      const int row = piece % 2;
      if (slab == kSlabs && !widens_rotary()) return;
      const uint32_t lines = slab < kSlabs ? shared_.Half(turn_, half_) : shared_.Rotary(turn_);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        StoreChunk(lines + (offset ^ chunk * kChunkBytes) + slab % kSlabs * kSlabBytes +
                       8 * row * kSlabLineBytes,
                   this->Widen(codes[piece], chunk, slab, row));
      }
    }
  }

  const CUtensorMap& rows_;
  Source next_;      // Of the turn after the one that Fill fills.
  Content content_;  // Of that one.
  int32_t queries_[2];
  uint32_t staged_parity_ = 0;
};

}  // namespace mla::sm90::wide
