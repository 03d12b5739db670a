// The seam between the engine and the hardware: one whole step at a time. The backend owns the
// pools, the page table and all staging memory; the engine owns what pages and entries mean.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "server/executor/backend_options.h"
#include "server/executor/step.h"

namespace mla {

// Steps run as if in the order of their submission, each after the last has finished with the
// cache. So a page or a table entry may be given a new use in the step after the last one that
// names it. The backend trusts its steps: validation is the caller's job. One thread at a time.
// After an error the cache is lost, and every later call returns that same error.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;
  // As Device::Model, for the rows of pool 0.
  virtual KernelModel Model(Precision precision, int32_t queries) const = 0;

  // As Device::Pin, and like it open to any thread. The result must outlive the steps that use it.
  // No two pinned ranges may touch: tensors that do are moved by one copy, and a GPU's runtime
  // refuses a copy that leaves the range in which it starts.
  virtual absl::StatusOr<Buffer> Pin(std::span<uint8_t> /*memory*/) {
    return absl::UnimplementedError("this backend cannot pin memory");
  }

  // The memory of BackendOptions::docks. Any thread may use one that no unfinished step names.
  virtual std::span<uint8_t> docks() { return {}; }

  // A hint that the next step's first queries are these, in pinned bf16, so that their copy can run
  // while the step is being made. That step must then be submitted, even if it is empty.
  virtual void Prefetch(std::span<const uint8_t> /*queries*/) {}

  // Has read `step` and its unpinned inputs when it returns; all other tensors must stay valid
  // until Poll reports the step. Blocks while staging is full, and for the whole step on a host
  // device.
  virtual absl::Status Submit(const Step& step) = 0;

  // A step may be reported while its pages still move to or from the host tier. They go on in calls
  // of this, which does not block. Submit blocks for those that its step needs, and for the docks'.
  virtual absl::StatusOr<PageBacklog> MovePages() { return PageBacklog{}; }

  // If the oldest unreported step has finished, completes its outputs and returns its times.
  // Does not block. Unpinned outputs are written only inside this call and Submit.
  virtual absl::StatusOr<std::optional<StepTimes>> Poll() = 0;
};

// Allocates all that the backend will ever use.
absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(std::unique_ptr<Device> device,
                                                       const BackendOptions& options);

}  // namespace mla
