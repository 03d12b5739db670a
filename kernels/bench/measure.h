// Checks a benchmark case's answer, then times it. docs/performance.md describes the method.
#pragma once

#include <optional>

#include "kernels/bench/workload.h"

namespace mla::bench {

struct MeasureOptions {
  WorkloadOptions workload;
  int32_t check_stride = 1;
  bool stream_read = false;
  bool copies = false;
  // A case too slow for the full method within this time gets fewer steps and replays.
  double max_seconds = 5;
  // Steps run for this long before the timed ones. A GPU meets its power limit within a second.
  double load_seconds = 0;
};

struct Measurement {
  double step_us;
  std::optional<double> stream_read_us;
  std::optional<double> copies_us;
  double plan_us;
  double error;  // Over the tensor.
  int32_t workers;
  int32_t splits;
  bool shortened;  // By max_seconds.
};

// A wrong answer is an error.
absl::StatusOr<Measurement> Measure(Device& device, const RowBank& bank, const Shape& shape,
                                    const MeasureOptions& options);

}  // namespace mla::bench
