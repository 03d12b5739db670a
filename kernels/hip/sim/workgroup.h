// What the waves of a workgroup share, and the instructions that a wave executes as a whole.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/hip/gfx950/catalog.h"
#include "kernels/hip/sim/lane.h"
#include "kernels/hip/sim/lds.h"
#include "kernels/hip/sim/options.h"

namespace mla::gfx950::model {

std::string NameOf(Site site);  // "file:line"

class Workgroup {
 public:
  // `options` must outlive the workgroup.
  explicit Workgroup(const Options& options) : options_(options) {}

  // Runs each wave up to the next barrier, and so on until the kernel's end. `run_wave(index)`
  // returns the instruction at which that wave stopped.
  absl::Status Run(const KernelInfo& info,
                   const std::function<absl::StatusOr<Instruction>(int)>& run_wave);

  // Executes the instruction in the lanes of wave `index`. Returns whether the wave must now stop
  // for the others.
  absl::StatusOr<bool> Execute(Wave wave, int index);

 private:
  bool IsRemoved(const Instruction& instruction) const;
  absl::Status Dispatch(Wave wave, int index);

  const Options& options_;
  Lds lds_;
};

}  // namespace mla::gfx950::model
