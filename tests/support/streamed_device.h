// A cpu that claims a GPU's streams. It runs all work at once, but counts the pairs of operations
// that a GPU could run in either order although one writes what the other uses.
#pragma once

#include <array>
#include <vector>

#include "tests/support/faulty_device.h"

namespace mla {

class StreamedDevice final : public FaultyDevice {
 public:
  using FaultyDevice::FaultyDevice;

  int races() const { return races_; }
  int second_stream_launches() const { return second_stream_launches_; }

  Stream stream() const override { return {&clocks_[0]}; }
  std::optional<Stream> second_stream() const override { return Stream{&clocks_[1]}; }
  std::optional<CopyStreams> copy_streams() const override {
    return CopyStreams{{&clocks_[2]}, {&clocks_[3]}};
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<ClockEvent>(host_);
  }

  absl::Status CopyPinned(Stream stream, Direction direction,
                          std::span<const PinnedCopy> copies) override {
    for (const PinnedCopy& copy : copies) {
      Use(stream, kReads, copy.from, copy.bytes);
      Use(stream, kWrites, copy.to, copy.bytes);
    }
    return FaultyDevice::CopyPinned(stream, direction, copies);
  }

  // Of a kernel's buffers, the first byte stands for all.
  absl::Status UpdateTable(Stream stream, const UpdateTableArgs& args) override {
    Use(stream, kWrites, &cache_);
    return FaultyDevice::UpdateTable(stream, args);
  }
  absl::Status WriteRows(Stream stream, const TransferArgs& args) override {
    Use(stream, kReads, args.transfers);
    Use(stream, kWrites, &cache_);
    return FaultyDevice::WriteRows(stream, args);
  }
  absl::Status Attend(Stream stream, const AttendArgs& args) override {
    second_stream_launches_ += stream.native == second_stream()->native;
    Use(stream, kReads, &cache_);
    Use(stream, kReads, args.query);
    Use(stream, kReads, args.plan.splits);
    Use(stream, kWrites, args.plan.scratch);
    Use(stream, kWrites, args.output);
    return FaultyDevice::Attend(stream, args);
  }

 private:
  // For each stream, how many of its uses are sure to have ended.
  using Clock = std::array<int, 4>;
  enum Kind { kReads, kWrites };

  struct Usage {
    Kind kind;
    uintptr_t begin;
    uintptr_t end;
    ptrdiff_t stream;
    int count;  // Of that stream's uses, with this one.
  };

  static Clock& ClockOf(Stream stream) { return *static_cast<Clock*>(stream.native); }
  static void Advance(Clock& clock, const Clock& to) {
    for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], to[i]);
  }

  class ClockEvent final : public Event {
   public:
    explicit ClockEvent(Clock& host) : host_(host) {}

    absl::Status Record(Stream stream) override {
      recorded_ = ClockOf(stream);
      return absl::OkStatus();
    }
    absl::Status Precede(Stream stream) override {
      Advance(ClockOf(stream), recorded_);
      return absl::OkStatus();
    }
    absl::Status Wait() override {
      Advance(host_, recorded_);
      return absl::OkStatus();
    }
    absl::StatusOr<bool> Done() override { return Wait().ok(); }
    absl::StatusOr<double> SecondsSince(const Event& /*earlier*/) override { return 0; }

   private:
    Clock& host_;
    Clock recorded_ = {};
  };

  void Use(Stream stream, Kind kind, const void* start, size_t bytes = 1) {
    Clock& clock = ClockOf(stream);
    Advance(clock, host_);
    const auto begin = reinterpret_cast<uintptr_t>(start);
    for (const Usage& other : uses_) {
      races_ += (kind == kWrites || other.kind == kWrites) && begin < other.end &&
                other.begin < begin + bytes && clock[other.stream] < other.count;
    }
    const ptrdiff_t index = &clock - clocks_.data();
    uses_.push_back({kind, begin, begin + bytes, index, ++clock[index]});
  }

  mutable std::array<Clock, 4> clocks_ = {};
  Clock host_ = {};
  std::vector<Usage> uses_;
  const char cache_ = 0;  // Stands for the pools and the page table.
  int races_ = 0;
  int second_stream_launches_ = 0;
};

}  // namespace mla
