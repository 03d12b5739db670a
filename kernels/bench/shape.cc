#include "kernels/bench/shape.h"

#include <cmath>
#include <numeric>
#include <random>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"

namespace mla::bench {
namespace {

constexpr int32_t kMaxBatch = 4096;
constexpr int32_t kMaxLength = 1 << 24;
constexpr int64_t kMaxRows = 1 << 28;

}  // namespace

int64_t Shape::rows() const { return std::accumulate(lengths.begin(), lengths.end(), int64_t{0}); }

absl::StatusOr<Shape> ParseShape(const std::string& text) {
  const auto refuse = [&](const auto&... reason) {
    return absl::InvalidArgumentError(
        absl::StrCat("shape \"", absl::CHexEscape(text), "\": ", reason...));
  };
  const auto number = [&](const std::string& field, const char* name, int32_t low,
                          int32_t high) -> absl::StatusOr<int32_t> {
    int32_t value = 0;
    if (absl::SimpleAtoi(field, &value) && value >= low && value <= high) return value;
    return refuse(name, " is \"", absl::CHexEscape(field), "\", expected ", low, " to ", high);
  };
  const std::vector<std::string> fields = absl::StrSplit(text, 'x');
  if (fields.size() < 2 || fields.size() > 4) {
    return refuse("expected BATCHxLENGTH[xHEADS[xQUERY_TOKENS]]");
  }
  const std::vector<std::string> range = absl::StrSplit(fields[1], absl::MaxSplits('-', 1));
  Shape shape;
  MLA_ASSIGN_OR_RETURN(const int32_t batch, number(fields[0], "batch", 1, kMaxBatch));
  if (fields.size() > 2) {
    MLA_ASSIGN_OR_RETURN(shape.heads, number(fields[2], "heads", 1, kMaxHeads));
  }
  if (fields.size() > 3) {
    MLA_ASSIGN_OR_RETURN(shape.query_tokens, number(fields[3], "query tokens", 1, kMaxQueryTokens));
  }
  MLA_ASSIGN_OR_RETURN(const int32_t low,
                       number(range.front(), "length", shape.query_tokens, kMaxLength));
  MLA_ASSIGN_OR_RETURN(const int32_t high, number(range.back(), "length", low, kMaxLength));
  std::mt19937 random(batch);
  for (int32_t i = 0; i < batch; ++i) {
    const double fraction = std::ldexp(random(), -32);
    shape.lengths.push_back(std::lround(low * std::pow(1.0 * high / low, fraction)));
  }
  if (shape.rows() > kMaxRows) return refuse(shape.rows(), " rows, expected at most ", kMaxRows);
  return shape;
}

}  // namespace mla::bench
