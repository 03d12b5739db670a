// What the instruction sets that multiply floats share. Include inside a target.
//
// `Base` has the vector types, the sizes, and conversions of a few values at a time:
//   WidenBf16(to, data), WidenF16  one vector
//   WidenFp8(to, data)            16 values, each divided by kFp8Factor; anything for a NaN
//   WidenFp4(to, data, values)    one group, given its row of kMxValues
#pragma once

#include "kernels/cpu/tile.h"

namespace mla::cpu {

template <typename Base>
struct FloatIsa : Base {
  using Element = float;
  using Floats = typename Base::Floats;

  template <int kWidth>
  static float Widen(float* to, KvFormat format, const uint8_t* data, const uint8_t* scales) {
    switch (format) {
      case KvFormat::kBf16:
        MLA_UNROLL
        for (int c = 0; c < kWidth; c += kLanes<Base>) Base::WidenBf16(to + c, data + 2 * c);
        return 1;
      case KvFormat::kFp8:
        MLA_UNROLL
        for (int c = 0; c < kWidth; c += 16) Base::WidenFp8(to + c, data + c);
        // One NaN in a row makes its score NaN, and so every output: the factor can stand for it.
        return HasFp8Nan<kWidth>(data) ? FloatOf(kNanBits) : Load<float>(scales) * Base::kFp8Factor;
      case KvFormat::kMxfp4:
        for (int group = 0; group < kWidth / kMxGroupValues; ++group) {
          Base::WidenFp4(to + group * kMxGroupValues, data + group * kMxGroupValues / 2,
                         kMxValues[scales[group]].data());
        }
        return 1;
      case KvFormat::kFlashMla:
        if constexpr (kWidth == kRowValues) WidenFlashMlaRow(to, data);
        return 1;
    }
    __builtin_unreachable();
  }

  template <int kWidth>
  static void WidenF16Row(float* to, const uint8_t* data) {
    for (int c = 0; c < kWidth; c += kLanes<Base>) Base::WidenF16(to + c, data + 2 * c);
  }

  static void WidenFlashMlaRow(float* to, const uint8_t* data) {
    const uint8_t* tail = data + kFlashMlaScalesOffset;
    for (int first = 0; first < kFlashMlaCodes;
         first += kFlashMlaGroupValues, tail += sizeof(float)) {
      const auto scale = Load<float>(tail);
      MLA_UNROLL
      for (int c = 0; c < kFlashMlaGroupValues; c += 16) {
        float codes[16];
        Base::WidenFp8(codes, data + first + c);
        MLA_UNROLL
        for (int i = 0; i < 16; i += kLanes<Base>) {
          Store(to + first + c + i, Load<Floats>(codes + i) * Base::kFp8Factor * scale);
        }
      }
    }
    Widen<kRowValues - kFlashMlaCodes>(to + kFlashMlaCodes, KvFormat::kBf16, tail, nullptr);
    if (HasFp8Nan<kFlashMlaCodes>(data)) to[0] = FloatOf(kNanBits);
  }

  template <int kWidth>
  static bool HasFp8Nan(const uint8_t* data) {
    using Words = typename Base::Words;
    Words carries = {};  // Only the magnitude 0x7f carries into its byte's top bit.
    MLA_UNROLL
    for (int c = 0; c < kWidth; c += int{sizeof(Words)}) {
      carries |= (Load<Words>(data + c) & 0x7f7f7f7f) + 0x01010101;
    }
    uint32_t any = 0;
    for (int lane = 0; lane < kLanes<Base>; ++lane) any |= carries[lane];
    return (any & 0x80808080) != 0;
  }

  static constexpr int OutputPosition(int column) { return column; }

  static Floats Broadcast(const void* word) { return Load<float>(word) - Floats{}; }

  static Floats Dot(Floats sum, Floats a, Floats b) { return sum + a * b; }

  static void LoadValues(Floats* vectors, const float* const* rows, int64_t column) {
    MLA_UNROLL
    for (int v = 0; v < Base::kValueVectors; ++v) {
      vectors[v] = Load<Floats>(rows[0] + column + v * kLanes<Base>);
    }
  }
};

}  // namespace mla::cpu
