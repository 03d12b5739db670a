#include "kernels/c_api/arguments.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace mla::c_api {
namespace {

static_assert(MLA_KV_BF16 == static_cast<int>(KvFormat::kBf16) &&
              MLA_KV_FP8 == static_cast<int>(KvFormat::kFp8) &&
              MLA_KV_MXFP4 == static_cast<int>(KvFormat::kMxfp4));
static_assert(MLA_PRECISION_FP8 == static_cast<int>(Precision::kFp8) &&
              MLA_PRECISION_MXFP4 == static_cast<int>(Precision::kMxfp4) &&
              MLA_PRECISION_BF16 == static_cast<int>(Precision::kBf16));
static_assert(MLA_OUTPUT_BF16 == static_cast<int>(OutputType::kBf16) &&
              MLA_OUTPUT_F32 == static_cast<int>(OutputType::kF32));

// The sizes at first release, which stay valid for ever. No struct may have padding: an old caller
// could have left anything in it, for a later field to find.
template <typename Struct>
constexpr size_t kFirstSize = 0;
template <>
constexpr size_t kFirstSize<mla_device_options> = 32;
template <>
constexpr size_t kFirstSize<mla_plan_options> = 40;
template <>
constexpr size_t kFirstSize<mla_batch> = 48;
template <>
constexpr size_t kFirstSize<mla_run_args> = 104;

constexpr size_t kMaxStructBytes = 4096;
constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();
// These keep the kernels' 32-bit offsets into the queries, and their row counters, from wrapping.
constexpr int64_t kMaxQueries = 1 << 20;
constexpr int64_t kMaxItemRows = 1 << 30;

// A field, or an element of one.
struct Name {
  const char* field;
  int64_t index = -1;
};

template <typename Value, typename... Text>
absl::Status Refuse(Name name, const Value& value, const Text&... expected) {
  const std::string subscript = name.index < 0 ? "" : absl::StrCat("[", name.index, "]");
  return absl::InvalidArgumentError(
      absl::StrCat(name.field, subscript, " is ", value, ", expected ", expected...));
}

absl::Status CheckRange(Name name, int64_t value, int64_t low, int64_t high,
                        const char* reason = "") {
  if (value >= low && value <= high) return absl::OkStatus();
  if (low == high) return Refuse(name, value, low, reason);
  return Refuse(name, value, low, " to ", high, reason);
}

absl::Status CheckPointer(const char* name, const void* pointer, int alignment,
                          bool required = true) {
  if (required) MLA_RETURN_IF_ERROR(CheckNotNull(name, pointer));
  if (reinterpret_cast<uintptr_t>(pointer) % alignment == 0) return absl::OkStatus();
  return Refuse({name}, absl::StrCat("0x", absl::Hex(pointer)), "a multiple of ", alignment);
}

absl::Status CheckNull(const char* name, const void* pointer, const char* reason) {
  return pointer == nullptr ? absl::OkStatus() : Refuse({name}, "set", "NULL ", reason);
}

// Takes a struct from an older or a newer header than ours.
template <typename Struct>
absl::StatusOr<Struct> Read(const char* name, const Struct* from) {
  MLA_RETURN_IF_ERROR(CheckNotNull(name, from));
  const size_t size = from->struct_size;
  if (size < kFirstSize<Struct> || size > kMaxStructBytes) {
    return Refuse({"struct_size"}, size, "sizeof(*", name, "), ", sizeof(Struct),
                  " in this version");
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  for (size_t i = sizeof(Struct); i < size; ++i) {
    if (bytes[i] == 0) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        name, " sets a field at byte ", i, ", which version " MLA_VERSION " does not have"));
  }
  Struct result = {};
  std::memcpy(&result, from, std::min(size, sizeof(Struct)));
  return result;
}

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

absl::Status CheckScales(const mla_run_args& args, const RowLayout& layout, bool required) {
  const Name stride = {"kv_scale_stride"};
  switch (layout.format) {
    case KvFormat::kBf16:
      return CheckNull("kv_scales", args.kv_scales, "for a bf16 cache");
    case KvFormat::kFp8:
      MLA_RETURN_IF_ERROR(CheckPointer("kv_scales", args.kv_scales, 4, required));
      MLA_RETURN_IF_ERROR(CheckRange(stride, args.kv_scale_stride, 0, kMaxInt32));
      if (args.kv_scale_stride % 4 == 0) return absl::OkStatus();
      return Refuse(stride, args.kv_scale_stride, "a multiple of 4 bytes for an fp8 cache");
    case KvFormat::kMxfp4:
      MLA_RETURN_IF_ERROR(CheckPointer("kv_scales", args.kv_scales, 1, required));
      return CheckRange(stride, args.kv_scale_stride, layout.scale_bytes(), kMaxInt32);
  }
  __builtin_unreachable();
}

}  // namespace

absl::Status CheckNotNull(const char* name, const void* pointer) {
  return pointer != nullptr ? absl::OkStatus() : Refuse({name}, "NULL", "a pointer");
}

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
  const int32_t format = options.kv_format;
  if (format != MLA_KV_BF16 && format != MLA_KV_FP8 && format != MLA_KV_MXFP4) {
    return Refuse({"kv_format"}, format, "MLA_KV_BF16, MLA_KV_FP8 or MLA_KV_MXFP4");
  }
  const uint32_t page_tokens = options.page_tokens;
  if (page_tokens > kMaxPageTokens || std::popcount(page_tokens) > 1) {
    return Refuse({"page_tokens"}, options.page_tokens, "0 or a power of two up to ",
                  kMaxPageTokens);
  }
  MLA_RETURN_IF_ERROR(CheckRange({"heads"}, options.heads, 1, kMaxHeads));
  MLA_RETURN_IF_ERROR(
      CheckRange({"max_query_tokens"}, options.max_query_tokens, 1, kMaxQueryTokens));
  MLA_RETURN_IF_ERROR(CheckRange({"max_items"}, options.max_items, 1,
                                 kMaxQueries / (options.max_query_tokens * options.heads),
                                 " at these heads and max_query_tokens"));
  MLA_RETURN_IF_ERROR(CheckRange({"precision"}, options.precision, 0, MLA_PRECISION_BF16));
  if (options.flags > MLA_PLAN_EXACT_LAUNCH) {
    return Refuse({"flags"}, options.flags, "0 or MLA_PLAN_EXACT_LAUNCH");
  }
  return options;
}

RowLayout LayoutOf(const mla_plan_options& options) {
  return PackedLayout(static_cast<KvFormat>(options.kv_format))
      .Paged(std::max(options.page_tokens, 1));
}

absl::Status ParseBatch(const mla_batch* from, const mla_plan_options& options, Batch& batch) {
  MLA_ASSIGN_OR_RETURN(const auto sizes, Read("batch", from));
  MLA_RETURN_IF_ERROR(
      CheckRange({"items"}, sizes.items, 0, options.max_items, " (the plan's max_items)"));
  batch.items.clear();
  batch.visible.clear();
  batch.max_queries = 0;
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
    PlanItem& planned = batch.items.emplace_back(
        PlanItem{.map = options.page_tokens == 0 ? RowMap{0, kv_begin} : RowMap{kv_begin, 0},
                 .queries = (end - begin) * options.heads});
    for (int32_t token = begin; token < end; ++token) {
      const int32_t visible = sizes.visible_rows == nullptr ? std::max(rows - (end - 1 - token), 0)
                                                            : sizes.visible_rows[token];
      MLA_RETURN_IF_ERROR(
          CheckRange({"visible_rows", token}, visible, 0, rows, " (its item's rows)"));
      batch.visible.push_back(visible);
      planned.rows = std::max(planned.rows, visible);
    }
    batch.max_queries = std::max(batch.max_queries, planned.queries);
    batch.extents = {end, sizes.kv_indptr[item + 1]};
  }
  return absl::OkStatus();
}

absl::StatusOr<mla_run_args> ParseRunArgs(const mla_run_args* from, const mla_plan_options& options,
                                          Extents needed) {
  MLA_ASSIGN_OR_RETURN(const auto args, Read("args", from));
  MLA_RETURN_IF_ERROR(CheckRange({"query_tokens"}, args.query_tokens, needed.query_tokens,
                                 kMaxInt32, " (by the batch's qo_indptr)"));
  // An empty tensor often has no address.
  MLA_RETURN_IF_ERROR(CheckPointer("query", args.query, 16, args.query_tokens > 0));
  MLA_RETURN_IF_ERROR(CheckPointer("output", args.output, 16, args.query_tokens > 0));
  MLA_RETURN_IF_ERROR(CheckPointer("query_scales", args.query_scales, 4, /*required=*/false));
  MLA_RETURN_IF_ERROR(CheckPointer("lse", args.lse, 4, /*required=*/false));
  if (args.output_dtype != MLA_OUTPUT_BF16 && args.output_dtype != MLA_OUTPUT_F32) {
    return Refuse({"output_dtype"}, args.output_dtype, "MLA_OUTPUT_BF16 or MLA_OUTPUT_F32");
  }

  constexpr const char* kByBatch = " (by the batch's kv_indptr)";
  if (options.page_tokens == 0) {
    MLA_RETURN_IF_ERROR(CheckNull("kv_indices", args.kv_indices, "for a plan without pages"));
    MLA_RETURN_IF_ERROR(CheckRange({"kv_rows"}, args.kv_rows, needed.kv_end, kMaxInt32, kByBatch));
  } else {
    MLA_RETURN_IF_ERROR(CheckRange({"kv_indices_count"}, args.kv_indices_count, needed.kv_end,
                                   kMaxInt32, kByBatch));
    MLA_RETURN_IF_ERROR(CheckPointer("kv_indices", args.kv_indices, 4, args.kv_indices_count > 0));
    MLA_RETURN_IF_ERROR(CheckRange({"kv_rows"}, args.kv_rows,
                                   needed.kv_end > 0 ? options.page_tokens : 0, kMaxInt32));
    if (args.kv_rows % options.page_tokens != 0) {
      return Refuse({"kv_rows"}, args.kv_rows, "whole pages of ", options.page_tokens);
    }
  }
  MLA_RETURN_IF_ERROR(CheckPointer("kv", args.kv, 16, args.kv_rows > 0));
  MLA_RETURN_IF_ERROR(CheckScales(args, LayoutOf(options), args.kv_rows > 0));

  using Float = std::numeric_limits<float>;
  if (!(args.softmax_scale >= Float::min() && args.softmax_scale <= Float::max())) {
    return Refuse({"softmax_scale"}, args.softmax_scale, "a finite float above 0");
  }
  return args;
}

}  // namespace mla::c_api
