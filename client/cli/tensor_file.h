// One tensor of a .npy or .safetensors file.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "client/cli/safetensors.h"
#include "client/cli/stored_tensor.h"

namespace mla::cli {

// Tells the format of a whole file's bytes by their start, and parses them.
absl::StatusOr<StoredTensor> ParseTensorFile(absl::string_view file, const TensorChoice& choice);

// The file is mapped, so that one larger than memory can be read piece by piece.
class TensorFile {
 public:
  // Errors begin with the path.
  static absl::StatusOr<TensorFile> Open(const std::string& path, const TensorChoice& choice = {});

  const Shape& shape() const { return stored_.shape; }
  // Of what ReadRows gives: the file's own, except that float64 becomes float32.
  ValueType type() const {
    return stored_.type == ValueType::kF64 ? ValueType::kF32 : stored_.type;
  }

  // `count` rows from row `first` on, where a row is the last axis and the others are counted in
  // row-major order. The bytes are little-endian. Fails on a finite float64 that float32 cannot
  // hold.
  absl::StatusOr<std::string> ReadRows(int64_t first, int64_t count) const;

 private:
  // How many values precede the first of `row` in the file.
  int64_t RowStart(int64_t row) const;

  std::string path_;
  std::shared_ptr<const char> bytes_;
  StoredTensor stored_;
};

}  // namespace mla::cli
