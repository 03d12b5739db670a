// Pinned host memory for whole pages, and the copies between it and the pools.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/device.h"
#include "server/executor/backend_options.h"
#include "server/executor/step.h"

namespace mla {

// A berth holds one page's part of each array, end to end.
class HostTier {
 public:
  explicit HostTier(const BackendOptions& options)
      : berths_(options.host_pages),
        docks_(options.docks),
        page_bytes_(options.page_bytes()),
        dock_bytes_(options.dock_bytes()) {}

  // An array of the device that has `bytes`, a multiple of 16, for each frame.
  void AddArray(uint8_t* array, size_t bytes) {
    if (bytes > 0) arrays_.push_back({array, bytes});
  }
  // The memory that Adopt needs.
  size_t bytes() const { return berths_ * page_bytes_ + kDockAlignment + docks_ * dock_bytes_; }
  void Adopt(Buffer memory) {
    memory_ = std::move(memory);
    uint8_t* const end = memory_.get() + berths_ * page_bytes_;
    first_dock_ = end + -reinterpret_cast<uintptr_t>(end) % kDockAlignment;
    std::ranges::fill(docks(), 0);  // Their padding goes to the disk.
  }

  std::span<uint8_t> docks() const { return {first_dock_, docks_ * dock_bytes_}; }
  std::span<uint8_t> Berth(size_t berth) const {
    return {berth < berths_ ? memory_.get() + berth * page_bytes_
                            : first_dock_ + (berth - berths_) * dock_bytes_,
            page_bytes_};
  }

  absl::Status Move(Device& device, Direction direction, std::span<const PageMove> moves) {
    copies_.clear();
    for (const PageMove& move : moves) {
      uint8_t* host = Berth(move.berth).data();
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

  const size_t berths_;
  const size_t docks_;
  const size_t page_bytes_;
  const size_t dock_bytes_;
  std::vector<Array> arrays_;
  Buffer memory_;
  uint8_t* first_dock_ = nullptr;
  std::vector<PinnedCopy> copies_;
};

}  // namespace mla
