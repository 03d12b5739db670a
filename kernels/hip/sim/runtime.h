// The HIP runtime's calls, answered by the model.
#pragma once

#include "kernels/hip/hip_api.h"
#include "kernels/hip/sim/options.h"

namespace mla::gfx950::model {

// One simulated card, which lives as long as any of the functions. Work runs as late as streams.h
// says, and as on hardware a kernel's fault is reported by the calls that come after it.
hip::HipApi SimulateHip(const Options& options);

}  // namespace mla::gfx950::model
