// Queues chunks on the device's streams, and orders those streams.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/device.h"
#include "server/executor/chunk_marks.h"
#include "server/executor/pools.h"
#include "server/executor/staging.h"

namespace mla {

// A chunk on its way to the device and back.
struct Flight {
  uint8_t* input = nullptr;  // These four lie in staging buffers.
  uint8_t* output = nullptr;
  uint8_t* device_input = nullptr;
  uint8_t* device_output = nullptr;
  ChunkMarks marks;
  Chunk chunk;
};

// Each chunk is its copies in, its kernels, and its copies out. Copies that have no neighbour's
// kernels to run beside stay on their kernels' stream, since a change of streams costs time.
//
// Row kernels run on the device's own stream, and so does attention, unless a large step's pieces
// take turns on the attention streams. Those wait for all that the own stream has been given. It in
// turn waits for them before the next step, unless that one overlaps.
class Launcher {
 public:
  Launcher(Device& device, Pools& pools)
      : device_(device),
        pools_(pools),
        copy_streams_(device.copy_streams()),
        attention_streams_(device.attention_streams()) {}

  absl::Status Allocate();
  // Sends the next chunk's `prefetched_bytes` ahead of it. The device must have copy streams.
  absl::Status Prefetch(PinnedCopy copy, const ChunkMarks& marks);
  // Without `waits`, all earlier attention has ended or reads nothing that this step changes.
  absl::Status BeginStep(bool waits);
  absl::Status Launch(const Step& step, Flight& flight);

 private:
  absl::Status Prepare(Flight& flight);
  absl::Status Finish(const Step& step, const Flight& flight);
  absl::Status Order(Stream first, Stream then);
  Stream AttentionStream(const Chunk& chunk) const {
    return chunk.turn ? (*attention_streams_)[*chunk.turn] : device_.stream();
  }

  Device& device_;
  Pools& pools_;
  const std::optional<CopyStreams> copy_streams_;
  const std::optional<AttentionStreams> attention_streams_;
  std::unique_ptr<Event> ordering_;
  std::vector<PinnedCopy> copies_;
  bool took_turns_ = false;  // Since BeginStep.
};

}  // namespace mla
