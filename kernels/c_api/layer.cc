#include "kernels/c_api/layer.h"

#include "kernels/c_api/checks.h"
#include "kernels/c_api/tensors.h"

namespace mla::c_api {
namespace {

static_assert(kDefaultShape.query_bytes() + kDefaultShape.output_bytes(OutputType::kF32) +
                  2 * sizeof(float) <=
              MLA_STAGING_BYTES);

absl::Status CheckScalars(const mla_run_args& args) {
  MLA_RETURN_IF_ERROR(CheckPointer("query_scales", args.query_scales, 4, /*required=*/false));
  MLA_RETURN_IF_ERROR(CheckPointer("lse", args.lse, 4, /*required=*/false));
  MLA_RETURN_IF_ERROR(CheckPointer("hidden_rows", args.hidden_rows, 8, /*required=*/false));
  MLA_RETURN_IF_ERROR(CheckRange({"query_dtype"}, args.query_dtype, 0, MLA_DTYPE_FP8));
  if (args.output_dtype != MLA_OUTPUT_BF16 && args.output_dtype != MLA_OUTPUT_F32) {
    return Refuse({"output_dtype"}, args.output_dtype, "MLA_OUTPUT_BF16 or MLA_OUTPUT_F32");
  }
  using Float = std::numeric_limits<float>;
  if (!(args.softmax_scale >= Float::min() && args.softmax_scale <= Float::max())) {
    return Refuse({"softmax_scale"}, args.softmax_scale, "a finite float above 0");
  }
  return absl::OkStatus();
}

absl::Status CheckJoined(const mla_run_args& args) {
  MLA_RETURN_IF_ERROR(CheckPointer("sinks", args.sinks, 4, /*required=*/false));
  const bool prior = args.prior_output != nullptr || args.prior_lse != nullptr;
  MLA_RETURN_IF_ERROR(CheckPointer("prior_output", args.prior_output, 16, prior));
  MLA_RETURN_IF_ERROR(CheckPointer("prior_lse", args.prior_lse, 4, prior));
  if ((args.flags & ~uint64_t{MLA_RUN_LSE_OMITS_SINKS | MLA_RUN_EMPTY_LSE_IS_POSITIVE}) == 0) {
    return absl::OkStatus();
  }
  return Refuse({"flags"}, args.flags, "a sum of MLA_RUN_ flags");
}

// Either the tokens lie clear of each other, with their heads inside them, or the reverse.
absl::Status CheckNoOverlap(const portable::Strided& output, int64_t tokens, int64_t heads,
                            int64_t bytes) {
  const auto nested = [bytes](int64_t inner, int64_t inner_stride, int64_t outer, int64_t stride) {
    return (inner == 1 || inner_stride >= bytes) &&
           (outer == 1 || stride >= (inner - 1) * inner_stride + bytes);
  };
  const auto [data, token, head] = output;
  if (nested(heads, head, tokens, token) || nested(tokens, token, heads, head)) {
    return absl::OkStatus();
  }
  return Refuse({"output_strides"}, absl::StrCat("{", token, ", ", head, "}"),
                "outputs that do not overlap, of ", bytes, " bytes each");
}

// Attention reads a packed query while it writes a packed output. A query may give way to its own
// output, but not to another's.
absl::Status CheckApart(const void* query, size_t query_bytes, const void* output,
                        size_t output_bytes) {
  const auto from = reinterpret_cast<uintptr_t>(query);
  const auto to = reinterpret_cast<uintptr_t>(output);
  const bool in_place = from == to && query_bytes == output_bytes;
  if (in_place || from + query_bytes <= to || to + output_bytes <= from) return absl::OkStatus();
  return Refuse({"output"}, "over part of the query", "memory of its own");
}

}  // namespace

absl::StatusOr<Layer> ParseLayer(const mla_run_args& args, const AttendArgs& planned,
                                 int64_t tokens, size_t plan_workspace, ForeignCache foreign) {
  Layer layer = {.attend = planned, .foreign = foreign};
  AttendArgs& attend = layer.attend;
  MLA_RETURN_IF_ERROR(CheckScalars(args));
  MLA_RETURN_IF_ERROR(CheckJoined(args));
  // A float16 query that stays one is moved as bf16, which keeps every number's bits, and NaN.
  const bool f16 = foreign == ForeignCache::kF16;
  if (f16 && args.query_dtype != MLA_DTYPE_F16) {
    return Refuse({"query_dtype"}, args.query_dtype, "MLA_DTYPE_F16 for MLA_KV_F16");
  }
  MLA_RETURN_IF_ERROR(ParseCache(args.kv, args.kv_row_stride, args.kv_scales, args.kv_scale_stride,
                                 args.kv_rows == 0, attend.cache));
  if (tokens == 0) return layer;  // An empty tensor often has no address.

  const RowShape shape = attend.cache.layout.shape();
  const int32_t heads = attend.heads;
  const auto count = static_cast<int32_t>(tokens);
  attend.output_type = static_cast<OutputType>(args.output_dtype);
  const int32_t output_bytes = shape.output_bytes(attend.output_type);
  MLA_ASSIGN_OR_RETURN(const portable::Source query,
                       ParseSource({"query", args.query, "query_strides", args.query_strides},
                                   {"query_rotary", args.query_rotary, "query_rotary_strides",
                                    args.query_rotary_strides},
                                   f16 ? int64_t{MLA_DTYPE_BF16} : args.query_dtype, heads, shape));
  MLA_ASSIGN_OR_RETURN(const portable::Strided output,
                       ParseStrided({"output", args.output, "output_strides", args.output_strides},
                                    heads, output_bytes));
  const bool gathers = query.dtype != DType::kBf16 || args.query_rotary != nullptr ||
                       !IsPacked(query.latent, count, heads, shape.query_bytes()) ||
                       (args.query_scales != nullptr && planned.query_scales != nullptr);
  const bool scatters = !IsPacked(output, count, heads, output_bytes);
  const bool joins = args.sinks != nullptr || args.prior_output != nullptr;
  const size_t queries = tokens * heads;
  const bool stages = gathers || scatters || joins;
  MLA_RETURN_IF_ERROR(stages ? CheckNoOverlap(output, tokens, heads, output_bytes)
                             : CheckApart(args.query, queries * shape.query_bytes(), args.output,
                                          queries * output_bytes));
  MLA_RETURN_IF_ERROR(CheckWorkspace(args.workspace, args.workspace_bytes,
                                     plan_workspace + (stages ? queries * MLA_STAGING_BYTES : 0)));

  attend.query = static_cast<const uint16_t*>(args.query);
  attend.output = args.output;
  attend.softmax_scale = static_cast<float>(args.softmax_scale);
  attend.hidden = args.hidden_rows;
  if (args.query_scales != nullptr) attend.query_scales = args.query_scales;
  if (args.lse != nullptr) attend.lse = args.lse;
  const bool positive_empty_lse = (args.flags & MLA_RUN_EMPTY_LSE_IS_POSITIVE) != 0;
  attend.positive_empty_lse = positive_empty_lse && !joins;

  uint8_t* staged = static_cast<uint8_t*>(args.workspace) + plan_workspace;
  if (joins) {
    // Attention's own results are all staged, since the caller's may hold the prior ones.
    attend.lse = reinterpret_cast<float*>(staged + queries * MLA_STAGING_BYTES) - queries;
    auto& join =
        layer.join.emplace(portable::JoinAfter(attend, count * heads, staged, args.sinks, heads));
    join.prior_output = reinterpret_cast<const portable::Values*>(args.prior_output);
    join.prior_lse = args.prior_lse;
    join.to = output;
    join.to_lse = args.lse;
    join.lse_omits_sinks = (args.flags & MLA_RUN_LSE_OMITS_SINKS) != 0;
    join.positive_empty_lse = positive_empty_lse;
    staged += queries * shape.output_bytes(OutputType::kF32);
  } else if (scatters) {
    using Chunk = portable::ScatterOutputs::Chunk;
    layer.scatter = {reinterpret_cast<Chunk*>(staged), output, count * heads, heads,
                     output_bytes / static_cast<int32_t>(sizeof(Chunk))};
    attend.output = staged;
    staged += queries * output_bytes;
  }
  if (gathers) {
    auto* scales = reinterpret_cast<float*>(staged + queries * shape.query_bytes());
    layer.gather = {query,
                    args.query_scales,
                    planned.query_scales,
                    staged,
                    scales,
                    count * heads,
                    heads,
                    shape.key_width / portable::kRunValues};
    attend.query = reinterpret_cast<uint16_t*>(staged);
    attend.query_scales = scales;
  }
  return layer;
}

absl::Status RunLayer(Device& device, Stream stream, const Layer& layer) {
  const auto stage = [&](const auto& args) {
    return args ? portable::LaunchOverQueries(device, stream, *args) : absl::OkStatus();
  };
  MLA_RETURN_IF_ERROR(stage(layer.gather));
  AttendArgs attend = layer.attend;
  for (int32_t launch = 0; launch < layer.launches; ++launch) {
    MLA_RETURN_IF_ERROR(layer.foreign == ForeignCache::kNone
                            ? device.Attend(stream, attend)
                            : device.AttendForeign(stream, attend, layer.foreign));
    attend.plan.splits += layer.launch_splits;
    attend.plan.merges += attend.plan.merge_count;
  }
  return layer.join ? stage(layer.join) : stage(layer.scatter);
}

}  // namespace mla::c_api
