// NumPy's .npy files: format versions 1 to 3.
#pragma once

#include <string>

#include "client/cli/stored_tensor.h"

namespace mla::cli {

// Whether the file starts with the format's signature, or with as much of it as it has room for.
bool LooksLikeNpy(absl::string_view file);

// Parses a whole file's bytes, and checks that they include all the data that the header promises.
absl::StatusOr<StoredTensor> ParseNpy(absl::string_view file);

// What precedes the data in a file of row-major, little-endian float32.
std::string Float32NpyHeader(const Shape& shape);

}  // namespace mla::cli
