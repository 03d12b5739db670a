// The sizes of one benchmark case.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace mla::bench {

struct Shape {
  std::vector<int32_t> lengths;  // By item.
  int32_t heads = 16;
  int32_t query_tokens = 1;

  int64_t rows() const;
  int32_t batch() const { return static_cast<int32_t>(lengths.size()); }
  int32_t item_queries() const { return heads * query_tokens; }
};

// BATCHxLENGTH[xHEADS[xQUERY_TOKENS]]. A LENGTH of LOW-HIGH draws log-uniform lengths.
absl::StatusOr<Shape> ParseShape(const std::string& text);

}  // namespace mla::bench
