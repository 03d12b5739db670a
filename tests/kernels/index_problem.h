// Runs the indexer in hostile surroundings, and judges its lists against the reference.
#pragma once

#include <vector>

#include "kernels/device.h"
#include "kernels/rows/host_rows.h"

namespace mla::test {

struct IndexProblem {
  int32_t heads;
  int32_t top_k;
  std::vector<int32_t> visible;     // [tokens]. Each has a copy of that many keys.
  EncodedRows keys;                 // Enough for the longest.
  std::vector<float> query;         // [tokens, heads, 128], to be rounded to bf16.
  std::vector<float> weights;       // [tokens, heads]
  std::vector<float> query_scales;  // Likewise, or empty.
  bool exact = false;               // Float32 rounds no score, so only one choice is right.
  std::vector<uint64_t> hidden;     // [tokens], or empty.
  int32_t max_visible = 0;
  int32_t page_tokens = 16;
  bool scales_in_pages = false;  // As in DeepGEMM's cache.
};

// All of N(0,1).
IndexProblem NormalKeys(int32_t heads, int32_t top_k, const std::vector<int32_t>& visible);

// Small integers and powers of two, of both signs. The scores are exact, and many tie.
IndexProblem WholeKeys(int32_t heads, int32_t top_k, const std::vector<int32_t>& visible);

// The device's fault, or DATA_LOSS for a wrong list. Pages are shuffled; unused keys are NaN; the
// scratch starts full of the highest rank; the page table has wild entries around each token's; and
// bytes around the lists and the scratch must come back untouched.
absl::Status Choose(Device& device, const IndexProblem& problem);

}  // namespace mla::test
