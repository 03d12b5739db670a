#include "kernels/gfx950/model/runtime.h"

#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/gfx950/model/machine.h"
#include "kernels/gfx950/model/memory.h"

namespace mla::gfx950::model {
namespace {

using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<void()>>;

struct Card {
  explicit Card(const Options& options) : options(options), machine(memory, options) {}

  hipError_t State() const { return fault.empty() ? hipSuccess : hipErrorLaunchFailure; }

  hipError_t Queue(std::function<void()> work) {
    if (!fault.empty()) return State();
    if (capture.has_value()) {
      capture->push_back(std::move(work));
    } else {
      work();
    }
    return hipSuccess;
  }

  Options options;
  GlobalMemory memory;
  GlobalMemory pinned;
  Machine machine;
  std::string fault;  // The first, which every later call reports.
  std::optional<Graph> capture;
};

using CardPointer = std::shared_ptr<Card>;

template <typename Handle, typename T>
Handle HandleOf(T* object) {
  return reinterpret_cast<Handle>(object);
}

template <typename T, typename Handle>
T& ObjectOf(Handle handle) {
  return *reinterpret_cast<T*>(handle);
}

template <typename T, typename Handle>
hipError_t Destroy(Handle handle) {
  delete reinterpret_cast<T*>(handle);
  return hipSuccess;
}

void AddDeviceCalls(HipApi& api, const CardPointer& card) {
  api.hipGetErrorString = [card](hipError_t error) {
    if (error == hipErrorLaunchFailure) return card->fault.c_str();
    return error == hipErrorOutOfMemory ? "out of memory" : "refused by the model";
  };
  api.hipGetLastError = [] { return hipSuccess; };
  api.hipGetDeviceCount = [](int* count) {
    *count = 1;
    return hipSuccess;
  };
  api.hipDeviceGetAttribute = [card](int* value, hipDeviceAttribute_t attribute, int /*device*/) {
    *value = card->options.compute_units;
    return attribute == hipDeviceAttributeMultiprocessorCount ? hipSuccess : hipErrorInvalidValue;
  };
  api.get_identity = [card](GpuIdentity* identity, int /*device*/) {
    *identity = {"Model of an AMD Instinct MI355X", card->options.architecture};
    return hipSuccess;
  };
}

void AddMemoryCalls(HipApi& api, const CardPointer& card) {
  const auto allocate = [](GlobalMemory& memory, void** address, size_t bytes) {
    *address = memory.Allocate(bytes);
    return *address != nullptr ? hipSuccess : hipErrorOutOfMemory;
  };
  api.hipMalloc = [=](void** address, size_t bytes) {
    return allocate(card->memory, address, bytes);
  };
  api.hipHostMalloc = [=](void** address, size_t bytes, unsigned /*flags*/) {
    return allocate(card->pinned, address, bytes);
  };
  api.hipFree = [card](void* address) {
    return card->memory.Free(address) ? hipSuccess : hipErrorInvalidValue;
  };
  api.hipHostFree = [card](void* address) {
    return card->pinned.Free(address) ? hipSuccess : hipErrorInvalidValue;
  };
  // Copies take any host memory. These leave the card alone, as they come from other threads.
  api.hipHostRegister = [](void* /*address*/, size_t bytes, unsigned /*flags*/) {
    return bytes > 0 ? hipSuccess : hipErrorInvalidValue;
  };
  api.hipHostUnregister = [](void* /*address*/) { return hipSuccess; };
  api.hipMemcpyAsync = [card](void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                              hipStream_t) {
    if (!card->memory.Holds(kind == hipMemcpyHostToDevice ? to : from, bytes)) {
      return hipErrorInvalidValue;
    }
    return card->Queue([=] { std::memcpy(to, from, bytes); });
  };
  api.hipMemsetAsync = [card](void* to, int value, size_t bytes, hipStream_t) {
    if (!card->memory.Holds(to, bytes)) return hipErrorInvalidValue;
    return card->Queue([=] { std::memset(to, value, bytes); });
  };
}

void AddStreamCalls(HipApi& api, const CardPointer& card) {
  api.hipStreamCreateWithFlags = [card](hipStream_t* stream, unsigned /*flags*/) {
    *stream = HandleOf<hipStream_t>(card.get());
    return hipSuccess;
  };
  api.hipStreamDestroy = [](hipStream_t) { return hipSuccess; };
  api.hipStreamSynchronize = [card](hipStream_t) {
    return card->capture.has_value() ? hipErrorStreamCaptureUnsupported : card->State();
  };
  // Work runs as it is queued, so every event has passed.
  api.hipStreamWaitEvent = [](hipStream_t, hipEvent_t, unsigned /*flags*/) { return hipSuccess; };
  api.hipEventCreate = [](hipEvent_t* event) {
    *event = HandleOf<hipEvent_t>(new Clock::time_point);
    return hipSuccess;
  };
  api.hipEventDestroy = Destroy<Clock::time_point, hipEvent_t>;
  api.hipEventRecord = [card](hipEvent_t event, hipStream_t) {
    return card->Queue([event] { ObjectOf<Clock::time_point>(event) = Clock::now(); });
  };
  api.hipEventQuery = api.hipEventSynchronize = [card](hipEvent_t) { return card->State(); };
  api.hipEventElapsedTime = [](float* milliseconds, hipEvent_t start, hipEvent_t stop) {
    *milliseconds = std::chrono::duration<float, std::milli>(ObjectOf<Clock::time_point>(stop) -
                                                             ObjectOf<Clock::time_point>(start))
                        .count();
    return hipSuccess;
  };
}

void AddGraphCalls(HipApi& api, const CardPointer& card) {
  api.hipStreamBeginCapture = [card](hipStream_t, hipStreamCaptureMode) {
    if (card->capture.has_value()) return hipErrorIllegalState;
    card->capture.emplace();
    return hipSuccess;
  };
  api.hipStreamIsCapturing = [card](hipStream_t, hipStreamCaptureStatus* status) {
    *status = card->capture.has_value() ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    return hipSuccess;
  };
  api.hipStreamEndCapture = [card](hipStream_t, hipGraph_t* graph) {
    if (!card->capture.has_value()) return hipErrorIllegalState;
    *graph = HandleOf<hipGraph_t>(new Graph(*std::exchange(card->capture, std::nullopt)));
    return hipSuccess;
  };
  api.hipGraphInstantiate = [](hipGraphExec_t* instance, hipGraph_t graph, hipGraphNode_t*, char*,
                               size_t) {
    *instance = HandleOf<hipGraphExec_t>(new Graph(ObjectOf<Graph>(graph)));
    return hipSuccess;
  };
  api.hipGraphLaunch = [card](hipGraphExec_t instance, hipStream_t) {
    if (!card->fault.empty()) return card->State();
    for (const std::function<void()>& work : ObjectOf<Graph>(instance)) {
      if (card->Queue(work) != hipSuccess) break;
    }
    return hipSuccess;
  };
  api.hipGraphDestroy = Destroy<Graph, hipGraph_t>;
  api.hipGraphExecDestroy = Destroy<Graph, hipGraphExec_t>;
}

void AddModuleCalls(HipApi& api, const CardPointer& card) {
  api.hipModuleLoadData = [card](hipModule_t* module, const void* image) {
    if (std::memcmp(image, "\177ELF", 4) != 0) return hipErrorInvalidImage;
    *module = HandleOf<hipModule_t>(card.get());
    return hipSuccess;
  };
  api.hipModuleUnload = [](hipModule_t) { return hipSuccess; };
  api.hipModuleGetFunction = [](hipFunction_t* function, hipModule_t, const char* name) {
    for (const KernelInfo& info : kKernels) {
      if (std::strcmp(info.name, name) != 0) continue;
      *function = HandleOf<hipFunction_t>(const_cast<KernelInfo*>(&info));
      return hipSuccess;
    }
    return hipErrorNotFound;
  };
  api.hipModuleLaunchKernel = [card](hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                     unsigned grid_z, unsigned block_x, unsigned block_y,
                                     unsigned block_z, unsigned dynamic_lds, hipStream_t,
                                     void** parameters, void** extra) {
    const KernelInfo& info = ObjectOf<KernelInfo>(function);
    if (grid_x == 0 || uint64_t{grid_x} * block_x > UINT32_MAX || grid_y * grid_z != 1 ||
        std::cmp_not_equal(block_x, info.threads) || block_y * block_z != 1 || dynamic_lds != 0 ||
        parameters == nullptr || extra != nullptr) {
      return hipErrorInvalidValue;
    }
    const auto* first = static_cast<const uint8_t*>(parameters[0]);
    // A graph lives in the card, so the work must not own the card.
    return card->Queue([&self = *card, &info, grid_x,
                        args = std::vector<uint8_t>(first, first + info.argument_bytes)] {
      const KernelBody body = BodyOf(static_cast<Kernel>(&info - kKernels));
      self.fault = std::string(self.machine.Launch(info, body, grid_x, args.data()).message());
    });
  };
}

}  // namespace

HipApi SimulateHip(const Options& options) {
  const auto card = std::make_shared<Card>(options);
  HipApi api;
  AddDeviceCalls(api, card);
  AddMemoryCalls(api, card);
  AddStreamCalls(api, card);
  AddGraphCalls(api, card);
  AddModuleCalls(api, card);
  return api;
}

}  // namespace mla::gfx950::model
