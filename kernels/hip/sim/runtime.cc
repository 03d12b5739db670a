#include "kernels/hip/sim/runtime.h"

#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/hip/sim/machine.h"
#include "kernels/hip/sim/memory.h"
#include "kernels/hip/sim/registrations.h"
#include "kernels/hip/sim/streams.h"

namespace mla::gfx950::model {
namespace {

using hip::GpuIdentity;
using hip::HipApi;
using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<void()>>;

struct Recording {
  WorkQueue::Point point;
  // Shared with the work that sets it, which may outlive the event.
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

WorkQueue::Point EndOf(hipStream_t stream) {
  return stream != nullptr ? reinterpret_cast<WorkQueue*>(stream)->End() : WorkQueue::Point{};
}

struct Card {
  explicit Card(const Options& options) : options(options), machine(memory, options) {}

  hipError_t State() const { return fault.empty() ? hipSuccess : hipErrorLaunchFailure; }

  // Work on the null stream runs at once, for callers of the library that have no way to wait.
  hipError_t Queue(hipStream_t stream, std::function<void()> work) {
    if (!fault.empty()) return State();
    if (capture.has_value()) {
      capture->push_back(std::move(work));
    } else if (stream == nullptr) {
      work();
    } else {
      reinterpret_cast<WorkQueue*>(stream)->Add([this, work = std::move(work)] {
        if (fault.empty()) work();
      });
    }
    return hipSuccess;
  }

  hipError_t Reach(WorkQueue::Point point) const {
    point.Reach();
    return State();
  }

  hipError_t Free(GlobalMemory& from, void* address) {
    streams.FinishAll();
    return from.Free(address) ? hipSuccess : hipErrorInvalidValue;
  }

  Options options;
  GlobalMemory memory;
  GlobalMemory pinned;
  Registrations registered;
  Machine machine;
  Streams streams;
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
  api.simulated = true;
  api.hipSetDevice = [](int device) { return device == 0 ? hipSuccess : hipErrorInvalidDevice; };
  api.hipGetDevice = [](int* device) {
    *device = 0;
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
  api.hipMemGetInfo = [card](size_t* free, size_t* total) {
    *free = card->memory.free_bytes();
    *total = card->memory.total_bytes();
    return hipSuccess;
  };
  api.hipMalloc = [=](void** address, size_t bytes) {
    return allocate(card->memory, address, bytes);
  };
  api.hipHostMalloc = [=](void** address, size_t bytes, unsigned /*flags*/) {
    return allocate(card->pinned, address, bytes);
  };
  api.hipFree = [card](void* address) { return card->Free(card->memory, address); };
  api.hipHostFree = [card](void* address) { return card->Free(card->pinned, address); };
  // These two leave the rest of the card alone, as they come from other threads.
  api.hipHostRegister = [card](void* address, size_t bytes, unsigned /*flags*/) {
    return card->registered.Add(address, bytes) ? hipSuccess : hipErrorInvalidValue;
  };
  api.hipHostUnregister = [card](void* address) {
    return card->registered.Remove(address) ? hipSuccess : hipErrorHostMemoryNotRegistered;
  };
  // Like HIP's, it takes any host memory, but must end in the pinned range in which it starts.
  api.hipMemcpyAsync = [card](void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                              hipStream_t stream) {
    const void* device = kind == hipMemcpyHostToDevice ? to : from;
    const void* host = kind == hipMemcpyHostToDevice ? from : to;
    if (!card->memory.Holds(device, bytes) || card->registered.Overruns(host, bytes) ||
        card->pinned.Holds(host, 1) != card->pinned.Holds(host, bytes)) {
      return hipErrorInvalidValue;
    }
    return card->Queue(stream, [=] { std::memcpy(to, from, bytes); });
  };
  api.hipMemsetAsync = [card](void* to, int value, size_t bytes, hipStream_t stream) {
    if (!card->memory.Holds(to, bytes)) return hipErrorInvalidValue;
    return card->Queue(stream, [=] { std::memset(to, value, bytes); });
  };
}

void AddStreamCalls(HipApi& api, const CardPointer& card) {
  api.hipStreamCreateWithFlags = [card](hipStream_t* stream, unsigned /*flags*/) {
    *stream = HandleOf<hipStream_t>(card->streams.Create());
    return hipSuccess;
  };
  api.hipStreamDestroy = [](hipStream_t) { return hipSuccess; };
  api.hipStreamSynchronize = [card](hipStream_t stream) {
    return card->capture.has_value() ? hipErrorStreamCaptureUnsupported
                                     : card->Reach(EndOf(stream));
  };
  api.hipStreamWaitEvent = [card](hipStream_t stream, hipEvent_t event, unsigned /*flags*/) {
    return card->Queue(stream, [point = ObjectOf<Recording>(event).point] { point.Reach(); });
  };
  api.hipEventCreate = [](hipEvent_t* event) {
    *event = HandleOf<hipEvent_t>(new Recording);
    return hipSuccess;
  };
  api.hipEventDestroy = Destroy<Recording, hipEvent_t>;
  api.hipEventRecord = [card](hipEvent_t event, hipStream_t stream) {
    Recording& recording = ObjectOf<Recording>(event) = {};
    const hipError_t error = card->Queue(stream, [time = recording.time] { *time = Clock::now(); });
    recording.point = EndOf(stream);
    return error;
  };
  api.hipEventQuery = api.hipEventSynchronize = [card](hipEvent_t event) {
    return card->Reach(ObjectOf<Recording>(event).point);
  };
  api.hipEventElapsedTime = [](float* milliseconds, hipEvent_t start, hipEvent_t stop) {
    const Clock::time_point from = *ObjectOf<Recording>(start).time;
    const Clock::time_point to = *ObjectOf<Recording>(stop).time;
    if (from == Clock::time_point() || to == Clock::time_point()) return hipErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(to - from).count();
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
  api.hipGraphLaunch = [card](hipGraphExec_t instance, hipStream_t stream) {
    if (!card->fault.empty()) return card->State();
    for (const std::function<void()>& work : ObjectOf<Graph>(instance)) {
      if (card->Queue(stream, work) != hipSuccess) break;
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
                                     unsigned block_z, unsigned dynamic_lds, hipStream_t stream,
                                     void** parameters, void** extra) {
    const KernelInfo& info = ObjectOf<KernelInfo>(function);
    if (grid_x == 0 || uint64_t{grid_x} * block_x > UINT32_MAX || grid_y * grid_z != 1 ||
        std::cmp_not_equal(block_x, info.threads) || block_y * block_z != 1 || dynamic_lds != 0 ||
        parameters == nullptr || extra != nullptr) {
      return hipErrorInvalidValue;
    }
    const auto* first = static_cast<const uint8_t*>(parameters[0]);
    // A graph lives in the card, so the work must not own the card.
    return card->Queue(stream, [&self = *card, &info, grid_x,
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
