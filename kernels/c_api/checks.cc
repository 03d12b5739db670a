#include "kernels/c_api/checks.h"

namespace mla::c_api {

absl::Status CheckRange(Name name, int64_t value, int64_t low, int64_t high, const char* reason) {
  if (value >= low && value <= high) return absl::OkStatus();
  if (low == high) return Refuse(name, value, low, reason);
  return Refuse(name, value, low, " to ", high, reason);
}

absl::Status CheckStride(const char* name, int64_t bytes, int64_t low, int64_t high, int multiple) {
  MLA_RETURN_IF_ERROR(CheckRange({name}, bytes, low, high));
  if (bytes % multiple == 0) return absl::OkStatus();
  return Refuse({name}, bytes, "a multiple of ", multiple, " bytes");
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

absl::Status CheckWorkspace(const void* workspace, size_t bytes, size_t needed) {
  if (bytes < needed) return Refuse({"workspace_bytes"}, bytes, "at least ", needed);
  return CheckPointer("workspace", workspace, 16, needed > 0);
}

absl::Status CheckFormat(int64_t kv_format, RowShape shape) {
  for (const RowLayout& rows : kRowLayouts) {
    if (kv_format != static_cast<int>(rows.format)) continue;
    if (HasShape(rows.format, shape)) return absl::OkStatus();
    return Refuse({"row_width"}, shape.key_width, rows.key_width, " for MLA_KV_FLASHMLA");
  }
  return Refuse(
      {"kv_format"}, kv_format,
      "MLA_KV_BF16, MLA_KV_FP8, MLA_KV_MXFP4 or MLA_KV_FLASHMLA (only steps take MLA_KV_F16)");
}

absl::Status CheckQueries(int64_t items, int64_t query_tokens, int64_t heads, int64_t max_heads) {
  MLA_RETURN_IF_ERROR(CheckRange({"heads"}, heads, 1, max_heads));
  MLA_RETURN_IF_ERROR(CheckRange({"query_tokens"}, query_tokens, 1, kMaxItemTokens));
  return CheckRange({"items"}, items, 0, kMaxQueries / (query_tokens * heads),
                    " at these heads and query_tokens");
}

absl::Status CheckTables(const mla_step_tables& tables, bool needs_lengths) {
  MLA_RETURN_IF_ERROR(CheckPointer("indices", tables.indices, 4));
  MLA_RETURN_IF_ERROR(CheckRange({"indices_stride"}, tables.indices_stride, 0, kMaxInt32));
  MLA_RETURN_IF_ERROR(CheckPointer("lengths", tables.lengths, 4, needs_lengths));
  return CheckPointer("visible_rows", tables.visible_rows, 4, /*required=*/false);
}

absl::StatusOr<RowShape> ParseShape(int64_t row_width) {
  const std::optional<RowShape> shape = ShapeOfWidth(row_width);
  if (!shape) return Refuse({"row_width"}, row_width, WidthsText());
  return *shape;
}

}  // namespace mla::c_api
