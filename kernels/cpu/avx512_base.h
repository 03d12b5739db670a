// What the kernel sets with 512-bit vectors share. Include inside a target.
#pragma once

#include "kernels/cpu/tile.h"

namespace mla::cpu {
namespace {  // NOLINT: each target needs its own copy.

struct Avx512Base {
  using Floats = float __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));

  // With one word a step, a panel would be one vector and every multiply would need its own load.
  // With two, a vector holds 8 queries, and a strip takes 10 loads for 16 multiplies.
  static constexpr int kStepWords = 2;
  static constexpr int kStripRows = 8;
  static constexpr int kDepthRows = 4;

  static Floats BroadcastStep(const void* words) {
    return Floats(_mm512_set1_epi64(Load<int64_t>(words)));
  }
};

}  // namespace
}  // namespace mla::cpu
