// Host memory that holds one of a call's tensors.
#pragma once

#include <cstdint>
#include <memory>

#include "server/base/host_span.h"

namespace mla {

struct HostBytes {
  HostSpan<uint8_t> bytes;
  std::shared_ptr<void> owner;  // Keeps `bytes` valid. Null if they belong to a message.
};

}  // namespace mla
