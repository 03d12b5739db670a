// Runs kernels on the model, one workgroup after another, with a fiber for each lane.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "kernels/hip/gfx950/catalog.h"
#include "kernels/hip/sim/memory.h"
#include "kernels/hip/sim/options.h"

namespace mla::gfx950::model {

// A kernel's body, as each lane runs it.
using KernelBody = void (*)(const void* args);

// The kernels of the code object, compiled for the host from the same source.
KernelBody BodyOf(Kernel kernel);

class Machine {
 public:
  // `memory` must outlive the machine.
  Machine(const GlobalMemory& memory, Options options);
  ~Machine();

  // INTERNAL, naming the place, at the first access that is out of range or misaligned, collective
  // that not all lanes reach, barrier that not all waves reach, or race in LDS.
  absl::Status Launch(const KernelInfo& info, KernelBody body, int workgroups, const void* args);

  class Scheduler;

 private:
  std::unique_ptr<Scheduler> scheduler_;
};

}  // namespace mla::gfx950::model
