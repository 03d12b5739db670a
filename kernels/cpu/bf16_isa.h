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

  static WideRow<uint16_t> Widen(uint16_t* to, KvFormat format, const uint8_t* data,
                                 const uint8_t* scales) {
    if (format == KvFormat::kBf16) return {reinterpret_cast<const uint16_t*>(data)};
    if (format == KvFormat::kFp8) {
      WidenFp8(to, data);
      return {to, Load<float>(scales)};
    }
    WidenFp4(to, data, scales);
    return {to};
  }

  static void WidenFp8(uint16_t* to, const uint8_t* data) {
    // The unpacks work within 128-bit lanes; this order of 8-byte runs makes up for that.
    constexpr __m512i kOrder = {0, 4, 1, 5, 2, 6, 3, 7};
    const auto tables = Load<Fp8Tables>(&kFp8Bytes);
    MLA_UNROLL
    for (int c = 0; c < kRowValues; c += 64) {
      const __m512i codes = _mm512_permutexvar_epi64(kOrder, Load<__m512i>(data + c));
      const __m512i low = _mm512_permutex2var_epi8(tables.low[0], codes, tables.low[1]);
      const __m512i high = _mm512_permutex2var_epi8(tables.high[0], codes, tables.high[1]) |
                           __m512i(Words(codes) & 0x80808080);
      Store(to + c, _mm512_unpacklo_epi8(low, high));
      Store(to + c + 32, _mm512_unpackhi_epi8(low, high));
    }
  }

  // Each byte spreads over two 16-bit lanes, of which the permute reads the low five bits.
  static void WidenFp4(uint16_t* to, const uint8_t* data, const uint8_t* scales) {
    MLA_UNROLL
    for (int group = 0; group < kMxGroups; ++group) {
      const auto bytes = Words(_mm512_cvtepu8_epi32(Load<__m128i>(data + group * 16)));
      Store(to + group * kMxGroupValues,
            _mm512_permutexvar_epi16(__m512i(bytes | bytes << 12),
                                     Load<__m512i>(&kMxBf16[scales[group]])));
    }
  }

  // Compares the mean magnitude with the root mean square, over the 512 values. The squared ratio
  // is 0.64 +- 0.02 for normal data; one value of 12 deviations takes it to about 0.52, and 16 to
  // 0.45.
  static bool HasOutliers(const uint16_t* row) {
    Floats magnitudes = {};
    Floats squares = {};
    for (int c = 0; c < kLatentValues; c += 32) {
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
    return magnitude * magnitude < 0.48f * kLatentValues * square;
  }

  // Pairs 32 columns of two rows. Of every 8 columns, the first vector gets the first 4.
  static void LoadValues(Floats* vectors, const uint16_t* const* rows, int64_t column) {
    const auto even = Load<__m512i>(rows[0] + column);
    const auto odd = Load<__m512i>(rows[1] + column);
    vectors[0] = Floats(_mm512_unpacklo_epi16(even, odd));
    vectors[1] = Floats(_mm512_unpackhi_epi16(even, odd));
  }

  static constexpr int OutputPosition(int column) {
    return column / 32 * 32 + column % 8 * 4 + column % 32 / 8 * 4;
  }

 private:
  struct Fp8Tables {
    __m512i low[2];
    __m512i high[2];
  };
};

}  // namespace
}  // namespace mla::cpu
