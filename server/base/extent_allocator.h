// A buddy allocator for runs of page table entries.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

namespace mla {

// Entries [begin, begin + size). The size is a power of two, or 0.
struct Extent {
  int32_t begin = 0;
  int32_t size = 0;
};

// Its state depends only on which extents are held, so freeing one undoes its allocation exactly.
class ExtentAllocator {
 public:
  // Uses the largest power of two of `entries`.
  explicit ExtentAllocator(int32_t entries);

  // An extent of at least `entries`, which is above 0. Nothing if no run of that size is free.
  std::optional<Extent> Allocate(int32_t entries);
  void Free(Extent extent);
  // Frees halves from the end of `extent` until `entries` fill over a quarter of what is left.
  void Trim(Extent& extent, int32_t entries);

  int32_t free_entries() const { return free_entries_; }

 private:
  std::vector<std::set<int32_t>> free_by_order_;  // Where the free extents of 2^order begin.
  int32_t free_entries_ = 0;
};

}  // namespace mla
