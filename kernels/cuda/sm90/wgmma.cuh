// The warpgroup matrix instruction: D[64, N] += A[64, 16] * B[16, N]; in fp8, k is 32.
//
// With g = lane / 4 and c = lane % 4, warp w holds rows 16w + g and 16w + g + 8:
//   a[h + 2i]      row g + 8h, k = 8i + 2c and the next
//   d[4t + 2h + e] row g + 8h, column 8t + 2c + e
#pragma once

#include <stdint.h>

#include "kernels/cuda/sm90/ptx.cuh"

namespace mla::sm90 {

enum class Operand { kBf16, kF16, kE4m3 };

// Operands in shared memory are slabs of 64 or N lines, each with 64 values of k in 128 bytes.
inline constexpr int kSlabLineBytes = 128;
inline constexpr int kSlabAlignment = 1024;
inline constexpr int kSlabSteps = 4;  // Instructions that one slab feeds.

// Where 16-byte chunk `chunk` of line `line` lies in its slab, under the 128-byte swizzle.
__device__ inline uint32_t SlabOffset(uint32_t line, uint32_t chunk) {
  return line * kSlabLineBytes + (chunk ^ (line % 8)) * 16;
}

// Describes step `step` of the slab at shared address `base + offset`.
__device__ inline uint64_t SlabDescriptor(uint32_t base, int step, int offset = 0) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightLineStride = uint64_t{8 * kSlabLineBytes / 16} << 32;
  return kSwizzle128 | kEightLineStride | (base / 16 + offset / 16 + 2 * step);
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

// `inputs` and `immediates` follow the sums in the instruction; `keep` is its last operand.
#define MLA_WGMMA(shape, type, sums, inputs, keep, immediates)                               \
  "{\n.reg .pred keep;\nsetp.ne.u32 keep, " keep ", 0;\nwgmma.mma_async.sync.aligned." shape \
  ".f32." type "." type " {" sums "}, " inputs ", keep, " immediates ";\n}"

#define MLA_SUMS8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define MLA_SUMS16 MLA_SUMS8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MLA_SUMS32 MLA_SUMS16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"

#define MLA_WGMMA_ANY_WIDTH(k, type, immediates, inputs8, keep8, inputs16, keep16, inputs32, \
                            keep32, ...)                                                     \
  if constexpr (kCount == 8) {                                                               \
    asm volatile(MLA_WGMMA("m64n16" k, type, MLA_SUMS8, inputs8, keep8, immediates)          \
                 : MLA_D8(0)                                                                 \
                 : __VA_ARGS__);                                                             \
  } else if constexpr (kCount == 16) {                                                       \
    asm volatile(MLA_WGMMA("m64n32" k, type, MLA_SUMS16, inputs16, keep16, immediates)       \
                 : MLA_D8(0), MLA_D8(8)                                                      \
                 : __VA_ARGS__);                                                             \
  } else {                                                                                   \
    static_assert(kCount == 32);                                                             \
    asm volatile(MLA_WGMMA("m64n64" k, type, MLA_SUMS32, inputs32, keep32, immediates)       \
                 : MLA_D8(0), MLA_D8(8), MLA_D8(16), MLA_D8(24)                              \
                 : __VA_ARGS__);                                                             \
  }

#define MLA_WGMMA_FROM_REGISTERS(k, type, immediates)                                              \
  MLA_WGMMA_ANY_WIDTH(k, type, immediates, "{%8,%9,%10,%11}, %12", "%13",                          \
                      "{%16,%17,%18,%19}, %20", "%21", "{%32,%33,%34,%35}, %36", "%37", "r"(a[0]), \
                      "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                                     \
                      "r"(static_cast<uint32_t>(accumulate)))

// Asynchronous: `d` and `a` belong to the instruction until an MmaWait covers it.
template <Operand kOperand, int kCount>
__device__ inline void Mma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b,
                           bool accumulate) {
  if constexpr (kOperand == Operand::kBf16) {
    MLA_WGMMA_FROM_REGISTERS("k16", "bf16", "1, 1, 0")
  } else if constexpr (kOperand == Operand::kF16) {
    MLA_WGMMA_FROM_REGISTERS("k16", "f16", "1, 1, 0")
  } else {
    MLA_WGMMA_FROM_REGISTERS("k32", "e4m3", "1, 1")
  }
}

// The same in bf16, with A in shared memory.
template <int kCount>
__device__ inline void MmaShared(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  MLA_WGMMA_ANY_WIDTH("k16", "bf16", "1, 1, 0, 0", "%8, %9", "%10", "%16, %17", "%18", "%32, %33",
                      "%34", "l"(a), "l"(b), "r"(static_cast<uint32_t>(accumulate)))
}

#undef MLA_WGMMA_FROM_REGISTERS
#undef MLA_WGMMA_ANY_WIDTH
#undef MLA_SUMS32
#undef MLA_SUMS16
#undef MLA_SUMS8
#undef MLA_WGMMA
#undef MLA_D8

}  // namespace mla::sm90
