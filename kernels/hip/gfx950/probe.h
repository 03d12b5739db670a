// Runs one primitive on the operands of a ProbeData.
#pragma once

#include "kernels/hip/gfx950/lanes.h"
#include "kernels/hip/gfx950/probes.h"

namespace mla::gfx950 {

inline constexpr int kProbeImage = kProbeLdsBytes - kProbeImageBytes;

template <typename T>
MLA_DEVICE T LoadOperand(const uint32_t* words) {
  Regs<sizeof(T) / 4> regs;
  MLA_UNROLL
  for (unsigned i = 0; i < sizeof(T) / 4; ++i) regs[i] = Load<uint32_t>(words + i);
  return __builtin_bit_cast(T, regs);
}

// `start` begins a load into the image, and the lane's 32 bytes of the image are returned.
template <typename Start>
MLA_DEVICE Regs<8> ProbeLoad(Start start) {
  const int own = kProbeImage + 32 * Lane();
  LdsStore(own, Regs<4>{~0u, ~0u, ~0u, ~0u});
  LdsStore(own + 16, Regs<4>{~0u, ~0u, ~0u, ~0u});
  Barrier();
  start(kProbeImage + kProbeLdsBase);
  WaitForLoads<0>();  // No barrier: the kernels rely on a wave seeing its own loads.
  const auto low = LdsLoad<Regs<4>>(own);
  return Join(low, LdsLoad<Regs<4>>(own + 16));
}

template <int kIndex>
MLA_DEVICE auto ProbeResult(const ProbeData* data) {
  using enum Primitive;
  constexpr Probe kProbe = kProbes[kIndex];
  constexpr Primitive kIs = kProbe.primitive;
  constexpr int kFirst = kProbe.parameters[0];
  constexpr int kSecond = kProbe.parameters[1];
  const ProbeLane* lane = data->lanes + Lane();
  [[maybe_unused]] const auto a = LoadOperand<Regs<8>>(lane->a);
  [[maybe_unused]] const auto b = LoadOperand<Regs<8>>(lane->b);
  [[maybe_unused]] const auto c = LoadOperand<Floats<4>>(lane->c);

  if constexpr (kIs == kMfmaBf16) {
    return MfmaBf16(Half(a, 0), Half(b, 0), c);
  } else if constexpr (kIs == kMfmaF16) {
    return MfmaF16(Half(a, 0), Half(b, 0), c);
  } else if constexpr (kIs == kMfmaFp8) {
    return MfmaFp8({a[0], a[1]}, {b[0], b[1]}, c);
  } else if constexpr (kIs == kMfmaLong) {
    return MfmaLong<kFirst, kSecond>(a, b, c);
  } else if constexpr (kIs == kMfmaScaled) {
    return MfmaScaled<kFirst, kSecond>(a, Load<uint32_t>(&lane->scale_a), b,
                                       Load<uint32_t>(&lane->scale_b), c);
  } else if constexpr (kIs == kSwap) {
    return Swap<kFirst>(a[0], b[0]);
  } else if constexpr (kIs == kShuffle) {
    return Shuffle(b[0], a[0]);
  } else if constexpr (kIs == kFp4ToBf16) {
    return Fp4ToBf16(a[0], FloatOf(b[0]));
  } else if constexpr (kIs == kFp4ToF16) {
    return Fp4ToF16(a[0], FloatOf(b[0]));
  } else if constexpr (kIs == kFp8ToFloats) {
    return Fp8ToFloats(a[0], FloatOf(b[0]));
  } else if constexpr (kIs == kFp8ToBf16) {
    return Fp8ToBf16(a[0], FloatOf(b[0]));
  } else if constexpr (kIs == kFp8ToF16) {
    return Fp8ToF16(a[0], FloatOf(b[0]));
  } else if constexpr (kIs == kPackF16) {
    return PackF16(FloatOf(a[0]), FloatOf(a[1]));
  } else if constexpr (kIs == kPackFp8) {
    return Regs<2>{PackFp8<false>(FloatOf(a[0]), FloatOf(a[1]), b[0]),
                   PackFp8<true>(FloatOf(a[0]), FloatOf(a[1]), b[0])};
  } else if constexpr (kIs == kPackBf16) {
    return PackBf16(FloatOf(a[0]), FloatOf(a[1]));
  } else if constexpr (kIs == kPickBytes) {
    return PickBytes(a[0], a[1], b[0]);
  } else if constexpr (kIs == kExp2) {
    return Exp2(FloatOf(a[0]));
  } else if constexpr (kIs == kLog2) {
    return Log2(FloatOf(a[0]));
  } else if constexpr (kIs == kReciprocal) {
    return Reciprocal(FloatOf(a[0]));
  } else if constexpr (kIs == kLdsLoadTransposed) {
    for (int i = kChunkBytes * Lane(); i < kProbeImageBytes; i += kChunkBytes * kLanes) {
      LdsStore(kProbeImage + i, Load<Regs<4>>(data->image + i));
    }
    Barrier();
    return LdsLoadTransposed<kFirst>(kProbeImage + a[0]);
  } else if constexpr (kIs == kLoadToLdsFromBase) {
    return ProbeLoad([&](int lds) MLA_INLINE_LAMBDA {
      LoadToLds<kFirst, kSecond, Reuse::kNever>(lds, MakeBase(data->image), a[0]);
    });
  } else {
    static_assert(kIs == kLoadToLds);
    return ProbeLoad([&](int lds) MLA_INLINE_LAMBDA {
      LoadToLds<kFirst, kSecond, Reuse::kNever>(lds, data->image + a[0]);
    });
  }
}

MLA_DEVICE void RunProbe(const ProbeArgs& args) {
  Repeat<kProbeCount>([&](auto index) MLA_INLINE_LAMBDA {
    if (index.value != args.probe) return;
    const auto result = ProbeResult<index.value>(args.data);
    constexpr int kWords = sizeof(result) / 4;
    const auto words = __builtin_bit_cast(Regs<kWords>, result);
    MLA_UNROLL
    for (int i = 0; i < kWords; ++i) Store(&args.data->results[Lane()][i], words[i]);
  });
}

}  // namespace mla::gfx950
