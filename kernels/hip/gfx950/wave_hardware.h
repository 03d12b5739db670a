// The primitives of wave.h as gfx950 instructions. Needs no HIP header and no device library.
#pragma once

namespace mla::gfx950 {
namespace hardware {

// Beware: __builtin_bit_cast of one element of these types silently reads element 0.
template <typename T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

template <typename To, typename From>
MLA_DEVICE To As(From from) {
  return __builtin_bit_cast(To, from);
}

// The type that moves kBytes in the fewest instructions.
template <int kBytes>
struct Raw {
  using Type = Vector<uint32_t, kBytes / 4>;
};
template <>
struct Raw<1> {
  using Type = uint8_t;
};
template <>
struct Raw<2> {
  using Type = uint16_t;
};
template <>
struct Raw<4> {
  using Type = uint32_t;
};

template <typename T>
using RawOf = typename Raw<sizeof(T)>::Type;
template <typename T>
using GlobalPointer = __attribute__((address_space(1))) T*;
template <typename T>
using LdsPointer = __attribute__((address_space(3))) T*;
template <typename T>
using ConstantPointer = const __attribute__((address_space(4))) T*;

// A kernel's only LDS variable is at address 0, so LDS addresses are plain numbers.
template <int kBytes>
MLA_DEVICE void ReserveLds() {
  if constexpr (kBytes > 0) {
    __attribute__((shared, aligned(16))) static uint8_t lds[kBytes];
    asm volatile("" ::"s"((LdsPointer<uint8_t>)lds) : "memory");
  }
}

template <typename T>
MLA_DEVICE LdsPointer<T> Lds(LdsAddress address) {
  const auto base = (LdsPointer<uint8_t>)uintptr_t{static_cast<uint32_t>(address.base)};
  return (LdsPointer<T>)(base + address.offset);
}

}  // namespace hardware

MLA_DEVICE int ThreadIndex() { return __builtin_amdgcn_workitem_id_x(); }
MLA_DEVICE int WorkgroupIndex() { return __builtin_amdgcn_workgroup_id_x(); }
MLA_DEVICE int Uniform(int value, Site) { return __builtin_amdgcn_readfirstlane(value); }
MLA_DEVICE int FirstLane(int value, Site) { return __builtin_amdgcn_readfirstlane(value); }
MLA_DEVICE bool Any(bool value, Site) { return __builtin_amdgcn_ballot_w64(value) != 0; }

MLA_DEVICE int Opaque(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

template <int kCount>
MLA_DEVICE Regs<kCount> SetAside(Regs<kCount> regs) {
  auto held = hardware::As<hardware::RawOf<Regs<kCount>>>(regs);
  asm volatile("" : "+a"(held));
  return hardware::As<Regs<kCount>>(held);
}

template <typename T>
MLA_DEVICE void Touch(T value) {
  asm volatile("" ::"v"(hardware::As<hardware::RawOf<T>>(value)));
}

MLA_DEVICE void KeepOrder() { __builtin_amdgcn_sched_barrier(0); }

template <int kProducts, int kOthers>
MLA_DEVICE void Interleave() {
  constexpr int kMatrix = 0x8;
  constexpr int kOther = 0x486;
  MLA_UNROLL
  for (int i = 0; i < kProducts; ++i) {
    __builtin_amdgcn_sched_group_barrier(kMatrix, 1, 0);
    __builtin_amdgcn_sched_group_barrier(kOther, kOthers, 0);
  }
}

template <typename T>
MLA_DEVICE T Load(const void* address) {
  using namespace hardware;
  return As<T>(*(GlobalPointer<const RawOf<T>>)address);
}

template <typename T>
MLA_DEVICE void Store(void* address, T value) {
  using namespace hardware;
  *(GlobalPointer<RawOf<T>>)address = As<RawOf<T>>(value);
}

template <typename T>
MLA_DEVICE T LoadUniform(const T* address) {
  using namespace hardware;
  Regs<sizeof(T) / 4> words;
  MLA_UNROLL
  for (unsigned i = 0; i < sizeof(T) / 4; ++i) words[i] = ((ConstantPointer<uint32_t>)address)[i];
  return As<T>(words);
}

template <typename T>
MLA_DEVICE T LdsLoad(LdsAddress address, Site) {
  using namespace hardware;
  return As<T>(*Lds<RawOf<T>>(address));
}

template <typename T>
MLA_DEVICE void LdsStore(LdsAddress address, T value, bool active, Site) {
  using namespace hardware;
  if (active) *Lds<RawOf<T>>(address) = As<RawOf<T>>(value);
}

template <int kBits>
MLA_DEVICE Regs<2> LdsLoadTransposed(LdsAddress address, Site) {
  using namespace hardware;
  if constexpr (kBits == 16) {
    return As<Regs<2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16(Lds<Vector<short, 4>>(address)));
  } else {
    static_assert(kBits == 8);
    return As<Regs<2>>(__builtin_amdgcn_ds_read_tr8_b64_v2i32(Lds<Vector<int, 2>>(address)));
  }
}

// In assembly, because with the builtin the compiler waits for all loads before each transposing
// read. An instruction must stand between a write of m0 and the load: `before`, or else `idle`, or
// else the choice of lanes.
#define MLA_LOAD_AS(before, idle, instruction, ...)                                            \
  if constexpr (kActive == kLanes) {                                                           \
    asm volatile(before idle instruction : "=v"(spare) : "{m0}"(lds), __VA_ARGS__ : "memory"); \
  } else {                                                                                     \
    asm volatile(before "s_bfm_b64 exec, %[lanes], 0\n" instruction "\n s_mov_b64 exec, -1"    \
                 : "=v"(spare)                                                                 \
                 : "{m0}"(lds), __VA_ARGS__, [lanes] "n"(kActive)                              \
                 : "memory");                                                                  \
  }
#define MLA_LOAD_TO_LDS(before, idle, address, ...)                                  \
  uint32_t spare;                                                                    \
  if constexpr (kBytes == 4) {                                                       \
    MLA_LOAD_AS(before, idle, "global_load_lds_dword " address, __VA_ARGS__)         \
  } else if constexpr (kReuse == Reuse::kLikely) {                                   \
    MLA_LOAD_AS(before, idle, "global_load_lds_dwordx4 " address, __VA_ARGS__)       \
  } else {                                                                           \
    MLA_LOAD_AS(before, idle, "global_load_lds_dwordx4 " address " nt", __VA_ARGS__) \
  }

template <int kBytes, int kActive, Reuse kReuse>
MLA_DEVICE void LoadToLds(int lds, const void* source,
                          Site){MLA_LOAD_TO_LDS("", "s_nop 0\n", "%2, off", "v"(source))}

// A load may not use a scalar that a vector instruction has only just written, and the compiler
// does not see loads in assembly. The hardware does interlock a move.
MLA_DEVICE ScalarBase MakeBase(const uint8_t* address, Site) {
  const auto halves = hardware::As<Array<int, 2>>(address);
  const auto uniform =
      hardware::As<uint64_t>(Array<int, 2>{Uniform(halves[0]), Uniform(halves[1])});
  ScalarBase base;
  asm volatile("s_mov_b64 %0, %1" : "=s"(base.address) : "s"(uniform));
  return base;
}

// Offsets of chunks last for a whole split, so they wait among the accumulation registers.
template <int kBytes, int kActive, Reuse kReuse>
MLA_DEVICE void LoadToLds(int lds, ScalarBase base, uint32_t offset, Site) {
  if constexpr (kBytes == kChunkBytes) {
    MLA_LOAD_TO_LDS("v_accvgpr_read_b32 %0, %2\n", "", "%0, %3", "a"(offset), "s"(base.address))
  } else {
    MLA_LOAD_TO_LDS("", "s_nop 0\n", "%2, %3", "v"(offset), "s"(base.address))
  }
}

#undef MLA_LOAD_TO_LDS
#undef MLA_LOAD_AS

template <int kInFlight>
MLA_DEVICE void WaitForLoads(Site) {
  static_assert(kInFlight < 63);
  asm volatile("s_waitcnt vmcnt(%0)" ::"n"(kInFlight) : "memory");
}

// The builtin, unlike assembly, tells the compiler that the loads have finished.
MLA_DEVICE void SettleOrdinaryLoads() {
  constexpr int kOnlyVmcntZero = 0x0f70;
  asm volatile("" ::: "memory");
  __builtin_amdgcn_s_waitcnt(kOnlyVmcntZero);
}

MLA_DEVICE void WaitForReads(Site) { asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory"); }

// Not __syncthreads, whose fence would wait for the loads into LDS.
MLA_DEVICE void Barrier(Site) { asm volatile("s_waitcnt lgkmcnt(0)\n s_barrier" ::: "memory"); }

MLA_DEVICE uint32_t Shuffle(uint32_t value, int byte_index, Site) {
  return __builtin_amdgcn_ds_bpermute(byte_index, value);
}

template <int kDistance>
MLA_DEVICE Regs<2> Swap(uint32_t a, uint32_t b, Site) {
  auto pair =
      hardware::As<Regs<2>>(kDistance == 16 ? __builtin_amdgcn_permlane16_swap(a, b, false, false)
                                            : __builtin_amdgcn_permlane32_swap(a, b, false, false));
  // If only some lanes use the result, LLVM 20 moves the swap into their branch, where the others
  // take no part. This use by all lanes holds it in place.
  asm volatile("" ::"v"(pair[0]), "v"(pair[1]));
  return pair;
}

MLA_DEVICE Floats<4> MfmaBf16(Regs<4> a, Regs<4> b, Floats<4> c, Site) {
  using namespace hardware;
  return As<Floats<4>>(__builtin_amdgcn_mfma_f32_16x16x32_bf16(
      As<Vector<__bf16, 8>>(a), As<Vector<__bf16, 8>>(b), As<Vector<float, 4>>(c), 0, 0, 0));
}

MLA_DEVICE Floats<4> MfmaF16(Regs<4> a, Regs<4> b, Floats<4> c, Site) {
  using namespace hardware;
  return As<Floats<4>>(__builtin_amdgcn_mfma_f32_16x16x32_f16(
      As<Vector<_Float16, 8>>(a), As<Vector<_Float16, 8>>(b), As<Vector<float, 4>>(c), 0, 0, 0));
}

MLA_DEVICE Floats<4> MfmaFp8(Regs<2> a, Regs<2> b, Floats<4> c, Site) {
  using namespace hardware;
  return As<Floats<4>>(__builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(
      As<long>(a), As<long>(b), As<Vector<float, 4>>(c), 0, 0, 0));
}

template <int kFormatA, int kFormatB>
MLA_DEVICE Floats<4> MfmaScaled(Regs<8> a, uint32_t scale_a, Regs<8> b, uint32_t scale_b,
                                Floats<4> c, Site) {
  using namespace hardware;
  return As<Floats<4>>(__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      As<Vector<int, 8>>(a), As<Vector<int, 8>>(b), As<Vector<float, 4>>(c), kFormatA, kFormatB, 0,
      scale_a, 0, scale_b));
}

// Two literal zero scales are how the compiler is asked for the unscaled instruction.
template <int kFormatA, int kFormatB>
MLA_DEVICE Floats<4> MfmaLong(Regs<8> a, Regs<8> b, Floats<4> c, Site) {
  return MfmaScaled<kFormatA, kFormatB>(a, 0, b, 0, c);
}

// LLVM 20 exchanges the encodings of bytes 1 and 2. So with an older compiler, whether or not its
// vendor has mended that, they are reached as bytes 3 and 0 of the rotated register.
#if __clang_major__ >= 22
#define MLA_EACH_BYTE(convert)                                                  \
  convert(codes, scale, 0), convert(codes, scale, 1), convert(codes, scale, 2), \
      convert(codes, scale, 3)
#else
#define MLA_EACH_BYTE(convert)                                                    \
  convert(codes, scale, 0), convert(__builtin_rotateleft32(codes, 16), scale, 3), \
      convert(__builtin_rotateleft32(codes, 16), scale, 0), convert(codes, scale, 3)
#endif

MLA_DEVICE Regs<4> Fp4ToBf16(uint32_t codes, float scale) {
  using namespace hardware;
  return As<Regs<4>>(
      Array<Vector<__bf16, 2>, 4>{MLA_EACH_BYTE(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4)});
}

MLA_DEVICE Regs<4> Fp4ToF16(uint32_t codes, float scale) {
  using namespace hardware;
  return As<Regs<4>>(
      Array<Vector<_Float16, 2>, 4>{MLA_EACH_BYTE(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4)});
}

#undef MLA_EACH_BYTE

MLA_DEVICE Floats<4> Fp8ToFloats(uint32_t codes, float scale) {
  using namespace hardware;
  return As<Floats<4>>(
      Array<Vector<float, 2>, 2>{__builtin_amdgcn_cvt_scalef32_pk_f32_fp8(codes, scale, false),
                                 __builtin_amdgcn_cvt_scalef32_pk_f32_fp8(codes, scale, true)});
}

MLA_DEVICE Regs<2> Fp8ToBf16(uint32_t codes, float scale) {
  using namespace hardware;
  return {As<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, scale, false)),
          As<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, scale, true))};
}

MLA_DEVICE Regs<2> Fp8ToF16(uint32_t codes, float scale) {
  using namespace hardware;
  return {As<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes, scale, false)),
          As<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes, scale, true))};
}

template <bool kHigh>
MLA_DEVICE uint32_t PackFp8(float first, float second, uint32_t old) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(first, second, old, kHigh);
}

MLA_DEVICE uint32_t PackBf16(float first, float second) {
  using namespace hardware;
  return As<uint32_t>(
      __builtin_convertvector((Vector<float, 2>{first, second}), Vector<__bf16, 2>));
}

MLA_DEVICE uint32_t PackF16(float first, float second) {
  using namespace hardware;
  return As<uint32_t>(
      __builtin_convertvector((Vector<float, 2>{first, second}), Vector<_Float16, 2>));
}

MLA_DEVICE uint32_t PickBytes(uint32_t high, uint32_t low, uint32_t picks) {
  return __builtin_amdgcn_perm(high, low, picks);
}

MLA_DEVICE float Exp2(float value) { return __builtin_amdgcn_exp2f(value); }
MLA_DEVICE float Log2(float value) { return __builtin_amdgcn_logf(value); }
MLA_DEVICE float Reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
MLA_DEVICE Quad FmaQuad(Quad a, float b, Quad c) {
  return __builtin_elementwise_fma(a, Quad{b, b, b, b}, c);
}
MLA_DEVICE float Max(float a, float b) { return __builtin_fmaxf(a, b); }

}  // namespace mla::gfx950
