// Pinned host memory for whole pages, and the copies between it and the pools.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "kernels/device.h"
#include "server/base/clock.h"
#include "server/executor/backend_options.h"
#include "server/executor/step.h"

namespace mla {

// A berth holds one page's part of each pool: layer by layer, the rows and then their scales.
//
// Pages move beside the steps, in *trips*. Each direction has a lane, whose trips run in order. A
// trip waits for the chunks that were launched before it was queued, and for the other lane's trips
// that use its frames or berths. The host keeps that order, and gives the device only a little at a
// time, so that a call's own copies never queue behind much.
class HostTier {
 public:
  // How many trips of each lane, by Direction.
  using Trips = std::array<uint64_t, 2>;

  HostTier(Device& device, const BackendOptions& options);

  // Appends a pool to the berth. `rows` is its first layer.
  void AddPool(const CacheView& rows, int32_t layers, int64_t layer_slots);
  absl::Status Allocate();

  std::span<uint8_t> docks() const { return {first_dock_, docks_ * dock_bytes_}; }
  std::span<uint8_t> Berth(size_t berth) const {
    return {berth < berths_ ? memory_.get() + berth * page_bytes_
                            : first_dock_ + (berth - berths_) * dock_bytes_,
            page_bytes_};
  }

  // Queues the step's moves behind the first `launched_chunks`.
  void Queue(const Step& step, uint64_t launched_chunks);
  // The trips that must finish before the rest of a queued step runs.
  Trips NeededBy(const Step& step) const;
  Trips queued() const { return {lanes_[0].queued(), lanes_[1].queued()}; }
  bool HasFinished(Trips trips) const {
    return lanes_[0].finished >= trips[0] && lanes_[1].finished >= trips[1];
  }
  PageBacklog backlog() const { return {.out = lanes_[kOut].pages, .in = lanes_[kIn].pages}; }

  // Notes the trips that have finished, and starts at most one more in each lane. Does not block.
  absl::Status Advance(uint64_t retired_chunks);
  // Blocks until the device has finished all that it was given.
  absl::Status WaitForStarted();
  // How long pages have been moving to or from the tier since the last call.
  double TakeSeconds() { return Seconds(std::exchange(moving_time_, {})); }

 private:
  static constexpr auto kIn = static_cast<size_t>(Direction::kToDevice);
  static constexpr auto kOut = static_cast<size_t>(Direction::kToHost);
  static constexpr size_t kStartedTrips = 2;  // One runs, and one waits behind it.

  // The rows or the scales of one pool.
  struct Array {
    uint8_t* frames;  // Of the first layer.
    size_t bytes;     // Of a page in one layer. A multiple of 16.
    int32_t layers;
    size_t layer_stride;
    size_t berth_offset;
    size_t berth_stride;
  };

  struct Trip {
    std::vector<PageMove> moves;
    uint64_t after_chunks;
    uint64_t after_trips = 0;  // Of the other lane.
  };

  struct Lane {
    uint64_t queued() const { return finished + trips.size(); }

    Stream stream;
    std::deque<Trip> trips;  // Those that have not finished.
    int32_t pages = 0;       // In those.
    uint64_t started = 0;
    uint64_t finished = 0;
    std::array<std::unique_ptr<Event>, kStartedTrips> ends;
    // How many of its trips must finish before each is out of its use.
    std::vector<uint64_t> frame_trips;
    std::vector<uint64_t> berth_trips;
  };

  void Queue(size_t direction, std::span<const PageMove> moves, uint64_t launched_chunks);
  absl::Status Start(size_t direction, const Trip& trip);
  bool IsDock(PageMove move) const { return static_cast<size_t>(move.berth) >= berths_; }

  Device& device_;
  const size_t frames_;
  const size_t berths_;
  const size_t docks_;
  const size_t page_bytes_;
  const size_t dock_bytes_;
  std::vector<Array> arrays_;
  size_t pool_bytes_ = 0;  // Of a berth, for the pools so far.
  Buffer memory_;
  uint8_t* first_dock_ = nullptr;
  std::array<Lane, 2> lanes_;
  std::vector<StridedCopy> copies_;
  TimePoint last_change_;
  Clock::duration moving_time_{};
};

}  // namespace mla
