#include "kernels/c_api/resident_plan.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "kernels/c_api/layer.h"

namespace mla::c_api {
namespace {

template <typename T>
T* At(const Buffer& buffer, size_t offset) {
  return reinterpret_cast<T*>(buffer.get() + offset);
}

}  // namespace

absl::StatusOr<std::unique_ptr<ResidentPlan>> ResidentPlan::Create(
    Device& device, const mla_plan_options& options) {
  std::unique_ptr<ResidentPlan> plan(new ResidentPlan(device, options));
  MLA_RETURN_IF_ERROR(plan->Allocate());
  return plan;
}

ResidentPlan::ResidentPlan(Device& device, const mla_plan_options& options)
    : device_(device),
      options_(options),
      launch_{.cache = {.layout = LayoutOf(options)},
              .heads = options.heads,
              .precision = static_cast<Precision>(options.precision)} {}

ResidentPlan::~ResidentPlan() {
  for (Upload& upload : uploads_) {
    if (upload.queued) upload.copied->Wait().IgnoreError();
  }
}

KernelModel ResidentPlan::ModelFor(int32_t max_queries) const {
  return device_.Model(launch_.cache.layout, launch_.precision, max_queries);
}

int32_t ResidentPlan::MaxGroups(const KernelModel& model, int32_t query_tokens) const {
  // AppendItems cuts an item into runs of at least 64 tokens, and each may end in a short group.
  const int32_t runs = portable::DivideUp(query_tokens, 64);
  return options_.max_items * ((query_tokens * options_.heads - 1) / model.group_queries + runs);
}

absl::Status ResidentPlan::Allocate() {
  size_t merges = 0;
  size_t splits = 0;
  size_t scratch_bytes = 0;
  for (int32_t tokens = 1; tokens <= options_.max_query_tokens; ++tokens) {
    const KernelModel model = ModelFor(tokens * options_.heads);
    // Each worker adds at most one cut, with its merge, or else one idle split.
    merges = std::max<size_t>(merges, model.workers);
    splits = std::max<size_t>(splits, MaxGroups(model, tokens) + model.workers);
    scratch_bytes =
        std::max<size_t>(scratch_bytes, ScratchBytes(launch_.cache.layout, PaddedCounts(model)));
  }
  const size_t tokens = options_.max_items * options_.max_query_tokens;
  queries_offset_ = tokens * sizeof(int32_t);
  checks_offset_ = queries_offset_ + sizeof(int32_t);
  const size_t checks_end = checks_offset_ + sizeof(int32_t) +
                            (checked() ? options_.max_items * sizeof(portable::CheckedItem) : 0);
  merges_offset_ = (checks_end / alignof(Merge) + 1) * alignof(Merge);
  splits_offset_ = merges_offset_ + merges * sizeof(Merge);
  const size_t table_bytes = splits_offset_ + splits * sizeof(Split);
  MLA_ASSIGN_OR_RETURN(table_, device_.Allocate(Memory::kDevice, table_bytes));
  for (Upload& upload : uploads_) {
    MLA_ASSIGN_OR_RETURN(upload.buffer, device_.Allocate(Memory::kPinned, table_bytes));
    MLA_ASSIGN_OR_RETURN(upload.copied, device_.CreateEvent());
  }
  const size_t lse_bytes = tokens * options_.heads * sizeof(float);
  MLA_ASSIGN_OR_RETURN(workspace_, device_.Allocate(Memory::kDevice, scratch_bytes + lse_bytes));

  launch_.visible = At<int32_t>(table_, 0);
  launch_.lse = At<float>(workspace_, scratch_bytes);  // For a caller that does not want it.
  return absl::OkStatus();
}

absl::Status ResidentPlan::Update(const mla_batch* batch, Stream stream) {
  MLA_RETURN_IF_ERROR(fault_);
  // A captured upload would put its own batch back at every replay.
  MLA_ASSIGN_OR_RETURN(const bool capturing, device_.Capturing(stream));
  if (capturing) {
    return absl::InvalidArgumentError(
        "stream is being captured, expected mla_plan_update outside the graph");
  }
  MLA_RETURN_IF_ERROR(ParseBatch(batch, options_, batch_));
  const int32_t max_queries =
      exact() ? std::max(MaxQueries(batch_.items), 1) : options_.max_query_tokens * options_.heads;
  const KernelModel model = ModelFor(max_queries);
  PlanSplits(batch_.items, model, plan_);
  if (!exact()) PadPlan(model);
  if (exact() && checked()) ++plan_.partial_count;  // For CheckPages, as a padded plan's last is.

  fault_ = UploadPlan(stream);
  launch_.plan = {plan_, At<Split>(table_, splits_offset_), At<Merge>(table_, merges_offset_),
                  At<float>(workspace_, 0)};
  extents_ = batch_.extents;
  return fault_;
}

void ResidentPlan::PadPlan(const KernelModel& model) {
  const int32_t idle = model.workers - plan_.worker_count;
  for (Split& split : plan_.splits) {
    if (split.next != kNoSplit) split.next += idle;
  }
  plan_.splits.insert(plan_.splits.begin() + plan_.worker_count, idle, Split{});
  for (int32_t worker = plan_.worker_count; worker < model.workers; ++worker) {
    plan_.splits[worker] = portable::IdleSplit(MaxPartials(model) + worker);
  }
  if (batch_.visible.empty()) batch_.visible.push_back(0);  // Idle workers look at token 0.
  static_cast<PlanCounts&>(plan_) = PaddedCounts(model);
  plan_.max_queries = options_.max_query_tokens * options_.heads;
  // A merge needs a group of queries, and a cut between two workers.
  const int32_t groups = MaxGroups(model, options_.max_query_tokens);
  plan_.merge_count = std::min(groups, model.workers - 1);
  plan_.merges.resize(plan_.merge_count, Merge{});
  // The reduce is tuned for a full batch of equal items, and right for any.
  plan_.max_split_count = std::max((model.workers - 1) / groups + 1, 2);
}

void ResidentPlan::ListChecks(const Buffer& table) const {
  *At<int32_t>(table, checks_offset_) = static_cast<int32_t>(plan_.splits.size());
  auto* check = At<portable::CheckedItem>(table, checks_offset_ + sizeof(int32_t));
  std::fill_n(check, options_.max_items, portable::CheckedItem{});
  std::ranges::copy(batch_.checks, check);
}

absl::Status ResidentPlan::CheckPages(Stream stream, const AttendArgs& launch, int64_t kv_rows) {
  const RowLayout& layout = launch.cache.layout;
  const int64_t pages = (kv_rows - layout.page_tokens() + layout.page_stride) / layout.page_stride;
  return Launch(device_, stream, exact() ? extents_->items : options_.max_items,
                portable::CheckPages::Args{
                    .items = At<portable::CheckedItem>(table_, checks_offset_ + sizeof(int32_t)),
                    .page_table = launch.cache.page_table,
                    .split_count = At<int32_t>(table_, checks_offset_),
                    .splits = At<Split>(table_, splits_offset_),
                    .merges = At<Merge>(table_, merges_offset_),
                    .output = static_cast<uint32_t*>(launch.output),
                    .lse = reinterpret_cast<uint32_t*>(launch.lse),
                    .merge_count = launch.plan.merge_count,
                    .spare_partial = launch.plan.partial_count - 1,
                    .pages = static_cast<int32_t>(pages),
                    .output_words = layout.output_bytes(launch.output_type) / 4});
}

absl::Status ResidentPlan::UploadPlan(Stream stream) {
  std::swap(uploads_[0], uploads_[1]);
  Upload& upload = uploads_[0];
  if (upload.queued) MLA_RETURN_IF_ERROR(upload.copied->Wait());
  std::ranges::copy(batch_.visible, At<int32_t>(upload.buffer, 0));
  *At<int32_t>(upload.buffer, queries_offset_) =
      static_cast<int32_t>(batch_.extents.query_tokens * options_.heads);
  if (checked()) ListChecks(upload.buffer);
  std::ranges::copy(plan_.merges, At<Merge>(upload.buffer, merges_offset_));
  std::ranges::copy(plan_.splits, At<Split>(upload.buffer, splits_offset_));
  MLA_RETURN_IF_ERROR(device_.CopyToDevice(stream, table_.get(), upload.buffer.get(),
                                           splits_offset_ + plan_.splits.size() * sizeof(Split)));
  MLA_RETURN_IF_ERROR(upload.copied->Record(stream));
  upload.queued = true;
  return absl::OkStatus();
}

absl::Status ResidentPlan::Run(const mla_run_args* args, Stream stream) {
  MLA_RETURN_IF_ERROR(fault_);
  if (!extents_) return absl::FailedPreconditionError("plan has no batch: call mla_plan_update");
  MLA_ASSIGN_OR_RETURN(const mla_run_args tensors, ParseRunArgs(args, options_, *extents_));
  const int64_t tokens =
      std::min<int64_t>(tensors.query_tokens, options_.max_items * options_.max_query_tokens);
  AttendArgs planned = launch_;
  planned.cache.page_table = const_cast<int32_t*>(tensors.kv_indices);
  MLA_ASSIGN_OR_RETURN(Layer layer, ParseLayer(tensors, planned, tokens, 0));
  if (tokens == 0 || launch_.plan.worker_count == 0) return absl::OkStatus();
  if (layer.join) layer.join->live_queries = At<int32_t>(table_, queries_offset_);
  if (checked()) fault_ = CheckPages(stream, layer.attend, tensors.kv_rows);
  MLA_RETURN_IF_ERROR(fault_);
  return fault_ = RunLayer(device_, stream, layer);
}

}  // namespace mla::c_api
