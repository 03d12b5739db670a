// NumPy's .npy files: format versions 1 to 3, holding float16, float32 or float64.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace mla::cli {

using Shape = std::vector<int64_t>;

// As Python prints it: (2, 3), (2,) or ().
std::string ShapeText(const Shape& shape);

struct NpyHeader {
  Shape shape;
  int value_bytes = 0;
  bool big_endian = false;
  bool fortran_order = false;
  size_t data_offset = 0;
};

// Parses a whole file's bytes, and checks that they include all the data that the header promises.
absl::StatusOr<NpyHeader> ParseNpy(absl::string_view file);

// What precedes the data in a file of row-major, little-endian float32.
std::string Float32NpyHeader(const Shape& shape);

// A mapped file, so that one larger than memory can be read piece by piece.
class NpyFile {
 public:
  // Errors begin with the path.
  static absl::StatusOr<NpyFile> Open(const std::string& path);

  const Shape& shape() const { return header_.shape; }
  bool is_float16() const { return header_.value_bytes == 2; }

  // `count` rows from row `first` on, where a row is the last axis and the others are counted in
  // row-major order. The bytes are little-endian float16 if the file's are float16, else float32.
  // Fails on a finite float64 that float32 cannot hold.
  absl::StatusOr<std::string> ReadRows(int64_t first, int64_t count) const;

 private:
  // How many values precede the first of `row` in the file.
  int64_t RowStart(int64_t row) const;

  std::string path_;
  std::shared_ptr<const char> bytes_;
  NpyHeader header_;
};

}  // namespace mla::cli
