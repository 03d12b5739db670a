// Queues several kernels as one graph, which takes the host less time than their launches.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "absl/functional/function_ref.h"

namespace mla::sm90 {

struct HeldLaunch;

// One thread at a time may use it.
class Bundler {
 public:
  Bundler();
  ~Bundler();

  // Queues the kernels that `work` gives to LaunchKernel, once it has returned. They must be for
  // one stream, which is not being captured.
  cudaError_t Queue(absl::FunctionRef<void()> work);

 private:
  struct Graph;

  std::vector<HeldLaunch> held_;
  std::vector<Graph> graphs_;  // From the oldest.
};

}  // namespace mla::sm90
