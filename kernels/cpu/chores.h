// Work that readies the next strip while one is scored. Include inside a target.
//
// On its own, widening takes a sixth of the whole time (Zen 5, fp8). Between the multiplies it uses
// ports that they leave idle, and its waits on L2 are hidden. For each row of the strip, a chore
// gets BeginRow, and then a Step for every 64 values.
#pragma once

#include "kernels/cpu/tile.h"

namespace mla::cpu {
namespace {  // NOLINT: each target needs its own copy.

struct NoChore {
  void BeginRow(int /*row*/) {}
  void Step() {}
};

// Brings bf16 rows that stay in the cache from L2 to L1.
struct TouchChore {
  const uint16_t* next;

  void BeginRow(int /*row*/) {}
  void Step() {
    __builtin_prefetch(next);
    __builtin_prefetch(next + 32);
    next += 64;
  }
};

// `Isa` has the piecewise conversions of bf16_isa.h.
template <typename Isa, KvFormat kFormat>
struct WidenChore {
  const CacheView& cache;
  const int64_t* slots;
  float* factors;
  uint16_t* to;
  const uint8_t* data = nullptr;
  const uint8_t* scales = nullptr;

  void BeginRow(int row) {
    data = cache.DataOf(slots[row]);
    if (kFormat != KvFormat::kBf16) scales = cache.ScalesOf(slots[row]);
    factors[row] = Isa::template Factor<kFormat>(scales);
  }
  void Step() { Isa::template WidenPiece<kFormat>(to, data, scales); }
};

}  // namespace
}  // namespace mla::cpu
