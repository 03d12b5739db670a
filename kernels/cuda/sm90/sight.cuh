// Which of a split's rows a query sees.
#pragma once

#include <stdint.h>

#include "kernels/args.h"
#include "kernels/cuda/sm90/launch.h"

namespace mla::sm90 {

struct Sight {
  // `query` is its index in the launch.
  __device__ static Sight Of(const AttendArgs& args, const Split& split, uint32_t query) {
    const uint32_t token = query / args.heads;
    const int32_t visible = __ldg(args.visible + token);
    return {args.hidden == nullptr ? 0 : __ldg(args.hidden + token), visible,
            min(visible, split.row_end)};
  }

  // It sees all of the split's rows before this one.
  __device__ int FirstUnseen() const { return min(end, visible - 64 + __clzll(hidden)); }

  // Bit r tells whether it sees row `first_row + r`.
  __device__ uint64_t Tile(int first_row) const {
    static_assert(kTileRows == 64);
    const uint64_t before_end = ~Shifted(~uint64_t{0}, max(end - first_row, 0));
    return before_end & ~Shifted(__brevll(hidden), visible - first_row - 64);
  }

  uint64_t hidden;
  int32_t visible;
  int32_t end;

 private:
  __device__ static uint64_t Shifted(uint64_t bits, int left) {
    return abs(left) >= 64 ? 0 : left >= 0 ? bits << left : bits >> -left;
  }
};

}  // namespace mla::sm90
