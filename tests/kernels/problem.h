// Runs one batch of attention in hostile surroundings, and judges it against the reference.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "kernels/device.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/reference.h"

namespace mla::test {

// [rows, key width] of N(0, deviation^2). The same for the same seed.
std::vector<float> Normal(int64_t rows, uint32_t seed, float deviation = 1,
                          RowShape shape = kDefaultShape);

// For each value c, a row that has c in its value columns, and zero in the rest.
std::vector<float> ConstantRows(const std::vector<float>& values, RowShape shape = kDefaultShape);

struct Item {
  EncodedRows rows;
  std::vector<float> query;      // [tokens, heads, key width], to be rounded to bf16.
  std::vector<int32_t> visible;  // [tokens]
  // If not empty, the sequence is these pages of `rows`, each as often as it is listed.
  std::vector<int32_t> page_order;
  std::vector<uint64_t> hidden;  // [tokens], or empty. Not with a page order.
};

// N(0,1) rows and queries under the causal rule.
Item NormalItem(KvFormat format, int32_t length, int32_t heads, int32_t tokens, uint32_t seed,
                RowShape shape = kDefaultShape);

struct Problem {
  KvFormat format;
  int32_t heads = 16;
  std::vector<Item> items;
  float softmax_scale = 0.135234f;
  Precision precision = Precision::kDefault;
  OutputType output_type = OutputType::kBf16;
  std::vector<float> query_scales;
  RowShape shape = kDefaultShape;              // Of the items' rows.
  ForeignCache foreign = ForeignCache::kNone;  // See InFloat16.

  int32_t page_tokens = 64;   // 0 lays each item's rows out contiguously.
  int32_t row_padding = 0;    // Bytes between rows.
  int32_t page_padding = 0;   // Slots between pages.
  int32_t scale_padding = 0;  // Bytes between rows' scales.
  bool one_scale = false;     // The first fp8 scale serves every row.
  int32_t fixed_splits = 0;   // 0 leaves it to the planner.
  int32_t split_hint = 0;     // Replaces max_split_count, unless 0.
  PlanMode mode = PlanMode::kFastest;
  int32_t max_partials = kInvariantPartials;  // Of each launch of a batch-invariant plan.
  int32_t invariant_rows = 0;                 // Replaces the model's, unless 0.
};

// A problem of bf16 rows with float16 rows and queries instead. The rows grow a little, so that
// they need the bits that bf16 lacks.
Problem InFloat16(Problem problem);

// Pages are shuffled; unused rows, scales and scratch are NaN; the page table has wild entries
// around each item's; and bytes around the outputs and the scratch must come back untouched.
absl::StatusOr<reference::Answer> Solve(Device& device, const Problem& problem);

reference::Answer Expected(const Problem& problem);

// The log-sum-exp's promise, and `bound`, for every query.
::testing::AssertionResult IsAccurate(const reference::Answer& actual,
                                      const reference::Answer& expected,
                                      double bound = reference::kDefaultBound);
::testing::AssertionResult SolvesAccurately(Device& device, const Problem& problem,
                                            double bound = reference::kDefaultBound);

}  // namespace mla::test
