// How the tracking layer reads and makes errors. For the library's own files only.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "mla/failure.h"

namespace mla {

// Whether the server has turned the call down, so that it has had no effect and never will.
bool WasRefused(const absl::Status& status);

absl::Status SequencesLostError(const std::vector<std::string>& ids);

// INVALID_ARGUMENT unless `value` is from `low` to `high`, which `bound` names.
absl::Status CheckRange(absl::string_view field, int64_t value, int64_t low, int64_t high,
                        absl::string_view bound);

}  // namespace mla
