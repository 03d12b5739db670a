#include "client/cli/tensor_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/npy.h"

namespace mla::cli {
namespace {

template <typename Value>
Value LoadValue(const char* source, bool big_endian) {
  std::array<char, sizeof(Value)> bytes;
  std::memcpy(bytes.data(), source, bytes.size());
  if (big_endian) std::ranges::reverse(bytes);
  return std::bit_cast<Value>(bytes);
}

// Copies `count` values that lie `stride` values apart. False if one is too large for `To`.
template <typename From, typename To>
bool Gather(char* destination, const char* source, int64_t count, int64_t stride, bool big_endian) {
  for (int64_t i = 0; i < count; ++i) {
    const auto value = LoadValue<From>(source + i * stride * sizeof(From), big_endian);
    if constexpr (sizeof(To) < sizeof(From)) {
      if (std::isfinite(value) && std::abs(value) > std::numeric_limits<To>::max()) return false;
    }
    const auto converted = static_cast<To>(value);
    std::memcpy(destination + i * sizeof(To), &converted, sizeof(To));
  }
  return true;
}

int64_t RowCount(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies<>());
}

}  // namespace

absl::StatusOr<StoredTensor> ParseTensorFile(absl::string_view file, const TensorChoice& choice) {
  if (LooksLikeNpy(file)) {
    if (choice.name.empty()) return ParseNpy(file);
    return absl::InvalidArgumentError(
        absl::StrCat("--", choice.usual_name, "-tensor is set, but a .npy file has no names"));
  }
  if (LooksLikeSafetensors(file)) return ParseSafetensors(file, choice);
  const char* found = "neither a .npy nor a .safetensors file";
  if (absl::StartsWith(file, "PK")) {
    found = "a zip archive, such as a .npz or .pt, expected a .npy or a .safetensors file";
  } else if (absl::StartsWith(file, "version https://git-lfs")) {
    found = "a Git LFS pointer: fetch the file itself with git lfs pull";
  } else if (file.size() < sizeof(uint64_t)) {
    return CutOffError(file.size(), sizeof(uint64_t), "the start of any header");
  }
  return absl::InvalidArgumentError(absl::StrCat("this is ", found));
}

absl::StatusOr<TensorFile> TensorFile::Open(const std::string& path, const TensorChoice& choice) {
  // O_NONBLOCK: a named pipe must be refused, not waited for.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, path);
  const absl::Cleanup close_file = [descriptor] { close(descriptor); };
  struct stat facts = {};
  if (fstat(descriptor, &facts) != 0) return absl::ErrnoToStatus(errno, path);
  if (!S_ISREG(facts.st_mode)) return absl::InvalidArgumentError(path + ": not a regular file");
  const size_t size = facts.st_size;
  if (size == 0) return absl::InvalidArgumentError(path + ": the file is empty");
  void* const mapping = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (mapping == MAP_FAILED) return absl::ErrnoToStatus(errno, path);

  TensorFile file;
  file.path_ = path;
  file.bytes_.reset(static_cast<char*>(mapping), [size](char* bytes) { munmap(bytes, size); });
  auto stored = ParseTensorFile({file.bytes_.get(), size}, choice);
  if (!stored.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(path, ": ", stored.status().message()));
  }
  file.stored_ = *std::move(stored);
  return file;
}

int64_t TensorFile::RowStart(int64_t row) const {
  if (!stored_.fortran_order) return row * shape().back();
  int64_t start = 0;
  for (auto extent = shape().rbegin() + 1; extent != shape().rend(); ++extent) {
    start = start * *extent + row % *extent;
    row /= *extent;
  }
  return start;
}

absl::StatusOr<std::string> TensorFile::ReadRows(int64_t first, int64_t count) const {
  const int64_t rows = shape().empty() ? 0 : RowCount(shape());
  if (first < 0 || count < 0 || count > rows - first) {
    return absl::OutOfRangeError(absl::StrCat(path_, ": shape ", ShapeText(shape()), " has no ",
                                              count, " rows from row ", first));
  }
  if (count == 0) return "";
  const int64_t columns = shape().back();
  const int64_t stride = stored_.fortran_order ? rows : 1;
  const int64_t row_bytes = columns * ValueBytes(type());
  const int value_bytes = ValueBytes(stored_.type);
  const auto gather = value_bytes == 2   ? Gather<uint16_t, uint16_t>
                      : value_bytes == 4 ? Gather<uint32_t, uint32_t>
                                         : Gather<double, float>;
  std::string bytes(count * row_bytes, '\0');
  for (int64_t i = 0; i < count; ++i) {
    const char* source = bytes_.get() + stored_.data_offset + RowStart(first + i) * value_bytes;
    if (!gather(&bytes[i * row_bytes], source, columns, stride, stored_.big_endian)) {
      return absl::InvalidArgumentError(absl::StrCat(
          path_, ": row ", first + i, " holds a value beyond float32's largest, 3.4e38"));
    }
  }
  return bytes;
}

}  // namespace mla::cli
