#include "kernels/c_api/step_self_test.h"

#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/c_api/choice.h"
#include "kernels/c_api/step.h"
#include "kernels/c_api/write_rows.h"
#include "kernels/device_memory.h"
#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/reference.h"

namespace mla::c_api {
namespace {

constexpr int kTestPages = 4;
constexpr int kTestPageTokens = 96;
constexpr int kTestRows = kTestPages * kTestPageTokens;
constexpr int kTestItems = 2;  // The second is wrong.
constexpr double kTestScale = 0.1;

struct Trial {
  const char* name;
  int heads;
  uint64_t flags;
  std::vector<int32_t> indices;
  std::vector<int32_t> lengths;
  std::vector<int32_t> rows;  // That the first item sees.
};

std::vector<Trial> Trials() {
  // Long enough for a GPU to cut it.
  std::vector<int32_t> rows(kTestRows - 10);
  for (int32_t i = 0; int32_t& row : rows) row = (kTestPageTokens + i++) % kTestRows;
  const std::vector<int32_t> table = {1, 2, 3, 0, 0, kTestPages, -1, -1};
  const std::vector<int32_t> lengths = {kTestRows - 10, kTestPageTokens + 1};
  return {
      {"narrow", 3, 0, table, lengths, rows},
      {"wide", 40, 0, table, lengths, rows},
      {"batch-invariant", 3, MLA_STEP_BATCH_INVARIANT, table, lengths, rows},
      {"sparse", 3, MLA_STEP_SPARSE, {7, -1, 300, 2, 5, -1, kTestRows, 6}, {4, 4}, {7, 300, 2}}};
}

// Exact in bf16.
std::vector<float> TestVectors(int count) {
  std::mt19937 random(count);
  std::uniform_real_distribution<float> uniform(-2, 2);
  std::vector<float> values(size_t{kRowValues} * count);
  for (float& value : values) value = Bf16ToFloat(FloatToBf16(uniform(random)));
  return values;
}

// `cache` has its rows and scales set.
absl::Status RunTrial(Device& device, const Trial& trial, const mla_write_args& cache,
                      const std::vector<double>& stored) {
  const mla_step shape = {.struct_size = sizeof(shape),
                          .items = kTestItems,
                          .query_tokens = 1,
                          .heads = trial.heads,
                          .columns = std::ssize(trial.indices) / kTestItems,
                          .kv_format = cache.kv_format,
                          .kv_pages = kTestPages,
                          .page_tokens = kTestPageTokens,
                          .flags = trial.flags};
  MLA_ASSIGN_OR_RETURN(const Step step, Step::Parse(device, &shape));
  const size_t queries = size_t{kTestItems} * trial.heads;
  const size_t workspace_bytes = step.workspace_bytes() + queries * MLA_STAGING_BYTES;
  const std::vector<float> values = TestVectors(kTestItems * trial.heads);
  constexpr int64_t kOutputBytes = kLatentValues * sizeof(float);
  MLA_ASSIGN_OR_RETURN(const Buffer query, Upload(device, values));
  MLA_ASSIGN_OR_RETURN(const Buffer indices, Upload(device, trial.indices));
  MLA_ASSIGN_OR_RETURN(const Buffer lengths, Upload(device, trial.lengths));
  MLA_ASSIGN_OR_RETURN(const Buffer output,
                       Upload(device, std::vector<float>(queries * kLatentValues)));
  MLA_ASSIGN_OR_RETURN(const Buffer plan, AllocatePoisoned(device, step.plan_bytes()));
  MLA_ASSIGN_OR_RETURN(const Buffer workspace, AllocatePoisoned(device, workspace_bytes));

  const mla_step_tables tables = {sizeof(tables), As<int32_t>(indices), shape.columns,
                                  As<int32_t>(lengths)};
  const mla_run_args args = {.struct_size = sizeof(args),
                             .query = query.get(),
                             .output = output.get(),
                             .query_tokens = kTestItems,
                             .kv = cache.kv,
                             .kv_rows = kTestRows,
                             .kv_scales = cache.kv_scales,
                             .kv_scale_stride = cache.kv_scale_stride,
                             .softmax_scale = kTestScale,
                             .output_dtype = MLA_OUTPUT_F32,
                             .query_dtype = MLA_DTYPE_F32,
                             .output_strides = {kOutputBytes, kTestItems * kOutputBytes},
                             .workspace = workspace.get(),
                             .workspace_bytes = workspace_bytes};
  MLA_RETURN_IF_ERROR(step.Plan(&tables, {plan.get(), step.plan_bytes()}, device.stream()));
  MLA_RETURN_IF_ERROR(step.Run({plan.get(), step.plan_bytes()}, &args, device.stream()));
  MLA_ASSIGN_OR_RETURN(const auto results,
                       Download<float>(device, output.get(), queries * kLatentValues));

  std::vector<double> items[kTestItems];
  for (size_t i = 0; const float value : results)
    items[i++ / kLatentValues % kTestItems].push_back(value);
  const reference::Answer expected = reference::Attend(
      std::vector<double>(values.begin(), values.begin() + int64_t{trial.heads} * kRowValues),
      trial.rows.size(), [&](size_t i) { return &stored[size_t{kRowValues} * trial.rows[i]]; },
      kTestScale);
  const double error = reference::WorstQueryError(items[0], expected.output);
  const bool right = error <= reference::kDefaultBound;
  if (right && std::ranges::all_of(items[1], [](double value) { return std::isnan(value); })) {
    return absl::OkStatus();
  }
  return absl::InternalError(absl::StrCat(
      "the ", device.info().backend, " backend failed the self-test of a ", trial.name,
      " step: ", right ? "a wrong item did not get NaN" : absl::StrCat("its error is ", error)));
}

}  // namespace

absl::Status SelfTestSteps(Device& device, KvFormat format) {
  const RowLayout layout = PackedLayout(format);
  const std::vector<float> values = TestVectors(kTestRows);
  std::vector<int32_t> order(kTestRows);
  std::iota(order.begin(), order.end(), 0);
  MLA_ASSIGN_OR_RETURN(const Buffer rows, Upload(device, values));
  MLA_ASSIGN_OR_RETURN(const Buffer slots, Upload(device, order));
  MLA_ASSIGN_OR_RETURN(const Buffer kv,
                       AllocatePoisoned(device, order.size() * layout.row_bytes()));
  const mla_write_args cache = {.struct_size = sizeof(cache),
                                .count = kTestRows,
                                .rows = rows.get(),
                                .rows_dtype = MLA_DTYPE_F32,
                                .slots = slots.get(),
                                .slot_bytes = sizeof(int32_t),
                                .kv_format = static_cast<int64_t>(format),
                                .kv_pages = kTestPages,
                                .page_tokens = kTestPageTokens,
                                .kv = kv.get(),
                                .kv_scales = layout.scale_bytes() > 0
                                                 ? kv.get() + order.size() * layout.data_bytes()
                                                 : nullptr,
                                .kv_scale_stride = layout.scale_bytes()};
  MLA_RETURN_IF_ERROR(WriteRows(device, &cache, device.stream()));

  const EncodedRows encoded = EncodeRows(format, values);
  const std::vector<double> stored = reference::Decode(encoded.dtype, encoded.data, encoded.scales);
  for (const Trial& trial : Trials()) MLA_RETURN_IF_ERROR(RunTrial(device, trial, cache, stored));
  return absl::OkStatus();
}

// Every code is 1, so a key's scale decides its score.
absl::Status SelfTestChoice(Device& device) {
  struct Page {
    std::array<uint8_t, size_t{4} * kIndexKeyWidth> codes;
    std::array<float, 4> scales;
  };
  std::vector<Page> pages = {{.scales = {6, 2, 7, 9}}, {.scales = {1, 8, 3, 4}}};
  for (Page& page : pages) page.codes.fill(FloatToFp8(1));
  const std::vector<int32_t> expected = {5, 0, 2, kWrongRow, kWrongRow, kWrongRow};
  MLA_ASSIGN_OR_RETURN(const Buffer keys, Upload(device, pages));
  MLA_ASSIGN_OR_RETURN(const Buffer table, Upload<int32_t>(device, {1, 0, 0, 2}));
  MLA_ASSIGN_OR_RETURN(const Buffer lengths, Upload<int32_t>(device, {7, 5}));
  MLA_ASSIGN_OR_RETURN(const Buffer weights, Upload<float>(device, {1, 1}));
  MLA_ASSIGN_OR_RETURN(const Buffer slots,
                       AllocatePoisoned(device, expected.size() * sizeof(int32_t)));
  mla_choose_args args = {.struct_size = sizeof(args),
                          .items = kTestItems,
                          .query_tokens = 1,
                          .heads = 1,
                          .columns = 2,
                          .page_tokens = 4,
                          .top_k = 3,
                          .key_pages = 2,
                          .keys = keys.get(),
                          .key_page_bytes = sizeof(Page),
                          .key_scales = As<float>(keys) + sizeof(Page::codes) / sizeof(float),
                          .scale_page_bytes = sizeof(Page),
                          .query = keys.get(),
                          .query_dtype = MLA_DTYPE_FP8,
                          .weights = As<float>(weights),
                          .slots = As<int32_t>(slots)};
  MLA_ASSIGN_OR_RETURN(const Choice sizes, Choice::Parse(&args));
  args.workspace_bytes = sizes.workspace_bytes();
  MLA_ASSIGN_OR_RETURN(const Buffer workspace, AllocatePoisoned(device, args.workspace_bytes));
  args.workspace = workspace.get();
  const mla_step_tables tables = {sizeof(tables), As<int32_t>(table), 2, As<int32_t>(lengths)};
  MLA_ASSIGN_OR_RETURN(const Choice choice, Choice::Parse(&args));
  MLA_RETURN_IF_ERROR(choice.Run(device, &tables, device.stream()));
  MLA_ASSIGN_OR_RETURN(const auto actual, Download<int32_t>(device, slots.get(), expected.size()));
  if (actual == expected) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the ", device.info().backend,
                                          " backend failed the self-test of a choice of rows"));
}

}  // namespace mla::c_api
