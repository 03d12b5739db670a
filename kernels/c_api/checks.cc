#include "kernels/c_api/checks.h"

namespace mla::c_api {

absl::Status CheckRange(Name name, int64_t value, int64_t low, int64_t high, const char* reason) {
  if (value >= low && value <= high) return absl::OkStatus();
  if (low == high) return Refuse(name, value, low, reason);
  return Refuse(name, value, low, " to ", high, reason);
}

absl::Status CheckNotNull(const char* name, const void* pointer) {
  return pointer != nullptr ? absl::OkStatus() : Refuse({name}, "NULL", "a pointer");
}

absl::Status CheckNull(const char* name, const void* pointer, const char* reason) {
  return pointer == nullptr ? absl::OkStatus() : Refuse({name}, "set", "NULL ", reason);
}

absl::Status CheckPointer(const char* name, const void* pointer, int alignment, bool required) {
  if (required) MLA_RETURN_IF_ERROR(CheckNotNull(name, pointer));
  if (reinterpret_cast<uintptr_t>(pointer) % alignment == 0) return absl::OkStatus();
  return Refuse({name}, absl::StrCat("0x", absl::Hex(pointer)), "a multiple of ", alignment);
}

absl::Status CheckFormat(int64_t kv_format) {
  if (kv_format == MLA_KV_BF16 || kv_format == MLA_KV_FP8 || kv_format == MLA_KV_MXFP4) {
    return absl::OkStatus();
  }
  return Refuse({"kv_format"}, kv_format, "MLA_KV_BF16, MLA_KV_FP8 or MLA_KV_MXFP4");
}

absl::StatusOr<RowShape> ParseShape(const Device& device, int64_t row_width) {
  const std::optional<RowShape> shape = ShapeOfWidth(row_width);
  if (!shape) return Refuse({"row_width"}, row_width, WidthsText());
  MLA_RETURN_IF_ERROR(CheckHasShape(device.info(), "row_width", *shape));
  return *shape;
}

}  // namespace mla::c_api
