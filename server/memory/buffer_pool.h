// Pinned buffers for the tensors that travel inside calls.
#pragma once

#include <memory>

#include "kernels/base/mutex.h"
#include "server/base/extent_allocator.h"
#include "server/memory/host_bytes.h"
#include "server/memory/mapping.h"

namespace mla {

// Any thread may call. Must outlive its buffers.
class BufferPool {
 public:
  static constexpr size_t kBytes = size_t{256} << 20;

  explicit BufferPool(std::unique_ptr<Mapping> memory);

  // Uninitialised. From the heap if the pool has no room, so it neither waits nor refuses.
  HostBytes Allocate(size_t bytes);

 private:
  const std::unique_ptr<Mapping> memory_;
  Mutex mutex_;
  ExtentAllocator units_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
