// Random numbers that no two processes share, forked ones included.
#pragma once

#include <cstdint>
#include <random>

namespace mla {

// Never 0, which as an owner means none.
inline uint64_t RandomBits() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>(1)(random);
}

}  // namespace mla
