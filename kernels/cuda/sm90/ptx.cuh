// Named wrappers for the sm90 instructions that C++ cannot spell. Destinations come first.
#pragma once

#include <cuda.h>
#include <stdint.h>

namespace mla::sm90 {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr uint32_t kAllLanes = 0xffffffff;
inline constexpr int kChunkBytes = 16;  // The most that a thread moves at once.
inline constexpr size_t kMaxSharedBytes = 227 * 1024;

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// True in one lane. The whole warp must call it.
__device__ inline bool ElectOne() {
  uint32_t elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

// A barrier in shared memory that counts arrivals, in phases of alternating parity.
class Mbarrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster. Orders no memory access.
  __device__ void ArriveInBlock(uint32_t rank) {
    asm volatile(
        "{\n"
        ".reg .b32 twin;\n"
        "mapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [twin];\n"
        "}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  // Keeps the phase open until the copy engine has delivered this many bytes. Is no arrival.
  __device__ void ExpectBytes(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Keeps the phase open until the copies that this thread has started have landed. Is no arrival.
  __device__ void ExpectCopies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once the copies that this thread has started have landed.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Returns once the latest phase of this parity is over; at first, that holds for parity 1.
  __device__ void Wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Whether Wait would return at once.
  __device__ bool IsOver(uint32_t parity) {
    uint32_t over;
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "selp.u32 %0, 1, 0, done;\n"
        "}"
        : "=r"(over)
        : "r"(address()), "r"(parity)
        : "memory");
    return over != 0;
  }

  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

__device__ inline uint32_t ClusterBlocks() {
  uint32_t blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

// For all threads of the cluster that have not exited.
__device__ inline void ClusterSync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Named barriers, for `threads` threads of the block.
__device__ inline void BarrierSync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void BarrierArrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// BarrierSync that also tells whether any thread passed true.
__device__ inline bool BarrierAny(int id, int threads, bool vote) {
  uint32_t any;
  asm volatile(
      "{\n"
      ".reg .pred vote, any;\n"
      "setp.ne.u32 vote, %3, 0;\n"
      "bar.red.or.pred any, %1, %2, vote;\n"
      "selp.u32 %0, 1, 0, any;\n"
      "}"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(static_cast<uint32_t>(vote))
      : "memory");
  return any != 0;
}

// Orders this thread's ordinary shared-memory accesses before wgmma's.
__device__ inline void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An L2 policy for data that is read once, or else an ordinary one.
__device__ inline uint64_t CachePolicy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Asynchronous copies into shared memory, of 16 bytes and of 4.
__device__ inline void CopyChunk(uint32_t to, const void* from, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(policy)
               : "memory");
}

// nvcc 13.0 gives the first form an illegal encoding if part of `to` is in a uniform register.
__device__ inline void CopyChunk(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void CopyWord(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Brings a byte's sector into L1, by a copy to a word that nobody reads.
__device__ inline void PrefetchToL1(const void* from, uint32_t unread) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, 1;" ::"r"(unread),
               "l"(reinterpret_cast<uintptr_t>(from) / 4 * 4)
               : "memory");
}

// Has the copy engine fetch the box of a 2-D tensor that starts at (x, y), and tell `landed`.
__device__ inline void CopyBox(uint32_t to, const CUtensorMap& tensor, int x, int y,
                               Mbarrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&tensor), "r"(x), "r"(y), "r"(landed.address()), "l"(policy)
      : "memory");
}

// The same, to the same place and barrier in both blocks of a cluster.
__device__ inline void CopyBoxToPair(uint32_t to, const CUtensorMap& tensor, int x, int y,
                                     Mbarrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(&tensor), "r"(x), "r"(y), "r"(landed.address()), "h"(uint16_t{3}), "l"(policy)
      : "memory");
}

// Makes a group of this thread's copies since the last one, and waits for all groups to land.
__device__ inline void EndCopyGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }
__device__ inline void WaitForCopyGroup() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

__device__ inline void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The address and the size are multiples of 16.
__device__ inline void PrefetchToL2(const void* from, uint32_t bytes, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(policy));
}

__device__ inline void PrefetchLineToL2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// Plain accesses to a shared address.
__device__ inline uint4 LoadChunk(uint32_t from) {
  return *static_cast<const uint4*>(__cvta_shared_to_generic(from));
}

__device__ inline uint2 LoadHalfChunk(uint32_t from) {
  return *static_cast<const uint2*>(__cvta_shared_to_generic(from));
}

// These two stay at their place in the program.
__device__ inline float2 LoadFloats(uint32_t from) {
  float2 pair;
  asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(from)
               : "memory");
  return pair;
}

__device__ inline void StoreChunk(uint32_t to, uint4 words) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

// Four 8x8 matrices of 16-bit units. Lane l points at row l % 8 of matrix l / 8, and receives from
// each matrix units 2 * (l % 4) and the next of row l / 4.
__device__ inline void LoadMatrices(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// As above, but lane l receives unit l / 4 of rows 2 * (l % 4) and the next.
__device__ inline void LoadMatricesTransposed(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// The inverses of those two.
__device__ inline void StoreMatrices(uint32_t row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

__device__ inline void StoreMatricesTransposed(uint32_t row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// Byte i of the result is byte `selector` nibble i of (low, high). A nibble with bit 3 set gives
// that byte's sign in all eight bits.
__device__ inline uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Bits of `ones` where `mask` is set, and of `zeros` elsewhere.
__device__ inline uint32_t SelectBits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(ones), "r"(zeros), "r"(mask));
  return result;
}

__device__ inline uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline uint32_t PackF16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float LowBf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float HighBf16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

__device__ inline float LowF16(uint32_t pair) {
  float value;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(value) : "r"(pair));
  return value;
}

__device__ inline float HighF16(uint32_t pair) {
  float value;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(pair));
  return value;
}

// In each half, the larger magnitude with either sign. NaN loses to any number.
__device__ inline uint32_t LargerBf16(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

__device__ inline uint32_t LargerF16(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("max.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// These two keep subnormals.
__device__ inline uint32_t MultiplyF16(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

__device__ inline uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// The low or the high half of `b`, twice. As an operand of those two, it costs no instruction.
__device__ inline uint32_t BothHalves(uint32_t b, bool high) {
  uint32_t both;
  if (high) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(both) : "r"(b));
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(both) : "r"(b));
  }
  return both;
}

__device__ inline uint32_t MultiplyBf16ByHalf(uint32_t a, uint32_t b, bool high) {
  return MultiplyBf16(a, BothHalves(b, high));
}

// Four E4M3 codes to two pairs of f16, exactly.
__device__ inline void Fp8ToF16(uint32_t& first, uint32_t& second, uint32_t codes) {
  asm("{\n"
      ".reg .b16 l, h;\n"
      "mov.b32 {l, h}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, l;\n"
      "cvt.rn.f16x2.e4m3x2 %1, h;\n"
      "}"
      : "=r"(first), "=r"(second)
      : "r"(codes));
}

// Four E4M3 codes, `a` in the lowest byte. Saturates at 448.
__device__ inline uint32_t PackFp8(float a, float b, float c, float d) {
  uint32_t codes;
  asm("{\n"
      ".reg .b16 l, h;\n"
      "cvt.rn.satfinite.e4m3x2.f32 l, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;\n"
      "mov.b32 %0, {l, h};\n"
      "}"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

__device__ inline float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float Log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float Reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Moves registers between the block's warpgroups.
template <int kFrom, int kTo>
__device__ inline void ChangeRegisters() {
  if constexpr (kTo < kFrom) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
}

// Lets the next kernel of the stream start, if it was launched as a dependent.
__device__ inline void StartDependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// In a dependent: waits until the kernel before it has ended and its writes are visible.
__device__ inline void WaitForPrimary() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace mla::sm90
