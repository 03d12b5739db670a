#include "kernels/c_api/choice.h"

#include <bit>

#include "kernels/c_api/checks.h"
#include "kernels/c_api/tensors.h"
#include "kernels/portable/launch.h"

namespace mla::c_api {
namespace {

// What lies between one page's `bytes` and the next's.
absl::StatusOr<int64_t> PageGap(const char* name, int64_t stride, int64_t bytes, int multiple) {
  if (stride == 0) return 0;
  MLA_RETURN_IF_ERROR(CheckStride(name, stride, bytes, kMaxPageBytes, multiple));
  return stride - bytes;
}

}  // namespace

absl::StatusOr<Choice> Choice::Parse(const mla_choose_args* from) {
  MLA_ASSIGN_OR_RETURN(const mla_choose_args args, Read("args", from));
  MLA_RETURN_IF_ERROR(CheckQueries(args.items, args.query_tokens, args.heads, kMaxIndexHeads));
  MLA_RETURN_IF_ERROR(CheckRange({"top_k"}, args.top_k, 1, kMaxListedRows));
  if (args.page_tokens > kMaxItemRows || args.page_tokens < 1 ||
      !std::has_single_bit<uint64_t>(args.page_tokens)) {
    return Refuse({"page_tokens"}, args.page_tokens, "a power of two up to ", kMaxItemRows);
  }
  MLA_RETURN_IF_ERROR(CheckRange({"columns"}, args.columns, 1,
                                 kMaxItemRows / std::max(args.page_tokens, args.items),
                                 " at these items and pages"));
  return Choice(args);
}

Choice::Choice(const mla_choose_args& args) : args_(args) {
  const size_t queries = tokens() * args.heads;
  offsets_.query = ChooseScratchBytes(tokens(), max_rows());
  offsets_.query_scales = offsets_.query + queries * kIndexKeyRows.query_bytes();
  offsets_.maps = offsets_.query_scales + sizeof(float) * queries;
  offsets_.visible = offsets_.maps + sizeof(RowMap) * tokens();
  offsets_.page_table = offsets_.visible + sizeof(int32_t) * tokens();
  offsets_.end = offsets_.page_table + sizeof(int32_t) * args.items * args.columns;
}

absl::StatusOr<ChooseRowsArgs> Choice::Describe() const {
  MLA_RETURN_IF_ERROR(CheckRange({"key_pages"}, args_.key_pages, 1, kMaxInt32 / args_.page_tokens,
                                 " (by page_tokens)"));
  MLA_RETURN_IF_ERROR(CheckPointer("keys", args_.keys, 16));
  MLA_RETURN_IF_ERROR(CheckPointer("key_scales", args_.key_scales, 4));
  MLA_RETURN_IF_ERROR(CheckPointer("weights", args_.weights, 4));
  MLA_RETURN_IF_ERROR(CheckPointer("hidden_rows", args_.hidden_rows, 8, /*required=*/false));
  MLA_RETURN_IF_ERROR(CheckPointer("positions", args_.positions, 4, /*required=*/false));
  MLA_RETURN_IF_ERROR(CheckPointer("slots", args_.slots, 4, args_.positions == nullptr));
  MLA_RETURN_IF_ERROR(CheckWorkspace(args_.workspace, args_.workspace_bytes, workspace_bytes()));
  const RowLayout layout = kIndexKeyRows.Paged(static_cast<int32_t>(args_.page_tokens));
  MLA_ASSIGN_OR_RETURN(
      const int64_t key_page_gap,
      PageGap("key_page_bytes", args_.key_page_bytes, args_.page_tokens * layout.data_bytes(), 16));
  MLA_ASSIGN_OR_RETURN(const int64_t scale_page_gap,
                       PageGap("scale_page_bytes", args_.scale_page_bytes,
                               args_.page_tokens * layout.scale_bytes(), 4));
  return ChooseRowsArgs{.keys = {BytesAt(args_.keys), BytesAt(args_.key_scales),
                                 InWorkspace<int32_t>(offsets_.page_table), layout},
                        .maps = InWorkspace<RowMap>(offsets_.maps),
                        .visible = InWorkspace<int32_t>(offsets_.visible),
                        .hidden = args_.hidden_rows,
                        .query = static_cast<const uint16_t*>(args_.query),
                        .weights = args_.weights,
                        .tokens = tokens(),
                        .heads = static_cast<int32_t>(args_.heads),
                        .top_k = static_cast<int32_t>(args_.top_k),
                        .max_visible = max_rows(),
                        .positions = args_.positions,
                        .slots = args_.slots,
                        .list_stride = static_cast<int32_t>(args_.top_k),
                        .scratch = args_.workspace,
                        .key_page_gap = key_page_gap,
                        .scale_page_gap = scale_page_gap};
}

absl::Status Choice::Run(Device& device, const mla_step_tables* from, Stream stream) const {
  MLA_ASSIGN_OR_RETURN(const mla_step_tables tables, Read("tables", from));
  if ((args_.flags & ~uint64_t{MLA_STEP_NOT_CAUSAL}) != 0) {
    return Refuse({"flags"}, args_.flags, "0 or MLA_STEP_NOT_CAUSAL");
  }
  MLA_RETURN_IF_ERROR(CheckRange({"query_dtype"}, args_.query_dtype, 0, MLA_DTYPE_FP8));
  if (args_.items == 0) return absl::OkStatus();  // An empty tensor often has no address.
  MLA_RETURN_IF_ERROR(CheckTables(tables, /*needs_lengths=*/true));
  MLA_ASSIGN_OR_RETURN(ChooseRowsArgs choose, Describe());
  MLA_ASSIGN_OR_RETURN(const portable::Source query,
                       ParseSource({"query", args_.query, "query_strides", args_.query_strides}, {},
                                   args_.query_dtype, choose.heads, kIndexKeyRows));

  // The indexer sees only a checked copy of the block table.
  MLA_RETURN_IF_ERROR(
      Launch(device, stream, static_cast<int32_t>(args_.items),
             portable::PlanStep::Args{
                 .deal = {.lengths = tables.lengths,
                          .row_entries = static_cast<int32_t>(args_.columns),
                          .max_rows = max_rows()},
                 .to = {choose.keys.page_table, InWorkspace<int32_t>(offsets_.visible)},
                 .block_table = tables.indices,
                 .visible_rows = tables.visible_rows,
                 .maps = InWorkspace<RowMap>(offsets_.maps),
                 .table_stride = static_cast<int32_t>(tables.indices_stride),
                 .pages = static_cast<int32_t>(args_.key_pages),
                 .page_parts = 1,
                 .page_pitch = 1,
                 .part_shift = choose.keys.layout.page_shift,
                 .item_tokens = static_cast<int32_t>(args_.query_tokens),
                 .causal = args_.flags == 0}));
  if (query.dtype != DType::kBf16 ||
      !IsPacked(query.latent, tokens(), choose.heads, kIndexKeyRows.query_bytes())) {
    choose.query = InWorkspace<uint16_t>(offsets_.query);
    MLA_RETURN_IF_ERROR(portable::LaunchOverQueries(
        device, stream,
        portable::GatherQueries::Args{.from = query,
                                      .to = InWorkspace<uint8_t>(offsets_.query),
                                      .to_scales = InWorkspace<float>(offsets_.query_scales),
                                      .queries = tokens() * choose.heads,
                                      .heads = choose.heads,
                                      .runs = kIndexKeyWidth / portable::kRunValues}));
  }
  return device.ChooseRows(stream, choose);
}

}  // namespace mla::c_api
