#include "client/cli/npy.h"

#include <cstring>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

constexpr absl::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxHeaderBytes = 10'000;  // NumPy's own limit.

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
      absl::StrCat("dtype is ", dtype, ", expected bfloat16, float16, float32 or float64"));
}

absl::StatusOr<ValueType> TypeNamed(absl::string_view descr) {
  // NumPy has no bfloat16. That of ml_dtypes is saved as two raw bytes that have a byte order,
  // which NumPy's own raw bytes never do.
  if (descr == "<V2" || descr == ">V2") return ValueType::kBf16;
  if (descr == "|V2") {
    return WrongDtype("'|V2', raw bytes (if they are bfloat16, save .view(ml_dtypes.bfloat16))");
  }
  absl::string_view type = descr;
  if (!absl::ConsumePrefix(&type, ">")) absl::ConsumePrefix(&type, "<");
  if (type == "f2") return ValueType::kF16;
  if (type == "f4") return ValueType::kF32;
  if (type == "f8") return ValueType::kF64;
  return WrongDtype(absl::StrCat("'", absl::CHexEscape(descr.substr(0, 20)), "'"));
}

absl::StatusOr<StoredTensor> ParseDictionary(absl::string_view text) {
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

  MLA_ASSIGN_OR_RETURN(const ValueType type, TypeNamed(*descr));
  return StoredTensor{.shape = *std::move(shape),
                      .type = type,
                      .big_endian = absl::StartsWith(*descr, ">"),
                      .fortran_order = *fortran_order};
}

}  // namespace

bool LooksLikeNpy(absl::string_view file) {
  return file.substr(0, kMagic.size()) == kMagic.substr(0, file.size());
}

absl::StatusOr<StoredTensor> ParseNpy(absl::string_view file) {
  constexpr size_t kLengthOffset = 8;
  if (file.size() < kLengthOffset) return CutOffError(file.size(), kLengthOffset, "its signature");
  const int major = static_cast<uint8_t>(file[6]);
  const int minor = static_cast<uint8_t>(file[7]);
  if (major < 1 || major > 3 || minor != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the format version is ", major, ".", minor, ", expected 1.0, 2.0 or 3.0"));
  }

  const size_t text_offset = kLengthOffset + (major == 1 ? 2 : 4);
  if (file.size() < text_offset) {
    return CutOffError(file.size(), text_offset, "its header's length");
  }
  uint32_t text_bytes = 0;
  std::memcpy(&text_bytes, &file[kLengthOffset], text_offset - kLengthOffset);
  if (text_bytes > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the header has ", text_bytes, " bytes, expected at most ", kMaxHeaderBytes));
  }
  const size_t data_offset = text_offset + text_bytes;
  if (file.size() < data_offset) return CutOffError(file.size(), data_offset, "its header");
  MLA_ASSIGN_OR_RETURN(StoredTensor header, ParseDictionary(file.substr(text_offset, text_bytes)));
  header.data_offset = data_offset;

  MLA_ASSIGN_OR_RETURN(const size_t data_bytes, StoredBytes(header.shape, header.type));
  const size_t end = data_offset + data_bytes;
  if (file.size() < end) {
    return CutOffError(file.size(), end, absl::StrCat("shape ", ShapeText(header.shape)));
  }
  // Saving to an open file appends, and taking only the first array would drop rows unnoticed.
  if (absl::StartsWith(file.substr(end), kMagic)) {
    return absl::InvalidArgumentError(absl::StrCat("another array follows the one of shape ",
                                                   ShapeText(header.shape),
                                                   ", expected one: concatenate them first"));
  }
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

}  // namespace mla::cli
