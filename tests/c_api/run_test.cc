// The C interface's answers, with plans that the host makes.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "kernels/cpu/cpu_device.h"
#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/reference.h"
#include "tests/c_api/fixture.h"

namespace mla::c_api {
namespace {

AttendArgs last_cpu_launch;

struct ItemSize {
  int32_t query_tokens;
  int32_t rows;
};

class LibraryTest : public BackendTest {
 protected:
  // The cpu backend has no graphs. To freeze a launch as a graph would, this swaps in kernels that
  // note their arguments, so it must come before Prepare.
  void RecordCpuLaunches() {
    static cpu::KernelSet recording = cpu::kPortable;
    recording.attend = [](const AttendArgs& args, const Split& split, ForeignCache foreign,
                          void* scratch) {
      if (std::memcmp(&split, args.plan.splits, sizeof(split)) == 0) last_cpu_launch = args;
      cpu::kPortable.attend(args, split, foreign, scratch);
    };
    handle_->shared->device = cpu::OpenDeviceWith(recording, /*threads=*/5).value();
    device_ = handle_->shared->device.get();
  }

  // Makes a plan, and tensors with room for `kv_rows` rows.
  void Prepare(const mla_plan_options& options, int64_t scale_stride, int64_t kv_rows) {
    options_ = options;
    plan_ = CreatePlan(handle_, options);
    ASSERT_TRUE(plan_) << mla_last_error();
    const int64_t tokens = options.max_items * options.max_query_tokens;
    const int64_t queries = tokens * options.heads;
    const int64_t pages = options.page_tokens == 0 ? 0 : kv_rows / options.page_tokens;
    const int64_t scale_bytes = (kv_rows - 1) * scale_stride + ScaleBytes(format());
    args_ = {.struct_size = sizeof(args_),
             .query = Allocate<uint16_t>(queries * kRowValues),
             .output = Allocate<uint16_t>(queries * kLatentValues),
             .lse = Allocate<float>(queries),
             .query_tokens = tokens,
             .kv = Allocate<uint8_t>(kv_rows * DataBytes(format())),
             .kv_rows = kv_rows,
             .kv_scales = Allocate<uint8_t>(scale_bytes),
             .kv_scale_stride = scale_stride,
             .kv_indices = Allocate<int32_t>(pages),
             .kv_indices_count = pages,
             .softmax_scale = kSoftmaxScale};
  }

  // Lays out a batch in shuffled pages, and plans it.
  void Update(const std::vector<ItemSize>& items, const std::vector<int32_t>& visible = {}) {
    const int32_t page_tokens = std::max(options_.page_tokens, 1);
    std::vector<int32_t> pages(args_.kv_rows / page_tokens);
    std::iota(pages.begin(), pages.end(), 0);
    if (args_.kv_indices != nullptr) {
      std::ranges::shuffle(pages, random_);
      Upload(args_.kv_indices, pages);
    }
    std::vector<int32_t> qo_indptr = {0}, kv_indptr = {1}, last_page_lens;
    slots_.clear();
    tokens_.clear();
    for (const ItemSize item : items) {
      for (int32_t token = 0; token < item.query_tokens; ++token) {
        const int32_t causal = std::max(item.rows - item.query_tokens + token + 1, 0);
        tokens_.push_back({slots_.size(), visible.empty() ? causal : visible[tokens_.size()]});
      }
      for (int32_t row = 0; row < item.rows; ++row) {
        slots_.push_back(pages.at(kv_indptr.back() + row / page_tokens) * page_tokens +
                         row % page_tokens);
      }
      qo_indptr.push_back(qo_indptr.back() + item.query_tokens);
      kv_indptr.push_back(kv_indptr.back() + (item.rows + page_tokens - 1) / page_tokens);
      last_page_lens.push_back(item.rows == 0 ? 0 : (item.rows - 1) % page_tokens + 1);
    }
    const mla_batch batch = {sizeof(batch),
                             std::ssize(items),
                             qo_indptr.data(),
                             kv_indptr.data(),
                             page_tokens > 1 ? last_page_lens.data() : nullptr,
                             visible.empty() ? nullptr : visible.data()};
    ASSERT_EQ(mla_plan_update(plan_.get(), &batch, device_->stream().native), MLA_OK)
        << mla_last_error();
  }

  absl::Status RunPlan() {
    const mla_status status = mla_plan_run(plan_.get(), &args_, device_->stream().native);
    return {static_cast<absl::StatusCode>(status), mla_last_error()};
  }

  // Fills the tensors as for a new layer, runs, and compares every token with the reference.
  void CheckLayer(const Device::Work& run) {
    const size_t heads = options_.heads;
    const std::vector<double> rows = FillCache();
    const std::vector<double> queries = FillQueries();
    std::vector<uint16_t> codes(args_.query_tokens * heads * kLatentValues, kUntouched);
    std::vector<float> lse(args_.query_tokens * heads, 1e9f);
    Upload(args_.output, codes);
    if (args_.lse != nullptr) Upload(args_.lse, lse);
    ASSERT_EQ(run(), absl::OkStatus());
    Download(codes, args_.output);
    if (args_.lse != nullptr) Download(lse, args_.lse);

    std::vector<double> output(codes.size());
    std::ranges::transform(codes, output.begin(), Bf16ToFloat);
    for (size_t first = 0; const Token token : tokens_) {
      const reference::Answer expected = reference::Attend(
          std::span(queries).subspan(first * kRowValues, heads * kRowValues),
          std::span(rows).subspan(token.first_row * kRowValues, token.visible * kRowValues),
          kSoftmaxScale);
      const auto actual = std::span(output).subspan(first * kLatentValues, heads * kLatentValues);
      SCOPED_TRACE(testing::Message() << "token " << first / heads);
      const auto own_lse = std::span(lse).subspan(first, args_.lse != nullptr ? heads : 0);
      if (std::cmp_equal(first / heads, nan_token_)) {
        ExpectNan(actual, own_lse);
      } else {
        ExpectRight(actual, own_lse, reference::WithSinks(expected, sinks_));
      }
      first += heads;
    }
    const auto beyond = std::span(codes).subspan(tokens_.size() * heads * kLatentValues);
    EXPECT_EQ(std::ranges::count(beyond, kUntouched), std::ssize(beyond));
  }

  void CheckLayer() {
    CheckLayer([this] { return RunPlan(); });
  }

  OwnedPlan plan_;
  mla_run_args args_ = {};
  int nan_token_ = -1;
  std::vector<float> sinks_;

 private:
  struct Token {
    size_t first_row;  // Of its item, in slots_.
    int32_t visible;
  };

  KvFormat format() const { return static_cast<KvFormat>(options_.kv_format); }

  // Both return the values that they stored.
  std::vector<double> FillCache() {
    EncodedRows rows = RandomRows(format(), slots_.size());
    const size_t data_bytes = DataBytes(format());
    const size_t scale_bytes = ScaleBytes(format());
    const size_t stride = args_.kv_scale_stride;
    if (stride == 0) rows.scales.resize(scale_bytes);
    std::vector<uint8_t> data(args_.kv_rows * data_bytes, kPoison);
    std::vector<uint8_t> scales((args_.kv_rows - 1) * stride + scale_bytes, kPoison);
    for (size_t row = 0; const int64_t slot : slots_) {
      std::copy_n(&rows.data[row * data_bytes], data_bytes, &data[slot * data_bytes]);
      std::copy_n(rows.scales.data() + (stride == 0 ? 0 : row * scale_bytes), scale_bytes,
                  scales.data() + slot * stride);
      ++row;
    }
    Upload(args_.kv, data);
    Upload(args_.kv_scales, scales);
    return reference::Decode(rows.dtype, rows.data, rows.scales);
  }

  std::vector<double> FillQueries() {
    const size_t count = tokens_.size() * options_.heads;
    const EncodedRows query = RandomRows(KvFormat::kBf16, count);
    Upload(args_.query, query.data);
    std::vector<double> values = reference::Decode(DType::kBf16, query.data);
    if (args_.query_scales != nullptr) {
      std::vector<float> scales(count);
      for (size_t i = 0; i < count; ++i) scales[i] = 0.3f * static_cast<float>(i % 7) - 0.5f;
      Upload(args_.query_scales, scales);
      for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[i / kRowValues];
    }
    return values;
  }

  mla_plan_options options_ = {};
  std::vector<int64_t> slots_;  // Of the items' rows, in order.
  std::vector<Token> tokens_;
};

TEST_P(LibraryTest, RaggedBatchInEveryLayout) {
  struct Layout {
    int32_t format;
    int32_t page_tokens;
    int64_t scale_stride;
  };
  for (const Layout layout : {Layout{MLA_KV_BF16, 0, 0},
                              {MLA_KV_BF16, 16, 0},
                              {MLA_KV_FP8, 0, 0},
                              {MLA_KV_FP8, 1, 0},
                              {MLA_KV_FP8, 256, 12},
                              {MLA_KV_MXFP4, 0, 24},
                              {MLA_KV_MXFP4, 1, 18},
                              {MLA_KV_MXFP4, 64, 19}}) {
    SCOPED_TRACE(testing::Message()
                 << "format " << layout.format << ", pages of " << layout.page_tokens);
    ASSERT_NO_FATAL_FAILURE(Prepare({.kv_format = layout.format,
                                     .page_tokens = layout.page_tokens,
                                     .heads = 5,
                                     .max_items = 7,
                                     .max_query_tokens = 3},
                                    layout.scale_stride, /*kv_rows=*/2048));
    Update({{1, 65}, {0, 9}, {3, 300}, {1, 0}, {3, 2}, {2, 64}});
    CheckLayer();
  }
}

TEST_P(LibraryTest, Float32OutputsRoundToTheBf16Ones) {
  Prepare({.kv_format = MLA_KV_FP8,
           .heads = 3,
           .max_items = 2,
           .max_query_tokens = 1,
           .precision = MLA_PRECISION_BF16},
          4, 1024);
  Update({{1, 900}, {1, 5}});
  CheckLayer();
  std::vector<uint16_t> codes(args_.query_tokens * 3 * kLatentValues);
  Download(codes, args_.output);

  std::vector<float> values(codes.size());
  args_.output = Allocate<float>(values.size());
  args_.output_dtype = MLA_OUTPUT_F32;
  ASSERT_EQ(RunPlan(), absl::OkStatus());
  Download(values, args_.output);
  EXPECT_TRUE(std::ranges::equal(values, codes, {}, FloatToBf16));
  EXPECT_FALSE(std::ranges::equal(values, codes, {}, {}, Bf16ToFloat));
}

TEST_P(LibraryTest, ContiguousCacheMayEndAtTheLastRow) {
  Prepare({.kv_format = MLA_KV_MXFP4, .heads = 16, .max_items = 1, .max_query_tokens = 1},
          kMxGroups, /*kv_rows=*/34);
  Update({{1, 33}});
  CheckLayer();
}

TEST_P(LibraryTest, VisibleRowsAndQueryScalesWithoutLse) {
  Prepare({.kv_format = MLA_KV_BF16, .heads = 3, .max_items = 2, .max_query_tokens = 8}, 0, 1024);
  args_.lse = nullptr;
  args_.query_scales = Allocate<float>(args_.query_tokens * 3);
  Update({{8, 700}, {2, 10}}, {700, 0, 1, 699, 64, 700, 300, 5, 10, 10});
  CheckLayer();
}

TEST_P(LibraryTest, ExactLaunchServesEveryLayerOfEveryBatch) {
  Prepare({.kv_format = MLA_KV_FP8,
           .page_tokens = 64,
           .heads = 24,
           .max_items = 3,
           .max_query_tokens = 4,
           .flags = MLA_PLAN_EXACT_LAUNCH},
          0, 1024);
  for (const auto& items : {std::vector<ItemSize>{{1, 700}}, {}, {{4, 70}, {1, 3}, {3, 130}}}) {
    Update(items);
    CheckLayer();
    CheckLayer();
  }
}

TEST_P(LibraryTest, CapturedSinksLeaveTokensBeyondTheBatchAlone) {
  Prepare({.kv_format = MLA_KV_BF16,
           .page_tokens = 16,
           .heads = 3,
           .max_items = 4,
           .max_query_tokens = 2},
          0, 256);
  sinks_ = {2, -INFINITY, 9};
  args_.sinks = OnDevice(sinks_);
  args_.workspace_bytes = args_.query_tokens * sinks_.size() * MLA_STAGING_BYTES;
  args_.workspace = Allocate<uint8_t>(args_.workspace_bytes);
  Update({});
  const auto replay = device_->Capture(device_->stream(), [this] { return RunPlan(); });
  ASSERT_TRUE(replay.ok()) << replay.status();
  for (const auto& items : {std::vector<ItemSize>{{2, 100}, {2, 1}, {1, 30}}, {{1, 5}}}) {
    Update(items);
    CheckLayer(*replay);
  }
}

TEST_P(LibraryTest, CapturedRunFollowsLaterUpdates) {
  const bool cpu = device_->info().backend == "cpu";
  if (cpu) RecordCpuLaunches();
  Prepare({.kv_format = MLA_KV_FP8,
           .page_tokens = 16,
           .heads = 16,
           .max_items = 40,
           .max_query_tokens = 2},
          0, 4096);
  Update({});
  auto replay = device_->Capture(device_->stream(), [this] { return RunPlan(); });
  ASSERT_TRUE(replay.ok()) << replay.status();
  if (cpu) {
    ASSERT_EQ(RunPlan(), absl::OkStatus());
    replay = [this, launch = last_cpu_launch] { return device_->Attend({}, launch); };
  }
  for (const auto& items : {std::vector<ItemSize>{{1, 5}},
                            {{2, 4000}},
                            std::vector<ItemSize>(40, {1, 20}),
                            {},
                            {{1, 900}, {2, 1}, {2, 600}}}) {
    // Only the last of the updates that are queued together counts.
    Update({{2, 77}});
    Update({{1, 1}, {1, 2000}});
    Update(items);
    CheckLayer(*replay);
  }
}

TEST_P(LibraryTest, UpdateRefusesToBeCapturedAndKeepsItsBatch) {
  if (device_->info().backend == "cpu") GTEST_SKIP() << "the cpu backend has no graphs";
  Prepare({.kv_format = MLA_KV_BF16, .heads = 2, .max_items = 1, .max_query_tokens = 1}, 0, 64);
  Update({{1, 40}});
  const auto replay = device_->Capture(device_->stream(), [this] {
    const mla_batch empty = {sizeof(empty)};
    EXPECT_EQ(mla_plan_update(plan_.get(), &empty, device_->stream().native), MLA_INVALID_ARGUMENT);
    EXPECT_TRUE(std::string_view(mla_last_error()).starts_with("stream is being captured"));
    return RunPlan();
  });
  ASSERT_TRUE(replay.ok()) << replay.status();
  CheckLayer(*replay);
}

TEST_P(LibraryTest, APageOutsideTheCacheGivesItsItemNan) {
  for (const uint64_t flags : {0, int{MLA_PLAN_EXACT_LAUNCH}}) {
    Prepare({.kv_format = MLA_KV_BF16,
             .page_tokens = 1,
             .heads = 2,
             .max_items = 3,
             .max_query_tokens = 1,
             .flags = flags},
            0, 2048);
    // The long item is split, and the short ones are not.
    for (const auto& [entry, page, item] :
         {std::tuple(2, -1, 0), {1000, 2048, 1}, {1805, INT32_MIN, 2}}) {
      Update({{1, 3}, {1, 1800}, {1, 5}});
      Upload(args_.kv_indices + entry, std::vector{page});
      nan_token_ = item;
      CheckLayer();
    }
    nan_token_ = -1;
    Update({{1, 3}, {1, 1800}, {1, 5}});
    CheckLayer();
  }
}

TEST_P(LibraryTest, AnItemMayHaveHundredsOfQueryTokens) {
  Prepare({.kv_format = MLA_KV_BF16,
           .page_tokens = 16,
           .heads = 1,
           .max_items = 2,
           .max_query_tokens = 300},
          0, 512);
  Update({{300, 310}, {70, 70}});
  CheckLayer();
}

TEST_P(LibraryTest, MemoryIsFreedOnceAndTooMuchIsRefused) {
  void* address = Allocate<uint8_t>(100);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(address) % 256, 0);
  EXPECT_EQ(mla_device_free(handle_.get(), address), MLA_OK);
  EXPECT_EQ(mla_device_free(handle_.get(), address), MLA_INVALID_ARGUMENT);
  EXPECT_EQ(mla_device_free(handle_.get(), nullptr), MLA_OK);
  EXPECT_EQ(mla_device_allocate(handle_.get(), size_t{1} << 50, &address), MLA_RESOURCE_EXHAUSTED);
  EXPECT_EQ(address, nullptr);

  Prepare({.kv_format = MLA_KV_BF16, .heads = 2, .max_items = 1, .max_query_tokens = 1}, 0, 64);
  Update({{1, 40}});
  CheckLayer();
}

TEST(LibrarySelfTest, WrongKernelsGetNoPlan) {
  setenv("MLA_SIM_DEFECT", "transposed-read", /*overwrite=*/1);
  const OwnedDevice device = Open("gfx950-sim", /*cpu_threads=*/0);
  unsetenv("MLA_SIM_DEFECT");
  ASSERT_TRUE(device) << mla_last_error();
  const mla_plan_options options = {sizeof(options), MLA_KV_BF16, 64, 16, 1, 1};
  for (int attempt = 0; attempt < 2; ++attempt) {
    mla_plan* plan = nullptr;
    EXPECT_EQ(mla_plan_create(device.get(), &options, &plan), MLA_INTERNAL);
    EXPECT_NE(std::strstr(mla_last_error(), "failed the self-test"), nullptr) << mla_last_error();
    EXPECT_EQ(plan, nullptr);
  }
}

MLA_ON_EVERY_BACKEND(LibraryTest);

}  // namespace
}  // namespace mla::c_api
