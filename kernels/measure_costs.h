// Measures the planner's costs on a device, by timing its attention kernels under a few plans.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace mla {

// Holds a cache of its own, and uses the device's stream, which must be idle.
class CostMeter {
 public:
  // Four times the MI355X's last cache, so that every row comes from memory.
  static constexpr int64_t kCacheBytes = int64_t{1} << 30;

  // RESOURCE_EXHAUSTED if the cache does not fit. `layout` must have no gaps.
  static absl::StatusOr<CostMeter> Create(Device& device, const RowLayout& layout,
                                          int64_t cache_bytes = kCacheBytes);

  // The device's model with measured times. All else stays, and with it the bounds on scratch and a
  // batch-invariant plan's bits. Where arithmetic is the limit even with every worker busy,
  // `memory_tile_ns` is that pace, since memory's own cannot show.
  //
  // UNAVAILABLE if the timings are too unsteady to trust, as when the device has other work.
  // FAILED_PRECONDITION if it has too few workers, or too many for the cache.
  absl::StatusOr<KernelModel> Measure(Precision precision, int32_t max_queries);

 private:
  CostMeter(Device& device, const RowLayout& layout, int64_t slots)
      : device_(device), layout_(layout), slots_(slots) {}

  Device& device_;
  RowLayout layout_;
  int64_t slots_;
  Buffer rows_;
  Buffer scales_;
  Buffer page_table_;
};

// If the device only guesses its costs, measures each of its kernels for `layout` and gives it the
// results. Call it after the self-test. INTERNAL means that the device failed. After any other
// error it still serves, by its guesses for the kernels that could not be measured.
absl::Status AdoptMeasuredCosts(Device& device, const RowLayout& layout,
                                int64_t cache_bytes = CostMeter::kCacheBytes);

}  // namespace mla
