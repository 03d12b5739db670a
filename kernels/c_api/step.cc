#include "kernels/c_api/step.h"

#include <bit>
#include <numeric>

#include "kernels/c_api/checks.h"
#include "kernels/portable/deal_model.h"

namespace mla::c_api {
namespace {

// Attention's pages are a power of two long, and evenly spaced. So it sees other pages in parts.
RowLayout PartsOf(const RowLayout& rows, Pages pages) {
  RowLayout layout = rows.Paged(std::gcd(pages.tokens, kMaxPageTokens));
  if (layout.page_tokens() < pages.tokens) {
    return layout.Paged(std::gcd(layout.page_tokens(), pages.stride));
  }
  layout.page_stride = pages.stride;
  return layout;
}

absl::StatusOr<ForeignCache> ParseFormat(int64_t kv_format, RowShape shape) {
  if (kv_format == MLA_KV_F16) return ForeignCache::kF16;
  MLA_RETURN_IF_ERROR(CheckFormat(kv_format, shape));
  return ForeignCache::kNone;
}

RowLayout RowsOf(int64_t kv_format, ForeignCache foreign, RowShape shape) {
  return PackedLayout(
      foreign == ForeignCache::kNone ? static_cast<KvFormat>(kv_format) : KvFormat::kBf16, shape);
}

}  // namespace

absl::StatusOr<Step> Step::Parse(Device& device, const mla_step* from) {
  MLA_ASSIGN_OR_RETURN(const mla_step step, Read("step", from));
  MLA_ASSIGN_OR_RETURN(const RowShape shape, ParseShape(step.row_width));
  MLA_ASSIGN_OR_RETURN(const ForeignCache foreign, ParseFormat(step.kv_format, shape));
  MLA_RETURN_IF_ERROR(CheckRange({"precision"}, step.precision, 0, MLA_PRECISION_BF16));
  if ((step.flags & ~uint64_t{MLA_STEP_SPARSE | MLA_STEP_NOT_CAUSAL | MLA_STEP_BATCH_INVARIANT}) !=
      0) {
    return Refuse({"flags"}, step.flags, "a sum of MLA_STEP_ flags");
  }
  MLA_RETURN_IF_ERROR(CheckQueries(step.items, step.query_tokens, step.heads, kMaxHeads));
  MLA_ASSIGN_OR_RETURN(const Pages pages,
                       ParsePages(step.kv_pages, step.page_tokens, step.kv_page_stride));
  // Both an item's rows and the entries of the plan's table must fit.
  const bool sparse = (step.flags & MLA_STEP_SPARSE) != 0;
  const int64_t parts = pages.tokens / PartsOf(kBf16Rows, pages).page_tokens();
  const int64_t column_cost = std::max<int64_t>(sparse ? 1 : pages.tokens,
                                                step.items * (sparse ? step.query_tokens : parts));
  MLA_RETURN_IF_ERROR(CheckRange({"columns"}, step.columns, 1, kMaxItemRows / column_cost,
                                 " at these items and pages"));
  return Step(device, step, foreign, shape, pages);
}

Step::Step(Device& device, const mla_step& step, ForeignCache foreign, RowShape shape, Pages pages)
    : device_(device), step_(step), foreign_(foreign), pages_(pages) {
  const RowLayout rows = RowsOf(step.kv_format, foreign, shape);
  layout_ = sparse() ? rows : PartsOf(rows, pages);
  const auto columns = static_cast<int32_t>(step.columns);
  const auto queries = static_cast<int32_t>(step.heads * (by_token() ? 1 : step.query_tokens));
  const KernelModel model = device.Model(layout_, static_cast<Precision>(step.precision), queries);
  deal_ = portable::DealFor(model, by_token() ? tokens() : static_cast<int32_t>(step.items),
                            queries, sparse() ? columns : columns * pages.tokens);
  deal_.row_items = by_token() && !sparse() ? static_cast<int32_t>(step.query_tokens) : 1;
  deal_.row_entries = sparse() ? columns : columns * page_parts();

  counts_ = PaddedCounts(model);
  counts_.merge_count = deal_.merge_count();
  counts_.max_queries = queries;
  // The reduce is tuned for equal items, and right for any.
  counts_.max_split_count = std::max(portable::DivideUp(deal_.gangs, std::max(deal_.jobs, 1)), 2);

  const size_t jobs = deal_.jobs;
  size_t splits = model.workers + jobs * deal_.gang_size;
  size_t merges = model.workers;

  if ((step.flags & MLA_STEP_BATCH_INVARIANT) != 0) {
    invariant_ = portable::InvariantDealFor(model, deal_);
    deal_ = invariant_->deal;
    counts_.merge_count = invariant_->merge_count();
    counts_.partial_count = deal_.spare_partial + model.workers;
    counts_.max_split_count = kInvariantSplitHint;
    // A plan's size must be linear, so it has room for the worst case: the launches hold under
    // twice the jobs, and there is one more of them for each 64 jobs.
    const size_t launches = invariant_->launches();
    const size_t groups = 2 * jobs * deal_.gang_size;
    const size_t first_splits = model.workers + jobs * portable::DivideUp(model.workers, 64);
    splits = std::max(first_splits + groups * invariant_->cut.most_splits,
                      launches * invariant_->split_count());
    merges = std::max(groups, launches * invariant_->merge_count());
  }

  offsets_.merges = sizeof(Split) * splits;
  offsets_.dealt = offsets_.merges + sizeof(Merge) * merges;
  offsets_.page_table = offsets_.dealt + sizeof(portable::DealtJob) * jobs;
  const size_t table_rows = sparse() ? tokens() : step.items;
  offsets_.visible = offsets_.page_table + sizeof(int32_t) * table_rows * deal_.row_entries;
  offsets_.query_scales = offsets_.visible + sizeof(int32_t) * tokens();
  offsets_.end = offsets_.query_scales + sizeof(float) * tokens() * step.heads;
}

// The scratch, then log-sum-exps for a caller that does not want them.
size_t Step::workspace_bytes() const {
  const size_t lse_bytes = sizeof(float) * tokens() * step_.heads;
  return ScratchBytes(layout_, counts_) + portable::DivideUp<size_t>(lse_bytes, 256) * 256;
}

absl::StatusOr<portable::PlanStep::Args> Step::Locate(std::span<uint8_t> plan) const {
  MLA_RETURN_IF_ERROR(CheckPointer("plan", plan.data(), 16));
  if (plan.size() < plan_bytes()) {
    return Refuse({"plan_bytes"}, plan.size(), "at least ", plan_bytes());
  }
  uint8_t* const base = plan.data();
  portable::PlanStep::Args args = {.deal = deal_,
                                   .to = {reinterpret_cast<int32_t*>(base + offsets_.page_table),
                                          reinterpret_cast<int32_t*>(base + offsets_.visible),
                                          reinterpret_cast<float*>(base + offsets_.query_scales)}};
  args.deal.splits = reinterpret_cast<Split*>(base);
  args.deal.merges = reinterpret_cast<Merge*>(base + offsets_.merges);
  args.deal.dealt = reinterpret_cast<portable::DealtJob*>(base + offsets_.dealt);
  return args;
}

absl::Status Step::Plan(const mla_step_tables* from, std::span<uint8_t> plan, Stream stream) const {
  MLA_ASSIGN_OR_RETURN(const mla_step_tables tables, Read("tables", from));
  MLA_ASSIGN_OR_RETURN(portable::PlanStep::Args args, Locate(plan));
  if (step_.items == 0) return absl::OkStatus();
  MLA_RETURN_IF_ERROR(CheckTables(tables, /*needs_lengths=*/!sparse()));
  const auto stride = static_cast<int32_t>(tables.indices_stride);
  const auto item_tokens = static_cast<int32_t>(step_.query_tokens);

  if (sparse()) {
    MLA_RETURN_IF_ERROR(CheckNull("visible_rows", tables.visible_rows, "for lists"));
    MLA_RETURN_IF_ERROR(Launch(device_, stream, tokens(),
                               portable::CompactLists::Args{.to = args.to,
                                                            .lists = tables.indices,
                                                            .lengths = tables.lengths,
                                                            .list_stride = stride,
                                                            .list_entries = deal_.row_entries,
                                                            .item_tokens = item_tokens,
                                                            .heads = deal_.item_queries,
                                                            .rows = pages_.rows(),
                                                            .page_tokens = pages_.tokens,
                                                            .page_stride = pages_.stride}));
    return DealTokens(args, stream);
  }
  args.deal.lengths = tables.lengths;
  args.block_table = tables.indices;
  args.visible_rows = tables.visible_rows;
  args.table_stride = stride;
  args.pages = pages_.count;
  args.page_parts = page_parts();
  args.page_pitch = pages_.stride / layout_.page_stride;
  args.part_shift = layout_.page_shift;
  args.item_tokens = item_tokens;
  args.causal = (step_.flags & MLA_STEP_NOT_CAUSAL) == 0;
  args.deal.item_queries = item_tokens * static_cast<int32_t>(step_.heads);
  args.deals = !by_token();
  MLA_RETURN_IF_ERROR(
      Launch(device_, stream, args.deals + static_cast<int32_t>(step_.items), args));
  return by_token() ? DealTokens(args, stream) : absl::OkStatus();
}

absl::Status Step::DealTokens(portable::PlanStep::Args located, Stream stream) const {
  located.deal.lengths = located.to.visible;
  located.deal.item_queries = deal_.item_queries;
  located.deals = true;
  if (!invariant_) return Launch(device_, stream, 1, located);
  portable::DealInvariant::Args args = *invariant_;
  args.deal = located.deal;
  return Launch(device_, stream, args.launches(), args);
}

absl::StatusOr<Layer> Step::LayerOf(std::span<uint8_t> plan, const mla_run_args* from) const {
  MLA_ASSIGN_OR_RETURN(const mla_run_args args, Read("args", from));
  MLA_ASSIGN_OR_RETURN(const portable::PlanStep::Args tables, Locate(plan));
  MLA_RETURN_IF_ERROR(CheckRange({"query_tokens"}, args.query_tokens, tokens(), kMaxInt32,
                                 " (by the step's items and query_tokens)"));
  MLA_RETURN_IF_ERROR(CheckRange({"kv_rows"}, args.kv_rows, pages_.slots(), kMaxInt32,
                                 " (by the step's kv_pages)"));
  MLA_RETURN_IF_ERROR(CheckNull("kv_indices", args.kv_indices, "for a step, which has its own"));
  if (sparse()) MLA_RETURN_IF_ERROR(CheckNull("hidden_rows", args.hidden_rows, "for lists"));

  const AttendArgs planned = {.cache = {.page_table = tables.to.page_table, .layout = layout_},
                              .plan = {counts_, tables.deal.splits, tables.deal.merges},
                              .query_scales = tables.to.query_scales,
                              .visible = tables.to.visible,
                              .heads = static_cast<int32_t>(step_.heads),
                              .precision = static_cast<Precision>(step_.precision)};
  MLA_ASSIGN_OR_RETURN(Layer layer,
                       ParseLayer(args, planned, tokens(), workspace_bytes(), foreign_));
  if (step_.items == 0) {
    layer.launches = 0;
    return layer;
  }
  if (invariant_) {
    layer.launches = invariant_->launches();
    layer.launch_splits = invariant_->split_count();
  }
  auto* const workspace = static_cast<uint8_t*>(args.workspace);
  layer.attend.plan.scratch = reinterpret_cast<float*>(workspace);
  if (layer.attend.lse == nullptr) {
    layer.attend.lse = reinterpret_cast<float*>(workspace + ScratchBytes(layout_, counts_));
  }
  return layer;
}

absl::Status Step::Run(std::span<uint8_t> plan, const mla_run_args* from, Stream stream) const {
  MLA_ASSIGN_OR_RETURN(const Layer layer, LayerOf(plan, from));
  return device_.Bundle(stream, [&] { return RunLayer(device_, stream, layer); });
}

absl::Status Step::PlanAndRun(const mla_step_tables* tables, std::span<uint8_t> plan,
                              const mla_run_args* args, Stream stream) const {
  MLA_ASSIGN_OR_RETURN(const Layer layer, LayerOf(plan, args));
  return device_.Bundle(stream, [&] {
    MLA_RETURN_IF_ERROR(Plan(tables, plan, stream));
    return RunLayer(device_, stream, layer);
  });
}

}  // namespace mla::c_api
