// A real device whose calls a test can fail, stall or count.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <thread>

#include "kernels/base/status_macros.h"
#include "kernels/device.h"

namespace mla {

struct DeviceFaults {
  // Comes before each call that a step makes, and may fail it or block.
  std::function<absl::Status(std::string_view call)> before = [](auto) { return absl::OkStatus(); };
  // While it is true, no work is reported as finished.
  std::function<bool()> held = [] { return false; };
};

class FaultyDevice : public Device {
 public:
  FaultyDevice(std::unique_ptr<Device> real, DeviceFaults faults)
      : real_(std::move(real)), faults_(std::move(faults)) {}

  const DeviceInfo& info() const override { return real_->info(); }
  Stream stream() const override { return real_->stream(); }
  KernelModel Model(const RowLayout& layout, Precision precision,
                    int32_t max_queries) const override {
    return real_->Model(layout, precision, max_queries);
  }
  absl::StatusOr<size_t> FreeBytes() const override { return real_->FreeBytes(); }
  absl::StatusOr<Buffer> Allocate(Memory memory, size_t bytes) override {
    return real_->Allocate(memory, bytes);
  }
  absl::StatusOr<Buffer> Pin(std::span<uint8_t> memory) override { return real_->Pin(memory); }
  size_t min_pinned_copy_bytes() const override { return real_->min_pinned_copy_bytes(); }
  std::optional<CopyStreams> copy_streams() const override { return real_->copy_streams(); }
  std::optional<AttentionStreams> attention_streams() const override {
    return real_->attention_streams();
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    MLA_ASSIGN_OR_RETURN(std::unique_ptr<Event> event, real_->CreateEvent());
    return std::make_unique<FaultyEvent>(std::move(event), faults_);
  }

#define MLA_UNLESS_FAULT(call, ...)           \
  MLA_RETURN_IF_ERROR(faults_.before(#call)); \
  return real_->call(__VA_ARGS__)

  absl::Status CopyToDevice(Stream stream, void* to, const void* from, size_t bytes) override {
    MLA_UNLESS_FAULT(CopyToDevice, stream, to, from, bytes);
  }
  absl::Status CopyToHost(Stream stream, void* to, const void* from, size_t bytes) override {
    MLA_UNLESS_FAULT(CopyToHost, stream, to, from, bytes);
  }
  absl::Status CopyPinned(Stream stream, Direction direction,
                          std::span<const PinnedCopy> copies) override {
    MLA_UNLESS_FAULT(CopyPinned, stream, direction, copies);
  }
  absl::Status Fill(Stream stream, void* to, uint8_t value, size_t bytes) override {
    MLA_UNLESS_FAULT(Fill, stream, to, value, bytes);
  }
  absl::Status Synchronize(Stream stream) override { MLA_UNLESS_FAULT(Synchronize, stream); }
  absl::Status UpdateTable(Stream stream, const UpdateTableArgs& args) override {
    MLA_UNLESS_FAULT(UpdateTable, stream, args);
  }
  absl::Status CopyPages(Stream stream, const CopyPagesArgs& args) override {
    MLA_UNLESS_FAULT(CopyPages, stream, args);
  }
  absl::Status WriteRows(Stream stream, const TransferArgs& args) override {
    MLA_UNLESS_FAULT(WriteRows, stream, args);
  }
  absl::Status ReadRows(Stream stream, const TransferArgs& args) override {
    MLA_UNLESS_FAULT(ReadRows, stream, args);
  }
  absl::Status LocateRows(Stream stream, const LocateRowsArgs& args) override {
    MLA_UNLESS_FAULT(LocateRows, stream, args);
  }
  absl::Status Attend(Stream stream, const AttendArgs& args) override {
    MLA_UNLESS_FAULT(Attend, stream, args);
  }
  absl::Status AttendForeign(Stream stream, const AttendArgs& args, ForeignCache rows) override {
    MLA_UNLESS_FAULT(AttendForeign, stream, args, rows);
  }
  absl::Status ChooseRows(Stream stream, const ChooseRowsArgs& args) override {
    MLA_UNLESS_FAULT(ChooseRows, stream, args);
  }
  absl::Status RunPortable(Stream stream, PortableKernel kernel, int32_t blocks,
                           const void* args) override {
    MLA_UNLESS_FAULT(RunPortable, stream, kernel, blocks, args);
  }

 private:
  class FaultyEvent final : public Event {
   public:
    FaultyEvent(std::unique_ptr<Event> real, const DeviceFaults& faults)
        : real_(std::move(real)), faults_(faults) {}

    absl::Status Record(Stream stream) override { MLA_UNLESS_FAULT(Record, stream); }
    absl::Status Precede(Stream stream) override { MLA_UNLESS_FAULT(Precede, stream); }
    absl::StatusOr<bool> Done() override {
      if (faults_.held()) return false;
      MLA_UNLESS_FAULT(Done);
    }
    absl::Status Wait() override {
      while (faults_.held()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      MLA_UNLESS_FAULT(Wait);
    }
    absl::StatusOr<double> SecondsSince(const Event& earlier) override {
      MLA_UNLESS_FAULT(SecondsSince, *static_cast<const FaultyEvent&>(earlier).real_);
    }

   private:
    const std::unique_ptr<Event> real_;
    const DeviceFaults& faults_;
  };
#undef MLA_UNLESS_FAULT

  const std::unique_ptr<Device> real_;
  const DeviceFaults faults_;
};

}  // namespace mla
