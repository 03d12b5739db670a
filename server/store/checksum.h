// The checksum of the stored format: XXH3, of 64 bits.
#pragma once

#include <xxhash.h>

#include <cstdint>

namespace mla {

template <typename Bytes>
uint64_t Checksum(const Bytes& bytes, uint64_t seed = 0) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace mla
