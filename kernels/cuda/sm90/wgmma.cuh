// The warpgroup matrix instruction: D[64, N] += A[64, 16] * B[16, N]; in fp8, k is 32.
//
// With g = lane / 4 and c = lane % 4, warp w holds rows 16w + g and 16w + g + 8:
//   a[h + 2i]      row g + 8h, k = 8i + 2c and the next; in fp8, k = 16i + 4c and the next three
//   d[4t + 2h + e] row g + 8h, column 8t + 2c + e
#pragma once

#include <stdint.h>

#include "kernels/cuda/sm90/ptx.cuh"

namespace mla::sm90 {

enum class Operand { kBf16, kF16, kE4m3 };

// Operands in shared memory are *slabs*: a line of 128 bytes for each of their 64 or N rows.
inline constexpr int kSlabLineBytes = 128;
inline constexpr int kSlabColumns = 64;  // Of 16 bits.
inline constexpr int kSlabAlignment = 1024;
inline constexpr int kSlabSteps = 4;  // Instructions that one slab feeds.
inline constexpr int kLineChunks = kSlabLineBytes / kChunkBytes;

// Where chunk `chunk` of line `line` lies in its slab, under the 128-byte swizzle.
__device__ inline uint32_t SlabOffset(uint32_t line, uint32_t chunk) {
  return line * kSlabLineBytes + (chunk ^ (line % 8)) * kChunkBytes;
}

// Where a lane points ldmatrix or stmatrix, to move the A operand of one step of 16 lines.
__device__ inline uint32_t StepOffset(uint32_t lane, int step) {
  return SlabOffset(lane % 16, lane / 16) ^ (2 * step * kChunkBytes);
}

// In a cluster, an address's upper bits name its block.
__device__ inline uint32_t AddressField(uint32_t address) { return address / 16 % (1 << 14); }

// Describes step `step` of the slab at shared address `base + offset`.
__device__ inline uint64_t SlabDescriptor(uint32_t base, int step, uint32_t offset = 0) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightLineStride = uint64_t{8 * kSlabLineBytes / 16} << 32;
  return kSwizzle128 | kEightLineStride | (AddressField(base) + offset / 16 + 2 * step);
}

// Describes a 16-bit B whose lines are its values of k: 16 for each step. Its N columns run along a
// line, and on into the next slab of 64 lines.
__device__ inline uint64_t TransposedDescriptor(uint32_t base, int step) {
  constexpr int kSlabStride = (64 * kSlabLineBytes / 16) << 16;  // In the field after the address.
  return SlabDescriptor(base, 0, 16 * kSlabStride + step * 16 * kSlabLineBytes);
}

// The same two for a slab whose lines have 64 bytes, and so feed two instructions.
__device__ inline uint32_t ShortSlabOffset(uint32_t line, uint32_t chunk) {
  return line * (kSlabLineBytes / 2) + (chunk ^ (line / 2 % 4)) * kChunkBytes;
}

__device__ inline uint64_t ShortSlabDescriptor(uint32_t base, int step) {
  constexpr uint64_t kSwizzle64 = uint64_t{2} << 62;
  constexpr uint64_t kEightLineStride = uint64_t{4 * kSlabLineBytes / 16} << 32;
  return kSwizzle64 | kEightLineStride | (AddressField(base) + 2 * step);
}

// Needed between writing an operand's registers and the instruction that reads them.
__device__ inline void MmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void MmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kGroupsLeft>
__device__ inline void MmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// Keeps the compiler from moving uses of these registers across a neighbouring fence or wait.
template <int kCount>
__device__ inline void Pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ inline void Pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (uint32_t& value : registers) asm volatile("" : "+r"(value)::"memory");
}

template <typename T, int kOuter, int kInner>
__device__ inline void Pin(T (&registers)[kOuter][kInner]) {
#pragma unroll
  for (auto& inner : registers) Pin(inner);
}

#define MLA_D8(i)                                                                     \
  "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), "+f"(d[(i) + 4]), \
      "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define MLA_D16(i) MLA_D8(i), MLA_D8((i) + 8)
#define MLA_D32(i) MLA_D16(i), MLA_D16((i) + 16)
#define MLA_D64(i) MLA_D32(i), MLA_D32((i) + 32)
#define MLA_D128(i) MLA_D64(i), MLA_D64((i) + 64)

#define MLA_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define MLA_SUMS8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define MLA_SUMS16 MLA_SUMS8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MLA_SUMS32 MLA_SUMS8 ",%8,%9" MLA_TEN(1) MLA_TEN(2) ",%30,%31"
#define MLA_SUMS64 \
  MLA_SUMS8 ",%8,%9" MLA_TEN(1) MLA_TEN(2) MLA_TEN(3) MLA_TEN(4) MLA_TEN(5) ",%60,%61,%62,%63"
#define MLA_SUMS128                                                                               \
  MLA_SUMS8 ",%8,%9" MLA_TEN(1) MLA_TEN(2) MLA_TEN(3) MLA_TEN(4) MLA_TEN(5) MLA_TEN(6) MLA_TEN(7) \
      MLA_TEN(8) MLA_TEN(9) MLA_TEN(10) MLA_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

// `inputs` and `immediates` follow the sums in the instruction; `keep` is its last operand.
#define MLA_WGMMA_OF(types, immediates, n, count, inputs, keep, ...)                   \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, " keep                          \
               ", 0;\nwgmma.mma_async.sync.aligned.m64n" #n types " {" MLA_SUMS##count \
               "}, " inputs ", keep, 1, 1" immediates ";\n}"                           \
               : MLA_D##count(0)                                                       \
               : __VA_ARGS__, "r"(static_cast<uint32_t>(accumulate)))

// Only 16-bit operands can be `transposed`.
#define MLA_WGMMA(transposed, ...)                              \
  if constexpr (kOperand == Operand::kBf16) {                   \
    MLA_WGMMA_OF("k16.f32.bf16.bf16", transposed, __VA_ARGS__); \
  } else if constexpr (kOperand == Operand::kF16) {             \
    MLA_WGMMA_OF("k16.f32.f16.f16", transposed, __VA_ARGS__);   \
  } else {                                                      \
    MLA_WGMMA_OF("k32.f32.e4m3.e4m3", "", __VA_ARGS__);         \
  }

#define MLA_A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)

// Asynchronous: `d` and `a` belong to the instruction until an MmaWait covers it.
template <Operand kOperand, int kCount>
__device__ inline void Mma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b,
                           bool accumulate) {
  if constexpr (kCount == 8) {
    MLA_WGMMA(", 0", 16, 8, "{%8,%9,%10,%11}, %12", "%13", MLA_A_AND_B)
  } else if constexpr (kCount == 16) {
    MLA_WGMMA(", 0", 32, 16, "{%16,%17,%18,%19}, %20", "%21", MLA_A_AND_B)
  } else {
    static_assert(kCount == 32);
    MLA_WGMMA(", 0", 64, 32, "{%32,%33,%34,%35}, %36", "%37", MLA_A_AND_B)
  }
}

// The same, with A in shared memory. From 128 columns on, a 16-bit B has a TransposedDescriptor.
template <Operand kOperand, int kCount>
__device__ inline void MmaShared(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (kCount == 8) {
    MLA_WGMMA(", 0, 0", 16, 8, "%8, %9", "%10", "l"(a), "l"(b))
  } else if constexpr (kCount == 16) {
    MLA_WGMMA(", 0, 0", 32, 16, "%16, %17", "%18", "l"(a), "l"(b))
  } else if constexpr (kCount == 32) {
    MLA_WGMMA(", 0, 0", 64, 32, "%32, %33", "%34", "l"(a), "l"(b))
  } else if constexpr (kCount == 64) {
    MLA_WGMMA(", 0, 1", 128, 64, "%64, %65", "%66", "l"(a), "l"(b))
  } else {
    static_assert(kCount == 128);
    MLA_WGMMA(", 0, 1", 256, 128, "%128, %129", "%130", "l"(a), "l"(b))
  }
}

#undef MLA_A_AND_B
#undef MLA_WGMMA
#undef MLA_WGMMA_OF
#undef MLA_SUMS128
#undef MLA_SUMS64
#undef MLA_SUMS32
#undef MLA_SUMS16
#undef MLA_SUMS8
#undef MLA_TEN
#undef MLA_D128
#undef MLA_D64
#undef MLA_D32
#undef MLA_D16
#undef MLA_D8

}  // namespace mla::sm90
