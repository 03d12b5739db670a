#include "client/cli/stored_tensor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace mla::cli {

std::string ShapeText(const Shape& shape) {
  return absl::StrCat("(", absl::StrJoin(shape, ", "), shape.size() == 1 ? ",)" : ")");
}

absl::StatusOr<size_t> StoredBytes(const Shape& shape, ValueType type) {
  int64_t bytes = ValueBytes(type);
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      return absl::InvalidArgumentError(
          absl::StrCat("shape ", ShapeText(shape), " is too large for any file"));
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

absl::Status CutOffError(size_t actual, size_t expected, absl::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat("the file is cut off: it has ", actual,
                                                 " bytes, and ", what, " needs ", expected));
}

}  // namespace mla::cli
