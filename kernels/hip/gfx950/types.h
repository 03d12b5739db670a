// The types that the wave primitives take and return.
#pragma once

#include <stdint.h>

namespace mla::gfx950 {

// Stays in registers as long as every index is a constant after unrolling.
template <typename T, int kCount>
struct Array {
  T items[kCount];

  constexpr T& operator[](int index) { return items[index]; }
  constexpr const T& operator[](int index) const { return items[index]; }
};

template <int kCount>
using Regs = Array<uint32_t, kCount>;
template <int kCount>
using Floats = Array<float, kCount>;

// Four floats that the compiler keeps together across branches, as it does not an Array's.
using Quad = float __attribute__((vector_size(16)));

// Where a collective was called, by which the model tells one call from another.
struct Site {
  const char* file;
  int line;

  // As a default argument, the caller's place.
  static constexpr Site Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }

  constexpr bool operator==(const Site&) const = default;
};

// A global address that all lanes share, from MakeBase.
struct ScalarBase {
  const uint8_t* address;
};

// A byte of LDS. Constants that are added to it end up in an instruction's offset field.
struct LdsAddress {
  constexpr LdsAddress(int base, int offset = 0) : base(base), offset(offset) {}
  constexpr LdsAddress operator+(int constant) const { return {base, offset + constant}; }
  constexpr LdsAddress Indexed(int variable) const { return {base + variable, offset}; }

  int base;
  int offset;
};

}  // namespace mla::gfx950
