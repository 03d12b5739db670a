#include "kernels/c_api/resident_plan.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace mla::c_api {
namespace {

// The counts of a padded plan, as far as they do not depend on the batch's size. It has the
// planner's partials, and one for each idle worker to write its empty result to.
PlanCounts PaddedCounts(const KernelModel& model) {
  return {.worker_count = model.workers,
          .partial_count = MaxPartials(model) + model.workers,
          .group_queries = model.group_queries};
}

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
  return options_.max_items * ((query_tokens * options_.heads - 1) / model.group_queries + 1);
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
  merges_offset_ = (tokens * sizeof(int32_t) / alignof(Merge) + 1) * alignof(Merge);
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
      exact() ? std::max(batch_.max_queries, 1) : options_.max_query_tokens * options_.heads;
  const KernelModel model = ModelFor(max_queries);
  PlanSplits(batch_.items, model, plan_);
  if (!exact()) PadPlan(model);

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
    plan_.splits[worker] = {
        .query_count = 1, .partial = MaxPartials(model) + worker, .next = kNoSplit};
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

absl::Status ResidentPlan::UploadPlan(Stream stream) {
  std::swap(uploads_[0], uploads_[1]);
  Upload& upload = uploads_[0];
  if (upload.queued) MLA_RETURN_IF_ERROR(upload.copied->Wait());
  std::ranges::copy(batch_.visible, At<int32_t>(upload.buffer, 0));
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
  if (tensors.query_tokens == 0 || launch_.plan.worker_count == 0) return absl::OkStatus();

  AttendArgs launch = launch_;
  // CacheView also serves the row writer; attention only reads.
  launch.cache.rows = static_cast<uint8_t*>(const_cast<void*>(tensors.kv));
  launch.cache.scales = static_cast<uint8_t*>(const_cast<void*>(tensors.kv_scales));
  launch.cache.page_table = const_cast<int32_t*>(tensors.kv_indices);
  if (tensors.kv_scales != nullptr) {
    launch.cache.layout.scale_stride = static_cast<int32_t>(tensors.kv_scale_stride);
  }
  launch.query = static_cast<const uint16_t*>(tensors.query);
  launch.query_scales = tensors.query_scales;
  launch.output = tensors.output;
  launch.output_type = static_cast<OutputType>(tensors.output_dtype);
  if (tensors.lse != nullptr) launch.lse = tensors.lse;
  launch.softmax_scale = static_cast<float>(tensors.softmax_scale);
  return fault_ = device_.Attend(stream, launch);
}

}  // namespace mla::c_api
