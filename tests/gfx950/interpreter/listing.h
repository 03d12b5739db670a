// The code object as LLVM's tools print it: its instructions, and what each kernel reserves.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace mla::gfx950::compiled {

// The special scalar registers, by their numbers in the encoding.
inline constexpr int kVcc = 106;
inline constexpr int kM0 = 124;
inline constexpr int kExec = 126;
inline constexpr int kFirstAccumulator = 256;  // a0 follows the last vector register.

// Part of a register, as the sub-dword (SDWA) instructions choose it.
struct Field {
  int shift = 0;
  int bits = 32;
};

struct Operand {
  enum Kind { kOff, kConstant, kScalar, kVector };

  Kind kind = kOff;
  int index = 0;  // Of the first register.
  int count = 1;
  uint64_t constant = 0;
  Field field;
  bool sign_extend = false;
  bool absolute = false;
  bool negate = false;
};

struct Line {
  int number;  // In the listing's file.
  uint64_t address;
  std::string opcode;  // Without the suffix that names its encoding.
  std::vector<Operand> operands;
  // "offset:16" and "vmcnt(16)" have the value 16, and "clamp" 1. "op_sel:[0,1]" has its first
  // element in bit 0.
  std::map<std::string, int, std::less<>> modifiers;

  int Modifier(std::string_view name, int absent = 0) const {
    const auto found = modifiers.find(name);
    return found != modifiers.end() ? found->second : absent;
  }
};

struct KernelCode {
  size_t begin = 0;  // Its lines are [begin, end).
  size_t end = 0;
  std::map<std::string, int> notes;  // Such as "vgpr_count".
};

struct Listing {
  std::string file;
  std::vector<Line> lines;
  std::map<std::string, KernelCode> kernels;
};

// Reads the output of `llvm-objdump -d` and of `llvm-readelf --notes`.
Listing ReadListing(const std::string& disassembly_file, const std::string& notes_file);

}  // namespace mla::gfx950::compiled
