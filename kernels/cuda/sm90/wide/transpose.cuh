// The fp8 matrix instruction cannot transpose an operand, so the value warps do that for it.
#pragma once

#include "kernels/cuda/sm90/wide/variant.cuh"

namespace mla::sm90::wide {

// Turns slabs of [row][column] codes into one short slab of [column][row]. A warp takes 64 columns.
// Within each 16 rows, position 4c + i gets row 2c + i % 2 + i / 2 * 8, which is the order in which
// a score warp's lanes hold the weights.
__device__ inline void TransposeCodes(uint32_t to, uint32_t from, Lane lane) {
  // ldmatrix gives a quad two columns. Half of the quads store the odd one first, which spreads
  // each matrix over all the banks.
  const uint32_t first = lane.g() < 4 ? 0x6420 : 0x7531;
  const uint32_t second = first ^ 0x1111;
  const uint32_t line = 64 * lane.warp + lane.index % 8 * 2 + (lane.index / 4 ^ lane.index / 8) % 2;
  from += lane.warp / 2 * kSlabBytes;
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    uint32_t units[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      LoadMatricesTransposed(units[i], from + 32 * step * kSlabLineBytes +
                                           SlabOffset(lane.index, lane.warp % 2 * 4 + i));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t (&rows)[4] = units[i];
      StoreMatrices(
          to + 16 * i * (kSlabLineBytes / 2) + ShortSlabOffset(line, 2 * step + lane.index / 16),
          {Permute(rows[0], rows[1], first), Permute(rows[0], rows[1], second),
           Permute(rows[2], rows[3], first), Permute(rows[2], rows[3], second)});
    }
  }
}

}  // namespace mla::sm90::wide
