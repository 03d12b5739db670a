// Builds part of a file for a wider instruction set than the rest of the program.
//
// A flag such as -mavx2 would also apply to the file's copies of shared inline functions, and the
// linker might give those to callers on a processor that cannot run them. So a kernel set includes
// this header first, which has every shared header that the kernels use, and only then opens its
// target. Whatever is defined inside a target must be local to the file or a template of such a
// type.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <new>
#include <numbers>
#include <type_traits>

#include "kernels/args.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/rows/codec.h"
#include "kernels/rows/dispatch.h"
#include "kernels/rows/shapes.h"

#define MLA_PRAGMA(text) _Pragma(#text)

#if defined(MLA_EMULATE_INTRINSICS)
#define MLA_BEGIN_TARGET(features)
#define MLA_END_TARGET
#elif defined(__clang__)
#define MLA_BEGIN_TARGET(features) \
  MLA_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define MLA_END_TARGET MLA_PRAGMA(clang attribute pop)
#else
#define MLA_BEGIN_TARGET(features) MLA_PRAGMA(GCC push_options) MLA_PRAGMA(GCC target(features))
#define MLA_END_TARGET MLA_PRAGMA(GCC pop_options)
#endif

// Unrolls a loop of constant length, so that the arrays that it indexes can live in registers.
#define MLA_UNROLL MLA_PRAGMA(GCC unroll 16)

namespace mla::cpu {

constexpr int RoundUp(int value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// [scale][code]: the value of every MXFP4 code under every scale.
alignas(64) inline constexpr auto kMxValues = [] {
  std::array<std::array<float, 16>, 256> table = {};
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 16; ++code) {
      const double value = double{Fp4ToFloat(code)} * E8m0ToFloat(std::min(scale, 254));
      const bool fits = scale != kE8m0Nan && value > -0x1p128 && value < 0x1p128;
      table[scale][code] = fits ? static_cast<float>(value) : FloatOf(kNanBits);
    }
  }
  return table;
}();

}  // namespace mla::cpu
