// A step that is planned on the device, in the caller's memory.
#pragma once

#include <optional>
#include <span>

#include "kernels/c_api/layer.h"
#include "kernels/c_api/tensors.h"
#include "kernels/device.h"
#include "kernels/portable/deal_invariant.h"
#include "kernels/portable/plan_step.h"

namespace mla::c_api {

// All that follows from an mla_step, and so all of its launches: only what is in the plan depends
// on the lengths. Made anew for each call.
class Step {
 public:
  static absl::StatusOr<Step> Parse(Device& device, const mla_step* from);

  const RowLayout& layout() const { return layout_; }
  ForeignCache foreign() const { return foreign_; }
  size_t plan_bytes() const { return offsets_.end; }
  size_t workspace_bytes() const;

  absl::Status Plan(const mla_step_tables* from, std::span<uint8_t> plan, Stream stream) const;
  absl::Status Run(std::span<uint8_t> plan, const mla_run_args* from, Stream stream) const;
  absl::Status PlanAndRun(const mla_step_tables* tables, std::span<uint8_t> plan,
                          const mla_run_args* args, Stream stream) const;

 private:
  // Of a plan's arrays, after its splits. The most aligned come first, so none needs padding.
  struct Offsets {
    size_t merges;
    size_t dealt;
    size_t page_table;
    size_t visible;
    size_t query_scales;
    size_t end;
  };

  Step(Device& device, const mla_step& step, ForeignCache foreign, RowShape shape, Pages pages);

  bool sparse() const { return (step_.flags & MLA_STEP_SPARSE) != 0; }
  // Whether the planner takes each token as an item: it has rows of its own, or must not share a
  // kernel's decisions to rescale with other tokens.
  bool by_token() const { return sparse() || (step_.flags & MLA_STEP_BATCH_INVARIANT) != 0; }
  int32_t tokens() const { return static_cast<int32_t>(step_.items * step_.query_tokens); }
  int32_t page_parts() const { return pages_.tokens / layout_.page_tokens(); }
  // The planner's arguments and the tables, in `plan`.
  absl::StatusOr<portable::PlanStep::Args> Locate(std::span<uint8_t> plan) const;
  absl::StatusOr<Layer> LayerOf(std::span<uint8_t> plan, const mla_run_args* from) const;
  // Once the tables have been filled, since only they have a token's length.
  absl::Status DealTokens(portable::PlanStep::Args located, Stream stream) const;

  Device& device_;
  mla_step step_;
  ForeignCache foreign_;
  Pages pages_;
  RowLayout layout_;  // With the pages that attention sees.
  portable::DealArgs deal_;
  std::optional<portable::DealInvariant::Args> invariant_;
  PlanCounts counts_;
  Offsets offsets_;
};

}  // namespace mla::c_api
