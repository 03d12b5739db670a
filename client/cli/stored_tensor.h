// Where a tensor lies in a file and how, whatever the file's format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace mla::cli {

using Shape = std::vector<int64_t>;

// As Python prints it: (2, 3), (2,) or ().
std::string ShapeText(const Shape& shape);

enum class ValueType { kBf16, kF16, kF32, kF64 };

constexpr int ValueBytes(ValueType type) {
  return type == ValueType::kF64 ? 8 : type == ValueType::kF32 ? 4 : 2;
}

struct StoredTensor {
  Shape shape;
  ValueType type = ValueType::kF32;
  bool big_endian = false;
  bool fortran_order = false;
  size_t data_offset = 0;  // From the start of the file.
};

// Fails on a shape whose extents, the empty ones aside, would overflow if multiplied.
absl::StatusOr<size_t> StoredBytes(const Shape& shape, ValueType type);

// For a file of `actual` bytes, of which `what` needs `expected`.
absl::Status CutOffError(size_t actual, size_t expected, absl::string_view what);

}  // namespace mla::cli
