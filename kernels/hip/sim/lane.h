// What a simulated lane hands to the rest of the model.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/hip/gfx950/shape.h"
#include "kernels/hip/gfx950/types.h"

namespace mla::gfx950::model {

enum class Op {
  kUniform,
  kAny,
  kLdsLoad,            // Parameters: bytes.
  kLdsStore,           // Bytes.
  kLdsAdd,             // Atomically, to a dword. Only compiled code has it.
  kLdsLoadTransposed,  // Bits of an element.
  kLoadToLds,          // Bytes.
  kWaitForLoads,       // Loads that may stay in flight.
  kWaitForReads,
  kBarrier,
  kShuffle,
  kSwap,  // Distance.
  kMfma,  // Depth, format of A, format of B.
  kExit,
};

// A matrix operand's formats, beside kE4m3 and kE2m1.
inline constexpr int kBf16Elements = -1;
inline constexpr int kF16Elements = -2;

// All lanes of a wave must arrive with the same one.
struct Instruction {
  Op op;
  Site site;
  std::array<int, 3> parameters;

  bool operator==(const Instruction&) const = default;
};

struct LaneState {
  Instruction instruction;
  Regs<8> a;
  Regs<8> b;
  Regs<4> c;  // Also every instruction's result.
  uint8_t scale_a;
  uint8_t scale_b;
  bool active;
  int lds;                // An LDS address.
  const uint8_t* source;  // Of a load into LDS.
  int thread;
  int workgroup;
};

using Wave = std::span<LaneState, kLanes>;

// The lane that is running on this thread.
inline thread_local LaneState* current_lane = nullptr;

// Suspends the running lane until its whole wave has arrived and the instruction has been executed.
void Issue();

// How much of a load into LDS must be allocated. An aligned dword cannot reach another page.
constexpr int CheckedBytes(int bytes) { return bytes == 4 ? 1 : bytes; }

// Stops the kernel unless the running lane may access these bytes of global memory.
void CheckAccess(const void* address, size_t bytes, size_t alignment, bool is_read);

}  // namespace mla::gfx950::model
