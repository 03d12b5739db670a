// Loads fp8 and MXFP4 rows, and stores them as f16.
//
// Each warp has a private *stage* for the codes of its 16 rows. As soon as it has widened one
// tile's codes, it asks for the next one's. A thread widens *pieces* of 16 values, so that a quad
// has one slab's worth of a row.
#pragma once

#include <cuda.h>

#include "kernels/cuda/sm90/wide/f16_codecs.cuh"
#include "kernels/cuda/sm90/wide/loader.cuh"

namespace mla::sm90::wide {

template <typename V>
class WideningLoader : Loader<V> {
 public:
  // `rows` describes the cache in boxes of one stage.
  __device__ WideningLoader(const AttendArgs& args, const CUtensorMap& rows, SharedState<V>& shared,
                            int half, Lane lane)
      : Loader<V>(args, shared, half, lane), rows_(rows), next_(this->walk_.Next(args, lane)) {}

  __device__ void Advance() {
    lane_.Hide();
    const Source source = next_;
    content_ = source.content;
    queries_[0] = source.index[0];
    queries_[1] = source.index[1];
    // The scales and the next page number are on their way at the same time.
    uint32_t scales[kOwnGroups] = {};
    if (kMxfp4 && source.has_rows()) FetchGroupScales(scales, source);
    next_ = this->walk_.Next(args_, lane_);
    if constexpr (kMxfp4) ShareGroupScales(scales);
  }

  __device__ void Fill() {
    lane_.Hide();
    if (content_ >= Content::kRows) {
      if (kMxfp4 && half_ == 0 && lane_.c() < 2) *this->OwnRowScale() = scales_.row;
      Widen();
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
  using Codec = F16Codec<V::kRows.format>;
  using Codes = typename Codec::Codes;
  static constexpr bool kMxfp4 = V::kRows.format == KvFormat::kMxfp4;
  static constexpr int kSlabs = SharedState<V>::kHalfSlabs;
  static constexpr int kHalfBytes = kSlabs * 4 * sizeof(Codes);
  static constexpr int kOwnGroups = V::kRows.mx_groups() / 2;

  struct GroupScales {
    float row;
    uint32_t exponents[2];      // Of each row: a byte for each slab.
    uint32_t rotary_exponents;  // A byte for each row.
  };

  __device__ Mbarrier& staged() const { return shared_.staged[half_][lane_.warp]; }
  __device__ uint8_t* StageLine(int line) const { return shared_.stages[half_][lane_.warp][line]; }

  __device__ void Request() {
    __syncwarp();  // Until then other lanes are still reading the stage.
    if constexpr (kMxfp4) {
      PrefetchLineToL2(this->OwnScales(next_) + lane_.c() / 2 * (V::kRows.scale_bytes() - 1));
    } else if (half_ == 0) {
      this->CopyRowScales(next_, staged());
    }
    if (next_.content == Content::kRun) {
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
        if (byte < kHalfBytes || (this->loads_rotary() && byte + offset < V::kStageLineBytes)) {
          CopyChunk(to + byte, from + byte);
        }
      }
    }
    staged().ExpectCopies();
    staged().Arrive();
  }

  // Reads each piece a few ahead of the one that it widens.
  __device__ void Widen() {
    constexpr int kAhead = 2;
    constexpr int kPieces = 2 * kSlabs + 2;
    staged().Wait(staged_parity_);
    staged_parity_ ^= 1;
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
      if (slab == kSlabs && !this->loads_rotary()) return;
      const uint32_t exponent = slab < kSlabs ? Permute(scales_.exponents[row], 0, 0x4440 + slab)
                                              : Permute(scales_.rotary_exponents, 0, 0x4440 + row);
      const uint32_t lines = slab < kSlabs ? shared_.Half(turn_, half_) : shared_.Rotary(turn_);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        StoreChunk(lines + (offset ^ chunk * kChunkBytes) + slab % kSlabs * kSlabBytes +
                       8 * row * kSlabLineBytes,
                   Codec::Widen(codes[piece], chunk, exponent));
      }
    }
  }

  // A slab has two groups. Lane c reads every second scale of row c % 2, from the (c / 2)th on, and
  // so has what itself and its neighbour need of that row.
  __device__ void FetchGroupScales(uint32_t (&scales)[kOwnGroups], const Source& source) const {
    const uint8_t* from = this->OwnScales(source) + lane_.c() / 2;
#pragma unroll
    for (int slab = 0; slab < kOwnGroups; ++slab) scales[slab] = __ldg(from + 2 * slab);
  }

  __device__ void ShareGroupScales(uint32_t (&scales)[kOwnGroups]) {
    Pin(scales);
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t scale : scales) largest = max(largest, scale);
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    uint32_t exponents = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      exponents += Codec::Exponent(half_ == 0 ? scales[slab] : scales[kSlabs + slab], largest)
                   << 8 * slab;
    }
    const uint32_t rotary = Codec::Exponent(scales[kOwnGroups - 1], largest);
    scales_ = {Codec::RowScale(largest)};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scales_.exponents[row] = __shfl_sync(kAllLanes, exponents, row, 2);
      scales_.rotary_exponents += __shfl_sync(kAllLanes, rotary, row, 2) << 8 * row;
    }
  }

  const CUtensorMap& rows_;
  Source next_;      // Of the turn after the one that Fill fills.
  Content content_;  // Of that one.
  int32_t queries_[2];
  GroupScales scales_ = {};
  uint32_t staged_parity_ = 0;
};

}  // namespace mla::sm90::wide
