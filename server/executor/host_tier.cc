#include "server/executor/host_tier.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/executor/pools.h"

namespace mla {
namespace {

// A trip is one page, or as many as fit in this: 40 microseconds of PCIe 5.
constexpr size_t kTripBytes = 2 << 20;

}  // namespace

HostTier::HostTier(Device& device, const BackendOptions& options)
    : device_(device),
      frames_(options.pages),
      berths_(options.host_pages),
      docks_(options.docks),
      page_bytes_(options.page_bytes()),
      dock_bytes_(options.dock_bytes()) {
  // They share the calls' streams, so that the copy engines take trips and calls in turn.
  const CopyStreams streams =
      device.copy_streams().value_or(CopyStreams{device.stream(), device.stream()});
  lanes_[kIn].stream = streams.in;
  lanes_[kOut].stream = streams.out;
}

void HostTier::AddPool(const CacheView& rows, int32_t layers, int64_t layer_slots) {
  const size_t page_rows = rows.layout.page_stride;
  const size_t berth_stride = page_rows * (rows.layout.row_stride + rows.layout.scale_stride);
  size_t offset = pool_bytes_;
  const auto add = [&](uint8_t* frames, size_t row_bytes) {
    if (row_bytes == 0) return;
    arrays_.push_back(
        {frames, page_rows * row_bytes, layers, layer_slots * row_bytes, offset, berth_stride});
    offset += page_rows * row_bytes;
  };
  add(rows.DataOf(0), rows.layout.row_stride);
  add(rows.ScalesOf(0), rows.layout.scale_stride);
  pool_bytes_ += layers * berth_stride;
}

absl::Status HostTier::Allocate() {
  if (berths_ + docks_ == 0) return absl::OkStatus();
  MLA_RETURN_IF_ERROR(AllocateInto(device_, memory_, "the host tier", Memory::kPinned,
                                   berths_ * page_bytes_ + kDockAlignment + docks_ * dock_bytes_));
  uint8_t* const end = memory_.get() + berths_ * page_bytes_;
  first_dock_ = end + -reinterpret_cast<uintptr_t>(end) % kDockAlignment;
  std::ranges::fill(docks(), 0);  // Their padding goes to the disk.
  for (Lane& lane : lanes_) {
    lane.frame_trips.resize(frames_);
    lane.berth_trips.resize(berths_ + docks_);
    for (std::unique_ptr<Event>& end_of_trip : lane.ends) {
      MLA_ASSIGN_OR_RETURN(end_of_trip, device_.CreateEvent());
    }
  }
  return absl::OkStatus();
}

void HostTier::Queue(const Step& step, uint64_t launched_chunks) {
  if (backlog().empty()) last_change_ = Clock::now();
  Queue(kOut, step.pages_out, launched_chunks);
  Queue(kIn, step.pages_in, launched_chunks);
}

void HostTier::Queue(size_t direction, std::span<const PageMove> moves, uint64_t launched_chunks) {
  Lane& lane = lanes_[direction];
  const Lane& other = lanes_[1 - direction];
  lane.pages += static_cast<int32_t>(moves.size());
  while (!moves.empty()) {
    const auto some = moves.first(std::clamp<size_t>(kTripBytes / page_bytes_, 1, moves.size()));
    moves = moves.subspan(some.size());
    Trip& trip = lane.trips.emplace_back(Trip{{some.begin(), some.end()}, launched_chunks});
    for (const auto [frame, berth] : some) {
      trip.after_trips =
          std::max({trip.after_trips, other.frame_trips[frame], other.berth_trips[berth]});
      lane.frame_trips[frame] = lane.berth_trips[berth] = lane.queued();
    }
  }
}

// Rows are reached only through the table, so whatever first uses a frame after a move names it.
HostTier::Trips HostTier::NeededBy(const Step& step) const {
  Trips needed = {};
  const auto need = [&](int32_t frame) {
    for (const size_t direction : {kIn, kOut}) {
      needed[direction] = std::max(needed[direction], lanes_[direction].frame_trips[frame]);
    }
  };
  for (const std::vector<PageMove>* moves : {&step.pages_out, &step.pages_in}) {
    for (const PageMove move : *moves) {
      if (IsDock(move)) need(move.frame);
    }
  }
  for (const TableUpdate& update : step.table_updates) need(update.page);
  for (const auto [from, to] : step.page_copies) {
    need(from);
    need(to);
  }
  return needed;
}

absl::Status HostTier::Advance(uint64_t retired_chunks) {
  for (const size_t direction : {kOut, kIn}) {
    Lane& lane = lanes_[direction];
    for (; lane.finished < lane.started; ++lane.finished, lane.trips.pop_front()) {
      MLA_ASSIGN_OR_RETURN(const bool done, lane.ends[lane.finished % kStartedTrips]->Done());
      if (!done) break;
      const std::vector<PageMove>& moves = lane.trips.front().moves;
      lane.pages -= static_cast<int32_t>(moves.size());
      const TimePoint since = std::exchange(last_change_, Clock::now());
      if (!IsDock(moves.front())) moving_time_ += last_change_ - since;
    }
    const size_t running = lane.started - lane.finished;
    if (running == std::min(kStartedTrips, lane.trips.size())) continue;
    const Trip& next = lane.trips[running];
    if (retired_chunks >= next.after_chunks && lanes_[1 - direction].finished >= next.after_trips) {
      MLA_RETURN_IF_ERROR(Start(direction, next));
    }
  }
  return absl::OkStatus();
}

absl::Status HostTier::Start(size_t direction, const Trip& trip) {
  copies_.clear();
  for (const PageMove move : trip.moves) {
    for (const Array& array : arrays_) {
      uint8_t* const host = Berth(move.berth).data() + array.berth_offset;
      uint8_t* const frame = array.frames + move.frame * array.bytes;
      StridedCopy& copy = copies_.emplace_back(StridedCopy{
          {frame, host, array.bytes}, array.layers, array.layer_stride, array.berth_stride});
      if (direction == kIn) continue;
      copy.first = {host, frame, array.bytes};
      std::swap(copy.to_stride, copy.from_stride);
    }
  }
  Lane& lane = lanes_[direction];
  MLA_RETURN_IF_ERROR(device_.CopyStrided(lane.stream, static_cast<Direction>(direction), copies_));
  return lane.ends[lane.started++ % kStartedTrips]->Record(lane.stream);
}

absl::Status HostTier::WaitForStarted() {
  for (const Lane& lane : lanes_) {
    if (lane.started == lane.finished) continue;
    MLA_RETURN_IF_ERROR(lane.ends[(lane.started - 1) % kStartedTrips]->Wait());
  }
  return absl::OkStatus();
}

}  // namespace mla
