// Copies of tensors, which may be large.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace mla {

// glibc maps each allocation of this size afresh, and faulting that in by small pages costs several
// times what filling it does.
inline constexpr size_t kMappedBytes = 32 << 20;

// Asks for huge pages for a new allocation, if it is that large.
inline void AdviseIfMapped(void* start, size_t bytes) {
  constexpr size_t kHugePageBytes = 2 << 20;
  if (bytes < kMappedBytes) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePageBytes;
  madvise(static_cast<std::byte*>(start) + skipped,
          (bytes - skipped) / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
}

inline void ReserveBytes(std::string& text, size_t bytes) {
  if (bytes <= text.capacity()) return;
  text.reserve(bytes);
  AdviseIfMapped(text.data(), bytes);
}

// Not std::ranges::copy, which in GCC 12 takes a constant source byte by byte.
inline void CopyBytes(std::span<const std::byte> from, std::span<std::byte> to) {
  std::copy_n(from.data(), from.size(), to.data());
}

inline void AssignBytes(std::span<const std::byte> from, std::string& to) {
  to.clear();
  ReserveBytes(to, from.size());
  to.append(reinterpret_cast<const char*>(from.data()), from.size());
}

}  // namespace mla
