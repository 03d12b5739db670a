#include "kernels/hip/sim/instructions.h"

#include <array>
#include <cstring>

#include "kernels/hip/gfx950/wave.h"
#include "kernels/rows/codec.h"

namespace mla::gfx950::model {
namespace {

constexpr int kSize = 16;  // Rows of A, and columns of B.

// [k][row of A or column of B]
template <int kDepth>
using Matrix = std::array<std::array<float, kSize>, kDepth>;

template <int kDepth>
void Unpack(Wave wave, Regs<8> LaneState::* operand, int format, const Defects& defects,
            Matrix<kDepth>& matrix) {
  constexpr int kElements = kSize * kDepth / kLanes;
  for (int l = 0; l < kLanes; ++l) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&(wave[l].*operand));
    const int x = l % kSize;
    const int g = l / kSize;
    if (format == kBf16Elements) {
      for (int j = 0; j < kElements; ++j) {
        matrix[kElements * g + j][x] = Bf16ToFloat(LoadU16(bytes + 2 * j));
      }
    } else if (format == kF16Elements) {
      for (int j = 0; j < kElements; ++j) {
        matrix[kElements * g + j][x] = F16ToFloat(LoadU16(bytes + 2 * j));
      }
    } else if (format == kE2m1) {
      for (int j = 0; j < kElements; ++j) {
        matrix[kElements * g + j][x] = kFp4Values[bytes[j / 2] >> (j % 2 * 4) & 15];
      }
    } else {
      const bool halves = kDepth == 128 && !defects.fp8_k_order;
      for (int j = 0; j < kElements; ++j) {
        const int k = halves ? 64 * (j / 16) + 16 * g + j % 16 : kElements * g + j;
        matrix[k][x] = kFp8Values[bytes[j]];
      }
    }
  }
}

// Two E8M0 scales, whose product a float could not hold.
double BlockScale(uint8_t a, uint8_t b) { return double{E8m0ToFloat(a)} * E8m0ToFloat(b); }

template <int kDepth>
void Multiply(Wave wave, const Defects& defects) {
  Matrix<kDepth> a;
  Matrix<kDepth> b;
  Unpack<kDepth>(wave, &LaneState::a, wave[0].instruction.parameters[1], defects, a);
  Unpack<kDepth>(wave, &LaneState::b, wave[0].instruction.parameters[2], defects, b);

  constexpr int kRun = 32;  // The k that share a scale.
  for (int n = 0; n < kSize; ++n) {
    for (int run = 0; run < kDepth / kRun; ++run) {
      std::array<float, kSize> dots = {};
      for (int k = run * kRun; k < (run + 1) * kRun; ++k) {
#pragma GCC unroll 32
        for (int m = 0; m < kSize; ++m) dots[m] += a[k][m] * b[k][n];
      }
      for (int m = 0; m < kSize; ++m) {
        if constexpr (kDepth == 128) {
          dots[m] = dots[m] * BlockScale(wave[m + 16 * run].scale_a, wave[n + 16 * run].scale_b);
        }
        uint32_t& sum = wave[n + 16 * (m / 4)].c[m % 4];
        sum = BitsOf(FloatOf(sum) + dots[m]);
      }
    }
  }
}

template <int kBits>
void TransposeElements(Wave wave) {
  constexpr int kCount = 64 / kBits;
  std::array<uint64_t, kLanes> in;
  for (int l = 0; l < kLanes; ++l) std::memcpy(&in[l], &wave[l].c, 8);
  for (int l = 0; l < kLanes; ++l) {
    uint64_t out = 0;
    for (int j = 0; j < kCount; ++j) {
      const unsigned flat = 16 * j + (l & 15);
      const uint64_t element = in[(l & ~15) + flat / kCount] >> (flat % kCount * kBits);
      out |= (element & ((1 << kBits) - 1)) << (j * kBits);
    }
    std::memcpy(&wave[l].c, &out, 8);
  }
}

}  // namespace

void MultiplyMatrices(Wave wave, const Defects& defects) {
  if (wave[0].instruction.parameters[0] == 32) return Multiply<32>(wave, defects);
  Multiply<128>(wave, defects);
}

void ShuffleLanes(Wave wave, const Defects& defects) {
  for (LaneState& lane : wave) {
    lane.c[0] = (defects.shuffle ? lane : wave[lane.b[0] / 4 % kLanes]).a[0];
  }
}

void SwapLanes(Wave wave) {
  const int distance = wave[0].instruction.parameters[0];
  for (int l = 0; l < kLanes; ++l) {
    LaneState& lane = wave[l];
    const LaneState& partner = wave[l ^ distance];
    lane.c[0] = l & distance ? partner.b[0] : lane.a[0];
    lane.c[1] = l & distance ? lane.b[0] : partner.a[0];
  }
}

void Transpose(Wave wave, const Defects& defects) {
  if (defects.transposed_read) return;
  if (wave[0].instruction.parameters[0] == 16) return TransposeElements<16>(wave);
  TransposeElements<8>(wave);
}

}  // namespace mla::gfx950::model
