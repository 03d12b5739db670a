// Describes a cache's rows to the copy engine.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/args.h"

namespace mla::sm90 {

// The map's x counts units of this size along a row, since a box is at most 256 units wide. Its y
// counts slots. Bytes past a row's end arrive as zeros.
inline constexpr int kBoxUnitBytes = 4;

// What one copy fetches.
struct Box {
  int bytes;
  int rows;
  bool is_slab;  // Whether it lands under wgmma's swizzle, or else row after row.
};

cudaError_t DescribeRows(CUtensorMap& map, const CacheView& cache, Box box);

}  // namespace mla::sm90
