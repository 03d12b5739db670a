#include "server/service/input_tensors.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/foreign_rows.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"

namespace mla {
namespace {

struct RowSize {
  int data_bytes;
  int scale_bytes;
};

// The host converts these, since the devices do not know them.
bool IsForeign(v1::DType dtype) { return dtype == v1::DTYPE_FP8_E4M3_FNUZ; }

bool Fits(v1::DType dtype, RowShape shape) {
  return shape == kDefaultShape || !(IsForeign(dtype) || dtype == v1::DTYPE_FLASHMLA_FP8);
}

std::optional<RowSize> LayoutOf(v1::DType dtype, RowShape shape) {
  if (dtype < v1::DTYPE_BF16 || dtype > v1::DTYPE_FLASHMLA_FP8 || !Fits(dtype, shape))
    return std::nullopt;
  const DType type = IsForeign(dtype) ? DType::kFp8 : static_cast<DType>(dtype);
  return RowSize{DataBytes(type, shape.key_width), ScaleBytes(type, shape.key_width)};
}

bool IsLeftOut(const InputTensor& tensor) {
  return tensor.dtype == v1::DTYPE_UNSPECIFIED && tensor.data.empty() && tensor.scales.empty();
}

// 0 if one float32 serves every row.
int32_t ScaleStride(const InputTensor& tensor, RowShape shape) {
  return tensor.scales.size() == sizeof(float) ? 0 : LayoutOf(tensor.dtype, shape)->scale_bytes;
}

absl::Status CheckTensor(absl::string_view field, const InputTensor& tensor, int64_t rows,
                         RowShape shape, v1::DType last_dtype) {
  if (rows == 0 && IsLeftOut(tensor)) return absl::OkStatus();
  if (tensor.dtype < v1::DTYPE_BF16 || tensor.dtype > last_dtype) {
    return InvalidRequest(field, ".dtype is ", tensor.dtype, ", expected 1 (DTYPE_BF16) to ",
                          last_dtype, " (", v1::DType_Name(last_dtype), ")");
  }
  const RowSize layout = *LayoutOf(tensor.dtype, shape);
  const auto wrong = [&](const char* part, size_t bytes, const char* other, int64_t expected) {
    return InvalidRequest(field, part, " has ", bytes, " bytes, expected ", other, expected,
                          " for [", rows, ", ", shape.key_width, "] of ",
                          v1::DType_Name(tensor.dtype));
  };
  if (std::ssize(tensor.data) != rows * layout.data_bytes) {
    return wrong(".data", tensor.data.size(), "", rows * layout.data_bytes);
  }
  const bool one_will_do = layout.scale_bytes == sizeof(float);
  if (std::ssize(tensor.scales) != rows * layout.scale_bytes &&
      !(one_will_do && tensor.scales.size() == sizeof(float))) {
    return wrong(".scales", tensor.scales.size(), one_will_do && rows != 1 ? "4 or " : "",
                 rows * layout.scale_bytes);
  }
  return absl::OkStatus();
}

// Each list is a whole number of these, as AttendItem asks.
using Positions [[gnu::vector_size(16)]] = uint32_t;
constexpr int kVectorPositions = sizeof(Positions) / sizeof(int32_t);

int64_t Padded(int64_t count) {
  return (count + kVectorPositions - 1) / kVectorPositions * kVectorPositions;
}

int64_t CopyBytes(const v1::DecodeRequest& request) {
  int64_t positions = 0;
  for (const v1::DecodeItem& item : request.items()) {
    positions += item.query_tokens() * Padded(item.listed_rows());
  }
  return positions * int64_t{sizeof(int32_t)};
}

// Pads the list with zeros first.
uint32_t PadAndFindLargest(int32_t* positions, int32_t count) {
  std::fill(positions + count, positions + Padded(count), 0);
  Positions largest = {};
  for (int32_t i = 0; i < count; i += kVectorPositions) {
    Positions next;
    std::memcpy(&next, positions + i, sizeof next);
    largest = next > largest ? next : largest;
  }
  return std::max({largest[0], largest[1], largest[2], largest[3]});
}

ListedRows CopyList(const uint8_t* from, int32_t count, HostSpan<int32_t> room) {
  int32_t* const to = room.data();
  std::memcpy(to, from, count * sizeof(int32_t));
  uint32_t largest = PadAndFindLargest(to, count);
  if (largest == UINT32_MAX) {
    count = static_cast<int32_t>(std::remove(to, to + count, -1) - to);
    largest = PadAndFindLargest(to, count);
  }
  return {room.subspan(0, Padded(count)), count, largest};
}

TensorView ViewOf(const InputTensor& tensor, RowShape shape) {
  if (tensor.data.empty()) return {.shape = shape};
  return {static_cast<DType>(tensor.dtype), tensor.data, tensor.scales.data(),
          ScaleStride(tensor, shape), shape};
}

}  // namespace

int64_t WholeRows(const InputTensor& tensor, RowShape shape) {
  const std::optional<RowSize> layout = LayoutOf(tensor.dtype, shape);
  return layout ? std::ssize(tensor.data) / layout->data_bytes : 0;
}

absl::StatusOr<int64_t> CheckQuery(absl::string_view field, const InputTensor& tensor,
                                   int64_t queries, RowShape shape, v1::DType last_dtype) {
  MLA_RETURN_IF_ERROR(CheckTensor(field, tensor, queries, shape, last_dtype));
  const int64_t freed = tensor.shared ? 0 : std::ssize(tensor.data);
  return std::max<int64_t>(0, QueryRoom(ViewOf(tensor, shape)) - freed);
}

absl::StatusOr<int64_t> CheckRows(absl::string_view field, const InputTensor& tensor, int64_t rows,
                                  const RowLayout& stored) {
  if (!Fits(tensor.dtype, stored)) {
    return InvalidRequest(field, ".dtype is ", v1::DType_Name(tensor.dtype),
                          ", which is only for rows of ", kRowValues);
  }
  if (const std::optional<RowSize> layout = LayoutOf(tensor.dtype, stored);
      layout && rows == WholeRows(tensor, stored) && tensor.data.size() % layout->data_bytes != 0) {
    return InvalidRequest(field, ".data has ", tensor.data.size(),
                          " bytes, expected a multiple of ", layout->data_bytes, " for [n, ",
                          stored.key_width, "] of ", v1::DType_Name(tensor.dtype));
  }
  MLA_RETURN_IF_ERROR(CheckTensor(field, tensor, rows, stored, v1::DTYPE_FLASHMLA_FP8));
  if (!IsForeign(tensor.dtype)) return 0;
  // A short request must not keep a thread busy for long. A large one waits for a slow thread.
  constexpr size_t kMaxSharedBytes = 16 << 20;
  if (tensor.shared && tensor.data.size() > kMaxSharedBytes) {
    return InvalidRequest(field, ".shared_data has ", tensor.data.size(),
                          " bytes, expected at most ", kMaxSharedBytes, " of ",
                          v1::DType_Name(tensor.dtype), " in one call");
  }
  return rows * stored.row_bytes();
}

absl::Status AddKeys(const char* field, bool is_set, const v1::Tensor& tensor, int64_t rows,
                     CallTensors& tensors) {
  if (!is_set && rows == 0) return absl::OkStatus();
  MLA_ASSIGN_OR_RETURN(const InputTensor keys, tensors.AddInput(field, tensor));
  if (keys.data.empty() != (rows == 0)) {
    return InvalidRequest(field, ".data has ", keys.data.size(), " bytes, but ", rows,
                          " of the new rows are in layers that have index keys (--index-keys)");
  }
  return CheckTensor(field, keys, rows, kIndexKeyRows, v1::DTYPE_FP8_E4M3);
}

absl::StatusOr<int64_t> CheckListedRows(const v1::DecodeRequest& request,
                                        const InputTensor& tensor) {
  int64_t positions = 0;
  int64_t lists = 0;
  for (const v1::DecodeItem& item : request.items()) {
    if (item.listed_rows() == 0) continue;
    positions += int64_t{item.query_tokens()} * item.listed_rows();
    lists += item.query_tokens();
  }
  if (positions == 0 && IsLeftOut(tensor)) return 0;
  if (positions * 4 > kMaxMessageBytes) {  // They are copied, even from shared memory.
    return InvalidRequest("the sum of query_tokens times listed_rows is ", positions,
                          ", whose 4 bytes each do not fit in max_message_bytes, ",
                          kMaxMessageBytes);
  }
  if (tensor.dtype != v1::DTYPE_I32) {
    return InvalidRequest("listed_rows.dtype is ", tensor.dtype, ", expected ", v1::DTYPE_I32,
                          " (DTYPE_I32)");
  }
  if (!tensor.scales.empty()) {
    return InvalidRequest("listed_rows.scales has ", tensor.scales.size(), " bytes, expected 0");
  }
  if (std::ssize(tensor.data) != positions * 4) {
    return InvalidRequest("listed_rows.data has ", tensor.data.size(), " bytes, expected ",
                          positions * 4, " for the items' ", positions,
                          " positions (query_tokens times listed_rows)");
  }
  return CopyBytes(request) + lists * int64_t{sizeof(ListedRows)};
}

QueryView QueriesFor(RowShape shape, const v1::Tensor& tensor, CallTensors& tensors) {
  const TensorView view = ViewOf(tensors.Input(tensor), shape);
  const int64_t room = QueryRoom(view);
  if (room == 0) return ToQueries(view, {});
  const QueryView queries = ToQueries(view, tensors.Allocate(room));
  tensors.FreeDiverted(tensor);
  return queries;
}

TensorView RowsFor(const RowLayout& stored, const InputTensor& tensor, CallTensors& tensors) {
  if (!IsForeign(tensor.dtype) || tensor.data.empty()) return ViewOf(tensor, stored);
  const int64_t rows = WholeRows(tensor, stored);
  const HostSpan<uint8_t> memory = tensors.Allocate(rows * stored.row_bytes());
  uint8_t* const data = memory.data();
  uint8_t* const scales = data + rows * stored.data_bytes();
  const int32_t stride = ScaleStride(tensor, stored);
  for (int64_t row = 0; row < rows; ++row) {
    StoreFnuzRow(stored.format, data + row * stored.data_bytes(),
                 scales + row * stored.scale_bytes(), tensor.data.data() + row * kRowValues,
                 tensor.scales.data() + row * stride);
  }
  return {ToDType(stored.format), memory, scales, stored.scale_bytes()};
}

TensorView KeysFor(const v1::Tensor& tensor, const CallTensors& tensors) {
  return ViewOf(tensors.Input(tensor), kIndexKeyRows);
}

void CopyListedRows(const v1::DecodeRequest& request, CallTensors& tensors) {
  const uint8_t* from = tensors.Input(request.listed_rows()).data.data();
  HostSpan<int32_t> room = tensors.Allocate(CopyBytes(request)).As<int32_t>();
  for (const v1::DecodeItem& item : request.items()) {
    const auto count = static_cast<int32_t>(item.listed_rows());
    for (uint32_t token = 0; count > 0 && token < item.query_tokens(); ++token) {
      const ListedRows& copy = tensors.listed_rows().emplace_back(CopyList(from, count, room));
      room = room.subspan(copy.positions.size());
      from += count * sizeof(int32_t);
    }
  }
}

}  // namespace mla
