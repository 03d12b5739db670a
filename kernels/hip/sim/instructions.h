// The instructions that combine a wave's registers. Each leaves its result in every lane's `c`.
#pragma once

#include "kernels/hip/sim/lane.h"
#include "kernels/hip/sim/options.h"

namespace mla::gfx950::model {

// Exact in layout. The order and width of the hardware's sum are unpublished, so the last bits of
// an inexact sum may differ.
void MultiplyMatrices(Wave wave, const Defects& defects);

void ShuffleLanes(Wave wave, const Defects& defects);
void SwapLanes(Wave wave);

// The exchange that follows a transposing read, whose 8 bytes are in `c`.
void Transpose(Wave wave, const Defects& defects);

}  // namespace mla::gfx950::model
