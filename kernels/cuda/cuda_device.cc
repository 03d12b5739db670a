#include "kernels/cuda/cuda_device.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/owned.h"
#include "kernels/cuda/sm90/bundler.h"
#include "kernels/cuda/sm90/cost_model.h"
#include "kernels/cuda/sm90/index/launch.h"
#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/portable.h"

namespace mla::sm90 {
namespace {

constexpr char kKernels[] = "sm90";
constexpr size_t kEngineBytes = 256 << 10;  // The least that is worth a copy engine.

absl::Status Check(cudaError_t error, const char* what,
                   absl::StatusCode code = absl::StatusCode::kInternal) {
  if (error == cudaSuccess) return absl::OkStatus();
  if (error == cudaErrorMemoryAllocation) code = absl::StatusCode::kResourceExhausted;
  return {code, absl::StrCat("CUDA failed to ", what, ": ", cudaGetErrorString(error))};
}

// The runtime keeps a current GPU for each thread. A device that was opened by its index makes that
// GPU current before each call, so that any thread can use it.
cudaError_t Select(std::optional<int> index) { return index ? cudaSetDevice(*index) : cudaSuccess; }

// As Check, in a class that has an `index_`.
#define MLA_CUDA(call, what) \
  Check(Select(index_) == cudaSuccess ? (call) : cudaGetLastError(), what)

cudaStream_t Native(Stream stream) { return static_cast<cudaStream_t>(stream.native); }

class CudaEvent final : public Event {
 public:
  CudaEvent(std::optional<int> index, cudaEvent_t event)
      : index_(index), event_(event, cudaEventDestroy) {}

  absl::Status Record(Stream stream) override {
    return MLA_CUDA(cudaEventRecord(event_.get(), Native(stream)), "record an event");
  }

  absl::StatusOr<bool> Done() override {
    MLA_RETURN_IF_ERROR(Check(Select(index_), "select the GPU"));
    const cudaError_t error = cudaEventQuery(event_.get());
    if (error == cudaErrorNotReady) return false;
    MLA_RETURN_IF_ERROR(Check(error, "run a step"));
    return true;
  }

  absl::Status Wait() override {
    return MLA_CUDA(cudaEventSynchronize(event_.get()), "run a step");
  }

  absl::Status Precede(Stream stream) override {
    return MLA_CUDA(cudaStreamWaitEvent(Native(stream), event_.get()), "order two streams");
  }

  absl::StatusOr<double> SecondsSince(const Event& earlier) override {
    float milliseconds = 0;
    MLA_RETURN_IF_ERROR(MLA_CUDA(
        cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).event_.get(),
                             event_.get()),
        "time an event"));
    return milliseconds * 1e-3;
  }

 private:
  const std::optional<int> index_;
  Owned<cudaEvent_t> event_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(std::optional<int> index, const cudaDeviceProp& properties, float bytes_per_ns,
             cudaStream_t stream)
      : index_(index),
        info_{.backend = "cuda",
              .device_name = properties.name,
              .kernels = kKernels,
              .capabilities = {.asynchronous = true, .needs_self_test = true}},
        multiprocessors_(properties.multiProcessorCount),
        max_pitch_(properties.memPitch),
        bytes_per_ns_(bytes_per_ns),
        stream_(stream, cudaStreamDestroy) {}

  absl::Status CreateMoreStreams() {
    for (Owned<cudaStream_t>* owner : {&in_stream_, &out_stream_, &even_stream_, &odd_stream_}) {
      cudaStream_t stream = nullptr;
      MLA_RETURN_IF_ERROR(
          MLA_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream"));
      owner->reset(stream);
    }
    return absl::OkStatus();
  }

  const DeviceInfo& info() const override { return info_; }
  Stream stream() const override { return {stream_.get()}; }

  KernelModel Model(const RowLayout& layout, Precision precision,
                    int32_t max_queries) const override {
    return CostModel(layout, precision, max_queries, multiprocessors_, bytes_per_ns_);
  }

  absl::StatusOr<size_t> FreeBytes() const override {
    size_t free = 0;
    size_t total = 0;
    MLA_RETURN_IF_ERROR(MLA_CUDA(cudaMemGetInfo(&free, &total), "measure the free memory"));
    return free;
  }

  absl::StatusOr<Buffer> Allocate(Memory memory, size_t bytes) override {
    const bool pinned = memory == Memory::kPinned;
    void* pointer = nullptr;
    MLA_RETURN_IF_ERROR(
        MLA_CUDA(pinned ? cudaMallocHost(&pointer, bytes) : cudaMalloc(&pointer, bytes),
                 absl::StrCat("allocate ", bytes, " bytes").c_str()));
    return Own(pointer, pinned ? cudaFreeHost : cudaFree);
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return MakeEvent(cudaEventDefault);
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateUntimedEvent() override {
    return MakeEvent(cudaEventDisableTiming);
  }

  absl::Status CopyToDevice(Stream stream, void* to, const void* from, size_t bytes) override {
    return MLA_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, Native(stream)),
                    "copy to the device");
  }

  absl::Status CopyToHost(Stream stream, void* to, const void* from, size_t bytes) override {
    return MLA_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, Native(stream)),
                    "copy to the host");
  }

  absl::Status Fill(Stream stream, void* to, uint8_t value, size_t bytes) override {
    return MLA_CUDA(cudaMemsetAsync(to, value, bytes, Native(stream)), "fill memory");
  }

  absl::Status Synchronize(Stream stream) override {
    return MLA_CUDA(cudaStreamSynchronize(Native(stream)), "run a stream");
  }

  // The copy kernel uses host addresses, so they must be the device's too.
  absl::StatusOr<Buffer> Pin(std::span<uint8_t> memory) override {
    MLA_RETURN_IF_ERROR(MLA_CUDA(
        cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterMapped), "pin memory"));
    Buffer pinned = Own(memory.data(), cudaHostUnregister);
    void* address = nullptr;
    MLA_RETURN_IF_ERROR(
        MLA_CUDA(cudaHostGetDevicePointer(&address, memory.data(), 0), "map memory"));
    if (address == memory.data()) return pinned;
    return absl::UnimplementedError("this GPU sees pinned memory at addresses of its own");
  }

  // The copy kernel starts sooner than a copy engine, and takes many ranges at once. But it cannot
  // run while attention fills the SMs, so a few long copies beside kernels go to the engines.
  absl::Status CopyPinned(Stream stream, Direction direction,
                          std::span<const PinnedCopy> copies) override {
    constexpr size_t kShortEngineCopies = 4;
    if (copies.empty()) return absl::OkStatus();
    const size_t short_copies =
        std::ranges::count_if(copies, [](const auto& copy) { return copy.bytes < kEngineBytes; });
    const bool apart = Native(stream) == in_stream_.get() || Native(stream) == out_stream_.get();
    if (apart && short_copies < copies.size() && short_copies <= kShortEngineCopies) {
      return Device::CopyPinned(stream, direction, copies);
    }
    return MLA_CUDA(LaunchPinnedCopies(Native(stream), copies.data(), copies.size()),
                    "launch a copy");
  }

  // The engines again, unless the calls would take the host longer than the copies take the bus.
  absl::Status CopyStrided(Stream stream, Direction direction,
                           std::span<const StridedCopy> copies) override {
    size_t bytes = 0;
    size_t stride = 0;
    for (const StridedCopy& copy : copies) {
      bytes += copy.count * copy.first.bytes;
      stride = std::max({stride, copy.to_stride, copy.from_stride});
    }
    if (bytes < copies.size() * kEngineBytes || stride > max_pitch_) {
      return Device::CopyStrided(stream, direction, copies);
    }
    for (const auto& [first, count, to_stride, from_stride] : copies) {
      MLA_RETURN_IF_ERROR(
          MLA_CUDA(cudaMemcpy2DAsync(first.to, to_stride, first.from, from_stride, first.bytes,
                                     count, cudaMemcpyDefault, Native(stream)),
                   "copy a page"));
    }
    return absl::OkStatus();
  }

  size_t min_pinned_copy_bytes() const override { return 2 << 10; }
  std::optional<CopyStreams> copy_streams() const override {
    return CopyStreams{{in_stream_.get()}, {out_stream_.get()}};
  }
  std::optional<AttentionStreams> attention_streams() const override {
    return AttentionStreams{Stream{even_stream_.get()}, Stream{odd_stream_.get()}};
  }

  absl::Status UpdateTable(Stream stream, const UpdateTableArgs& args) override {
    return MLA_CUDA(LaunchUpdateTable(Native(stream), args), "launch the table update");
  }

  absl::Status CopyPages(Stream stream, const CopyPagesArgs& args) override {
    return MLA_CUDA(LaunchCopyPages(Native(stream), args), "launch the page copy");
  }

  absl::Status WriteRows(Stream stream, const TransferArgs& args) override {
    return MLA_CUDA(LaunchWriteRows(Native(stream), args), "launch the row writer");
  }

  absl::Status ReadRows(Stream stream, const TransferArgs& args) override {
    return MLA_CUDA(LaunchReadRows(Native(stream), args), "launch the row reader");
  }

  absl::Status LocateRows(Stream stream, const LocateRowsArgs& args) override {
    return MLA_CUDA(LaunchLocateRows(Native(stream), args), "launch the row look-up");
  }

  absl::Status Attend(Stream stream, const AttendArgs& args) override {
    if (args.plan.group_queries == kWideQueries) {
      return AttendWide(stream, args, WideArithmetic(args.cache.layout, args.precision));
    }
    MLA_RETURN_IF_ERROR(MLA_CUDA(narrow::LaunchAttention(Native(stream), args, multiprocessors_),
                                 "launch attention"));
    return Reduce(stream, args, /*after_wide=*/false);
  }

  absl::Status AttendForeign(Stream stream, const AttendArgs& args, ForeignCache rows) override {
    switch (rows) {
      case ForeignCache::kNone:
        return Attend(stream, args);
      case ForeignCache::kF16:
        return AttendWide(stream, args, Arithmetic::kF16);
    }
    __builtin_unreachable();
  }

  absl::Status ChooseRows(Stream stream, const ChooseRowsArgs& args) override {
    return MLA_CUDA(indexer::LaunchChooseRows(Native(stream), args, multiprocessors_),
                    "launch the indexer");
  }

  absl::Status RunPortable(Stream stream, PortableKernel kernel, int32_t blocks,
                           const void* args) override {
    return MLA_CUDA(LaunchPortable(Native(stream), kernel, blocks, args), "launch a kernel");
  }

  absl::Status StreamRead(Stream stream, const void* from, size_t bytes) override {
    return MLA_CUDA(LaunchStreamRead(Native(stream), from, bytes), "launch the stream read");
  }

  absl::StatusOr<bool> Capturing(Stream stream) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    MLA_RETURN_IF_ERROR(MLA_CUDA(cudaStreamIsCapturing(Native(stream), &status), "query a stream"));
    return status != cudaStreamCaptureStatusNone;
  }

  absl::Status Bundle(Stream stream, absl::FunctionRef<absl::Status()> work) override {
    MLA_ASSIGN_OR_RETURN(const bool capturing, Capturing(stream));
    if (capturing) return work();
    absl::Status status;
    const cudaError_t error = bundler_.Queue([&] { status = work(); });
    return status.ok() ? Check(error, "launch a graph") : status;
  }

  absl::StatusOr<Work> Capture(Stream stream, Work work) override {
    MLA_RETURN_IF_ERROR(MLA_CUDA(
        cudaStreamBeginCapture(Native(stream), cudaStreamCaptureModeThreadLocal), "begin a graph"));
    const absl::Status queued = work();
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(Native(stream), &graph);
    const Owned<cudaGraph_t> owned_graph(graph, cudaGraphDestroy);
    MLA_RETURN_IF_ERROR(queued);
    MLA_RETURN_IF_ERROR(Check(ended, "end a graph"));
    cudaGraphExec_t executable = nullptr;
    MLA_RETURN_IF_ERROR(
        MLA_CUDA(cudaGraphInstantiate(&executable, graph, 0), "instantiate a graph"));
    const std::shared_ptr<CUgraphExec_st> shared(executable, cudaGraphExecDestroy);
    return [this, shared, stream] {
      return MLA_CUDA(cudaGraphLaunch(shared.get(), Native(stream)), "launch a graph");
    };
  }

 private:
  absl::StatusOr<std::unique_ptr<Event>> MakeEvent(unsigned flags) {
    cudaEvent_t event = nullptr;
    MLA_RETURN_IF_ERROR(MLA_CUDA(cudaEventCreateWithFlags(&event, flags), "create an event"));
    return std::make_unique<CudaEvent>(index_, event);
  }

  absl::Status AttendWide(Stream stream, const AttendArgs& args, Arithmetic arithmetic) {
    MLA_RETURN_IF_ERROR(
        MLA_CUDA(wide::LaunchAttention(Native(stream), args, arithmetic), "launch attention"));
    return Reduce(stream, args, /*after_wide=*/true);
  }

  absl::Status Reduce(Stream stream, const AttendArgs& args, bool after_wide) {
    if (args.plan.merge_count == 0) return absl::OkStatus();
    return MLA_CUDA(LaunchReduce(Native(stream), args, after_wide, multiprocessors_),
                    "launch the reduce");
  }

  // Owns `memory` until `release` is called on it.
  Buffer Own(void* memory, cudaError_t (*release)(void*)) const {
    return Buffer(static_cast<uint8_t*>(memory), [index = index_, release](uint8_t* owned) {
      if (Select(index) == cudaSuccess) release(owned);
    });
  }

  const std::optional<int> index_;
  const DeviceInfo info_;
  const int multiprocessors_;
  const size_t max_pitch_;
  const float bytes_per_ns_;
  const Owned<cudaStream_t> stream_;
  Bundler bundler_;
  Owned<cudaStream_t> in_stream_{nullptr, cudaStreamDestroy};
  Owned<cudaStream_t> out_stream_{nullptr, cudaStreamDestroy};
  Owned<cudaStream_t> even_stream_{nullptr, cudaStreamDestroy};
  Owned<cudaStream_t> odd_stream_{nullptr, cudaStreamDestroy};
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
  int count = 0;
  MLA_RETURN_IF_ERROR(Check(cudaGetDeviceCount(&count), "find a GPU", kUnavailable));
  MLA_RETURN_IF_ERROR(CheckDeviceIndex(options, count));
  MLA_RETURN_IF_ERROR(Check(Select(options.index), "select the GPU", kUnavailable));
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
  MLA_RETURN_IF_ERROR(Check(narrow::PrepareAttention(), "load the kernels", kUnavailable));
  MLA_RETURN_IF_ERROR(Check(wide::PrepareAttention(), "load the kernels", kUnavailable));
  MLA_ASSIGN_OR_RETURN(const float bytes_per_ns, SustainedBytesPerNs(device));
  cudaStream_t stream = nullptr;
  constexpr int kAboveTheOthers = -1;
  MLA_RETURN_IF_ERROR(
      Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, kAboveTheOthers),
            "create a stream"));
  auto opened = std::make_unique<CudaDevice>(options.index, properties, bytes_per_ns, stream);
  MLA_RETURN_IF_ERROR(opened->CreateMoreStreams());
  return opened;
}

}  // namespace mla::sm90
