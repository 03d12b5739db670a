#include "server/memory/buffer_pool.h"

#include <optional>

namespace mla {
namespace {

constexpr size_t kUnitBytes = 16 << 10;

}  // namespace

BufferPool::BufferPool(std::unique_ptr<Mapping> memory)
    : memory_(std::move(memory)),
      units_(static_cast<int32_t>(memory_->bytes().size() / kUnitBytes)) {}

HostBytes BufferPool::Allocate(size_t bytes) {
  if (bytes == 0) return {};
  std::optional<Extent> extent;
  if (bytes <= memory_->bytes().size() / 4) {  // A larger one would push the other callers out.
    const MutexLock lock(mutex_);
    extent = units_.Allocate(static_cast<int32_t>((bytes - 1) / kUnitBytes + 1));
  }
  if (!extent) {
    std::shared_ptr<uint8_t[]> heap(new uint8_t[bytes]);
    return {std::span(heap.get(), bytes), std::move(heap)};
  }
  const HostSpan<uint8_t> taken = memory_->bytes().subspan(extent->begin * kUnitBytes, bytes);
  const auto give_back = [this, units = *extent](void* /*data*/) {
    const MutexLock lock(mutex_);
    units_.Free(units);
  };
  return {taken, std::shared_ptr<void>(taken.data(), give_back)};
}

}  // namespace mla
