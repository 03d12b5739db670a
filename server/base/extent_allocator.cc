#include "server/base/extent_allocator.h"

#include <bit>

namespace mla {

ExtentAllocator::ExtentAllocator(int32_t entries)
    : free_by_order_(std::bit_width(static_cast<uint32_t>(entries))) {
  Free({0, static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(entries)))});
}

std::optional<Extent> ExtentAllocator::Allocate(int32_t entries) {
  const size_t wanted = std::bit_width(static_cast<uint32_t>(entries - 1));
  size_t order = wanted;
  while (order < free_by_order_.size() && free_by_order_[order].empty()) ++order;
  if (order >= free_by_order_.size()) return std::nullopt;

  const int32_t begin = free_by_order_[order].extract(free_by_order_[order].begin()).value();
  while (order > wanted) {
    --order;
    free_by_order_[order].insert(begin + (1 << order));
  }
  free_entries_ -= 1 << order;
  return Extent{begin, 1 << order};
}

void ExtentAllocator::Free(Extent extent) {
  if (extent.size == 0) return;
  free_entries_ += extent.size;
  int order = std::countr_zero(static_cast<uint32_t>(extent.size));
  int32_t begin = extent.begin;
  for (; free_by_order_[order].erase(begin ^ (1 << order)) > 0; ++order) begin &= ~(1 << order);
  free_by_order_[order].insert(begin);
}

void ExtentAllocator::Trim(Extent& extent, int32_t entries) {
  if (entries == 0) {
    Free(extent);
    extent = {};
    return;
  }
  while (entries <= extent.size / 4) {
    extent.size /= 2;
    Free({extent.begin + extent.size, extent.size});
  }
}

}  // namespace mla
