#include "kernels/c_api/test_once.h"

#include "kernels/base/status_macros.h"
#include "kernels/c_api/step_self_test.h"
#include "kernels/measure_costs.h"
#include "kernels/self_test.h"

namespace mla::c_api {
namespace {

bool NeedsTests(const SharedDevice& shared) {
  return shared.device->info().capabilities.needs_self_test;
}

}  // namespace

absl::Status TestRowsOnce(SharedDevice& shared, const RowLayout& layout) {
  if (!NeedsTests(shared) || shared.tested_rows.contains({layout.format, layout.key_width})) {
    return absl::OkStatus();
  }
  MLA_RETURN_IF_ERROR(SelfTest(*shared.device, layout));
  MLA_RETURN_IF_ERROR(SelfTestSinks(*shared.device));
  // After any other error, the planner keeps its guesses.
  absl::Status measured = AdoptMeasuredCosts(*shared.device, layout);
  if (absl::IsInternal(measured)) return measured;
  shared.tested_rows.emplace(layout.format, layout.key_width);
  return absl::OkStatus();
}

absl::Status TestStepsOnce(SharedDevice& shared, const RowLayout& layout, ForeignCache foreign) {
  if (!NeedsTests(shared)) return absl::OkStatus();
  const RowLayout rows = PackedLayout(layout.format, layout).Paged(16);
  MLA_RETURN_IF_ERROR(TestRowsOnce(shared, rows));
  if (!shared.tested_step_formats.contains(rows.format)) {
    MLA_RETURN_IF_ERROR(SelfTestSteps(*shared.device, rows.format));
    shared.tested_step_formats.insert(rows.format);
  }
  if (foreign == ForeignCache::kF16 && !shared.tested_f16_widths.contains(rows.key_width)) {
    MLA_RETURN_IF_ERROR(SelfTest(*shared.device, rows, foreign));
    shared.tested_f16_widths.insert(rows.key_width);
  }
  return absl::OkStatus();
}

absl::Status TestIndexerOnce(SharedDevice& shared) {
  if (!NeedsTests(shared) || shared.tested_indexer) return absl::OkStatus();
  MLA_RETURN_IF_ERROR(SelfTestIndexer(*shared.device));
  MLA_RETURN_IF_ERROR(SelfTestChoice(*shared.device));
  shared.tested_indexer = true;
  return absl::OkStatus();
}

}  // namespace mla::c_api
