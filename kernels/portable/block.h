// What a portable kernel is written against. Compiles as host code and as device code.
//
// A kernel is a struct with `Args`, `Notes`, `kThreads` and a static `Run(block, args, notes)`.
// `Notes` is memory that a block's threads share, and starts uninitialised. The kernel is a series
// of *phases*, each a call of ForEach that all of a block's threads make. If it declares
// `kLongBlocks`, each block is worth a thread of the host.
//
// A backend's Block has index(), thread(), threads() and Meet(), after which every thread sees all
// that the others wrote. On the host a block has one thread.
#pragma once

#include <stdint.h>

#if defined(__CUDACC__)
#define MLA_PORTABLE __device__ inline
#elif defined(__HIP_DEVICE_COMPILE__)
#define MLA_PORTABLE __attribute__((device, always_inline)) inline
#else
#define MLA_PORTABLE inline
#endif

// For loops over arrays that must stay in a GPU's registers, and for those that must stay short.
#if defined(__CUDACC__) || defined(__HIP_DEVICE_COMPILE__)
#define MLA_PORTABLE_UNROLL _Pragma("unroll")
#define MLA_PORTABLE_ROLLED _Pragma("unroll 1")
#else
#define MLA_PORTABLE_UNROLL
#define MLA_PORTABLE_ROLLED
#endif

namespace mla::portable {

// Calls `visit` with each of [0, count), in no order.
template <typename Block, typename Visit>
MLA_PORTABLE void ForEach(const Block& block, int32_t count, const Visit& visit) {
  for (int32_t i = block.thread(); i < count; i += block.threads()) visit(i);
  block.Meet();
}

// The same where a thread has a visit or two, and an unrolled loop would only be more to fetch.
template <typename Block, typename Visit>
MLA_PORTABLE void ForFew(const Block& block, int32_t count, const Visit& visit) {
  MLA_PORTABLE_ROLLED
  for (int32_t i = block.thread(); i < count; i += block.threads()) visit(i);
  block.Meet();
}

template <typename T>
constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
constexpr T Max(T a, T b) {
  return a > b ? a : b;
}

// nvcc has these under their C names, and the gfx950 build has no C library.
#if defined(__CUDACC__)
MLA_PORTABLE float Exp(float x) { return expf(x); }
MLA_PORTABLE float Log(float x) { return logf(x); }
#else
MLA_PORTABLE float Exp(float x) { return __builtin_expf(x); }
MLA_PORTABLE float Log(float x) { return __builtin_logf(x); }
#endif

// These two change a number in the notes that other threads may change in the same phase.
MLA_PORTABLE void Increment(int32_t& count, int32_t by = 1) {
#if defined(__CUDACC__)
  atomicAdd(&count, by);
#elif defined(__HIP_DEVICE_COMPILE__)
  __scoped_atomic_fetch_add(&count, by, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
#else
  count = static_cast<int32_t>(static_cast<uint32_t>(count) + by);
#endif
}

MLA_PORTABLE void Raise(int32_t& largest, int32_t value) {
#if defined(__CUDACC__)
  atomicMax(&largest, value);
#elif defined(__HIP_DEVICE_COMPILE__)
  __scoped_atomic_fetch_max(&largest, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
#else
  largest = Max(largest, value);
#endif
}

MLA_PORTABLE int CountOnes(uint32_t bits) {
#if defined(__CUDACC__)
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// Neither is negative.
template <typename T>
constexpr T DivideUp(T a, T b) {
  return (a + b - 1) / b;
}

// Whether `value` is in [0, limit).
constexpr bool IsBelow(int32_t value, int32_t limit) {
  return static_cast<uint32_t>(value) < static_cast<uint32_t>(limit);
}

// Callers count rows as `page * page_tokens + offset`, whatever lies between the pages.
constexpr int32_t SlotOfRow(int32_t row, int32_t page_tokens, int32_t page_stride) {
  if (page_stride == page_tokens) return row;
  return row / page_tokens * page_stride + row % page_tokens;
}

// Values that are loaded or stored at once.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];
};

}  // namespace mla::portable
