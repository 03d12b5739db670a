// Pinned host memory for whole pages, and the copies between it and the pools.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/device.h"
#include "server/executor/step.h"

namespace mla {

// A berth holds one page's part of each array, end to end.
class HostTier {
 public:
  // An array of the device that has `bytes`, a multiple of 16, for each frame.
  void AddArray(uint8_t* array, size_t bytes) {
    if (bytes > 0) arrays_.push_back({array, bytes});
    page_bytes_ += bytes;
  }
  size_t page_bytes() const { return page_bytes_; }
  Buffer& memory() { return memory_; }
  std::span<uint8_t> Berths(int32_t first, int32_t count = 1) const {
    return {memory_.get() + first * page_bytes_, count * page_bytes_};
  }

  absl::Status Move(Device& device, Direction direction, std::span<const PageMove> moves) {
    copies_.clear();
    for (const PageMove& move : moves) {
      uint8_t* host = Berths(move.berth).data();
      for (const auto& [array, bytes] : arrays_) {
        uint8_t* const frame = array + move.frame * bytes;
        copies_.push_back(direction == Direction::kToHost ? PinnedCopy{host, frame, bytes}
                                                          : PinnedCopy{frame, host, bytes});
        host += bytes;
      }
    }
    return device.CopyPinned(device.stream(), direction, copies_);
  }

 private:
  struct Array {
    uint8_t* frames;
    size_t bytes;
  };

  std::vector<Array> arrays_;
  size_t page_bytes_ = 0;
  Buffer memory_;
  std::vector<PinnedCopy> copies_;
};

}  // namespace mla
