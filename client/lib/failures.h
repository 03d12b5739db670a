// How the tracking layer reads and makes errors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "mla/failure.h"

namespace mla {

// Whether the server has turned the call down, so that it has had no effect and never will.
bool WasRefused(const absl::Status& status);

// Whether the refusal may mean that a sequence is gone, is shorter than we think, or is another's.
bool SuggestsLoss(const absl::Status& status);

struct Loss {
  std::string id;
  bool taken_over = false;
  std::vector<uint32_t> good_lengths = {};  // Empty if it is gone altogether.
};

// The message says what has become of the first of them.
absl::Status SequencesLostError(const std::vector<Loss>& losses);

// INVALID_ARGUMENT unless `value` is from `low` to `high`, which `bound` names.
absl::Status CheckRange(absl::string_view field, int64_t value, int64_t low, int64_t high,
                        absl::string_view bound);

}  // namespace mla
