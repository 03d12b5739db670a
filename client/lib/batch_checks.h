// The checks of a Decoder::Batch that need no call.
#pragma once

#include <vector>

#include "decoder_core.h"

namespace mla {

// The items' sequences, if the batch has no mistake.
absl::StatusOr<std::vector<TrackedSequence*>> CheckBatch(const DecoderCore& core,
                                                         const Decoder::Batch& batch);

}  // namespace mla
