// How long one CU would take over the instructions that a workgroup's waves executed, if memory
// kept up. No figure here was measured: timing.cc says where each comes from.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tests/gfx950/interpreter/listing.h"

namespace mla::gfx950::compiled {

inline constexpr int kSimds = 4;  // Of a CU. Wave w runs on SIMD w % 4.

struct Executed {
  const Line* line;
  int lds_cycles = 0;  // For how long it occupies the LDS, conflicts included.
};

using Trace = std::vector<Executed>;  // One wave's, in order.

struct Timing {
  int64_t cycles = 0;  // Until the last wave has ended.
  // For how long the busiest SIMD's two units, and the CU's one LDS, were occupied.
  int64_t matrix_cycles = 0;
  int64_t vector_cycles = 0;
  int64_t lds_cycles = 0;
};

// Each wave issues in order, and waits for its unit, its operands, its counters and barriers.
Timing Time(std::span<const Trace> waves);

}  // namespace mla::gfx950::compiled
