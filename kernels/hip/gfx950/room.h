// MXFP4 scales run along a row, while the value product sums across rows. So the values are widened
// to 16 bits as they lie, with their scales, and transposed through a room in LDS. There a *run* is
// one span of one strip, as [group of 32 columns][row][4 chunks], and strips take turns.
//
// The two readers here are as operands.h describes.
#pragma once

#include "kernels/hip/gfx950/ring.h"

namespace mla::gfx950 {

template <Shape kShape>
MLA_DEVICE int RoomOf(int wave) {
  constexpr int kFirst = kShape.room(0);
  constexpr int kBytes = kShape.room(1) - kFirst;
  return kFirst + wave * kBytes;
}

class Room {
 public:
  static constexpr int kGroupBytes = kStripRows * kMxGroupValues * 2;
  static constexpr int kRunBytes = 4 * kGroupBytes;

  // The addresses of the first run that is stored, and that is read: multiples of 64.
  MLA_DEVICE Room(int stores, int reads) {
    const auto [lane, r, g] = Place();
    store_ = Opaque(stores + g * kGroupBytes + Offset(r, 0));
    read_ = Opaque(reads + Offset(4 * g + (r >> 2), r >> 1 & 1) + 8 * (r & 1));
  }

  // The same, with reads from `bytes` further on.
  MLA_DEVICE Room Advanced(int bytes) const {
    Room room = *this;
    room.read_ += bytes;
    return room;
  }

  // The same, but the stores' addresses are worked out from here on, and hold no register before.
  MLA_DEVICE Room Afresh() const {
    Room room = *this;
    room.store_ = Opaque(store_);
    return room;
  }

  // Chunk `chunk` of group g of row r.
  MLA_DEVICE void Store(int run, int chunk, Regs<4> values) const {
    LdsStore(LdsAddress(store_ ^ chunk * kChunkBytes, run * kRunBytes), values);
  }

  // The operand for the `index`th 16 columns.
  MLA_DEVICE Regs<4> Read(int index) const {
    const LdsAddress first(read_ ^ index % 2 * 2 * kChunkBytes,
                           index / 8 * 2 * kRunBytes + index / 2 % 4 * kGroupBytes);
    const Regs<2> low = LdsLoadTransposed<16>(first);
    return Join(low, LdsLoadTransposed<16>(first + kRunBytes));
  }

  // The XOR spreads both the stores and the reads over all banks.
  static MLA_DEVICE int Offset(int row, int chunk) {
    return (4 * row + (chunk ^ (row >> 1 & 3))) * kChunkBytes;
  }

 private:
  int store_;
  int read_;
};

// In a narrow kernel each wave has a room of two spans, and widens one while it reads the other.
template <Shape kShape>
class OwnRoomReader {
 public:
  static constexpr int kPreparations = kSpanColumns / 16;

  MLA_DEVICE explicit OwnRoomReader(int wave) : room_(RoomOf<kShape>(wave), RoomOf<kShape>(wave)) {}

  MLA_DEVICE void Begin(const Step<kShape>& step) { codes_[0] = step.Operand(0, 0); }

  // Widens eight values of each lane.
  MLA_DEVICE void Prepare(const Step<kShape>& step, int index) {
    const int run = index / 4;
    if (run >= kRuns) return;
    const int next = run + 1;
    if (index % 4 == 0 && next < kRuns) codes_[next] = step.Operand(next % 2, next / 2);
    const float scale = FloatOf(step.ChunkScale(run % 2, run / 2) << 23);
    room_.Store(run % 4, index % 4, Fp4ToBf16(codes_[run][index % 4], scale));
  }

  MLA_DEVICE Regs<4> Read(const Step<kShape>& step, int index) {
    const Regs<4> operand = room_.Read(index % (2 * kPreparations));
    Prepare(step, index + kPreparations);
    return operand;
  }

 private:
  static constexpr int kRuns = 2 * kShape.rows.value_width / kSpanColumns;
  Room room_;
  Array<Regs<4>, kRuns> codes_ = {};
};

// In a wide kernel the waves share a room for a whole tile, and each widens the strip that it
// loaded.
//
// For f16, a row's largest group goes to the top of the range, and what that leaves is the row's
// scale. A group 2^27 below the largest loses bits, and then vanishes.
template <Shape kShape>
class SharedRoomReader {
 public:
  static constexpr int kPreparations = 0;
  static constexpr int kSpans = kShape.rows.value_width / kSpanColumns;

  // Short rows leave registers to widen this many words while the rows' scales are being stored.
  static constexpr int kEarlyWords = kShape.short_rows() ? 2 : 0;

  struct Strip {
    Array<Regs<4>, portable::Max(kEarlyWords, 1)> early;
    Array<Regs<4>, kSpans> codes;
    Regs<kSpans> scales;
  };

  MLA_DEVICE explicit SharedRoomReader(int wave)
      : own_(wave),
        room_(RoomOf<kShape>(wave / 2 * 2) + wave % 2 * Room::kRunBytes, RoomOf<kShape>(0)),
        step_room_(room_) {}

  // Needs only the wave's own loads. Calls `meanwhile` while its reads are on their way, and leaves
  // the rows' scales in the ring.
  MLA_DEVICE Strip Fetch(int stage, Place place, auto meanwhile) const {
    const Step<kShape, 1> own(stage, own_, place);
    Strip strip = {};
    MLA_UNROLL
    for (int i = 0; i < kSpans; ++i) strip.codes[i] = own.Operand(0, i);
    meanwhile();
    KeepOrder();
    own.AwaitScales();
    uint32_t largest = kF16Shift;
    MLA_UNROLL
    for (int i = 0; i < kSpans; ++i) {
      strip.scales[i] = own.ChunkScale(0, i);
      largest = portable::Max(largest, strip.scales[i]);
    }
    if constexpr (kShape.weight_type() == WeightType::kF16) {
      const int row =
          AcrossQuarters(largest, [](uint32_t a, uint32_t b) { return portable::Max(a, b); }) -
          kF16Shift;
      LdsStore(own.strip(0).Indexed(4 * place.r) + kShape.row_scales_offset(), FloatOf(row << 23));
      MLA_UNROLL
      for (int i = 0; i < kSpans; ++i) {
        strip.scales[i] = portable::Max<int>(strip.scales[i] + (127 - row), 1);
      }
    }
    if constexpr (kEarlyWords > 0) KeepOrder();
    MLA_UNROLL
    for (int i = 0; i < kEarlyWords; ++i) Touch(strip.early[i] = WidenWord(strip, i));
    return strip;
  }

  // Once the last tile's values have been read by all. A barrier must follow.
  MLA_DEVICE void Widen(const Strip& strip, auto midway) const {
    const Room room = kShape.short_rows() ? room_ : room_.Afresh();
    MLA_UNROLL
    for (int i = 0; i < 4 * kSpans; ++i) {
      if (i == 2 * kSpans && !kShape.short_rows()) midway();
      room.Store(i / 4 * 2, i % 4, i < kEarlyWords ? strip.early[i] : WidenWord(strip, i));
      KeepOrder();
    }
  }

  MLA_DEVICE void Begin(const Step<kShape>& step) {
    step_room_ = room_.Advanced(step.index() * kStepBytes);
  }
  MLA_DEVICE void Prepare(const Step<kShape>& /*step*/, int /*index*/) {}
  MLA_DEVICE Regs<4> Read(const Step<kShape>& /*step*/, int index) const {
    return step_room_.Read(index);
  }

  // As RingReader's, for f16.
  MLA_DEVICE Floats<4> Measure(const Step<kShape>& step, int s, int index, Floats<4> sizes) const {
    const auto [lane, r, g] = Place();
    const int run = RoomOf<kShape>(2 * step.index()) + (index / 2 * 2 + s) * Room::kRunBytes;
    MLA_UNROLL
    for (int group = 0; group < 2; ++group) {
      const auto values = LdsLoad<Regs<4>>(
          LdsAddress(run + index % 2 * 2 * Room::kGroupBytes + Room::Offset(r, g)) +
          group * Room::kGroupBytes);
      sizes = AddF16Sizes(values, sizes);
    }
    return sizes;
  }

 private:
  static MLA_DEVICE Regs<4> WidenWord(const Strip& strip, int index) {
    const uint32_t codes = strip.codes[index / 4][index % 4];
    const float scale = FloatOf(strip.scales[index / 4] << 23);
    return kShape.weight_type() == WeightType::kF16 ? Fp4ToF16(codes, scale)
                                                    : Fp4ToBf16(codes, scale);
  }

  static constexpr int kStepBytes = 2 * kSpans * Room::kRunBytes;
  static constexpr uint32_t kF16Shift = 13;  // The largest fp4 value, times 2 to this, fits f16.

  int own_;  // The wave's strip of a tile.
  Room room_;
  Room step_room_;
};

}  // namespace mla::gfx950
