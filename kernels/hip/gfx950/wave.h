// The wave primitives: all that the kernels know of gfx950. wave_hardware.h defines them for the
// GPU, and sim/wave_model.h for the CPU. docs/mi355x.md gives the evidence for each.
//
// Lane l is in row r = l % 16 of quarter g = l / 16. A lane's operand is one little-endian bit
// string across its registers. A primitive that takes a Site is a *collective*: all 64 lanes must
// call it together.
#pragma once

#include <stdint.h>

#include "kernels/hip/gfx950/probes.h"
#include "kernels/hip/gfx950/shape.h"
#include "kernels/hip/gfx950/types.h"

#ifdef __HIP_DEVICE_COMPILE__
#define MLA_DEVICE __attribute__((device, always_inline)) inline
#define MLA_INLINE_LAMBDA __attribute__((always_inline))
#define MLA_UNROLL _Pragma("unroll")
#define MLA_ROLLED _Pragma("nounroll")
#else
#define MLA_DEVICE inline
#define MLA_INLINE_LAMBDA
#define MLA_UNROLL
#define MLA_ROLLED
#endif

namespace mla::gfx950 {

#define MLA_SITE Site site = Site::Here()

MLA_DEVICE int ThreadIndex();
MLA_DEVICE int WorkgroupIndex();
// Tells the compiler that all lanes hold the same value.
MLA_DEVICE int Uniform(int value, MLA_SITE);
MLA_DEVICE int FirstLane(int value, MLA_SITE);
// Whether it is true in any lane.
MLA_DEVICE bool Any(bool value, MLA_SITE);

// Hints that change no result. Opaque returns its argument, but what depends on it is computed on
// the spot, and not kept in registers throughout a loop. Nothing is scheduled across KeepOrder.
MLA_DEVICE int Opaque(int value);
MLA_DEVICE void KeepOrder();
// A use that is no instruction: `value` is waited for here, and keeps its registers until here.
template <typename T>
MLA_DEVICE void Touch(T value);
// Returns its argument, in the 256 registers that only matrix and memory instructions can use.
template <int kCount>
MLA_DEVICE Regs<kCount> SetAside(Regs<kCount> regs);
// Since the last KeepOrder, each of kProducts matrix instructions is to be followed by kOthers
// scalar, vector or LDS instructions, which then run beside it.
template <int kProducts, int kOthers>
MLA_DEVICE void Interleave();

// Global memory. An address is a multiple of sizeof(T), or of 16 if that is less.
template <typename T>
MLA_DEVICE T Load(const void* address);
template <typename T>
MLA_DEVICE void Store(void* address, T value);
// A scalar load: the same address in all lanes, of memory that the kernel does not write.
template <typename T>
MLA_DEVICE T LoadUniform(const T* address);

// LDS. T has 1, 2, 4, 8 or 16 bytes and is aligned to its size.
template <typename T>
MLA_DEVICE T LdsLoad(LdsAddress address, MLA_SITE);
template <typename T>
MLA_DEVICE void LdsStore(LdsAddress address, T value, bool active = true, MLA_SITE);
// Each lane reads 8 aligned bytes. Laid end to end, a quarter's reads form rows of 16 elements of
// kBits (8 or 16), and lane r receives column r.
template <int kBits>
MLA_DEVICE Regs<2> LdsLoadTransposed(LdsAddress address, MLA_SITE);

enum class Reuse { kLikely, kNever };

// Starts copying kBytes (4 or 16) from each of the first kActive lanes' `source` to
// `lds + kBytes * l`. `lds` is the same in all lanes. A dword may end past its allocation.
template <int kBytes, int kActive = kLanes, Reuse kReuse = Reuse::kLikely>
MLA_DEVICE void LoadToLds(int lds, const void* source, MLA_SITE);
// The same from `base + offset`.
template <int kBytes, int kActive = kLanes, Reuse kReuse = Reuse::kLikely>
MLA_DEVICE void LoadToLds(int lds, ScalarBase base, uint32_t offset, MLA_SITE);
MLA_DEVICE ScalarBase MakeBase(const uint8_t* address, MLA_SITE);
// Returns when all but the wave's kInFlight newest loads into LDS have landed.
template <int kInFlight>
MLA_DEVICE void WaitForLoads(MLA_SITE);
// Waits for every ordinary load. The compiler cannot see LoadToLds, so a wait that it placed later
// by itself would drain the ring. Speed depends on this, correctness does not.
MLA_DEVICE void SettleOrdinaryLoads();
// The wave's own LDS reads complete, so that its loads may overwrite what they read.
MLA_DEVICE void WaitForReads(MLA_SITE);
// All waves meet, their LDS reads and stores complete. Loads into LDS stay in flight.
MLA_DEVICE void Barrier(MLA_SITE);

// `value` of lane `(byte_index / 4) % 64`.
MLA_DEVICE uint32_t Shuffle(uint32_t value, int byte_index, MLA_SITE);
// kDistance is 16 or 32. Gives (b[l ^ d], b[l]) if l & d, and otherwise (a[l], a[l ^ d]).
template <int kDistance>
MLA_DEVICE Regs<2> Swap(uint32_t a, uint32_t b, MLA_SITE);

// D = C + A.B. A lane holds row r of A and column r of B, with k = 8g + j for element j. Element i
// of C and D is at row 4g + i, column r.
MLA_DEVICE Floats<4> MfmaBf16(Regs<4> a, Regs<4> b, Floats<4> c, MLA_SITE);
MLA_DEVICE Floats<4> MfmaF16(Regs<4> a, Regs<4> b, Floats<4> c, MLA_SITE);
MLA_DEVICE Floats<4> MfmaFp8(Regs<2> a, Regs<2> b, Floats<4> c, MLA_SITE);
// 16x16x128. An E4M3 operand has k = 64(j / 16) + 16g + j % 16; an E2M1 operand has k = 32g + j
// and fills four registers.
template <int kFormatA, int kFormatB>
MLA_DEVICE Floats<4> MfmaLong(Regs<8> a, Regs<8> b, Floats<4> c, MLA_SITE);
// The same with E8M0 scales in the low bytes. Those of k in [32g, 32g + 32) come from quarter g,
// whatever it holds.
template <int kFormatA, int kFormatB>
MLA_DEVICE Floats<4> MfmaScaled(Regs<8> a, uint32_t scale_a, Regs<8> b, uint32_t scale_b,
                                Floats<4> c, MLA_SITE);

// Widen a register of codes, times the power of two in `scale`'s exponent.
MLA_DEVICE Regs<4> Fp4ToBf16(uint32_t codes, float scale = 1);
MLA_DEVICE Regs<4> Fp4ToF16(uint32_t codes, float scale = 1);
MLA_DEVICE Floats<4> Fp8ToFloats(uint32_t codes, float scale = 1);
MLA_DEVICE Regs<2> Fp8ToBf16(uint32_t codes, float scale = 1);
MLA_DEVICE Regs<2> Fp8ToF16(uint32_t codes, float scale = 1);
// Round to nearest even. PackFp8 gives NaN above 464. It fills the low half, and leaves the high
// one undefined; or else the high half, and takes the low one from `old`.
template <bool kHigh>
MLA_DEVICE uint32_t PackFp8(float first, float second, uint32_t old);
MLA_DEVICE uint32_t PackF16(float first, float second);
MLA_DEVICE uint32_t PackBf16(float first, float second);
// Each byte of `picks` takes a byte of `low` (0 to 3) or `high` (4 to 7), or zero (kPickZero).
inline constexpr uint32_t kPickZero = 0x0c;
MLA_DEVICE uint32_t PickBytes(uint32_t high, uint32_t low, uint32_t picks);

// Within 1 ulp. Subnormal arguments and results count as 0.
MLA_DEVICE float Exp2(float value);
MLA_DEVICE float Log2(float value);
MLA_DEVICE float Reciprocal(float value);
// Rounds once.
MLA_DEVICE Quad FmaQuad(Quad a, float b, Quad c);
// Ignores a NaN.
MLA_DEVICE float Max(float a, float b);

}  // namespace mla::gfx950

#undef MLA_SITE

#ifdef __HIP_DEVICE_COMPILE__
#include "kernels/hip/gfx950/wave_hardware.h"
#else
#include "kernels/hip/sim/wave_model.h"
#endif
