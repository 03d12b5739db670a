#include "kernels/c_api/arguments.h"

#include <algorithm>
#include <bit>

#include "kernels/c_api/checks.h"

namespace mla::c_api {
namespace {

absl::StatusOr<int32_t> RowsOfItem(const mla_batch& batch, int32_t page_tokens, int64_t item) {
  const int64_t begin = batch.kv_indptr[item];
  const int64_t end = batch.kv_indptr[item + 1];
  MLA_RETURN_IF_ERROR(
      CheckRange({"kv_indptr", item + 1}, end, begin,
                 std::min(begin + kMaxItemRows / std::max(page_tokens, 1), kMaxInt32)));
  if (page_tokens <= 1 || begin == end) return end - begin;
  const int32_t last = batch.kv_last_page_lens[item];
  MLA_RETURN_IF_ERROR(CheckRange({"kv_last_page_lens", item}, last, 1, page_tokens));
  return (end - begin - 1) * page_tokens + last;
}

}  // namespace

absl::StatusOr<DeviceOptions> ParseDeviceOptions(const mla_device_options* from) {
  MLA_ASSIGN_OR_RETURN(const auto options, Read("options", from));
  const std::string backend = options.backend == nullptr ? "NULL" : options.backend;
  if (options.backend == nullptr || backend == "auto") {
    return Refuse({"backend"}, backend, "the one that holds your tensors: hip, cuda or cpu");
  }
  MLA_RETURN_IF_ERROR(CheckRange({"cpu_threads"}, options.cpu_threads, 0, kMaxInt32));
  return DeviceOptions{.backend = backend,
                       .kernels = options.kernels == nullptr ? "" : options.kernels,
                       .cpu_threads = static_cast<int32_t>(options.cpu_threads)};
}

absl::StatusOr<mla_plan_options> ParsePlanOptions(const mla_plan_options* from) {
  MLA_ASSIGN_OR_RETURN(const auto options, Read("options", from));
  MLA_ASSIGN_OR_RETURN(const RowShape shape, ParseShape(options.row_width));
  MLA_RETURN_IF_ERROR(CheckFormat(options.kv_format, shape));
  const uint32_t page_tokens = options.page_tokens;
  if (page_tokens > kMaxPageTokens || std::popcount(page_tokens) > 1) {
    return Refuse({"page_tokens"}, options.page_tokens, "0 or a power of two up to ",
                  kMaxPageTokens, " (mla_step takes any)");
  }
  if (options.kv_page_stride != 0) {
    MLA_RETURN_IF_ERROR(CheckRange({"kv_page_stride"}, options.kv_page_stride, page_tokens,
                                   page_tokens == 0 ? 0 : kMaxInt32, " (by page_tokens)"));
  }
  MLA_RETURN_IF_ERROR(CheckRange({"heads"}, options.heads, 1, kMaxHeads));
  MLA_RETURN_IF_ERROR(
      CheckRange({"max_query_tokens"}, options.max_query_tokens, 1, kMaxItemTokens));
  MLA_RETURN_IF_ERROR(CheckRange({"max_items"}, options.max_items, 1,
                                 kMaxQueries / (options.max_query_tokens * options.heads),
                                 " at these heads and max_query_tokens"));
  MLA_RETURN_IF_ERROR(CheckRange({"precision"}, options.precision, 0, MLA_PRECISION_BF16));
  if ((options.flags & ~uint64_t{MLA_PLAN_EXACT_LAUNCH | MLA_PLAN_TRUSTED_PAGES}) != 0) {
    return Refuse({"flags"}, options.flags, "a sum of MLA_PLAN_ flags");
  }
  return options;
}

RowLayout LayoutOf(const mla_plan_options& options) {
  RowLayout layout = PackedLayout(static_cast<KvFormat>(options.kv_format),
                                  ShapeOfWidth(options.row_width).value_or(kDefaultShape))
                         .Paged(std::max(options.page_tokens, 1));
  if (options.kv_page_stride != 0)
    layout.page_stride = static_cast<int32_t>(options.kv_page_stride);
  return layout;
}

absl::Status ParseBatch(const mla_batch* from, const mla_plan_options& options, Batch& batch) {
  MLA_ASSIGN_OR_RETURN(const auto sizes, Read("batch", from));
  MLA_RETURN_IF_ERROR(
      CheckRange({"items"}, sizes.items, 0, options.max_items, " (the plan's max_items)"));
  batch.items.clear();
  batch.checks.clear();
  batch.visible.clear();
  batch.extents = {};
  if (sizes.items == 0) return absl::OkStatus();

  MLA_RETURN_IF_ERROR(CheckPointer("qo_indptr", sizes.qo_indptr, 4));
  MLA_RETURN_IF_ERROR(CheckPointer("kv_indptr", sizes.kv_indptr, 4));
  MLA_RETURN_IF_ERROR(
      CheckPointer("kv_last_page_lens", sizes.kv_last_page_lens, 4, options.page_tokens > 1));
  MLA_RETURN_IF_ERROR(CheckPointer("visible_rows", sizes.visible_rows, 4, /*required=*/false));
  MLA_RETURN_IF_ERROR(CheckRange({"qo_indptr", 0}, sizes.qo_indptr[0], 0, 0));
  MLA_RETURN_IF_ERROR(CheckRange({"kv_indptr", 0}, sizes.kv_indptr[0], 0, kMaxInt32));

  for (int64_t item = 0; item < sizes.items; ++item) {
    const int32_t begin = sizes.qo_indptr[item];
    const int32_t end = sizes.qo_indptr[item + 1];
    MLA_RETURN_IF_ERROR(CheckRange({"qo_indptr", item + 1}, end, begin,
                                   begin + options.max_query_tokens,
                                   " (by the plan's max_query_tokens)"));
    MLA_ASSIGN_OR_RETURN(const int32_t rows, RowsOfItem(sizes, options.page_tokens, item));
    if (begin == end) continue;

    const int32_t kv_begin = sizes.kv_indptr[item];
    for (int32_t token = begin; token < end; ++token) {
      const int32_t visible = sizes.visible_rows == nullptr ? std::max(rows - (end - 1 - token), 0)
                                                            : sizes.visible_rows[token];
      MLA_RETURN_IF_ERROR(
          CheckRange({"visible_rows", token}, visible, 0, rows, " (its item's rows)"));
      batch.visible.push_back(visible);
    }
    const auto visible = std::span(batch.visible).subspan(begin);
    AppendItems(options.page_tokens == 0 ? RowMap{0, kv_begin} : RowMap{kv_begin, 0}, visible,
                options.heads, PlanMode::kFastest, batch.items);
    const int32_t pages =
        portable::DivideUp(std::ranges::max(visible), std::max(options.page_tokens, 1));
    batch.checks.push_back({kv_begin, pages, begin * options.heads, (end - begin) * options.heads});
    batch.extents = {static_cast<int32_t>(batch.checks.size()), end, sizes.kv_indptr[item + 1]};
  }
  return absl::OkStatus();
}

absl::StatusOr<mla_run_args> ParseRunArgs(const mla_run_args* from, const mla_plan_options& options,
                                          Extents needed) {
  MLA_ASSIGN_OR_RETURN(const auto args, Read("args", from));
  MLA_RETURN_IF_ERROR(CheckRange({"query_tokens"}, args.query_tokens, needed.query_tokens,
                                 kMaxInt32, " (by the batch's qo_indptr)"));
  // Copying the output would overwrite tokens that a replay's batch lacks.
  if (args.output_strides.token != 0 || args.output_strides.head != 0) {
    return Refuse({"output_strides"}, "set", "zeros (mla_step_run takes any)");
  }

  constexpr const char* kByBatch = " (by the batch's kv_indptr)";
  if (options.page_tokens == 0) {
    MLA_RETURN_IF_ERROR(CheckNull("kv_indices", args.kv_indices, "for a plan without pages"));
    MLA_RETURN_IF_ERROR(CheckRange({"kv_rows"}, args.kv_rows, needed.kv_end, kMaxInt32, kByBatch));
    return args;
  }
  MLA_RETURN_IF_ERROR(
      CheckRange({"kv_indices_count"}, args.kv_indices_count, needed.kv_end, kMaxInt32, kByBatch));
  MLA_RETURN_IF_ERROR(CheckPointer("kv_indices", args.kv_indices, 4, args.kv_indices_count > 0));
  MLA_RETURN_IF_ERROR(CheckRange({"kv_rows"}, args.kv_rows,
                                 needed.kv_end > 0 ? options.page_tokens : 0, kMaxInt32));
  if (options.kv_page_stride == 0 && args.kv_rows % options.page_tokens != 0) {
    return Refuse({"kv_rows"}, args.kv_rows, "whole pages of ", options.page_tokens);
  }
  return args;
}

}  // namespace mla::c_api
