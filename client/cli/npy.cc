#include "client/cli/npy.h"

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
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

constexpr absl::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxHeaderBytes = 10'000;  // NumPy's own limit.

absl::Status CutOff(size_t actual, size_t expected, absl::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat("the file is cut off: it has ", actual,
                                                 " bytes, and ", what, " needs ", expected));
}

// The few forms of Python literal that a header uses. Each method consumes what it matches.
class LiteralScanner {
 public:
  explicit LiteralScanner(absl::string_view text) : rest_(text) {}

  bool Take(absl::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  std::optional<absl::string_view> String() {
    for (const absl::string_view quote : {"'", "\""}) {
      if (!Take(quote)) continue;
      const absl::string_view text = TakeUpTo(rest_.find(quote));
      if (Take(quote)) return text;
    }
    return std::nullopt;
  }

  std::optional<bool> Boolean() {
    if (Take("True")) return true;
    if (Take("False")) return false;
    return std::nullopt;
  }

  std::optional<Shape> Tuple() {
    if (!Take("(")) return std::nullopt;
    Shape shape;
    while (!Take(")")) {
      if (!absl::SimpleAtoi(TakeUpTo(rest_.find_first_not_of("0123456789")),
                            &shape.emplace_back())) {
        return std::nullopt;
      }
      Take("L");  // Python 2 wrote long integers so.
      Take(",");
    }
    return shape;
  }

 private:
  absl::string_view TakeUpTo(size_t end) {
    const absl::string_view taken = rest_.substr(0, end);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  absl::string_view rest_;
};

absl::Status WrongDtype(absl::string_view dtype) {
  return absl::InvalidArgumentError(
      absl::StrCat("dtype is ", dtype, ", expected float16, float32 or float64"));
}

absl::StatusOr<NpyHeader> ParseDictionary(absl::string_view text) {
  LiteralScanner scanner(text);
  std::optional<absl::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
  const bool opened = scanner.Take("{");
  while (const auto key = scanner.String()) {
    if (!scanner.Take(":")) break;
    if (*key == "descr") {
      if (scanner.Take("[")) return WrongDtype("structured");
      descr = scanner.String();
    } else if (*key == "fortran_order") {
      fortran_order = scanner.Boolean();
    } else if (*key == "shape") {
      shape = scanner.Tuple();
    }
    scanner.Take(",");
  }
  if (!opened || !scanner.Take("}") || !descr || !fortran_order || !shape) {
    return absl::InvalidArgumentError(
        absl::StrCat("the header is malformed: ",
                     absl::CHexEscape(absl::StripAsciiWhitespace(text).substr(0, 100))));
  }

  absl::string_view type = *descr;
  const bool big_endian = absl::ConsumePrefix(&type, ">");
  if (!big_endian) absl::ConsumePrefix(&type, "<");
  if (type != "f2" && type != "f4" && type != "f8") {
    return WrongDtype(absl::StrCat("'", absl::CHexEscape(descr->substr(0, 20)), "'"));
  }
  return NpyHeader{.shape = *std::move(shape),
                   .value_bytes = type[1] - '0',
                   .big_endian = big_endian,
                   .fortran_order = *fortran_order};
}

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

std::string ShapeText(const Shape& shape) {
  return absl::StrCat("(", absl::StrJoin(shape, ", "), shape.size() == 1 ? ",)" : ")");
}

absl::StatusOr<NpyHeader> ParseNpy(absl::string_view file) {
  if (file.substr(0, 2) == "PK") {
    return absl::InvalidArgumentError(
        "this is a zip archive, such as a .npz or .pt, expected a .npy from numpy.save");
  }
  if (file.substr(0, kMagic.size()) != kMagic.substr(0, file.size())) {
    return absl::InvalidArgumentError("this is not a .npy file");
  }
  constexpr size_t kLengthOffset = 8;
  if (file.size() < kLengthOffset) return CutOff(file.size(), kLengthOffset, "its signature");
  const int major = static_cast<uint8_t>(file[6]);
  const int minor = static_cast<uint8_t>(file[7]);
  if (major < 1 || major > 3 || minor != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the format version is ", major, ".", minor, ", expected 1.0, 2.0 or 3.0"));
  }

  const size_t text_offset = kLengthOffset + (major == 1 ? 2 : 4);
  if (file.size() < text_offset) return CutOff(file.size(), text_offset, "its header's length");
  const size_t text_bytes = major == 1 ? LoadValue<uint16_t>(&file[kLengthOffset], false)
                                       : LoadValue<uint32_t>(&file[kLengthOffset], false);
  if (text_bytes > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the header has ", text_bytes, " bytes, expected at most ", kMaxHeaderBytes));
  }
  const size_t data_offset = text_offset + text_bytes;
  if (file.size() < data_offset) return CutOff(file.size(), data_offset, "its header");
  MLA_ASSIGN_OR_RETURN(NpyHeader header, ParseDictionary(file.substr(text_offset, text_bytes)));
  header.data_offset = data_offset;

  // Empty axes are left out of the product, so that no part of the shape can overflow later.
  const std::string shape = absl::StrCat("shape ", ShapeText(header.shape));
  int64_t data_bytes = header.value_bytes;
  for (const int64_t extent : header.shape) {
    if (__builtin_mul_overflow(data_bytes, std::max<int64_t>(extent, 1), &data_bytes)) {
      return absl::InvalidArgumentError(absl::StrCat(shape, " is too large for any file"));
    }
  }
  const size_t end = data_offset + (std::ranges::count(header.shape, 0) > 0 ? 0 : data_bytes);
  if (file.size() < end) return CutOff(file.size(), end, shape);
  return header;
}

std::string Float32NpyHeader(const Shape& shape) {
  constexpr size_t kTextOffset = 10;
  constexpr size_t kAlignment = 64;
  std::string text =
      absl::StrCat("{'descr': '<f4', 'fortran_order': False, 'shape': ", ShapeText(shape), ", }");
  text.append(kAlignment - 1 - (kTextOffset + text.size()) % kAlignment, ' ');
  text += '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(text.size()),
                                          static_cast<char>(text.size() >> 8)};
  return absl::StrCat(kMagic, version_and_length, text);
}

absl::StatusOr<NpyFile> NpyFile::Open(const std::string& path) {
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

  NpyFile file;
  file.path_ = path;
  file.bytes_.reset(static_cast<char*>(mapping), [size](char* bytes) { munmap(bytes, size); });
  auto header = ParseNpy({file.bytes_.get(), size});
  if (!header.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(path, ": ", header.status().message()));
  }
  file.header_ = *std::move(header);
  return file;
}

int64_t NpyFile::RowStart(int64_t row) const {
  if (!header_.fortran_order) return row * shape().back();
  int64_t start = 0;
  for (auto extent = shape().rbegin() + 1; extent != shape().rend(); ++extent) {
    start = start * *extent + row % *extent;
    row /= *extent;
  }
  return start;
}

absl::StatusOr<std::string> NpyFile::ReadRows(int64_t first, int64_t count) const {
  const int64_t rows = shape().empty() ? 0 : RowCount(shape());
  if (first < 0 || count < 0 || count > rows - first) {
    return absl::OutOfRangeError(absl::StrCat(path_, ": shape ", ShapeText(shape()), " has no ",
                                              count, " rows from row ", first));
  }
  if (count == 0) return "";
  const int64_t columns = shape().back();
  const int64_t stride = header_.fortran_order ? rows : 1;
  const int64_t row_bytes = columns * (is_float16() ? 2 : 4);
  const auto gather = header_.value_bytes == 2   ? Gather<uint16_t, uint16_t>
                      : header_.value_bytes == 4 ? Gather<uint32_t, uint32_t>
                                                 : Gather<double, float>;
  std::string bytes(count * row_bytes, '\0');
  for (int64_t i = 0; i < count; ++i) {
    const char* source =
        bytes_.get() + header_.data_offset + RowStart(first + i) * header_.value_bytes;
    if (!gather(&bytes[i * row_bytes], source, columns, stride, header_.big_endian)) {
      return absl::InvalidArgumentError(absl::StrCat(
          path_, ": row ", first + i, " holds a value beyond float32's largest, 3.4e38"));
    }
  }
  return bytes;
}

}  // namespace mla::cli
