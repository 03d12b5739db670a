// The primitives of gfx950/wave.h on the CPU. Each lane is a fiber: a collective leaves its
// operands in the lane's state and suspends it, and machine.cc executes the instruction for the
// whole wave.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/hip/sim/lane.h"
#include "kernels/rows/codec.h"

namespace mla::gfx950 {
namespace model {

inline constexpr auto kFp8Values = [] {
  std::array<float, 256> values = {};
  for (int code = 0; code < 256; ++code) values[code] = Fp8ToFloat(code);
  return values;
}();

inline constexpr auto kFp4Values = [] {
  std::array<float, 16> values = {};
  for (int code = 0; code < 16; ++code) values[code] = Fp4ToFloat(code);
  return values;
}();

template <typename Result = uint32_t>
Result Execute(Op op, Site site, std::array<int, 3> parameters = {}) {
  LaneState& lane = *current_lane;
  lane.instruction = {op, site, parameters};
  Issue();
  Result result;
  std::memcpy(static_cast<void*>(&result), &lane.c, sizeof(result));
  return result;
}

template <typename Operand, typename Sums>
Sums Mfma(Site site, std::array<int, 3> parameters, Operand a, Operand b, Sums c,
          uint8_t scale_a = 127, uint8_t scale_b = 127) {
  LaneState& lane = *current_lane;
  std::memcpy(&lane.a, &a, sizeof(a));
  std::memcpy(&lane.b, &b, sizeof(b));
  std::memcpy(&lane.c, &c, sizeof(c));
  lane.scale_a = scale_a;
  lane.scale_b = scale_b;
  return Execute<Sums>(Op::kMfma, site, parameters);
}

// For values that are bf16 already.
template <int kCount>
Regs<kCount / 2> Narrow(const Floats<kCount>& values) {
  Regs<kCount / 2> pairs;
  for (int i = 0; i < kCount / 2; ++i) {
    pairs[i] = BitsOf(values[2 * i]) >> 16 | (BitsOf(values[2 * i + 1]) & 0xffff0000);
  }
  return pairs;
}

inline float PowerOfTwoIn(float scale) { return E8m0ToFloat(BitsOf(scale) >> 23); }

inline float Flush(float value) {
  return std::abs(value) < 0x1p-126f ? std::copysign(0.0f, value) : value;
}

}  // namespace model

inline int ThreadIndex() { return model::current_lane->thread; }
inline int WorkgroupIndex() { return model::current_lane->workgroup; }

inline int Uniform(int value, Site site) {
  model::current_lane->a[0] = value;
  model::Execute(model::Op::kUniform, site);
  return value;
}

inline int FirstLane(int value, Site site) { return Shuffle(value, 0, site); }

inline bool Any(bool value, Site site) {
  model::current_lane->active = value;
  return model::Execute(model::Op::kAny, site) != 0;
}

inline int Opaque(int value) { return value; }
inline void KeepOrder() {}
template <typename T>
void Touch(T /*value*/) {}
template <int kCount>
Regs<kCount> SetAside(Regs<kCount> regs) {
  return regs;
}
template <int kProducts, int kOthers>
void Interleave() {}

template <typename T>
T Load(const void* address) {
  model::CheckAccess(address, sizeof(T), std::min<size_t>(sizeof(T), kChunkBytes), true);
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <typename T>
void Store(void* address, T value) {
  model::CheckAccess(address, sizeof(T), std::min<size_t>(sizeof(T), kChunkBytes), false);
  std::memcpy(address, &value, sizeof(T));
}

template <typename T>
T LoadUniform(const T* address) {
  model::CheckAccess(address, sizeof(T), 4, ThreadIndex() % kLanes == 0);
  return *address;
}

template <typename T>
T LdsLoad(LdsAddress address, Site site) {
  model::current_lane->lds = address.base + address.offset;
  model::current_lane->active = true;
  return model::Execute<T>(model::Op::kLdsLoad, site, {sizeof(T)});
}

template <typename T>
void LdsStore(LdsAddress address, T value, bool active, Site site) {
  model::current_lane->lds = address.base + address.offset;
  model::current_lane->active = active;
  std::memcpy(&model::current_lane->a, &value, sizeof(T));
  model::Execute(model::Op::kLdsStore, site, {sizeof(T)});
}

template <int kBits>
Regs<2> LdsLoadTransposed(LdsAddress address, Site site) {
  model::current_lane->lds = address.base + address.offset;
  model::current_lane->active = true;
  return model::Execute<Regs<2>>(model::Op::kLdsLoadTransposed, site, {kBits});
}

template <int kBytes, int kActive, Reuse kReuse>
void LoadToLds(int lds, const void* source, Site site) {
  model::LaneState& lane = *model::current_lane;
  lane.active = ThreadIndex() % kLanes < kActive;
  lane.lds = lds;
  lane.source = static_cast<const uint8_t*>(source);
  if (lane.active) model::CheckAccess(source, model::CheckedBytes(kBytes), kBytes, true);
  model::Execute(model::Op::kLoadToLds, site, {kBytes});
}

template <int kBytes, int kActive, Reuse kReuse>
void LoadToLds(int lds, ScalarBase base, uint32_t offset, Site site) {
  LoadToLds<kBytes, kActive, kReuse>(lds, base.address + offset, site);
}

inline ScalarBase MakeBase(const uint8_t* address, Site site) {
  Uniform(static_cast<int>(reinterpret_cast<uintptr_t>(address)), site);
  return {address};
}

template <int kInFlight>
void WaitForLoads(Site site) {
  model::Execute(model::Op::kWaitForLoads, site, {kInFlight});
}

inline void SettleOrdinaryLoads() {}
inline void WaitForReads(Site site) { model::Execute(model::Op::kWaitForReads, site); }
inline void Barrier(Site site) { model::Execute(model::Op::kBarrier, site); }

inline uint32_t Shuffle(uint32_t value, int byte_index, Site site) {
  model::current_lane->a[0] = value;
  model::current_lane->b[0] = byte_index;
  return model::Execute(model::Op::kShuffle, site);
}

template <int kDistance>
Regs<2> Swap(uint32_t a, uint32_t b, Site site) {
  model::current_lane->a[0] = a;
  model::current_lane->b[0] = b;
  return model::Execute<Regs<2>>(model::Op::kSwap, site, {kDistance});
}

inline Floats<4> MfmaBf16(Regs<4> a, Regs<4> b, Floats<4> c, Site site) {
  return model::Mfma(site, {32, model::kBf16Elements, model::kBf16Elements}, a, b, c);
}

inline Floats<4> MfmaF16(Regs<4> a, Regs<4> b, Floats<4> c, Site site) {
  return model::Mfma(site, {32, model::kF16Elements, model::kF16Elements}, a, b, c);
}

inline Floats<4> MfmaFp8(Regs<2> a, Regs<2> b, Floats<4> c, Site site) {
  return model::Mfma(site, {32, kE4m3, kE4m3}, a, b, c);
}

template <int kFormatA, int kFormatB>
Floats<4> MfmaLong(Regs<8> a, Regs<8> b, Floats<4> c, Site site) {
  return model::Mfma(site, {128, kFormatA, kFormatB}, a, b, c);
}

template <int kFormatA, int kFormatB>
Floats<4> MfmaScaled(Regs<8> a, uint32_t scale_a, Regs<8> b, uint32_t scale_b, Floats<4> c,
                     Site site) {
  return model::Mfma(site, {128, kFormatA, kFormatB}, a, b, c, scale_a, scale_b);
}

inline Floats<4> Fp8ToFloats(uint32_t codes, float scale) {
  Floats<4> values;
  for (int i = 0; i < 4; ++i) {
    values[i] = model::kFp8Values[codes >> (8 * i) & 255] * model::PowerOfTwoIn(scale);
  }
  return values;
}

inline Regs<4> Fp4ToBf16(uint32_t codes, float scale) {
  Floats<8> values;
  for (int i = 0; i < 8; ++i) {
    values[i] = model::kFp4Values[codes >> (4 * i) & 15] * model::PowerOfTwoIn(scale);
  }
  return model::Narrow(values);
}

inline Regs<4> Fp4ToF16(uint32_t codes, float scale) {
  Regs<4> pairs = Fp4ToBf16(codes, scale);
  for (uint32_t& pair : pairs.items)
    pair = PackF16(FloatOf(pair << 16), FloatOf(pair & 0xffff0000));
  return pairs;
}

inline Regs<2> Fp8ToBf16(uint32_t codes, float scale) {
  return model::Narrow(Fp8ToFloats(codes, scale));
}

inline Regs<2> Fp8ToF16(uint32_t codes, float scale) {
  const Floats<4> values = Fp8ToFloats(codes, scale);
  return {PackF16(values[0], values[1]), PackF16(values[2], values[3])};
}

template <bool kHigh>
uint32_t PackFp8(float first, float second, uint32_t old) {
  const auto narrow = [](float value) -> uint32_t {
    return std::abs(value) <= 464 ? FloatToFp8(value) : kFp8Nan | (BitsOf(value) >> 31) << 7;
  };
  const uint32_t pair = narrow(first) | narrow(second) << 8;
  return kHigh ? (old & 0xffff) | pair << 16 : (old & 0xffff0000) | pair;
}

inline uint32_t PackBf16(float first, float second) {
  return FloatToBf16(first) | uint32_t{FloatToBf16(second)} << 16;
}

inline uint32_t PackF16(float first, float second) {
  const auto narrow = [](float value) -> uint32_t {
    if (std::isnan(value)) return 0x7e00;
    return NarrowMagnitude<10, 15, 0x7c00>(MagnitudeBits(value)) | (BitsOf(value) >> 31) << 15;
  };
  return narrow(first) | narrow(second) << 16;
}

// Picks from 8 to 11 spread a sign, and those above kPickZero give all ones.
inline uint32_t PickBytes(uint32_t high, uint32_t low, uint32_t picks) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 32; i += 8) {
    const uint32_t pick = picks >> i & 0xff;
    const bool ones = pick < 12 ? pick >= 8 && (bytes >> (16 * (pick - 8) + 15) & 1) : pick > 12;
    result |= (pick < 8 ? bytes >> (8 * pick) & 0xff : ones ? 0xff : 0) << i;
  }
  return result;
}

inline float Exp2(float value) { return model::Flush(std::exp2(value)); }
inline float Log2(float value) { return std::log2(model::Flush(value)); }
inline float Reciprocal(float value) { return model::Flush(1 / model::Flush(value)); }
inline Quad FmaQuad(Quad a, float b, Quad c) {
  for (int i = 0; i < 4; ++i) c[i] = std::fma(a[i], b, c[i]);
  return c;
}
inline float Max(float a, float b) { return a > b || std::isnan(b) ? a : b; }

}  // namespace mla::gfx950
