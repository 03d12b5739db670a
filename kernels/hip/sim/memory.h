// The simulated card's memory: host pages that exist only once they are touched, and a record of
// which bytes are allocated.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace mla::gfx950::model {

class GlobalMemory {
 public:
  GlobalMemory() = default;
  GlobalMemory(const GlobalMemory&) = delete;
  GlobalMemory& operator=(const GlobalMemory&) = delete;
  ~GlobalMemory();

  // Null if the card is full. A small allocation starts as NaN, and a large one as zeros.
  void* Allocate(size_t bytes);
  // False if `address` did not come from Allocate.
  bool Free(void* address);

  size_t free_bytes() const;
  size_t total_bytes() const { return free_bytes() + allocated_bytes_; }

  // Whether the bytes lie in one allocation.
  bool Holds(const void* address, size_t bytes) const;

 private:
  std::map<uintptr_t, size_t, std::greater<>> allocations_;
  size_t allocated_bytes_ = 0;
  // The allocation that Holds found last.
  mutable uintptr_t recent_begin_ = 0;
  mutable uintptr_t recent_end_ = 0;
};

}  // namespace mla::gfx950::model
