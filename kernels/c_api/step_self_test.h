// Checks on a real device what SelfTest leaves out: the portable kernels around attention.
#pragma once

#include "kernels/device.h"

namespace mla::c_api {

// Writes rows, and runs dense and sparse steps over them, each with one wrong item. INTERNAL unless
// that gets NaN and the others agree with the reference.
absl::Status SelfTestSteps(Device& device, KvFormat format);

// Likewise for the kernels around the indexer, whose wrong item must get kWrongRow.
absl::Status SelfTestChoice(Device& device);

}  // namespace mla::c_api
