// The kernels of attention and of the indexer, as built for one instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/args.h"
#include "kernels/portable/ranks.h"
#include "kernels/rows/foreign_rows.h"

namespace mla::cpu {

// The kernels work on this many queries at a time.
inline constexpr int kPanelQueries = 16;

struct KernelSet {
  const char* name;
  int32_t group_queries;  // The most that a split may have; a multiple of kPanelQueries.
  int32_t row_ns;         // A core's time for one row and one panel of queries, for the planner.
  size_t scratch_bytes;
  // Leaves its results as results.h does. `scratch` is 64-byte aligned and belongs to the calling
  // thread.
  void (*attend)(const AttendArgs& args, const Split& split, ForeignCache foreign, void* scratch);
  // Leaves the ranks of some of a token's rows in the scratch of `args`. There is at least one.
  void (*score_keys)(const ChooseRowsArgs& args, int32_t token, portable::RowRange rows,
                     void* scratch);
  // The values of float16 and of FlashMLA's rows are not exact in bf16, so a set that multiplies
  // bf16 names another to attend over them. Null if this set does.
  const KernelSet* in_floats;
};

extern const KernelSet kPortable;
// On x86-64 only.
extern const KernelSet kAvx2;
extern const KernelSet kAvx512;
extern const KernelSet kAvx512Bf16;
extern const KernelSet kAmx;

}  // namespace mla::cpu
