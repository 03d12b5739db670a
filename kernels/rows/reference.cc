#include "kernels/rows/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace mla::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Which codes of a format are not finite.
enum class Specials { kIeee, kAllOnesIsNan, kNone };

// The value of every code of a sign, exponent and mantissa format.
std::vector<double> ValueTable(int exponent_bits, int mantissa_bits, Specials specials) {
  const int top_exponent = (1 << exponent_bits) - 1;
  const int steps = 1 << mantissa_bits;
  std::vector<double> table;
  for (const double sign : {1.0, -1.0}) {
    for (int exponent = 0; exponent <= top_exponent; ++exponent) {
      for (int mantissa = 0; mantissa < steps; ++mantissa) {
        const double significand = (exponent > 0 ? 1 : 0) + static_cast<double>(mantissa) / steps;
        double value = std::ldexp(significand, std::max(exponent, 1) - top_exponent / 2);
        if (exponent == top_exponent) {
          if (specials == Specials::kIeee) value = mantissa == 0 ? kInfinity : kNan;
          if (specials == Specials::kAllOnesIsNan && mantissa == steps - 1) value = kNan;
        }
        table.push_back(sign * value);
      }
    }
  }
  return table;
}

template <typename T>
T Element(std::span<const uint8_t> bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

double Dot(const double* a, const double* b, size_t width) {
  std::array<double, 4> sums = {};  // Four chains, for speed alone.
  for (size_t i = 0; i < width; i += 4) {
    for (int j = 0; j < 4; ++j) sums[j] += a[i + j] * b[i + j];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

}  // namespace

std::vector<double> Decode(DType dtype, std::span<const uint8_t> data,
                           std::span<const uint8_t> scales, RowShape shape) {
  static const std::vector<double> bf16 = ValueTable(8, 7, Specials::kIeee);
  static const std::vector<double> f16 = ValueTable(5, 10, Specials::kIeee);
  static const std::vector<double> e4m3 = ValueTable(4, 3, Specials::kAllOnesIsNan);
  static const std::vector<double> e2m1 = ValueTable(2, 1, Specials::kNone);

  const size_t width = shape.key_width;
  std::vector<double> values(data.size() * width / DataBytes(dtype, shape.key_width));
  double group_scale = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    switch (dtype) {
      case DType::kBf16:
        values[i] = bf16[Element<uint16_t>(data, i)];
        break;
      case DType::kF16:
        values[i] = f16[Element<uint16_t>(data, i)];
        break;
      case DType::kF32:
        values[i] = Element<float>(data, i);
        break;
      case DType::kFp8:
        values[i] = e4m3[data[i]] * Element<float>(scales, scales.size() == 4 ? 0 : i / width);
        break;
      case DType::kMxfp4:
        if (i % kMxGroupValues == 0) {
          const int code = scales[i / kMxGroupValues];
          group_scale = code == 255 ? kNan : std::ldexp(1.0, code - 127);
        }
        values[i] = e2m1[i % 2 == 0 ? data[i / 2] % 16 : data[i / 2] / 16] * group_scale;
        break;
      case DType::kFlashMla: {
        const auto row = data.subspan(i / width * 656);
        const size_t column = i % width;
        values[i] = column < 512
                        ? e4m3[row[column]] * Element<float>(row.subspan(512), column / 128)
                        : bf16[Element<uint16_t>(row.subspan(528), column - 512)];
        break;
      }
    }
  }
  return values;
}

Answer Attend(std::span<const double> queries, std::span<const double> rows, double softmax_scale,
              RowShape shape) {
  const auto row_at = [&](size_t row) { return &rows[row * shape.key_width]; };
  return Attend(queries, rows.size() / shape.key_width, row_at, softmax_scale, shape);
}

Answer Attend(std::span<const double> queries, size_t length,
              const std::function<const double*(size_t)>& row_at, double softmax_scale,
              RowShape shape) {
  const size_t width = shape.key_width;
  const size_t columns = shape.value_width;
  const size_t count = queries.size() / width;
  Answer answer{std::vector<double>(count * columns), std::vector<double>(count, -kInfinity)};
  if (length == 0) return answer;

  // Rows are the outer loops because the queries fit a cache and the rows may not.
  std::vector<double> scores(length * count);
  std::vector<double> largest(count, -kInfinity);
  for (size_t r = 0; r < length; ++r) {
    const double* row = row_at(r);
    for (size_t q = 0; q < count; ++q) {
      scores[r * count + q] = softmax_scale * Dot(&queries[q * width], row, width);
      largest[q] = std::max(largest[q], scores[r * count + q]);
    }
  }
  std::vector<double> total(count);
  for (size_t r = 0; r < length; ++r) {
    std::array<double, kMaxKeyWidth> value;
    std::copy_n(row_at(r), columns, value.begin());
    for (size_t q = 0; q < count; ++q) {
      const double weight = std::exp(scores[r * count + q] - largest[q]);
      total[q] += weight;
      double* output = &answer.output[q * columns];
      for (size_t c = 0; c < columns; c += 4) {  // In fours, so that it is vectorised.
        for (size_t j = 0; j < 4; ++j) output[c + j] += weight * value[c + j];
      }
    }
  }
  for (size_t q = 0; q < count; ++q) {
    for (size_t c = 0; c < columns; ++c) answer.output[q * columns + c] /= total[q];
    answer.lse[q] = largest[q] + std::log(total[q]);
  }
  return answer;
}

Answer AttendUnhidden(std::span<const double> queries, std::span<const double> rows,
                      uint64_t hidden, double softmax_scale, RowShape shape) {
  std::vector<const double*> seen;
  const size_t length = rows.size() / shape.key_width;
  for (size_t row = 0; row < length; ++row) {
    const size_t bit = length - 1 - row;
    if (bit >= 64 || (hidden >> bit & 1) == 0) seen.push_back(&rows[row * shape.key_width]);
  }
  return Attend(queries, seen.size(), [&](size_t i) { return seen[i]; }, softmax_scale, shape);
}

Answer WithSinks(Answer answer, std::span<const float> sinks) {
  for (size_t query = 0; query < answer.lse.size() && !sinks.empty(); ++query) {
    const double sink = sinks[query % sinks.size()];
    if (sink == -kInfinity) continue;
    double& lse = answer.lse[query];
    const size_t width = answer.output.size() / answer.lse.size();
    const double divisor = 1 + std::exp(sink - lse);
    for (double& value : std::span(answer.output).subspan(query * width, width)) value /= divisor;
    lse = std::max(lse, sink) + std::log1p(std::exp(-std::abs(sink - lse)));
  }
  return answer;
}

double RelativeError(std::span<const double> actual, std::span<const double> expected) {
  if (actual.size() != expected.size()) return kInfinity;
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  if (difference == 0) return 0;
  const double error = std::sqrt(difference / norm);
  return std::isnan(error) ? kInfinity : error;
}

double WorstQueryError(std::span<const double> actual, std::span<const double> expected,
                       RowShape shape) {
  const size_t columns = shape.value_width;
  if (actual.size() != expected.size()) return kInfinity;
  double worst = 0;
  for (size_t i = 0; i < actual.size(); i += columns) {
    worst =
        std::max(worst, RelativeError(actual.subspan(i, columns), expected.subspan(i, columns)));
  }
  return worst;
}

bool LseMatches(double actual, double expected) {
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <= 0.01 + 0.001 * std::abs(expected);
}

}  // namespace mla::reference
