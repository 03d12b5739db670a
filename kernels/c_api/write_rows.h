// The row writer of the C interface.
#pragma once

#include "kernels/c_api/include/mla_kernels.h"
#include "kernels/device.h"

namespace mla::c_api {

absl::Status WriteRows(Device& device, const mla_write_args* from, Stream stream);

}  // namespace mla::c_api
