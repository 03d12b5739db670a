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

// The message says whether the first of them was taken over.
absl::Status SequencesLostError(const std::vector<std::string>& ids, bool taken_over);

// INVALID_ARGUMENT unless `value` is from `low` to `high`, which `bound` names.
absl::Status CheckRange(absl::string_view field, int64_t value, int64_t low, int64_t high,
                        absl::string_view bound);

}  // namespace mla
