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
  // Attention kernels that may start before the one queued last has ended.
  int early_launches() const { return early_launches_; }

  Stream stream() const override { return {&clocks_[0]}; }
  std::optional<AttentionStreams> attention_streams() const override {
    return AttentionStreams{Stream{&clocks_[1]}, Stream{&clocks_[4]}};
  }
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

  // Of a kernel's buffers, the first byte stands for all, and likewise for a row or a split's rows.
  absl::Status UpdateTable(Stream stream, const UpdateTableArgs& args) override {
    for (const TableUpdate& update : std::span(args.updates, args.count)) {
      Use(stream, kWrites, args.page_table + update.entry);
    }
    return FaultyDevice::UpdateTable(stream, args);
  }
  absl::Status WriteRows(Stream stream, const TransferArgs& args) override {
    Use(stream, kReads, args.transfers);
    for (const RowTransfer& transfer : std::span(args.transfers, args.count)) {
      Use(stream, kReads, args.buffer + transfer.data_offset);
      UseRow(stream, kWrites, args.cache, transfer.map, transfer.row);
    }
    return FaultyDevice::WriteRows(stream, args);
  }
  absl::Status Attend(Stream stream, const AttendArgs& args) override {
    for (int32_t worker = 0; worker < args.plan.worker_count; ++worker) {
      for (int32_t i = worker; i != kNoSplit; i = args.plan.splits[i].next) {
        UseRow(stream, kReads, args.cache, args.plan.splits[i].map, args.plan.splits[i].row_begin);
      }
    }
    Use(stream, kReads, args.query);
    Use(stream, kReads, args.plan.splits);
    Use(stream, kWrites, args.plan.scratch);
    Use(stream, kWrites, args.output);
    early_launches_ += !HasEnded(last_attention_, stream);
    last_attention_ = uses_.back();
    return FaultyDevice::Attend(stream, args);
  }

 private:
  // For each stream, how many of its uses are sure to have ended.
  using Clock = std::array<int, 5>;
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

  static bool HasEnded(const Usage& usage, Stream for_stream) {
    return ClockOf(for_stream)[usage.stream] >= usage.count;
  }

  void UseRow(Stream stream, Kind kind, const CacheView& cache, RowMap map, int32_t row) {
    Use(stream, kReads, cache.page_table + map.table_begin + PageIndexOf(cache.layout, row));
    Use(stream, kind, cache.DataOf(SlotOf(cache, map, row)));
  }

  void Use(Stream stream, Kind kind, const void* start, size_t bytes = 1) {
    Clock& clock = ClockOf(stream);
    Advance(clock, host_);
    const auto begin = reinterpret_cast<uintptr_t>(start);
    for (const Usage& other : uses_) {
      races_ += (kind == kWrites || other.kind == kWrites) && begin < other.end &&
                other.begin < begin + bytes && !HasEnded(other, stream);
    }
    const ptrdiff_t index = &clock - clocks_.data();
    uses_.push_back({kind, begin, begin + bytes, index, ++clock[index]});
  }

  mutable std::array<Clock, 5> clocks_ = {};
  Clock host_ = {};
  std::vector<Usage> uses_;
  Usage last_attention_ = {};
  int races_ = 0;
  int early_launches_ = 0;
};

}  // namespace mla
