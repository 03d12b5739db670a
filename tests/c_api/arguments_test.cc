// What the C interface refuses.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <type_traits>

#include "kernels/rows/codec.h"
#include "tests/c_api/owners.h"

namespace mla::c_api {
namespace {

void ExpectRefused(mla_status status, const std::string& message) {
  EXPECT_EQ(status, MLA_INVALID_ARGUMENT) << message;
  EXPECT_THAT(mla_last_error(), testing::StartsWith(message));
}

// Valid arguments: one head, and two items of one fp8 page each, whose rows are all 1.
class ArgumentsTest : public testing::Test {
 protected:
  ArgumentsTest() { kv_.fill(FloatToFp8(1)); }

  mla_status Create() {
    mla_plan* plan = nullptr;
    const mla_status status = mla_plan_create(device_.get(), &options_, &plan);
    if (plan != nullptr) plan_.reset(plan);
    return status;
  }
  mla_status Update() { return mla_plan_update(plan_.get(), &batch_, nullptr); }
  mla_status Measure() {
    size_t workspace_bytes = 0;
    return mla_step_measure(device_.get(), &step_, &plan_bytes_, &workspace_bytes);
  }
  mla_status RunPlan() { return mla_plan_run(plan_.get(), &args_, nullptr); }

  // Makes `call` with one field changed, and then puts the field back.
  template <typename Field>
  void Refuses(mla_status (ArgumentsTest::*call)(), Field& field, std::type_identity_t<Field> value,
               const std::string& message) {
    std::swap(field, value);
    ExpectRefused((this->*call)(), message);
    field = value;
  }

  static constexpr auto kCreate = &ArgumentsTest::Create;
  static constexpr auto kUpdate = &ArgumentsTest::Update;
  static constexpr auto kMeasure = &ArgumentsTest::Measure;
  static constexpr auto kRun = &ArgumentsTest::RunPlan;

  alignas(16) std::array<uint16_t, 2 * kRowValues> query_ = {};
  alignas(16) std::array<uint16_t, 2 * kLatentValues> output_ = {};
  alignas(16) std::array<uint8_t, 8 * kRowValues> kv_;
  float scale_ = 3;
  std::array<int32_t, 3> qo_indptr_ = {0, 1, 2};
  std::array<int32_t, 3> kv_indptr_ = {0, 1, 2};
  std::array<int32_t, 2> last_page_lens_ = {4, 1};
  std::array<int32_t, 2> visible_ = {4, 1};
  std::array<int32_t, 2> pages_ = {1, 0};

  OwnedDevice device_ = Open("cpu", 1);
  OwnedPlan plan_;
  mla_plan_options options_ = {sizeof(options_), MLA_KV_FP8, 4, 1, 2, 1};
  mla_step step_ = {sizeof(step_), 2, 1, 1, 1, MLA_KV_FP8, 2, 4};
  size_t plan_bytes_ = 0;
  mla_batch batch_ = {sizeof(batch_),         2,
                      qo_indptr_.data(),      kv_indptr_.data(),
                      last_page_lens_.data(), visible_.data()};
  mla_run_args args_ = {.struct_size = sizeof(args_),
                        .query = query_.data(),
                        .output = output_.data(),
                        .query_tokens = 2,
                        .kv = kv_.data(),
                        .kv_rows = 8,
                        .kv_scales = &scale_,
                        .kv_indices = pages_.data(),
                        .kv_indices_count = 2,
                        .softmax_scale = 1};
};

TEST_F(ArgumentsTest, DeviceOptions) {
  const auto open = [](mla_device_options options) {
    options.struct_size = sizeof(options);
    mla_device* device = nullptr;
    return mla_device_open(&options, &device);
  };
  ExpectRefused(open({}), "backend is NULL, expected the one that holds your tensors");
  ExpectRefused(open({.backend = "auto"}), "backend is auto");
  ExpectRefused(open({.backend = "tpu"}), "backend is \"tpu\"");
  ExpectRefused(open({.backend = "cpu", .kernels = "mmx"}), "kernels is \"mmx\"");
  ExpectRefused(open({.backend = "cpu", .cpu_threads = 1L << 32}), "cpu_threads is 4294967296");
}

TEST_F(ArgumentsTest, NullHandlesAndStructs) {
  mla_device* device = nullptr;
  mla_plan* plan = nullptr;
  ASSERT_EQ(Create(), MLA_OK);
  ASSERT_EQ(Update(), MLA_OK);
  ExpectRefused(mla_device_open(nullptr, &device), "options is NULL");
  ExpectRefused(mla_device_open(nullptr, nullptr), "device is NULL");
  ExpectRefused(mla_plan_create(nullptr, &options_, &plan), "device is NULL");
  ExpectRefused(mla_plan_create(device_.get(), nullptr, &plan), "options is NULL");
  ExpectRefused(mla_plan_create(device_.get(), &options_, nullptr), "plan is NULL");
  ExpectRefused(mla_plan_update(nullptr, &batch_, nullptr), "plan is NULL");
  ExpectRefused(mla_plan_update(plan_.get(), nullptr, nullptr), "batch is NULL");
  ExpectRefused(mla_plan_run(nullptr, &args_, nullptr), "plan is NULL");
  ExpectRefused(mla_plan_run(plan_.get(), nullptr, nullptr), "args is NULL");
  mla_plan_destroy(nullptr);
  mla_device_close(nullptr);
}

TEST_F(ArgumentsTest, PlanOptions) {
  Refuses(kCreate, options_.struct_size, 0, "struct_size is 0, expected sizeof(*options)");
  Refuses(kCreate, options_.kv_format, 0, "kv_format is 0");
  Refuses(kCreate, options_.page_tokens, 48, "page_tokens is 48");
  Refuses(kCreate, options_.page_tokens, 512, "page_tokens is 512");
  Refuses(kCreate, options_.page_tokens, INT32_MIN, "page_tokens is -2147483648");
  Refuses(kCreate, options_.heads, 0, "heads is 0, expected 1 to 128");
  Refuses(kCreate, options_.heads, 129, "heads is 129");
  Refuses(kCreate, options_.max_query_tokens, 8193, "max_query_tokens is 8193, expected 1 to 8192");
  Refuses(kCreate, options_.max_items, 0, "max_items is 0");
  Refuses(kCreate, options_.max_items, INT32_MAX, "max_items is 2147483647, expected 1 to 1048576");
  Refuses(kCreate, options_.precision, 4, "precision is 4");
  Refuses(kCreate, options_.flags, 4, "flags is 4");
}

TEST_F(ArgumentsTest, ARefusedBatchLeavesTheLastOneInPlace) {
  ASSERT_EQ(Create(), MLA_OK);
  EXPECT_EQ(RunPlan(), MLA_FAILED_PRECONDITION);
  ASSERT_EQ(Update(), MLA_OK);
  Refuses(kUpdate, batch_.items, 3, "items is 3, expected 0 to 2 (the plan's max_items)");
  Refuses(kUpdate, batch_.items, -1, "items is -1");
  Refuses(kUpdate, batch_.qo_indptr, nullptr, "qo_indptr is NULL");
  Refuses(kUpdate, batch_.kv_indptr, nullptr, "kv_indptr is NULL");
  Refuses(kUpdate, batch_.kv_last_page_lens, nullptr, "kv_last_page_lens is NULL");
  Refuses(kUpdate, qo_indptr_[0], 1, "qo_indptr[0] is 1, expected 0");
  Refuses(kUpdate, qo_indptr_[2], 0, "qo_indptr[2] is 0, expected 1 to 2");
  Refuses(kUpdate, qo_indptr_[2], 3, "qo_indptr[2] is 3, expected 1 to 2");
  Refuses(kUpdate, kv_indptr_[0], -1, "kv_indptr[0] is -1");
  Refuses(kUpdate, kv_indptr_[2], 0, "kv_indptr[2] is 0");
  Refuses(kUpdate, kv_indptr_[2], INT32_MAX, "kv_indptr[2] is 2147483647");
  Refuses(kUpdate, last_page_lens_[1], 0, "kv_last_page_lens[1] is 0, expected 1 to 4");
  Refuses(kUpdate, last_page_lens_[1], 5, "kv_last_page_lens[1] is 5");
  Refuses(kUpdate, visible_[1], 2, "visible_rows[1] is 2, expected 0 to 1");
  Refuses(kUpdate, visible_[0], -1, "visible_rows[0] is -1");
  ASSERT_EQ(RunPlan(), MLA_OK);
  EXPECT_THAT(output_, testing::Each(FloatToBf16(3)));
}

TEST_F(ArgumentsTest, PagedTensors) {
  ASSERT_EQ(Create(), MLA_OK);
  ASSERT_EQ(Update(), MLA_OK);
  Refuses(kRun, args_.query, nullptr, "query is NULL");
  Refuses(kRun, args_.query, &query_[4], "query is 0x");
  Refuses(kRun, args_.output, nullptr, "output is NULL");
  Refuses(kRun, args_.output, &output_[1], "output is 0x");
  Refuses(kRun, args_.query_tokens, 1, "query_tokens is 1, expected 2 to");
  Refuses(kRun, args_.kv, nullptr, "kv is NULL");
  Refuses(kRun, args_.kv, &kv_[8], "kv is 0x");
  Refuses(kRun, args_.kv_rows, 0, "kv_rows is 0");
  Refuses(kRun, args_.kv_rows, 7, "kv_rows is 7, expected whole pages of 4");
  Refuses(kRun, args_.kv_rows, 1L << 31, "kv_rows is 2147483648");
  Refuses(kRun, args_.kv_scales, nullptr, "kv_scales is NULL");
  Refuses(kRun, args_.kv_scales, &kv_[2], "kv_scales is 0x");
  Refuses(kRun, args_.kv_scale_stride, 1, "kv_scale_stride is 1, expected a multiple of 4");
  Refuses(kRun, args_.kv_scale_stride, -4, "kv_scale_stride is -4");
  Refuses(kRun, args_.kv_indices, nullptr, "kv_indices is NULL");
  Refuses(kRun, args_.kv_indices_count, 1, "kv_indices_count is 1, expected 2 to");
  Refuses(kRun, args_.output_dtype, 2, "output_dtype is 2, expected MLA_OUTPUT_BF16 or");
  for (const double scale : {0.0, -1.0, 1e-60, 1e60, double{NAN}}) {
    Refuses(kRun, args_.softmax_scale, scale, "softmax_scale is ");
  }
  EXPECT_THAT(output_, testing::Each(0));
}

TEST_F(ArgumentsTest, TensorsOfOtherLayouts) {
  options_.page_tokens = 0;
  options_.kv_format = MLA_KV_MXFP4;
  batch_.visible_rows = nullptr;
  ASSERT_EQ(Create(), MLA_OK);
  ASSERT_EQ(Update(), MLA_OK);
  ExpectRefused(RunPlan(), "kv_indices is set, expected NULL");
  args_.kv_indices = nullptr;
  Refuses(kRun, args_.kv_rows, 1, "kv_rows is 1, expected 2 to");
  Refuses(kRun, args_.kv_scale_stride, 17, "kv_scale_stride is 17, expected 18 to");

  options_.kv_format = MLA_KV_BF16;
  ASSERT_EQ(Create(), MLA_OK);
  ASSERT_EQ(Update(), MLA_OK);
  ExpectRefused(RunPlan(), "kv_scales is set, expected NULL for a bf16 cache");
}

TEST_F(ArgumentsTest, StridesAndWorkspace) {
  Refuses(kCreate, options_.kv_page_stride, 3, "kv_page_stride is 3, expected 4 to");
  ASSERT_EQ(Create(), MLA_OK);
  ASSERT_EQ(Update(), MLA_OK);
  Refuses(kRun, args_.kv_row_stride, 560, "kv_row_stride is 560, expected 576 to");
  Refuses(kRun, args_.kv_row_stride, 584, "kv_row_stride is 584, expected a multiple of 16");
  Refuses(kRun, args_.query_strides, {-16, 16}, "query_strides is -16");
  Refuses(kRun, args_.query_dtype, 4, "query_dtype is 4");
  Refuses(kRun, args_.query_dtype, MLA_DTYPE_FP8, "workspace_bytes is 0, expected at least 6432");
  const auto* const floats = static_cast<const float*>(args_.query);
  Refuses(kRun, args_.sinks, floats, "workspace_bytes is 0, expected at least 6432");
  Refuses(kRun, args_.prior_output, floats, "prior_lse");
  Refuses(kRun, args_.prior_lse, floats, "prior_output");
  Refuses(kRun, args_.flags, 4, "flags is 4, expected a sum of MLA_RUN_ flags");
  Refuses(kRun, args_.output_strides, {2048, 1024}, "output_strides is set");
  Refuses(kRun, args_.output, &query_[8], "output is over part of the query");
}

TEST_F(ArgumentsTest, Steps) {
  ASSERT_EQ(Measure(), MLA_OK);
  Refuses(kMeasure, step_.items, -1, "items is -1");
  Refuses(kMeasure, step_.query_tokens, 8193, "query_tokens is 8193, expected 1 to 8192");
  Refuses(kMeasure, step_.heads, 0, "heads is 0");
  Refuses(kMeasure, step_.columns, 0, "columns is 0");
  Refuses(kMeasure, step_.columns, 1 << 30, "columns is 1073741824, expected 1 to 268435456");
  Refuses(kMeasure, step_.kv_pages, 1 << 29, "kv_pages is 536870912, expected 1 to 536870911");
  Refuses(kMeasure, step_.kv_page_stride, 2, "kv_page_stride is 2");
  Refuses(kMeasure, step_.flags, 8, "flags is 8");

  void* memory = nullptr;
  ASSERT_EQ(mla_device_allocate(device_.get(), plan_bytes_, &memory), MLA_OK);
  mla_step_tables tables = {sizeof(tables), pages_.data(), 1};
  const auto plan = [&](size_t bytes) {
    return mla_step_plan(device_.get(), &step_, &tables, memory, bytes, nullptr);
  };
  const auto run = [&] {
    return mla_step_run(device_.get(), &step_, memory, plan_bytes_, &args_, nullptr);
  };
  ExpectRefused(plan(plan_bytes_), "lengths is NULL");
  tables.lengths = last_page_lens_.data();
  ExpectRefused(plan(plan_bytes_ - 1), "plan_bytes is ");
  ASSERT_EQ(plan(plan_bytes_), MLA_OK);
  ExpectRefused(run(), "kv_indices is set");
  args_.kv_indices = nullptr;
  ExpectRefused(run(), "workspace_bytes is 0");
  args_.output_strides = {1008, 1024};
  ExpectRefused(run(), "output_strides is {1008, 1024}, expected outputs that do not overlap");
  args_.kv_rows = 7;
  ExpectRefused(run(), "kv_rows is 7, expected 8 to");
}

TEST_F(ArgumentsTest, AnOlderStructLacksTheOutputDtype) {
  ASSERT_EQ(Create(), MLA_OK);
  ASSERT_EQ(Update(), MLA_OK);
  args_.struct_size = offsetof(mla_run_args, output_dtype);
  args_.output_dtype = 77;
  EXPECT_EQ(RunPlan(), MLA_OK);
}

TEST_F(ArgumentsTest, ANewerStructIsTakenUnlessItUsesItsNewFields) {
  ASSERT_EQ(Create(), MLA_OK);
  struct {
    mla_batch known;
    int64_t added = 0;
  } newer = {batch_};
  newer.known.struct_size = sizeof(newer);
  EXPECT_EQ(mla_plan_update(plan_.get(), &newer.known, nullptr), MLA_OK);
  newer.added = 1;
  ExpectRefused(mla_plan_update(plan_.get(), &newer.known, nullptr), "batch sets a field at byte");
}

}  // namespace
}  // namespace mla::c_api
