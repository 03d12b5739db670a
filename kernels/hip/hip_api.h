// The part of the HIP runtime that the backend uses, as a table that either the real library or
// the model fills. The types are those of HIP's own header.
#pragma once

#include <hip/hip_runtime_api.h>

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

// Each has the same name and signature from HIP 5.2 to ROCm 7.
#define MLA_HIP_FUNCTIONS(X)  \
  X(hipGetErrorString)        \
  X(hipGetLastError)          \
  X(hipGetDeviceCount)        \
  X(hipGetDevice)             \
  X(hipSetDevice)             \
  X(hipDeviceGetAttribute)    \
  X(hipMemGetInfo)            \
  X(hipMalloc)                \
  X(hipFree)                  \
  X(hipHostMalloc)            \
  X(hipHostFree)              \
  X(hipHostRegister)          \
  X(hipHostUnregister)        \
  X(hipMemcpyAsync)           \
  X(hipMemsetAsync)           \
  X(hipStreamCreateWithFlags) \
  X(hipStreamDestroy)         \
  X(hipStreamSynchronize)     \
  X(hipStreamWaitEvent)       \
  X(hipEventCreate)           \
  X(hipEventDestroy)          \
  X(hipEventRecord)           \
  X(hipEventQuery)            \
  X(hipEventSynchronize)      \
  X(hipEventElapsedTime)      \
  X(hipStreamBeginCapture)    \
  X(hipStreamEndCapture)      \
  X(hipStreamIsCapturing)     \
  X(hipGraphInstantiate)      \
  X(hipGraphLaunch)           \
  X(hipGraphDestroy)          \
  X(hipGraphExecDestroy)      \
  X(hipModuleLoadData)        \
  X(hipModuleUnload)          \
  X(hipModuleGetFunction)     \
  X(hipModuleLaunchKernel)

namespace mla::hip {

struct GpuIdentity {
  std::string name;
  std::string architecture;  // With its features, as in "gfx950:sramecc+:xnack-".
};

struct HipApi {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define MLA_MEMBER(name) std::function<decltype(::name)> name;
  MLA_HIP_FUNCTIONS(MLA_MEMBER)
#undef MLA_MEMBER

  // Stands for hipGetDeviceProperties, whose name and struct differ between versions.
  std::function<hipError_t(GpuIdentity* identity, int device)> get_identity;
  bool simulated = false;
};

// Where to look for the runtime. One that the process has loaded already, such as the copy in
// PyTorch's wheel, comes first: a second would not know the caller's streams and memory.
std::vector<std::string> HipLibraries();

// Binds the first of `libraries` that loads, and leaves it loaded. UNAVAILABLE if none does, or if
// that one lacks a function.
absl::StatusOr<HipApi> LoadHip(const std::vector<std::string>& libraries = HipLibraries());

// The same functions, but each first makes GPU `index` the calling thread's current one.
HipApi OnGpu(HipApi api, int index);

}  // namespace mla::hip
