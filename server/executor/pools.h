// The cache's memory on the device, and the kernels that a chunk runs on it.
#pragma once

#include <array>
#include <vector>

#include "kernels/device.h"
#include "server/executor/backend_options.h"
#include "server/executor/host_tier.h"
#include "server/executor/staging.h"

namespace mla {

// An error names `what`.
absl::Status AllocateInto(Device& device, Buffer& buffer, const char* what, Memory memory,
                          size_t bytes);

// A chunk, and the device's side of its staging buffers.
struct StagedChunk {
  // Null for an empty section.
  template <typename Record>
  const Record* Input(Section section) const {
    return section.count == 0 ? nullptr : reinterpret_cast<const Record*>(input + section.offset);
  }

  const Chunk& chunk;
  uint8_t* input;
  uint8_t* output;
  Stream stream;  // Of the kernels to be launched.
};

class Pools {
 public:
  Pools(Device& device, const BackendOptions& options) : device_(device), options_(options) {}

  // The pools, the page table and the kernels' scratch. Tells `host_tier` where a page's parts are.
  absl::Status Allocate(HostTier& host_tier);
  // Between them, these queue all the chunk's kernels.
  absl::Status LaunchRowKernels(const StagedChunk& staged);
  absl::Status LaunchAttention(const Step& step, const StagedChunk& staged);

 private:
  struct Pool {
    int32_t layers;
    int32_t layer_slots;
    Buffer rows;
    Buffer scales;
    CacheView view = {.layout = kBf16Rows};  // Until it is allocated.
  };

  absl::Status LaunchIndexer(const Step& step, const StagedChunk& staged, int32_t* slots);
  uint8_t* ScratchOf(const Chunk& chunk) const { return scratch_[chunk.turn.value_or(0)].get(); }
  int32_t* page_table() const { return reinterpret_cast<int32_t*>(page_table_.get()); }

  Device& device_;
  const BackendOptions options_;
  std::vector<Pool> pools_;
  Buffer page_table_;
  std::array<Buffer, 2> scratch_;  // By attention stream. The device's own shares the first.
};

}  // namespace mla
