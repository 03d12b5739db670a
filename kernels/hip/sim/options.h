// How the model can be made wrong on purpose, and what it can count.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "kernels/hip/gfx950/catalog.h"
#include "kernels/hip/sim/memory.h"

namespace mla::gfx950::model {

// For showing that the tests and the self-test notice.
struct Defects {
  std::string removed_site;      // The wait or barrier at this "file:line" does nothing.
  bool loose_waits = false;      // A wait that leaves loads in flight leaves one more.
  bool fp8_k_order = false;      // A 16x16x128 fp8 operand is taken as 32 consecutive k.
  bool transposed_read = false;  // Transposing reads do not transpose.
  bool shuffle = false;          // A shuffle returns the lane's own value.
};

// Sums over all waves of all launches.
struct Counters {
  int64_t bytes_read = 0;  // Of global memory. Lanes of one load into LDS may share bytes.
  int64_t lds_cycles = 0;  // Of all that uses the LDS, conflicts included.
  int64_t lds_conflict_cycles = 0;
  std::set<std::string> waits;  // The "file:line" of each that ran.
  std::set<std::string> read_waits;
  std::set<std::string> barriers;
};

struct Options {
  Defects defects;
  Counters* counters = nullptr;  // Counting is slower. Must outlive the device.
  std::string architecture = "gfx950:sramecc+:xnack-";
  int compute_units = 256;
  // If set, this runs each workgroup in place of the kernel's source.
  std::function<absl::Status(const GlobalMemory&, const KernelInfo&, int index, const void* args)>
      run_workgroup;
};

}  // namespace mla::gfx950::model
