// .safetensors files: the header's length in 8 bytes, a JSON object that describes each tensor, and
// then all their data, row-major and little-endian, with no gap.
#pragma once

#include <string>
#include <vector>

#include "client/cli/stored_tensor.h"

namespace mla::cli {

// Which of a file's tensors to read.
struct TensorChoice {
  std::string name;        // Empty: the one called `usual_name`, or else the only one.
  std::string usual_name;  // The flag that sets `name` is --USUAL_NAME-tensor.
  std::string other_name;  // Another input's usual name, which is never taken for the only one.
};

// The format has no signature, but the upper half of a header's length is always zero.
bool LooksLikeSafetensors(absl::string_view file);

// Parses a whole file's bytes, and checks that its tensors cover them exactly. Those that are not
// chosen may have any type.
absl::StatusOr<StoredTensor> ParseSafetensors(absl::string_view file, const TensorChoice& choice);

struct NamedTensor {
  std::string name;
  Shape shape;
  ValueType type = ValueType::kF32;
};

// What precedes the data of `tensors`, which follows in their order.
absl::StatusOr<std::string> SafetensorsHeader(const std::vector<NamedTensor>& tensors);

}  // namespace mla::cli
