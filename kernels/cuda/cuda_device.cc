#include "kernels/cuda/cuda_device.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/sm90/cost_model.h"
#include "kernels/cuda/sm90/launch.h"

namespace mla::sm90 {
namespace {

constexpr char kKernels[] = "sm90";

absl::Status Check(cudaError_t error, const char* what,
                   absl::StatusCode code = absl::StatusCode::kInternal) {
  if (error == cudaSuccess) return absl::OkStatus();
  if (error == cudaErrorMemoryAllocation) code = absl::StatusCode::kResourceExhausted;
  return {code, absl::StrCat("CUDA failed to ", what, ": ", cudaGetErrorString(error))};
}

cudaStream_t Native(Stream stream) { return static_cast<cudaStream_t>(stream.native); }

// Owns a handle of the runtime.
template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(cudaEvent_t event) : event_(event, cudaEventDestroy) {}

  absl::Status Record(Stream stream) override {
    return Check(cudaEventRecord(event_.get(), Native(stream)), "record an event");
  }

  absl::StatusOr<bool> Done() override {
    const cudaError_t error = cudaEventQuery(event_.get());
    if (error == cudaErrorNotReady) return false;
    MLA_RETURN_IF_ERROR(Check(error, "run a step"));
    return true;
  }

  absl::Status Wait() override { return Check(cudaEventSynchronize(event_.get()), "run a step"); }

  absl::Status Precede(Stream stream) override {
    return Check(cudaStreamWaitEvent(Native(stream), event_.get()), "order two streams");
  }

  absl::StatusOr<double> SecondsSince(const Event& earlier) override {
    float milliseconds = 0;
    MLA_RETURN_IF_ERROR(
        Check(cudaEventElapsedTime(
                  &milliseconds, static_cast<const CudaEvent&>(earlier).event_.get(), event_.get()),
              "time an event"));
    return milliseconds * 1e-3;
  }

 private:
  Owned<cudaEvent_t> event_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(const cudaDeviceProp& properties, float bytes_per_ns, cudaStream_t stream)
      : info_{"cuda", properties.name, kKernels},
        multiprocessors_(properties.multiProcessorCount),
        bytes_per_ns_(bytes_per_ns),
        stream_(stream, cudaStreamDestroy) {}

  absl::Status CreateCopyStreams() {
    for (Owned<cudaStream_t>* owner : {&in_stream_, &out_stream_}) {
      cudaStream_t stream = nullptr;
      MLA_RETURN_IF_ERROR(
          Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream"));
      owner->reset(stream);
    }
    return absl::OkStatus();
  }

  const DeviceInfo& info() const override { return info_; }
  Stream stream() const override { return {stream_.get()}; }

  KernelModel Model(KvFormat format, Precision precision, int32_t max_queries) const override {
    return CostModel(format, precision, max_queries, multiprocessors_, bytes_per_ns_);
  }

  absl::StatusOr<size_t> FreeBytes() const override {
    size_t free = 0;
    size_t total = 0;
    MLA_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "measure the free memory"));
    return free;
  }

  absl::StatusOr<Buffer> Allocate(Memory memory, size_t bytes) override {
    const bool pinned = memory == Memory::kPinned;
    void* pointer = nullptr;
    MLA_RETURN_IF_ERROR(
        Check(pinned ? cudaMallocHost(&pointer, bytes) : cudaMalloc(&pointer, bytes),
              absl::StrCat("allocate ", bytes, " bytes").c_str()));
    return Buffer(static_cast<uint8_t*>(pointer), pinned ? cudaFreeHost : cudaFree);
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    cudaEvent_t event = nullptr;
    MLA_RETURN_IF_ERROR(Check(cudaEventCreate(&event), "create an event"));
    return std::make_unique<CudaEvent>(event);
  }

  absl::Status CopyToDevice(Stream stream, void* to, const void* from, size_t bytes) override {
    return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, Native(stream)),
                 "copy to the device");
  }

  absl::Status CopyToHost(Stream stream, void* to, const void* from, size_t bytes) override {
    return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, Native(stream)),
                 "copy to the host");
  }

  absl::Status Fill(Stream stream, void* to, uint8_t value, size_t bytes) override {
    return Check(cudaMemsetAsync(to, value, bytes, Native(stream)), "fill memory");
  }

  absl::Status Synchronize(Stream stream) override {
    return Check(cudaStreamSynchronize(Native(stream)), "run a stream");
  }

  // The copy kernel uses host addresses, so they must be the device's too.
  absl::StatusOr<Buffer> Pin(std::span<uint8_t> memory) override {
    MLA_RETURN_IF_ERROR(Check(
        cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterMapped), "pin memory"));
    Buffer pinned(memory.data(), cudaHostUnregister);
    void* address = nullptr;
    MLA_RETURN_IF_ERROR(Check(cudaHostGetDevicePointer(&address, memory.data(), 0), "map memory"));
    if (address == memory.data()) return pinned;
    return absl::UnimplementedError("this GPU sees pinned memory at addresses of its own");
  }

  // The copy kernel starts sooner than a copy engine, and takes many ranges at once. But it cannot
  // run while attention fills the SMs, so a few long copies beside kernels go to the engines.
  absl::Status CopyPinned(Stream stream, Direction direction,
                          std::span<const PinnedCopy> copies) override {
    constexpr size_t kEngineBytes = 256 << 10;
    constexpr size_t kShortEngineCopies = 4;
    if (copies.empty()) return absl::OkStatus();
    const size_t short_copies =
        std::ranges::count_if(copies, [](const auto& copy) { return copy.bytes < kEngineBytes; });
    if (Native(stream) != stream_.get() && short_copies < copies.size() &&
        short_copies <= kShortEngineCopies) {
      return Device::CopyPinned(stream, direction, copies);
    }
    return Check(LaunchPinnedCopies(Native(stream), copies.data(), copies.size()), "launch a copy");
  }

  size_t min_pinned_copy_bytes() const override { return 2 << 10; }
  std::optional<CopyStreams> copy_streams() const override {
    return CopyStreams{{in_stream_.get()}, {out_stream_.get()}};
  }

  absl::Status UpdateTable(Stream stream, const UpdateTableArgs& args) override {
    return Check(LaunchUpdateTable(Native(stream), args), "launch the table update");
  }

  absl::Status CopyPages(Stream stream, const CopyPagesArgs& args) override {
    return Check(LaunchCopyPages(Native(stream), args), "launch the page copy");
  }

  absl::Status WriteRows(Stream stream, const TransferArgs& args) override {
    return Check(LaunchWriteRows(Native(stream), args), "launch the row writer");
  }

  absl::Status ReadRows(Stream stream, const TransferArgs& args) override {
    return Check(LaunchReadRows(Native(stream), args), "launch the row reader");
  }

  absl::Status LocateRows(Stream stream, const LocateRowsArgs& args) override {
    return Check(LaunchLocateRows(Native(stream), args), "launch the row look-up");
  }

  absl::Status Attend(Stream stream, const AttendArgs& args) override {
    MLA_RETURN_IF_ERROR(
        Check(LaunchAttention(Native(stream), args, multiprocessors_), "launch attention"));
    if (args.merge_count == 0) return absl::OkStatus();
    return Check(LaunchReduce(Native(stream), args, multiprocessors_), "launch the reduce");
  }

  absl::Status StreamRead(Stream stream, const void* from, size_t bytes) override {
    return Check(LaunchStreamRead(Native(stream), from, bytes), "launch the stream read");
  }

  absl::StatusOr<bool> Capturing(Stream stream) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    MLA_RETURN_IF_ERROR(Check(cudaStreamIsCapturing(Native(stream), &status), "query a stream"));
    return status != cudaStreamCaptureStatusNone;
  }

  absl::StatusOr<Work> Capture(Stream stream, Work work) override {
    MLA_RETURN_IF_ERROR(Check(
        cudaStreamBeginCapture(Native(stream), cudaStreamCaptureModeThreadLocal), "begin a graph"));
    const absl::Status queued = work();
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(Native(stream), &graph);
    const Owned<cudaGraph_t> owned_graph(graph, cudaGraphDestroy);
    MLA_RETURN_IF_ERROR(queued);
    MLA_RETURN_IF_ERROR(Check(ended, "end a graph"));
    cudaGraphExec_t executable = nullptr;
    MLA_RETURN_IF_ERROR(Check(cudaGraphInstantiate(&executable, graph, 0), "instantiate a graph"));
    const std::shared_ptr<CUgraphExec_st> shared(executable, cudaGraphExecDestroy);
    return [shared, stream] {
      return Check(cudaGraphLaunch(shared.get(), Native(stream)), "launch a graph");
    };
  }

 private:
  const DeviceInfo info_;
  const int multiprocessors_;
  const float bytes_per_ns_;
  const Owned<cudaStream_t> stream_;
  Owned<cudaStream_t> in_stream_{nullptr, cudaStreamDestroy};
  Owned<cudaStream_t> out_stream_{nullptr, cudaStreamDestroy};
};

absl::StatusOr<float> SustainedBytesPerNs(int device) {
  int kilohertz = 0;
  int bits = 0;
  MLA_RETURN_IF_ERROR(Check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device),
                            "read the memory clock"));
  MLA_RETURN_IF_ERROR(Check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device),
                            "read the memory's width"));
  constexpr float kSustainedShare = 0.94f;  // Of the peak, measured on an H100 80GB HBM3.
  return kSustainedShare * 2e-6f * static_cast<float>(kilohertz) * static_cast<float>(bits) / 8;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options) {
  constexpr absl::StatusCode kUnavailable = absl::StatusCode::kUnavailable;
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return absl::UnavailableError("no NVIDIA driver is installed");
  }
  int device = 0;
  cudaDeviceProp properties{};
  MLA_RETURN_IF_ERROR(Check(cudaGetDevice(&device), "find a GPU", kUnavailable));
  MLA_RETURN_IF_ERROR(
      Check(cudaGetDeviceProperties(&properties, device), "find a GPU", kUnavailable));
  if (properties.major != 9 || properties.minor != 0) {
    return absl::UnavailableError(absl::StrCat(properties.name, " is sm", properties.major,
                                               properties.minor, ", expected sm90 (H100 or H200)"));
  }
  if (!options.kernels.empty() && options.kernels != kKernels) {
    return absl::InvalidArgumentError(absl::StrCat(
        "kernels is \"", absl::CHexEscape(options.kernels), "\", expected ", kKernels));
  }
  MLA_RETURN_IF_ERROR(Check(PrepareAttention(), "load the kernels", kUnavailable));
  MLA_ASSIGN_OR_RETURN(const float bytes_per_ns, SustainedBytesPerNs(device));
  cudaStream_t stream = nullptr;
  MLA_RETURN_IF_ERROR(
      Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream"));
  auto opened = std::make_unique<CudaDevice>(properties, bytes_per_ns, stream);
  MLA_RETURN_IF_ERROR(opened->CreateCopyStreams());
  return opened;
}

}  // namespace mla::sm90
