// One benchmark case in a device's memory, with what is needed to check its answer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/bench/shape.h"
#include "kernels/device_memory.h"
#include "kernels/rows/host_rows.h"

namespace mla::bench {

// N(0,1) rows in a cache's format. Caches are filled with random picks from it, which is far
// quicker than drawing gigabytes and makes no difference to a kernel.
struct RowBank {
  static constexpr int32_t kRows = 4096;

  explicit RowBank(const RowLayout& layout);

  RowLayout layout;
  EncodedRows stored;
  std::vector<double> values;  // Of the rows as stored.
};

struct WorkloadOptions {
  Precision precision = Precision::kDefault;
  OutputType output_type = OutputType::kBf16;
  int32_t page_tokens = 64;
  PlanMode mode = PlanMode::kFastest;
  int64_t rotate_bytes = int64_t{512} << 20;  // The least that the copies of the cache add up to.
  std::optional<KernelModel> model;           // To plan with, in place of the device's.
};

// Holds several copies of the cache, as the layers of a pool, each on the same shuffled pages.
class Workload {
 public:
  // The first copy is filled.
  static absl::StatusOr<std::unique_ptr<Workload>> Create(Device& device, const RowBank& bank,
                                                          const Shape& shape,
                                                          const WorkloadOptions& options);

  int32_t copies() const { return copies_; }
  int64_t cache_bytes() const { return shape_.rows() * bank_.layout.row_bytes(); }
  size_t query_bytes() const { return queries() * bank_.layout.query_bytes(); }
  size_t output_bytes() const { return queries() * bank_.layout.output_bytes(args_.output_type); }
  const std::vector<Plan>& launches() const { return launches_; }  // Of one step.

  absl::Status FillCopy(int32_t copy);
  // Queues one step.
  absl::Status Attend(int32_t copy);
  // Queues a kernel that only reads as many bytes.
  absl::Status StreamRead(int32_t copy);
  // Plans again, on the host alone.
  void Replan();
  // Makes the output NaN, so that Check fails unless a later step writes it.
  absl::Status PoisonOutput();
  // Compares the last step's answer with the reference, for every `stride`th item and the last.
  // Returns their error as one tensor, or INTERNAL if they are wrong.
  absl::StatusOr<double> Check(int32_t stride);

 private:
  Workload(Device& device, const RowBank& bank, Shape shape)
      : device_(device), bank_(bank), shape_(std::move(shape)) {}

  absl::Status PlaceCache(const WorkloadOptions& options);
  absl::Status PlaceStep(const WorkloadOptions& options);
  size_t queries() const { return static_cast<size_t>(shape_.batch()) * shape_.item_queries(); }
  CacheView Copy(int32_t copy) const;

  Device& device_;
  const RowBank& bank_;
  const Shape shape_;
  int32_t copies_ = 0;
  int64_t copy_slots_ = 0;
  KernelModel model_{};
  PlanMode mode_{};
  std::vector<RowMap> maps_;
  std::vector<PlanItem> items_;
  std::vector<Plan> launches_;
  std::vector<UploadedPlan> uploaded_;
  EncodedRows query_;
  std::vector<Buffer> buffers_;  // All else that the two argument structs point at.
  TransferArgs fill_ = {.cache = {.layout = bank_.layout}};
  AttendArgs args_ = {.cache = {.layout = bank_.layout}};
};

}  // namespace mla::bench
