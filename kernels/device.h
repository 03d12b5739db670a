// What each kind of hardware provides: memory, an ordered stream, and the kernels. Vendor headers
// stop behind this interface.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/args.h"
#include "kernels/index_args.h"
#include "kernels/plan/plan.h"
#include "kernels/rows/foreign_rows.h"
#include "kernels/rows/names.h"
#include "kernels/rows/shapes.h"

namespace mla {

// What callers may rely on. They look here, and never at a backend's name.
struct Capabilities {
  bool asynchronous = false;     // Queued work runs by itself, and takes none of the host's cores.
  bool host_memory = false;      // Memory::kDevice comes out of the process's own memory.
  bool simulated = false;        // Far slower than any hardware.
  bool needs_self_test = false;  // Its answers depend on a driver and on the card.
  bool guesses_costs = false;    // The times of its models are guesses until SetModel.
  // While the process may dump core, its runtime answers a fault by aborting, and not by an error.
  bool aborts_to_dump_core = false;
};

struct DeviceInfo {
  std::string backend;      // "hip", "gfx950-sim", "cuda" or "cpu".
  std::string device_name;  // As the hardware calls itself.
  std::string kernels;      // Which of the backend's kernel sets runs, such as "avx2".
  // Why those are not the fastest kernels, if these failed the self-test. Otherwise empty.
  std::string fallback_reason;
  Capabilities capabilities;
  // A setting of the host that will slow the device, and how to change it. Otherwise empty.
  std::string host_warning;
};

// INVALID_ARGUMENT that names `field`, if there are no rows of `shape` in `format`.
inline absl::Status CheckHasShape(const char* field, RowShape shape, KvFormat format) {
  if (HasShape(format, shape)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      field, " is ", shape.key_width, ", but ", NameOf(format), " rows are ", kRowValues, " wide"));
}

enum class Memory {
  kDevice,  // What kernels read and write. The host reaches it only through copies.
  kPinned,  // Host memory that copies move without blocking.
};

// Owns an allocation, aligned to 256 bytes and uninitialised. Must not outlive its device.
using Buffer = std::unique_ptr<uint8_t, std::function<void(uint8_t*)>>;

// A cudaStream_t or hipStream_t. Devices that run on the host ignore it.
struct Stream {
  void* native = nullptr;
};

// Streams whose copies run beside the kernels of the device's own.
struct CopyStreams {
  Stream in;
  Stream out;
};

// Streams for attention. One's kernels wait beside the other's, and start as soon as there is room.
// Those of the device's own stream go before both.
using AttentionStreams = std::array<Stream, 2>;

enum class Direction { kToDevice, kToHost };

// `count` copies like `first`, each a stride past the last.
struct StridedCopy {
  PinnedCopy first;
  int32_t count;
  size_t to_stride;
  size_t from_stride;
};

// One of the small kernels that every backend builds from the same source.
enum class PortableKernel : int32_t;

// A point in a stream. Must not outlive its device, nor be waited for or asked about once the
// stream that it was recorded on is destroyed: HIP would read freed memory.
class Event {
 public:
  virtual ~Event() = default;

  virtual absl::Status Record(Stream stream) = 0;
  // Whether all that was queued before Record has finished. Reports a fault in that work.
  virtual absl::StatusOr<bool> Done() = 0;
  virtual absl::Status Wait() = 0;
  // What is queued on `stream` from now on starts only once this event is done.
  virtual absl::Status Precede(Stream /*stream*/) { return Wait(); }
  // Both events are done, and belong to the same device.
  virtual absl::StatusOr<double> SecondsSince(const Event& earlier) = 0;
};

// Calls that take a stream queue their work in order, and may finish it before they return.
// One thread at a time. Counts in the argument structs are at least 1. After any error other than
// a refused allocation, the device's memory can no longer be trusted.
class Device {
 public:
  using Work = std::function<absl::Status()>;

  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual Stream stream() const = 0;  // The device's own.

  // The kernel that Attend uses when the largest item has `max_queries` queries. Neither
  // `workers * group_queries` nor `group_queries` falls as `max_queries` grows.
  virtual KernelModel Model(const RowLayout& layout, Precision precision,
                            int32_t max_queries) const = 0;
  // Gives one of those kernels other times. Only a device that has `guesses_costs` takes them.
  virtual void SetModel(const RowLayout& /*layout*/, Precision /*precision*/,
                        const KernelModel& /*model*/) {}

  // Switches for good to slow kernels that use no special instruction; plans made before are void.
  // False if the device has none, or runs them already.
  virtual bool FallBack(const std::string& /*reason*/) { return false; }

  virtual absl::StatusOr<size_t> FreeBytes() const = 0;  // Of Memory::kDevice.
  // RESOURCE_EXHAUSTED if it does not fit.
  virtual absl::StatusOr<Buffer> Allocate(Memory memory, size_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> CreateEvent() = 0;
  // One that a stream waits for sooner, but that is no use to SecondsSince.
  virtual absl::StatusOr<std::unique_ptr<Event>> CreateUntimedEvent() { return CreateEvent(); }

  // Host memory that is not pinned must be left alone until the stream has passed the copy.
  virtual absl::Status CopyToDevice(Stream stream, void* to, const void* from, size_t bytes) = 0;
  virtual absl::Status CopyToHost(Stream stream, void* to, const void* from, size_t bytes) = 0;
  virtual absl::Status Fill(Stream stream, void* to, uint8_t value, size_t bytes) = 0;
  virtual absl::Status Synchronize(Stream stream) = 0;

  // Makes mapped host memory like Memory::kPinned for as long as the result lives. Slow both ways.
  // Any thread may call this or destroy its result, and an error leaves the device sound.
  virtual absl::StatusOr<Buffer> Pin(std::span<uint8_t> /*memory*/) {
    return absl::UnimplementedError("the " + info().backend + " backend cannot pin memory");
  }
  // Queues copies that may run in any order.
  virtual absl::Status CopyPinned(Stream stream, Direction direction,
                                  std::span<const PinnedCopy> copies) {
    for (const PinnedCopy& copy : copies) {
      absl::Status status = direction == Direction::kToDevice
                                ? CopyToDevice(stream, copy.to, copy.from, copy.bytes)
                                : CopyToHost(stream, copy.to, copy.from, copy.bytes);
      if (!status.ok()) return status;
    }
    return absl::OkStatus();
  }
  virtual absl::Status CopyStrided(Stream stream, Direction direction,
                                   std::span<const StridedCopy> copies) {
    std::vector<PinnedCopy> each;
    for (const auto& [first, count, to_stride, from_stride] : copies) {
      for (int32_t i = 0; i < count; ++i) {
        each.push_back({first.to + i * to_stride, first.from + i * from_stride, first.bytes});
      }
    }
    return CopyPinned(stream, direction, each);
  }
  // Below this, the host copies a range into another sooner than CopyPinned takes one more. The
  // default is a guess, for a runtime that needs a call for each.
  virtual size_t min_pinned_copy_bytes() const { return 64 << 10; }
  virtual std::optional<CopyStreams> copy_streams() const { return std::nullopt; }
  virtual std::optional<AttentionStreams> attention_streams() const { return std::nullopt; }

  virtual absl::Status UpdateTable(Stream stream, const UpdateTableArgs& args) = 0;
  virtual absl::Status CopyPages(Stream stream, const CopyPagesArgs& args) = 0;
  virtual absl::Status WriteRows(Stream stream, const TransferArgs& args) = 0;
  virtual absl::Status ReadRows(Stream stream, const TransferArgs& args) = 0;
  virtual absl::Status LocateRows(Stream stream, const LocateRowsArgs& args) = 0;
  // The attention kernel, then the reduce if there are merges.
  virtual absl::Status Attend(Stream stream, const AttendArgs& args) = 0;
  // The same, where the cache's layout says bf16 and it holds `rows`.
  virtual absl::Status AttendForeign(Stream stream, const AttendArgs& args, ForeignCache rows) = 0;
  // The indexer: scores each token's index keys, and lists the best.
  virtual absl::Status ChooseRows(Stream stream, const ChooseRowsArgs& args) = 0;
  // Runs `blocks` thread blocks of `kernel`. `args` points to its argument struct.
  virtual absl::Status RunPortable(Stream stream, PortableKernel kernel, int32_t blocks,
                                   const void* args) = 0;

  // Reads 16-byte aligned device memory and does nothing with it, for benchmarks.
  virtual absl::Status StreamRead(Stream /*stream*/, const void* /*from*/, size_t /*bytes*/) {
    return absl::UnimplementedError("the " + info().backend + " backend has no read-only kernel");
  }

  // Returns work that queues again what `work` queues on `stream`: as a graph, on a device that has
  // them. The result must not outlive the device.
  virtual absl::StatusOr<Work> Capture(Stream /*stream*/, Work work) { return work; }
  // Queues what `work` queues on `stream`, in less of the host's time. It may call only Attend,
  // AttendForeign and RunPortable. One thread at a time may call this.
  virtual absl::Status Bundle(Stream /*stream*/, absl::FunctionRef<absl::Status()> work) {
    return work();
  }
  // Whether work queued on `stream` now goes into a graph, whoever began that.
  virtual absl::StatusOr<bool> Capturing(Stream /*stream*/) { return false; }
};

}  // namespace mla
