// The instructions that compute one lane's result, or a scalar, from its own operands.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace mla::gfx950::compiled {

struct Inputs {
  std::array<uint64_t, 3> sources;
  uint32_t old;  // What the destination holds.
  int control;   // The op_sel or bitop3 modifier.
  int lane;
};

// What a scalar instruction does to the condition code.
enum class Scc { kUnchanged, kNonZero, kCarry, kNotModelled };

struct Arithmetic {
  // A carry is bit 32 of the result.
  std::function<uint64_t(const Inputs&)> compute;
  Scc scc = Scc::kUnchanged;
};

// For a packed instruction, what it does to each half. A scalar instruction that reads the
// condition code takes it as its last source.
std::optional<Arithmetic> FindArithmetic(const std::string& opcode);

}  // namespace mla::gfx950::compiled
