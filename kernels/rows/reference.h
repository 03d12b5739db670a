// Attention in float64 over unpaged rows: the definition of a right answer. It shares no code with
// the backends, not even the decoding of the number formats.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/rows/format.h"

namespace mla::reference {

// The accuracy that the service promises; see docs/accuracy.md.
inline constexpr double kDefaultBound = 0.006;   // For every head of every token.
inline constexpr double kBf16Bound = 0.003;      // Over the tensor, on N(0,1) data.
inline constexpr double kBf16QueryBound = 0.02;  // For every head of every token.
inline constexpr double kFp8Bound = 0.06;        // Over the tensor, on N(0,1) data.
inline constexpr double kMxfp4Bound = 0.15;      // Over the tensor, on the standard shapes.

// The exact values of `data`, a whole number of elements. `scales` is as on the wire: for fp8 one
// float32 in all or one for each row, for MXFP4 a byte for each 32 values, and otherwise empty.
std::vector<double> Decode(DType dtype, std::span<const uint8_t> data,
                           std::span<const uint8_t> scales = {}, RowShape shape = kDefaultShape);

struct Answer {
  std::vector<double> output;  // [queries, value_width]
  std::vector<double> lse;     // [queries]
};

// Every query of `queries` [n, key_width] against every row of `rows` [length, key_width].
Answer Attend(std::span<const double> queries, std::span<const double> rows, double softmax_scale,
              RowShape shape = kDefaultShape);

// The same over `length` rows that need not lie together.
Answer Attend(std::span<const double> queries, size_t length,
              const std::function<const double*(size_t)>& row_at, double softmax_scale,
              RowShape shape = kDefaultShape);

// The same without the rows that `hidden` names: its bit i stands for row `length - 1 - i`.
Answer AttendUnhidden(std::span<const double> queries, std::span<const double> rows,
                      uint64_t hidden, double softmax_scale, RowShape shape = kDefaultShape);

// Gives each query's softmax one more term, whose value is zero. `sinks` repeats along the queries,
// and may be empty.
Answer WithSinks(Answer answer, std::span<const float> sinks);

// |actual - expected| / |expected| in the L2 norm. 0 if the two are equal; infinite if either holds
// a NaN or the sizes differ, so that a plain comparison with a bound fails.
double RelativeError(std::span<const double> actual, std::span<const double> expected);

// The largest RelativeError of any one query's output.
double WorstQueryError(std::span<const double> actual, std::span<const double> expected,
                       RowShape shape = kDefaultShape);

// Whether a log-sum-exp is within the promised 0.01 + 0.1%. Minus infinity must match exactly.
bool LseMatches(double actual, double expected);

}  // namespace mla::reference
