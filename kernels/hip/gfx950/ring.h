// The ring of tiles in LDS: where a row's bytes and scales lie, and how the products read them.
#pragma once

#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950 {

// A row's chunks are stored with their index XORed with this, which spreads both the operand reads
// and the transposing reads over all banks. A load into LDS writes consecutive addresses, so the
// XOR is applied to its source.
template <Shape kShape>
MLA_DEVICE int Swizzle(int row) {
  if constexpr (kShape.gapped()) return 2 * row & (kShape.gap_chunks() - 1);
  if constexpr (kShape.bf16()) return row & 6;
  if constexpr (kShape.fp8()) return (0b01'11'10'00 >> ((row >> 2) * 2)) & 3;
  return 0;
}

// Rows of 128 bytes fall on the banks as bf16 rows do.
MLA_DEVICE int RotarySwizzle(int row) { return row & 6; }

// The address of chunk `chunk + lane_chunk` of `row` in the strip at `strip`. `chunk` is a
// constant, and as much of it as the swizzle allows ends up in the instruction's offset field.
template <Shape kShape>
MLA_DEVICE LdsAddress ChunkAddress(LdsAddress strip, int row, int chunk, int lane_chunk = 0) {
  constexpr int kSwizzled = kShape.gapped() ? kShape.gap_chunks() - 1
                            : kShape.bf16() ? 7
                            : kShape.fp8()  ? 3
                                            : 0;
  static_assert(!kShape.gapped() || kLanes % kShape.row_chunks() == 0, "a gap would cut a row");
  const int gaps = kShape.gapped() ? 2 * row & ~kSwizzled : 0;
  const int near = ((chunk & kSwizzled) + lane_chunk) ^ Swizzle<kShape>(row);
  return strip.Indexed((row * kShape.row_chunks() + gaps + near) * kChunkBytes) +
         (chunk & ~kSwizzled) * kChunkBytes;
}

// One step of rows that has landed, or one strip. Constructing it starts the reads of their scales.
template <Shape kShape, int kStrips = 2>
class Step {
 public:
  MLA_DEVICE Step(int stage, int index, Place place)
      : index_(index), address_(stage + index * kStrips * kShape.strip_bytes()), place_(place) {
    MLA_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      if constexpr (kShape.mxfp4()) {
        const LdsAddress dwords = strip(s).Indexed(16 * place_.r) + kShape.scales_offset();
        skews_[s] = LdsLoad<uint32_t>(strip(s).Indexed(4 * place_.r) + kShape.skews_offset());
        MLA_UNROLL
        for (int i = 0; i < kShape.scale_loads(); ++i) {
          const LdsAddress from = dwords + i * kShape.dword_load_bytes();
          // A register that is loaded and never used would be reused too soon, with a wait.
          scale_dwords_[s][i] = 16 * i + 8 < kShape.rows.mx_groups() + 3
                                    ? LdsLoad<Regs<4>>(from)
                                    : Join(LdsLoad<Regs<2>>(from), Regs<2>{});
        }
      }
    }
  }

  // The same, but the compiler cannot tell, and so reads again where it would have copied.
  MLA_DEVICE Step Afresh() const {
    Step step = *this;
    step.address_ = Opaque(address_);
    return step;
  }

  MLA_DEVICE int index() const { return index_; }  // In its tile.
  MLA_DEVICE Place place() const { return place_; }
  MLA_DEVICE LdsAddress strip(int index) const { return {address_, index * kShape.strip_bytes()}; }

  // Quarter g's chunk of the `index`th 64 bytes of row r. Where only 32 are left, they come twice.
  MLA_DEVICE Regs<4> Operand(int s, int index) const {
    return LdsLoad<Regs<4>>(ChunkAddress<kShape>(strip(s), place_.r, 4 * index, Chunk(index)));
  }

  // For FlashMLA's rows, the same of the rotary values.
  MLA_DEVICE Regs<4> RotaryOperand(int s, int index) const {
    const int chunk = (4 * index + place_.g) ^ RotarySwizzle(place_.r);
    return LdsLoad<Regs<4>>(strip(s).Indexed((place_.r * kRotaryChunks + chunk) * kChunkBytes) +
                            kShape.rotary_offset());
  }

  // And one group's scales, of rows 4g to 4g + 3.
  MLA_DEVICE Floats<4> GroupScales(int s, int group) const {
    return LdsLoad<Floats<4>>(strip(s).Indexed(16 * place_.g) +
                              (kShape.scales_offset() + group * kShape.dword_load_bytes()));
  }

  // For MXFP4, that chunk's E8M0 scale.
  MLA_DEVICE uint32_t ChunkScale(int s, int index) const {
    const auto dword = [&](int i) MLA_INLINE_LAMBDA { return scale_dwords_[s][i / 4][i % 4]; };
    // Left unused, this dword would not be read, and the read of the one before would conflict.
    if (kLastDword % 2 == 0 && index + 1 == kLastDword) Touch(dword(index + 2));
    return PickBytes(dword(index + 1), dword(index),
                     skews_[s] + (Chunk(index) | kPickZero * 0x01010100));
  }

  // Uses all the dwords of scales that were read, or the compiler would reuse an idle one's
  // register too soon, and wait for it.
  MLA_DEVICE void AwaitScales() const { Touch(scale_dwords_[0][kLastDword / 4][kLastDword % 4]); }

  // The scales of rows 4g to 4g + 3 of each strip, or 1 if they have none.
  MLA_DEVICE Floats<8> RowScales() const {
    if constexpr (!kShape.scaled_rows()) return {1, 1, 1, 1, 1, 1, 1, 1};
    const LdsAddress from = strip(0).Indexed(16 * place_.g) + kShape.row_scales_offset();
    const auto first = LdsLoad<Floats<4>>(from);
    return Join(first, LdsLoad<Floats<4>>(from + kShape.strip_bytes()));
  }

 private:
  static constexpr int kLastDword = (kShape.rows.mx_groups() + 2) / 4;  // That can hold a scale.

  MLA_DEVICE int Chunk(int index) const {
    return 4 * index + 4 <= kShape.row_chunks() ? place_.g : place_.g & 1;
  }

  int index_;
  int address_;
  Place place_;
  Array<Array<Regs<4>, portable::Max(kShape.scale_loads(), 1)>, 2> scale_dwords_ = {};
  Regs<2> skews_ = {};
};

}  // namespace mla::gfx950
