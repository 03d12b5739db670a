// Host memory that holds one of a call's tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace mla {

struct HostBytes {
  std::span<uint8_t> bytes;
  bool pinned = false;          // As server/executor/backend.h means it.
  std::shared_ptr<void> owner;  // Keeps `bytes` valid. Null if they belong to a message.
};

}  // namespace mla
