#include "kernels/c_api/write_rows.h"

#include "kernels/c_api/checks.h"
#include "kernels/c_api/layer.h"
#include "kernels/c_api/tensors.h"

namespace mla::c_api {
namespace {

absl::StatusOr<RowLayout> ParseRows(const mla_write_args& args) {
  if (args.row_width == kIndexKeyWidth) {
    if (args.kv_format == MLA_KV_FP8) return kIndexKeyRows;
    return Refuse({"kv_format"}, args.kv_format, "MLA_KV_FP8 for index keys");
  }
  MLA_ASSIGN_OR_RETURN(const RowShape shape, ParseShape(args.row_width));
  MLA_RETURN_IF_ERROR(CheckFormat(args.kv_format, shape));
  return PackedLayout(static_cast<KvFormat>(args.kv_format), shape);
}

absl::StatusOr<int64_t> PageBytes(const char* name, int64_t given, Pages pages, int64_t row_bytes,
                                  int multiple) {
  if (given == 0) return pages.stride * row_bytes;
  const int64_t most = row_bytes == 0 ? 0 : kMaxPageBytes;
  MLA_RETURN_IF_ERROR(CheckStride(name, given, pages.tokens * row_bytes, most, multiple));
  return given;
}

}  // namespace

absl::Status WriteRows(Device& device, const mla_write_args* from, Stream stream) {
  constexpr int64_t kMaxRows = 1 << 24;  // HIP counts a launch's threads in 32 bits.
  MLA_ASSIGN_OR_RETURN(const mla_write_args args, Read("args", from));
  MLA_RETURN_IF_ERROR(CheckRange({"count"}, args.count, 0, kMaxRows));
  MLA_RETURN_IF_ERROR(CheckRange({"rows_dtype"}, args.rows_dtype, 0, MLA_DTYPE_F16));
  if (args.slot_bytes != 4 && args.slot_bytes != 8) {
    return Refuse({"slot_bytes"}, args.slot_bytes, "4 or 8");
  }
  MLA_ASSIGN_OR_RETURN(const Pages pages,
                       ParsePages(args.kv_pages, args.page_tokens, args.kv_page_stride));
  MLA_ASSIGN_OR_RETURN(const RowLayout rows, ParseRows(args));
  CacheView cache = {.layout = rows};
  MLA_RETURN_IF_ERROR(ParseCache(args.kv, args.kv_row_stride, args.kv_scales, args.kv_scale_stride,
                                 /*empty=*/false, cache));
  MLA_ASSIGN_OR_RETURN(const int64_t page_bytes, PageBytes("kv_page_bytes", args.kv_page_bytes,
                                                           pages, cache.layout.row_stride, 16));
  const int scale_alignment = cache.layout.format == KvFormat::kFp8 ? 4 : 1;
  MLA_ASSIGN_OR_RETURN(const int64_t scale_page_bytes,
                       PageBytes("scale_page_bytes", args.scale_page_bytes, pages,
                                 cache.layout.scale_stride, scale_alignment));
  if (args.count == 0) return absl::OkStatus();

  const auto slot_bytes = static_cast<int32_t>(args.slot_bytes);
  MLA_RETURN_IF_ERROR(CheckPointer("slots", args.slots, slot_bytes));
  MLA_RETURN_IF_ERROR(CheckPointer("skipped", args.skipped, 4, /*required=*/false));
  MLA_ASSIGN_OR_RETURN(const portable::Source source,
                       ParseSource({"rows", args.rows, "rows_stride", {args.rows_stride}},
                                   {"rotary", args.rotary, "rotary_stride", {args.rotary_stride}},
                                   args.rows_dtype, /*heads=*/1, cache.layout));
  return Launch(device, stream, static_cast<int32_t>(args.count),
                portable::WriteSlots::Args{.from = source,
                                           .rows = cache.rows,
                                           .scales = cache.scales,
                                           .slots = args.slots,
                                           .skipped = args.skipped,
                                           .slot_bytes = slot_bytes,
                                           .row_count = pages.rows(),
                                           .page_tokens = pages.tokens,
                                           .page_bytes = page_bytes,
                                           .scale_page_bytes = scale_page_bytes,
                                           .row_stride = cache.layout.row_stride,
                                           .scale_stride = cache.layout.scale_stride,
                                           .runs = cache.layout.key_width / portable::kRunValues,
                                           .format = cache.layout.format});
}

}  // namespace mla::c_api
