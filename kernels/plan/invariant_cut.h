// Where a batch-invariant plan cuts a token's rows. Compiles as host code and as device code.
#pragma once

#include <stdint.h>

namespace mla {

// The output's bits depend on both fields, so neither may follow the batch or the device's size.
struct InvariantCut {
  int32_t least_tiles;  // Of a split.
  int32_t most_splits;

  // Never falls as `tiles` grows. A long token has splits enough to spread it, so it gets half as
  // many, which cost less.
  constexpr int32_t Splits(int32_t tiles) const {
    constexpr int32_t kEnough = 8;
    const int32_t full = tiles == 0 ? 1 : (tiles - 1) / least_tiles + 1;
    const int32_t splits = full <= kEnough ? full : full <= 2 * kEnough ? kEnough : (full + 1) / 2;
    return splits < most_splits ? splits : most_splits;
  }

  // The first tile of a split, or with Splits(tiles) the end. The last split may be short or empty.
  constexpr int32_t FirstTile(int32_t tiles, int32_t split) const {
    const int32_t share = (tiles - 1) / Splits(tiles) + 1;
    const int32_t first = split * (share > least_tiles ? share : least_tiles);
    return first < tiles ? first : tiles;
  }
};

}  // namespace mla
