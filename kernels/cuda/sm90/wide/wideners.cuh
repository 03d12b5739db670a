// What the widening loader does differently for each format, which is mostly about scales.
// In each turn it calls, in this order:
//
//   RequestScales   beside its request for the codes
//   ReadScales      while the buffer is still being multiplied
//   BeginTile       once the stage has landed and the buffer is free
//   Widen           for each chunk of a piece of the lane's `row`th row. Slab kSlabs is the rotary
//                   one, and may come before BeginTile.
#pragma once

#include "kernels/cuda/sm90/wide/f16_codecs.cuh"
#include "kernels/cuda/sm90/wide/loader.cuh"

namespace mla::sm90::wide {

// Has each warp's stage, and does nothing at each of those calls.
template <typename V>
class StagingLoader : protected Loader<V> {
 protected:
  using Loader<V>::Loader;
  using Codec = F16Codec<V::kRows.format>;
  static constexpr int kSlabs = SharedState<V>::kHalfSlabs;
  static constexpr int kLinePieces = kLineChunks / Codec::kChunks;
  static constexpr int kHalfBytes = kSlabs * kLinePieces * kChunkBytes;

  __device__ Mbarrier& staged() const {
    return this->shared_.staged[this->half_][this->lane_.warp];
  }
  __device__ uint8_t* StageLine(int row) const {
    return this->shared_.stages[this->half_][this->lane_.warp][row];
  }

  __device__ void ReadScales(const Source& /*source*/) {}
  __device__ void BeginTile() {}
};

template <typename V, KvFormat kFormat = V::kRows.format>
class Widener;

template <typename V>
class Widener<V, KvFormat::kFp8> : protected StagingLoader<V> {
 protected:
  using StagingLoader<V>::StagingLoader;

  __device__ void RequestScales(const Source& source) const {
    if (this->half_ == 0) this->CopyRowScales(source, this->staged());
  }

  __device__ uint4 Widen(uint4 codes, int chunk, int /*slab*/, int /*row*/) const {
    return F16Codec<KvFormat::kFp8>::Widen(codes, chunk);
  }
};

template <typename V>
class Widener<V, KvFormat::kMxfp4> : protected StagingLoader<V> {
 protected:
  using StagingLoader<V>::StagingLoader;
  using StagingLoader<V>::kSlabs;
  using StagingLoader<V>::half_;
  using StagingLoader<V>::lane_;
  using Codec = F16Codec<KvFormat::kMxfp4>;
  static constexpr int kOwnGroups = V::kRows.mx_groups() / 2;

  // For both halves. A row's scales lie in at most two sectors.
  __device__ void RequestScales(const Source& source) const {
    if (half_ != 0) return;
    PrefetchToL1(this->OwnScales(source) + OwnPart(lane_) * (V::kRows.scale_bytes() - 1),
                 SharedAddress(&this->shared_.unread[lane_.thread()]));
    this->staged().ExpectCopies();
  }

  // A slab has a group for each part.
  __device__ void ReadScales(const Source& source) {
    uint32_t scales[kOwnGroups] = {};
    const uint8_t* from = this->OwnScales(source) + OwnPart(lane_);
#pragma unroll
    for (int slab = 0; slab < kOwnGroups; ++slab) {
      if (source.has_rows()) scales[slab] = from[2 * slab];
    }
    Pin(scales);
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t scale : scales) largest = max(largest, scale);
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    if (half_ == 0 && OwnPart(lane_) == 0) *this->OwnRowScale() = Codec::RowScale(largest);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      exponents_[slab] =
          Codec::Exponent(half_ == 0 ? scales[slab] : scales[kSlabs + slab], largest);
    }
    exponents_[kSlabs] = Codec::Exponent(scales[kOwnGroups - 1], largest);
  }

  __device__ uint4 Widen(uint4 codes, int chunk, int slab, int /*row*/) const {
    return Codec::Widen(codes, chunk, exponents_[slab]);
  }

 private:
  int exponents_[kSlabs + 1] = {};
};

// A row's codes take the powers of two of their groups' scales here, which is exact. What remains
// of the scales goes into its GroupFactors. Each half also brings half of the rotary values, which
// stay bf16.
template <typename V>
class Widener<V, KvFormat::kFlashMla> : protected StagingLoader<V> {
 protected:
  using StagingLoader<V>::StagingLoader;
  using StagingLoader<V>::kHalfBytes;
  using StagingLoader<V>::shared_;
  using StagingLoader<V>::half_;
  using StagingLoader<V>::lane_;
  using StagingLoader<V>::turn_;
  using Codec = F16Codec<KvFormat::kFlashMla>;

  __device__ void RequestScales(const Source& source) const {
    const CacheView& cache = this->args_.cache;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      CopyChunk(SharedAddress(Rotary(row)), cache.DataOf(source.IndexOf(lane_.g() + 8 * row)) +
                                                kFlashMlaRotaryOffset +
                                                RotaryChunk() * kChunkBytes);
    }
    if (OwnPart(lane_) == 0) {
      CopyChunk(SharedAddress(&Scales(OwnLine(lane_))),
                cache.DataOf(source.index) + kFlashMlaScalesOffset);
    }
  }

  __device__ void BeginTile() {
    bool uneven = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Codec::RowScales scales(Scales(lane_.g() + 8 * row));
      uneven = uneven || scales.uneven();
      powers_[row] = scales.Powers(half_);
      const int line = lane_.warp * kWarpLines + lane_.g() + 8 * row;
      if (half_ == 0 && lane_.c() == 0) shared_.RowScales(turn_)[line] = scales.OfRow();
      StoreChunk(shared_.Rotary(turn_) + SlabOffset(line, RotaryChunk()),
                 scales.Rotary(*Rotary(row)));
    }
    uneven = __any_sync(kAllLanes, uneven);
    if (lane_.index == 0) factors().uneven[half_][lane_.warp] = uneven;
    // Even rows need factors too, if another warp's are uneven. Those are all 1, and often there.
    const uint32_t side = 1 << turn_.side();
    if (uneven || (ones_ & side) == 0) StoreFactors();
    ones_ = uneven ? ones_ & ~side : ones_ | side;
  }

  __device__ uint4 Widen(uint4 codes, int chunk, int slab, int row) const {
    return TimesHalf(F16Codec<KvFormat::kFp8>::Widen(codes, chunk), powers_[row], slab >= 2);
  }

 private:
  __device__ GroupFactors& factors() const { return shared_.groups.factors[turn_.side()]; }

  // A half has a group for each part.
  __device__ void StoreFactors() const {
    const Codec::RowScales scales(Scales(OwnLine(lane_)));
    const int line = lane_.warp * kWarpLines + OwnLine(lane_);
    const int group = 2 * half_ + OwnPart(lane_);
    const float own = scales.Mantissa(group);
    factors().after_keys[group][line] = own * Reciprocal(scales.Mantissa(group + 1));
    factors().of_values[half_][line][OwnPart(lane_)] =
        PackF16(own * Reciprocal(scales.LargestMantissa()), 0);
  }

  __device__ uint32_t RotaryChunk() const { return 4 * half_ + lane_.c(); }
  __device__ uint4* Rotary(int row) const {
    return reinterpret_cast<uint4*>(this->StageLine(lane_.g() + 8 * row) + kHalfBytes) + lane_.c();
  }
  __device__ uint4& Scales(int line) const {
    return shared_.groups.staged_scales[half_][lane_.warp][line];
  }

  uint32_t powers_[2];  // Of each row: an f16 for each of this half's groups.
  uint32_t ones_ = 0;   // A bit for each side whose factors are known to be 1.
};

}  // namespace mla::sm90::wide
