// What the instruction sets that multiply bf16 share. Every fp8 code and every scaled MXFP4 code is
// exactly a bf16, so only the softmax weights are rounded. Include inside a target.
#pragma once

#include "kernels/cpu/avx512_base.h"

namespace mla::cpu {
namespace {  // NOLINT: each target needs its own copy.

// [byte][code]: the low and the high byte of each fp8 magnitude as a bf16.
alignas(64) constexpr auto kFp8Bytes = [] {
  std::array<std::array<uint8_t, 128>, 2> table = {};
  for (int code = 0; code < 128; ++code) {
    const uint16_t value = FloatToBf16(Fp8ToFloat(code));
    table[0][code] = value & 0xff;
    table[1][code] = value >> 8;
  }
  return table;
}();

// kMxValues in bf16, with each scale's 16 values twice over to fill a vector.
alignas(64) constexpr auto kMxBf16 = [] {
  std::array<std::array<uint16_t, 32>, 256> table = {};
  for (int scale = 0; scale < 256; ++scale) {
    for (int i = 0; i < 32; ++i) table[scale][i] = FloatToBf16(kMxValues[scale][i % 16]);
  }
  return table;
}();

struct Bf16Isa : Avx512Base {
  using Element = uint16_t;

  static constexpr int kPieceValues = 64;

  template <int kWidth>
  static float Widen(uint16_t* to, KvFormat format, const uint8_t* data, const uint8_t* scales) {
    switch (format) {
      case KvFormat::kBf16:
        return WidenRow<KvFormat::kBf16, kWidth>(to, data, scales);
      case KvFormat::kFp8:
        return WidenRow<KvFormat::kFp8, kWidth>(to, data, scales);
      case KvFormat::kMxfp4:
        return WidenRow<KvFormat::kMxfp4, kWidth>(to, data, scales);
      case KvFormat::kFlashMla:  // See KernelSet::in_floats.
        break;
    }
    std::abort();
  }

  template <KvFormat kFormat>
  static float Factor(const uint8_t* scales) {
    return kFormat == KvFormat::kFp8 ? Load<float>(scales) : 1;
  }

  // Widens kPieceValues of a row, and moves the pointers past them.
  template <KvFormat kFormat>
  [[gnu::always_inline]] static void WidenPiece(uint16_t*& to, const uint8_t*& data,
                                                const uint8_t*& scales) {
    if constexpr (kFormat == KvFormat::kBf16) {
      Store(to, Load<__m512i>(data));
      Store(to + 32, Load<__m512i>(data + 64));
    } else if constexpr (kFormat == KvFormat::kFp8) {
      WidenFp8(to, data);
    } else {
      static_assert(kFormat == KvFormat::kMxfp4);
      WidenFp4(to, data, *scales++);
      WidenFp4(to + kMxGroupValues, data + kMxGroupValues / 2, *scales++);
    }
    to += kPieceValues;
    data += DataBytes(ToDType(kFormat), kPieceValues);
  }

  // Compares the mean magnitude with the root mean square, over the values. With 512, the squared
  // ratio is 0.64 +- 0.02 for normal data; one value of 12 deviations takes it to about 0.52, and
  // 16 to 0.45. Returns the root mean square, or 0 if the row has such outliers.
  template <int kWidth>
  static float EvenMagnitude(const uint16_t* row) {
    Floats magnitudes = {};
    Floats squares = {};
    for (int c = 0; c < kWidth; c += 32) {
      const Words pairs = Load<Words>(row + c) & 0x7fff7fff;
      const auto even = Floats(pairs << 16);
      const auto odd = Floats(pairs & 0xffff0000);
      magnitudes += even + odd;
      squares += even * even + odd * odd;
    }
    float magnitude = 0;
    float square = 0;
    for (int lane = 0; lane < kLanes<Bf16Isa>; ++lane) {
      magnitude += magnitudes[lane];
      square += squares[lane];
    }
    const bool outliers = magnitude * magnitude < 0.48f * kWidth * square;
    return outliers ? 0 : std::sqrt(square / kWidth);
  }

  // Each lane has the largest magnitude of some of the row's values.
  template <int kWidth>
  static Floats Peaks(const uint16_t* row) {
    using Codes [[gnu::vector_size(sizeof(Words))]] = uint16_t;
    Codes peaks = {};
    MLA_UNROLL
    for (int c = 0; c < kWidth; c += 32) {
      const Codes magnitudes = Load<Codes>(row + c) & 0x7fff;
      peaks = magnitudes > peaks ? magnitudes : peaks;
    }
    const auto even = Floats(Words(peaks) << 16);
    const auto odd = Floats(peaks);
    return even > odd ? even : odd;
  }

  // Pairs 32 columns of two rows. Of every 8 columns, the first vector gets the first 4.
  static void LoadValues(Floats* vectors, const uint16_t* const* rows, int64_t column) {
    const auto even = Load<__m512i>(rows[0] + column);
    const auto odd = Load<__m512i>(rows[1] + column);
    vectors[0] = Floats(_mm512_unpacklo_epi16(even, odd));
    vectors[1] = Floats(_mm512_unpackhi_epi16(even, odd));
  }

  static constexpr int OutputPosition(int column) { return column % 8 * 4 + column / 8 * 4; }

 private:
  template <KvFormat kFormat, int kWidth>
  static float WidenRow(uint16_t* to, const uint8_t* data, const uint8_t* scales) {
    const float factor = Factor<kFormat>(scales);
    MLA_UNROLL
    for (int c = 0; c < kWidth; c += kPieceValues) WidenPiece<kFormat>(to, data, scales);
    return factor;
  }

  static __m512i LookUp(const std::array<uint8_t, 128>& table, __m512i codes) {
    return _mm512_permutex2var_epi8(Load<__m512i>(&table[0]), codes, Load<__m512i>(&table[64]));
  }

  static void WidenFp8(uint16_t* to, const uint8_t* data) {
    // The unpacks work within 128-bit lanes; this order of 8-byte runs makes up for that.
    constexpr __m512i kOrder = {0, 4, 1, 5, 2, 6, 3, 7};
    const __m512i codes = _mm512_permutexvar_epi64(kOrder, Load<__m512i>(data));
    const __m512i low = LookUp(kFp8Bytes[0], codes);
    const __m512i high = LookUp(kFp8Bytes[1], codes) | (codes & kFp8Signs);
    Store(to, _mm512_unpacklo_epi8(low, high));
    Store(to + 32, _mm512_unpackhi_epi8(low, high));
  }

  // Each byte spreads over two 16-bit lanes, of which the permute reads the low five bits.
  static void WidenFp4(uint16_t* to, const uint8_t* data, uint8_t scale) {
    const auto bytes = Words(_mm512_cvtepu8_epi32(Load<__m128i>(data)));
    Store(to,
          _mm512_permutexvar_epi16(__m512i(bytes | bytes << 12), Load<__m512i>(&kMxBf16[scale])));
  }

  static constexpr auto kFp8Signs = static_cast<long long>(0x8080808080808080);
};

}  // namespace
}  // namespace mla::cpu
