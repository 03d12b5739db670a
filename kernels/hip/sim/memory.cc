#include "kernels/hip/sim/memory.h"

#include <sys/mman.h>

#include <cstring>

namespace mla::gfx950::model {
namespace {

constexpr size_t kCardBytes = size_t{288} << 30;
constexpr size_t kPoisonedBytes = size_t{4} << 20;
// Left unallocated after each allocation, so that an overrun cannot pass for a use of the next.
constexpr size_t kGapBytes = size_t{1} << 20;

void Unmap(uintptr_t begin, size_t bytes) {
  munmap(reinterpret_cast<void*>(begin), bytes + kGapBytes);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

GlobalMemory::~GlobalMemory() {
  for (const auto& [begin, bytes] : allocations_) Unmap(begin, bytes);
}

size_t GlobalMemory::free_bytes() const { return kCardBytes - allocated_bytes_; }

void* GlobalMemory::Allocate(size_t bytes) {
  if (bytes > free_bytes()) return nullptr;
  void* address = mmap(nullptr, bytes + kGapBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) return nullptr;
  if (bytes <= kPoisonedBytes) std::memset(address, 0xff, bytes);
  allocations_[reinterpret_cast<uintptr_t>(address)] = bytes;
  allocated_bytes_ += bytes;
  return address;
}

bool GlobalMemory::Free(void* address) {
  const auto found = allocations_.find(reinterpret_cast<uintptr_t>(address));
  if (found == allocations_.end()) return false;
  Unmap(found->first, found->second);
  allocated_bytes_ -= found->second;
  allocations_.erase(found);
  recent_begin_ = recent_end_ = 0;
  return true;
}

bool GlobalMemory::Holds(const void* address, size_t bytes) const {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  if (begin < recent_begin_ || begin >= recent_end_) {
    const auto found = allocations_.lower_bound(begin);
    if (found == allocations_.end()) return false;
    recent_begin_ = found->first;
    recent_end_ = found->first + found->second;
  }
  return begin <= recent_end_ && bytes <= recent_end_ - begin;
}

}  // namespace mla::gfx950::model
