// Scalar stand-ins for the AVX-512 and AMX intrinsics that the kernels use, so that their unchanged
// sources run on any processor. This checks their logic, not the compiler's code for them.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "kernels/rows/codec.h"

using __m128i = int64_t __attribute__((vector_size(16)));
using __m256i = int64_t __attribute__((vector_size(32)));
using __m512i = int64_t __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));
using __m512bh = int16_t __attribute__((vector_size(64)));

namespace mla::emulated {

template <typename Lane, typename Vector>
auto Lanes(const Vector& vector) {
  return std::bit_cast<std::array<Lane, sizeof(Vector) / sizeof(Lane)>>(vector);
}

// A vector whose lane i is `lane(i)`.
template <typename Lane, typename Vector = __m512i, typename Function>
[[gnu::noinline]] Vector Make(const Function& lane) {
  std::array<Lane, sizeof(Vector) / sizeof(Lane)> lanes;
  for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = lane(i);
  Vector vector;
  std::memcpy(&vector, lanes.data(), sizeof(vector));
  return vector;
}

template <typename From, typename To, typename Vector = __m512i, typename Source>
Vector Extend(const Source& source) {
  return Make<To, Vector>([from = Lanes<From>(source)](size_t i) { return To{from[i]}; });
}

template <typename Lane>
__m512i Permute(const __m512i& indices, const __m512i& table) {
  return Make<Lane>([index = Lanes<Lane>(indices), from = Lanes<Lane>(table)](size_t i) {
    return from[index[i] % from.size()];
  });
}

// Alternates the lanes of the low or the high half of each 128 bits.
template <typename Lane>
__m512i Unpack(const __m512i& a, const __m512i& b, size_t half) {
  constexpr size_t kRun = 16 / sizeof(Lane);
  return Make<Lane>([=, from = std::array{Lanes<Lane>(a), Lanes<Lane>(b)}](size_t i) {
    return from[i % 2][i / kRun * kRun + half * kRun / 2 + i % kRun / 2];
  });
}

// The hardware also flushes subnormals, as the kernels' floating-point mode does here.
inline float DotPair(float sum, uint32_t a, uint32_t b) {
  return sum + FloatOf(a & 0xffff0000) * FloatOf(b & 0xffff0000) +
         FloatOf(a << 16) * FloatOf(b << 16);
}

using TileRegister = std::array<std::array<uint32_t, 16>, 16>;
inline thread_local bool tiles_configured = false;

inline TileRegister& TileAt(int index) {
  thread_local std::array<TileRegister, 8> tiles;
  if (!tiles_configured) std::abort();
  return tiles.at(index);
}

}  // namespace mla::emulated

inline __m512i _mm512_set1_epi64(int64_t value) { return __m512i{} + value; }
inline __m256i _mm256_cvtepi8_epi16(__m128i a) {
  return mla::emulated::Extend<int8_t, int16_t, __m256i>(a);
}
inline __m512i _mm512_cvtepu8_epi32(__m128i a) {
  return mla::emulated::Extend<uint8_t, uint32_t>(a);
}
inline __m512i _mm512_cvtepu8_epi64(__m128i a) {
  return mla::emulated::Extend<uint8_t, uint64_t>(a);
}
inline __m512i _mm512_cvtepu16_epi32(__m256i a) {
  return mla::emulated::Extend<uint16_t, uint32_t>(a);
}
inline __m512 _mm512_cvtph_ps(__m256i a) {
  const auto codes = mla::emulated::Lanes<uint16_t>(a);
  return mla::emulated::Make<float, __m512>([&](size_t i) { return mla::F16ToFloat(codes[i]); });
}

inline __m512i _mm512_permutexvar_epi16(__m512i indices, __m512i table) {
  return mla::emulated::Permute<uint16_t>(indices, table);
}
inline __m512i _mm512_permutexvar_epi32(__m512i indices, __m512i table) {
  return mla::emulated::Permute<uint32_t>(indices, table);
}
inline __m512i _mm512_permutexvar_epi64(__m512i indices, __m512i table) {
  return mla::emulated::Permute<uint64_t>(indices, table);
}
inline __m512i _mm512_permutex2var_epi8(__m512i a, __m512i indices, __m512i b) {
  using mla::emulated::Lanes;
  const auto index = Lanes<uint8_t>(indices);
  const std::array from = {Lanes<uint8_t>(a), Lanes<uint8_t>(b)};
  return mla::emulated::Make<uint8_t>(
      [&](size_t i) { return from[index[i] / 64 % 2][index[i] % 64]; });
}

inline __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) {
  return mla::emulated::Unpack<uint8_t>(a, b, 0);
}
inline __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) {
  return mla::emulated::Unpack<uint8_t>(a, b, 1);
}
inline __m512i _mm512_unpacklo_epi16(__m512i a, __m512i b) {
  return mla::emulated::Unpack<uint16_t>(a, b, 0);
}
inline __m512i _mm512_unpackhi_epi16(__m512i a, __m512i b) {
  return mla::emulated::Unpack<uint16_t>(a, b, 1);
}

[[gnu::noinline]] inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  const auto left = mla::emulated::Lanes<uint32_t>(a);
  const auto right = mla::emulated::Lanes<uint32_t>(b);
  for (int i = 0; i < 16; ++i) sum[i] = mla::emulated::DotPair(sum[i], left[i], right[i]);
  return sum;
}

// Accepts only palette 1 with eight registers of 16 rows of 64 bytes.
inline void _tile_loadconfig(const void* config) {
  std::array<uint8_t, 64> expected = {1};
  for (int i = 0; i < 8; ++i) {
    expected[16 + 2 * i] = 64;
    expected[48 + i] = 16;
  }
  mla::emulated::tiles_configured = std::memcmp(config, expected.data(), expected.size()) == 0;
}
inline void _tile_release() { mla::emulated::tiles_configured = false; }
inline void _tile_zero(int tile) { mla::emulated::TileAt(tile) = {}; }

inline void _tile_loadd(int tile, const void* from, int64_t stride) {
  for (int64_t row = 0; auto& words : mla::emulated::TileAt(tile)) {
    std::memcpy(&words, static_cast<const uint8_t*>(from) + row++ * stride, sizeof(words));
  }
}
inline void _tile_stored(int tile, void* to, int64_t stride) {
  for (int64_t row = 0; const auto& words : mla::emulated::TileAt(tile)) {
    std::memcpy(static_cast<uint8_t*>(to) + row++ * stride, &words, sizeof(words));
  }
}

[[gnu::noinline]] inline void _tile_dpbf16ps(int sums, int left, int right) {
  auto& c = mla::emulated::TileAt(sums);
  const auto a = mla::emulated::TileAt(left);
  const auto b = mla::emulated::TileAt(right);
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 16; ++n) {
        c[m][n] = mla::BitsOf(mla::emulated::DotPair(mla::FloatOf(c[m][n]), a[m][k], b[k][n]));
      }
    }
  }
}
