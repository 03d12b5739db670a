#include "client/cli/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxJsonBytes = 100'000'000;  // The safetensors package's own limit.
// In the order of ValueType.
constexpr std::array<std::string_view, 4> kTypeNames = {"BF16", "F16", "F32", "F64"};

// A name from the file, made safe for a terminal.
std::string Quoted(const std::string& name) {
  return absl::StrCat("\"", absl::CHexEscape(name.substr(0, 100)), "\"");
}

absl::Status DamagedError(const std::string& tensor, absl::string_view fault) {
  return absl::InvalidArgumentError(
      absl::StrCat("the header is malformed: tensor ", Quoted(tensor), " ", fault));
}

// The entry's `field`, if that is a list of whole numbers, none of them negative.
std::optional<std::vector<int64_t>> Numbers(const Json& entry, const char* field) {
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const Json& number : *list) {
    if (!number.is_number_unsigned() || !std::in_range<int64_t>(number.get<uint64_t>())) {
      return std::nullopt;
    }
    numbers.push_back(number.get<int64_t>());
  }
  return numbers;
}

// Bytes [begin, end) of the data.
using Extent = std::pair<int64_t, int64_t>;

absl::StatusOr<Extent> ExtentOf(const std::string& name, const Json& entry) {
  const auto offsets = Numbers(entry, "data_offsets");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return DamagedError(name, "has no valid data_offsets");
  }
  return Extent(offsets->front(), offsets->back());
}

// The size of all the data, if each tensor starts where another ends.
absl::StatusOr<size_t> CoveredBytes(const Json& tensors) {
  std::vector<std::pair<Extent, std::string>> extents;
  for (const auto& tensor : tensors.items()) {
    MLA_ASSIGN_OR_RETURN(const Extent extent, ExtentOf(tensor.key(), tensor.value()));
    extents.emplace_back(extent, tensor.key());
  }
  std::ranges::sort(extents);
  int64_t covered = 0;
  for (const auto& [extent, name] : extents) {
    if (extent.first != covered) {
      return DamagedError(name, absl::StrCat("starts at ", extent.first, ", expected ", covered));
    }
    covered = extent.second;
  }
  return covered;
}

absl::StatusOr<std::string> ChooseName(const Json& tensors, const TensorChoice& choice) {
  const std::string& wanted = choice.name.empty() ? choice.usual_name : choice.name;
  if (tensors.contains(wanted)) return wanted;
  if (tensors.empty()) return absl::InvalidArgumentError("the file holds no tensor");
  if (choice.name.empty() && tensors.size() == 1 && !tensors.contains(choice.other_name)) {
    return tensors.begin().key();
  }
  constexpr size_t kMostShown = 8;
  std::string names;
  size_t shown = 0;
  for (auto tensor = tensors.begin(); tensor != tensors.end() && shown < kMostShown; ++tensor) {
    absl::StrAppend(&names, shown++ > 0 ? ", " : "", Quoted(tensor.key()));
  }
  if (shown < tensors.size()) absl::StrAppend(&names, " and ", tensors.size() - shown, " more");
  return absl::InvalidArgumentError(absl::StrCat("no tensor is called ", Quoted(wanted), ": set --",
                                                 choice.usual_name, "-tensor to one of ", names));
}

// Its offset counts from the start of the data.
absl::StatusOr<StoredTensor> Describe(const std::string& name, const Json& entry) {
  std::optional<Shape> shape = Numbers(entry, "shape");
  if (!shape) return DamagedError(name, "has no valid shape");
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) return DamagedError(name, "has no valid dtype");
  const auto& type_name = dtype->get_ref<const std::string&>();
  const auto* const known = std::ranges::find(kTypeNames, type_name);
  if (known == kTypeNames.end()) {
    return absl::InvalidArgumentError(absl::StrCat("tensor ", Quoted(name), " has dtype ",
                                                   Quoted(type_name),
                                                   ", expected BF16, F16, F32 or F64"));
  }
  const auto type = static_cast<ValueType>(known - kTypeNames.begin());
  MLA_ASSIGN_OR_RETURN(const size_t bytes, StoredBytes(*shape, type));
  MLA_ASSIGN_OR_RETURN(const Extent extent, ExtentOf(name, entry));
  if (const int64_t held = extent.second - extent.first; std::cmp_not_equal(held, bytes)) {
    return DamagedError(name, absl::StrCat("has ", held, " bytes, and ", type_name, " of shape ",
                                           ShapeText(*shape), " needs ", bytes));
  }
  return StoredTensor{
      .shape = *std::move(shape), .type = type, .data_offset = static_cast<size_t>(extent.first)};
}

}  // namespace

bool LooksLikeSafetensors(absl::string_view file) {
  return file.size() >= kLengthBytes && file.substr(4, 4) == absl::string_view("\0\0\0\0", 4);
}

absl::StatusOr<StoredTensor> ParseSafetensors(absl::string_view file, const TensorChoice& choice) {
  if (file.size() < kLengthBytes) {
    return CutOffError(file.size(), kLengthBytes, "its header's length");
  }
  uint64_t json_bytes = 0;
  std::memcpy(&json_bytes, file.data(), kLengthBytes);
  if (json_bytes > kMaxJsonBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the header has ", json_bytes, " bytes, expected at most ", kMaxJsonBytes));
  }
  const size_t data_offset = kLengthBytes + json_bytes;
  if (file.size() < data_offset) return CutOffError(file.size(), data_offset, "its header");
  Json tensors = Json::parse(file.begin() + kLengthBytes, file.begin() + data_offset, nullptr,
                             /*allow_exceptions=*/false);
  if (!tensors.is_object()) {
    return absl::InvalidArgumentError("the header is malformed: it is not a JSON object");
  }
  tensors.erase("__metadata__");

  MLA_ASSIGN_OR_RETURN(const size_t data_bytes, CoveredBytes(tensors));
  const size_t end = data_offset + data_bytes;
  if (file.size() < end) return CutOffError(file.size(), end, "its last tensor");
  if (file.size() > end) {
    return absl::InvalidArgumentError(
        absl::StrCat("the file has ", file.size(), " bytes, and its last tensor ends at ", end));
  }
  MLA_ASSIGN_OR_RETURN(const std::string name, ChooseName(tensors, choice));
  MLA_ASSIGN_OR_RETURN(StoredTensor tensor, Describe(name, tensors.at(name)));
  tensor.data_offset += data_offset;
  return tensor;
}

absl::StatusOr<std::string> SafetensorsHeader(const std::vector<NamedTensor>& tensors) {
  Json entries = Json::object();
  size_t offset = 0;
  for (const auto& [name, shape, type] : tensors) {
    MLA_ASSIGN_OR_RETURN(const size_t bytes, StoredBytes(shape, type));
    entries[name] = {{"dtype", kTypeNames.at(static_cast<size_t>(type))},
                     {"shape", shape},
                     {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  }
  std::string json = entries.dump();
  json.append(-json.size() % sizeof(double), ' ');  // So that a mapped file's values are aligned.
  const uint64_t json_bytes = json.size();
  return std::string(reinterpret_cast<const char*>(&json_bytes), kLengthBytes) + json;
}

}  // namespace mla::cli
