// The check of the rows that a server's indexer chose for mla-client bench.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"

namespace mla::cli {

// DATA_LOSS unless `chosen` [top_k] is one token's best rows by float64 scores, up to near ties,
// rising and then padded with -1. `query` is [heads, 128], `weights` [heads] and `keys` [rows,
// 128].
absl::Status CheckChoice(std::span<const int32_t> chosen, std::span<const double> query,
                         std::span<const double> weights, std::span<const double> keys);

}  // namespace mla::cli
