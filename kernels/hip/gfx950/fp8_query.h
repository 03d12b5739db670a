// Rounds a bf16 query to fp8, in one term or two, for the long matrix instruction.
#pragma once

#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950 {

// 16 values of a query.
MLA_DEVICE Regs<8> FetchRun(const uint16_t* values) {
  return Join(Load<Regs<4>>(values), Load<Regs<4>>(values + 8));
}

// The greatest of `largest` and the magnitudes of `run`, as bits that begin with the exponent.
MLA_DEVICE uint32_t LargestOf(Regs<8> run, uint32_t largest) {
  MLA_UNROLL
  for (int i = 0; i < 8; ++i)
    largest = Opaque(portable::Max(portable::Max(largest, run[i] << 1), run[i] << 17));
  return largest;
}

// What an fp8 term leaves of a bf16 is at most 8 in 256, so the second term is scaled up by 2^5.
inline constexpr int kSecondTermShift = 5;

// The E8M0 scale that brings the largest magnitude of a row's four lanes into [128, 256).
MLA_DEVICE uint32_t Fp8QueryScale(uint32_t largest) {
  largest = AcrossQuarters(largest, [](uint32_t a, uint32_t b) { return portable::Max(a, b); });
  const int exponent = largest >> 24;
  return exponent == kE8m0Nan ? kE8m0Nan : portable::Max(exponent - 7, kSecondTermShift + 1);
}

// Two terms of four significant bits each hold all eight of a bf16.
struct Fp8Terms {
  Regs<4> first;
  Regs<4> second;
};

// With one term, the second is zero.
template <int kTerms>
MLA_DEVICE Fp8Terms ToFp8Terms(Regs<8> run, uint32_t scale) {
  const float inverse = FloatOf((254 - scale) << 23);
  constexpr float kUp = 1 << kSecondTermShift;
  Fp8Terms terms = {};
  MLA_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Quad values = ToQuad(Bf16ToFloats(Regs<2>{run[2 * i], run[2 * i + 1]})) * inverse;
    terms.first[i] = Opaque(FloatsToFp8(ToFloats(values)));
    if constexpr (kTerms == 1) continue;
    const Quad left = FmaQuad(values, kUp, -ToQuad(Fp8ToFloats(terms.first[i], kUp)));
    terms.second[i] = Opaque(FloatsToFp8(ToFloats(left)));
  }
  KeepOrder();  // Or all the queries are unpacked at once, for which there are no registers.
  return terms;
}

}  // namespace mla::gfx950
