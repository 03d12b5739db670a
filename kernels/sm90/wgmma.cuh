// The warpgroup matrix instruction: D[64, N] += A[64, 16] * B[16, N], with A in registers.
//
// With g = lane / 4 and c = lane % 4, warp w holds rows 16w + g and 16w + g + 8:
//   a[h + 2i]      row g + 8h, k = 8i + 2c and the next
//   d[4t + 2h + e] row g + 8h, column 8t + 2c + e
#pragma once

#include <stdint.h>

#include "kernels/sm90/ptx.cuh"

namespace mla::sm90 {

enum class Operand { kBf16, kF16 };

// B operands lie in shared memory as slabs of N lines, each with 64 values of k in 128 bytes.
inline constexpr int kSlabLineBytes = 128;
inline constexpr int kSlabAlignment = 1024;
inline constexpr int kSlabSteps = 4;  // Instructions that one slab feeds.

// Where 16-byte chunk `chunk` of line `line` lies in its slab, under the 128-byte swizzle.
__device__ inline uint32_t SlabOffset(int line, int chunk) {
  return line * kSlabLineBytes + (chunk ^ (line % 8)) * 16;
}

// Describes step `step` of the slab at shared address `slab`.
__device__ inline uint64_t SlabDescriptor(uint32_t slab, int step) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightLineStride = uint64_t{8 * kSlabLineBytes / 16} << 32;
  return kSwizzle128 | kEightLineStride | (slab / 16 + 2 * step);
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

#define MLA_WGMMA(shape, type, operands, accumulate_operand, ...)                       \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, " accumulate_operand             \
               ", 0;\n"                                                                 \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " operands \
               ", keep, 1, 1, 0;\n}"                                                    \
               : __VA_ARGS__                                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                    \
                 "r"(static_cast<uint32_t>(accumulate)))

#define MLA_WGMMA_ANY_WIDTH(type)                                                           \
  if constexpr (kCount == 8) {                                                              \
    MLA_WGMMA("m64n16k16", type, "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12", "%13",  \
              MLA_D8(0));                                                                   \
  } else if constexpr (kCount == 16) {                                                      \
    MLA_WGMMA("m64n32k16", type,                                                            \
              "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, "                   \
              "{%16,%17,%18,%19}, %20",                                                     \
              "%21", MLA_D8(0), MLA_D8(8));                                                 \
  } else {                                                                                  \
    MLA_WGMMA("m64n64k16", type,                                                            \
              "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20," \
              "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36",       \
              "%37", MLA_D8(0), MLA_D8(8), MLA_D8(16), MLA_D8(24));                         \
  }

// Asynchronous: `d` and `a` belong to the instruction until an MmaWait covers it.
template <Operand kOperand, int kCount>
__device__ inline void Mma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b,
                           bool accumulate) {
  static_assert(kCount == 8 || kCount == 16 || kCount == 32);
  if constexpr (kOperand == Operand::kBf16) {
    MLA_WGMMA_ANY_WIDTH("bf16")
  } else {
    MLA_WGMMA_ANY_WIDTH("f16")
  }
}

#undef MLA_WGMMA_ANY_WIDTH
#undef MLA_WGMMA
#undef MLA_D8

}  // namespace mla::sm90
