// How a tile of rows lies in shared memory.
//
// Copies run at full speed only from whole 128-byte lines to whole lines. In every format some
// rows, a *bundle*, fill a line for each 64 columns: one in bf16, two in fp8, four in MXFP4. Slab i
// of a tile holds line i of each bundle, under wgmma's swizzle. A matrix takes the same row of
// eight bundles, which is free of bank conflicts. So the *positions* of the matrix instructions
// count the bundles' first rows, then their second, and so on. The order does not matter to a
// softmax.
#pragma once

#include <stdint.h>

#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/rows/format.h"

namespace mla::sm90::narrow {

template <RowLayout kRows>
struct Tile {
  static constexpr int kBundleLines = DataBytes(DType::kBf16, kRows.key_width) / kSlabLineBytes;
  static constexpr int kRowChunks = kRows.data_bytes() / kChunkBytes;
  static constexpr int kBundleRows = kBundleLines * kLineChunks / kRowChunks;
  static constexpr int kBundles = kTileRows / kBundleRows;
  static constexpr int kSlabBytes = kBundles * kSlabLineBytes;

  static constexpr int RowAt(int position) {
    return position % kBundles * kBundleRows + position / kBundles;
  }

  // This lane's ldmatrix address for chunks `chunk` and the next of 16 positions from `position`
  // on. The matrices are (first 8 positions, first chunk), (next 8, first), (first 8, next),
  // (next 8, next). Eight chunks further on is one slab further on.
  __device__ static uint32_t MatrixOffset(uint32_t position, uint32_t chunk, uint32_t lane) {
    const uint32_t in_bundle = position / kBundles * kRowChunks + chunk + lane / 16;
    return in_bundle / kLineChunks * kSlabBytes +
           SlabOffset(position % kBundles + lane % 16, in_bundle % kLineChunks);
  }

  alignas(kSlabAlignment) uint8_t slabs[kBundleLines][kSlabBytes];
};

}  // namespace mla::sm90::narrow
