// A plan kept at a fixed place in device memory, with the workspace that its runs use.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "kernels/c_api/arguments.h"
#include "kernels/device.h"

namespace mla::c_api {

// A graph keeps the launch that it captured: the kernel, the counts and the pointers. So that it
// still runs whatever batch is planned later, every batch is padded with idle workers and empty
// merges to one and the same launch, unless MLA_PLAN_EXACT_LAUNCH is set.
//
// One thread at a time. Must not outlive its device. After a device error, every call returns it.
class ResidentPlan {
 public:
  // `options` come from ParsePlanOptions.
  static absl::StatusOr<std::unique_ptr<ResidentPlan>> Create(Device& device,
                                                              const mla_plan_options& options);
  ~ResidentPlan();

  absl::Status Update(const mla_batch* batch, Stream stream);
  absl::Status Run(const mla_run_args* args, Stream stream);

 private:
  // Pinned memory that holds one update until its copy has run.
  struct Upload {
    Buffer buffer;
    std::unique_ptr<Event> copied;
    bool queued = false;
  };

  ResidentPlan(Device& device, const mla_plan_options& options);

  bool exact() const { return (options_.flags & MLA_PLAN_EXACT_LAUNCH) != 0; }
  bool checked() const {
    return options_.page_tokens > 0 && (options_.flags & MLA_PLAN_TRUSTED_PAGES) == 0;
  }
  KernelModel ModelFor(int32_t max_queries) const;
  int32_t MaxGroups(const KernelModel& model, int32_t query_tokens) const;
  absl::Status Allocate();
  void PadPlan(const KernelModel& model);
  void ListChecks(const Buffer& table) const;
  absl::Status UploadPlan(Stream stream);
  absl::Status CheckPages(Stream stream, const AttendArgs& launch, int64_t kv_rows);

  Device& device_;
  const mla_plan_options options_;

  // The table on the device is visible rows, the number of queries, the number of splits and the
  // items for CheckPages, then merges, then splits.
  size_t queries_offset_ = 0;
  size_t checks_offset_ = 0;
  size_t merges_offset_ = 0;
  size_t splits_offset_ = 0;
  Buffer table_;
  Buffer workspace_;
  std::array<Upload, 2> uploads_;  // Two, so that the host can plan a step ahead of the device.

  Batch batch_;
  Plan plan_;
  AttendArgs launch_;               // All but the caller's tensors.
  std::optional<Extents> extents_;  // Of the batch on the device.
  absl::Status fault_;
};

}  // namespace mla::c_api
