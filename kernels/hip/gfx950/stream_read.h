// Reads memory the way that the attention kernels do, and does nothing with it.
#pragma once

#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950 {

MLA_DEVICE void StreamRead(const StreamArgs& args) {
  const int64_t first = int64_t{WorkgroupIndex()} * kStreamBytes + Lane() * kChunkBytes;
  const int64_t last = (args.bytes / kChunkBytes - 1) * kChunkBytes;
  MLA_UNROLL
  for (int offset = 0; offset < kStreamBytes; offset += kLanes * kChunkBytes) {
    LoadToLds<kChunkBytes, kLanes, Reuse::kNever>(offset,
                                                  args.from + portable::Min(first + offset, last));
  }
  WaitForLoads<0>();
}

}  // namespace mla::gfx950
