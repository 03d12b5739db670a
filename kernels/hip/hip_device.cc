#include "kernels/hip/hip_device.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/host_limits.h"
#include "kernels/base/status_macros.h"

// Calls a function of `api_`, and turns its result into a status that names it.
#define MLA_HIP(function, ...) ToStatus(api_, api_.function(__VA_ARGS__), #function)

namespace mla::hip {
namespace {

absl::Status ToStatus(const HipApi& api, hipError_t error, const char* what) {
  if (error == hipSuccess) return absl::OkStatus();
  return {error == hipErrorOutOfMemory ? absl::StatusCode::kResourceExhausted
                                       : absl::StatusCode::kInternal,
          absl::StrCat(what, ": ", api.hipGetErrorString(error), " (HIP error ", error, ")")};
}

hipStream_t Native(Stream stream) { return static_cast<hipStream_t>(stream.native); }

class HipEvent final : public Event {
 public:
  HipEvent(const HipApi& api, hipEvent_t event) : api_(api), event_(event) {}
  ~HipEvent() override { MLA_HIP(hipEventDestroy, event_).IgnoreError(); }

  absl::Status Record(Stream stream) override {
    return MLA_HIP(hipEventRecord, event_, Native(stream));
  }

  absl::StatusOr<bool> Done() override {
    const hipError_t error = api_.hipEventQuery(event_);
    if (error == hipErrorNotReady) return false;
    MLA_RETURN_IF_ERROR(ToStatus(api_, error, "hipEventQuery"));
    return true;
  }

  absl::Status Wait() override { return MLA_HIP(hipEventSynchronize, event_); }

  absl::Status Precede(Stream stream) override {
    return MLA_HIP(hipStreamWaitEvent, Native(stream), event_, 0);
  }

  absl::StatusOr<double> SecondsSince(const Event& earlier) override {
    float milliseconds = 0;
    MLA_RETURN_IF_ERROR(MLA_HIP(hipEventElapsedTime, &milliseconds,
                                static_cast<const HipEvent&>(earlier).event_, event_));
    return milliseconds * 1e-3;
  }

 private:
  const HipApi& api_;
  hipEvent_t event_;
};

}  // namespace

HipDevice::HipDevice(HipApi api, const std::string& backend)
    : info_{.backend = backend,
            .capabilities = {.asynchronous = !api.simulated,
                             .simulated = api.simulated,
                             .needs_self_test = true,
                             .guesses_costs = !api.simulated,
                             .aborts_to_dump_core = true}},
      api_(std::move(api)) {
  // hipHostRegister leaves pages movable, and the driver stops the process's queues for each move.
  if (!api_.simulated && NumaBalancingIsOn("/")) {
    info_.host_warning =
        "NUMA balancing is on, and each page that it moves stops the GPU for milliseconds: "
        "set the sysctl kernel.numa_balancing to 0";
  }
}

KernelModel HipDevice::Model(const RowLayout& layout, Precision precision,
                             int32_t max_queries) const {
  const KernelModel guess = GuessedModel(layout, precision, max_queries);
  for (const MeasuredKernel& kernel : measured_) {
    if (kernel.precision == precision && kernel.model.group_queries == guess.group_queries &&
        kernel.layout.SameRows(layout) && kernel.kernels == info_.kernels) {
      return kernel.model;
    }
  }
  return guess;
}

void HipDevice::SetModel(const RowLayout& layout, Precision precision, const KernelModel& model) {
  measured_.insert(measured_.begin(), {info_.kernels, layout, precision, model});
}

absl::Status HipDevice::Identify(const char* expected, const char* cards) {
  int count = 0;
  if (const absl::Status status = MLA_HIP(hipGetDeviceCount, &count); !status.ok() || count == 0) {
    return absl::UnavailableError(absl::StrCat(
        "the HIP runtime finds no AMD GPU; it needs ROCm 7 and access to /dev/kfd and /dev/dri",
        status.ok() ? "" : ". ", status.message()));
  }
  int current = 0;
  MLA_RETURN_IF_ERROR(MLA_HIP(hipGetDevice, &current));
  GpuIdentity identity;
  MLA_RETURN_IF_ERROR(MLA_HIP(get_identity, &identity, current));
  const std::string architecture = identity.architecture.substr(0, identity.architecture.find(':'));
  if (architecture != expected) {
    return absl::UnavailableError(absl::StrCat("the GPU (", identity.name, ") is a ", architecture,
                                               ", but the kernels are for ", expected, " (", cards,
                                               ")"));
  }
  info_.device_name = identity.name.empty() ? architecture : identity.name;
  return MLA_HIP(hipDeviceGetAttribute, &compute_units_, hipDeviceAttributeMultiprocessorCount,
                 current);
}

absl::Status HipDevice::Start(const char* architecture, const char* cards,
                              std::span<const uint8_t> code_object) {
  MLA_RETURN_IF_ERROR(Identify(architecture, cards));
  for (hipStream_t* stream : {&stream_, &in_stream_, &out_stream_}) {
    MLA_RETURN_IF_ERROR(MLA_HIP(hipStreamCreateWithFlags, stream, hipStreamNonBlocking));
  }
  return MLA_HIP(hipModuleLoadData, &module_, code_object.data());
}

absl::Status HipDevice::AddKernel(const char* name, int threads) {
  LoadedKernel& kernel = kernels_.emplace_back(LoadedKernel{name, threads});
  return MLA_HIP(hipModuleGetFunction, &kernel.function, module_, name);
}

HipDevice::~HipDevice() {
  for (hipStream_t stream : {stream_, in_stream_, out_stream_}) {
    if (stream == nullptr) continue;
    MLA_HIP(hipStreamSynchronize, stream).IgnoreError();
    MLA_HIP(hipStreamDestroy, stream).IgnoreError();
  }
  if (module_ != nullptr) MLA_HIP(hipModuleUnload, module_).IgnoreError();
}

absl::StatusOr<size_t> HipDevice::FreeBytes() const {
  size_t free = 0;
  size_t total = 0;
  MLA_RETURN_IF_ERROR(MLA_HIP(hipMemGetInfo, &free, &total));
  return free;
}

absl::StatusOr<Buffer> HipDevice::Allocate(Memory memory, size_t bytes) {
  const bool pinned = memory == Memory::kPinned;
  void* address = nullptr;
  const absl::Status status = pinned ? MLA_HIP(hipHostMalloc, &address, bytes, hipHostMallocDefault)
                                     : MLA_HIP(hipMalloc, &address, bytes);
  if (!status.ok()) {
    static_cast<void>(api_.hipGetLastError());  // Clears it for a caller that shares the runtime.
    return absl::Status(status.code(),
                        absl::StrCat("allocating ", bytes, " bytes: ", status.message()));
  }
  // Both calls wait for the work that may still use the memory.
  return Buffer(static_cast<uint8_t*>(address), [this, pinned](uint8_t* freed) {
    (pinned ? MLA_HIP(hipHostFree, freed) : MLA_HIP(hipFree, freed)).IgnoreError();
  });
}

absl::StatusOr<std::unique_ptr<Event>> HipDevice::CreateEvent() {
  hipEvent_t event = nullptr;
  MLA_RETURN_IF_ERROR(MLA_HIP(hipEventCreate, &event));
  return std::make_unique<HipEvent>(api_, event);
}

absl::Status HipDevice::CopyToDevice(Stream stream, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return MLA_HIP(hipMemcpyAsync, to, from, bytes, hipMemcpyHostToDevice, Native(stream));
}

absl::Status HipDevice::CopyToHost(Stream stream, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return MLA_HIP(hipMemcpyAsync, to, from, bytes, hipMemcpyDeviceToHost, Native(stream));
}

absl::Status HipDevice::Fill(Stream stream, void* to, uint8_t value, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return MLA_HIP(hipMemsetAsync, to, value, bytes, Native(stream));
}

absl::Status HipDevice::Synchronize(Stream stream) {
  return MLA_HIP(hipStreamSynchronize, Native(stream));
}

absl::StatusOr<Buffer> HipDevice::Pin(std::span<uint8_t> memory) {
  MLA_RETURN_IF_ERROR(
      MLA_HIP(hipHostRegister, memory.data(), memory.size(), hipHostRegisterDefault));
  return Buffer(memory.data(),
                [this](uint8_t* pinned) { MLA_HIP(hipHostUnregister, pinned).IgnoreError(); });
}

absl::Status HipDevice::LaunchKernel(Stream stream, int index, int64_t workgroups,
                                     const void* args) {
  const LoadedKernel& kernel = kernels_[index];
  if (workgroups > UINT32_MAX / kernel.threads) {
    return absl::InvalidArgumentError(absl::StrCat(
        kernel.name, " needs ", workgroups, " workgroups, above ", UINT32_MAX / kernel.threads));
  }
  void* parameters[] = {const_cast<void*>(args)};
  return ToStatus(api_,
                  api_.hipModuleLaunchKernel(kernel.function, workgroups, 1, 1, kernel.threads, 1,
                                             1, 0, Native(stream), parameters, nullptr),
                  kernel.name);
}

absl::StatusOr<bool> HipDevice::Capturing(Stream stream) {
  hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
  MLA_RETURN_IF_ERROR(MLA_HIP(hipStreamIsCapturing, Native(stream), &status));
  return status != hipStreamCaptureStatusNone;
}

absl::StatusOr<Device::Work> HipDevice::Capture(Stream stream, Work work) {
  MLA_RETURN_IF_ERROR(
      MLA_HIP(hipStreamBeginCapture, Native(stream), hipStreamCaptureModeThreadLocal));
  absl::Status status = work();
  hipGraph_t graph = nullptr;
  status.Update(MLA_HIP(hipStreamEndCapture, Native(stream), &graph));
  hipGraphExec_t instance = nullptr;
  if (status.ok()) status = MLA_HIP(hipGraphInstantiate, &instance, graph, nullptr, nullptr, 0);
  if (graph != nullptr) MLA_HIP(hipGraphDestroy, graph).IgnoreError();
  MLA_RETURN_IF_ERROR(status);
  const std::shared_ptr<std::remove_pointer_t<hipGraphExec_t>> owner(
      instance,
      [this](hipGraphExec_t unused) { MLA_HIP(hipGraphExecDestroy, unused).IgnoreError(); });
  return Work(
      [this, owner, stream] { return MLA_HIP(hipGraphLaunch, owner.get(), Native(stream)); });
}

}  // namespace mla::hip
