// The C interface's answers, with plans that the device makes.
#include <numeric>

#include "kernels/c_api/step_self_test.h"
#include "kernels/portable/catalog.h"
#include "kernels/rows/codec.h"
#include "kernels/self_test.h"
#include "tests/c_api/fixture.h"
#include "tests/support/faulty_device.h"

namespace mla::c_api {
namespace {

constexpr size_t kGuardBytes = 64;

class StepTest : public BackendTest {
 protected:
  // Makes a cache of random rows with NaN between them, random queries, and room for the tables.
  void Prepare(const mla_step& step, int32_t row_padding = 0) {
    step_ = step;
    step_.struct_size = sizeof(step_);
    size_t workspace_bytes = 0;
    ASSERT_EQ(mla_step_measure(handle_.get(), &step_, &plan_bytes_, &workspace_bytes), MLA_OK)
        << mla_last_error();
    workspace_bytes += queries() * MLA_STAGING_BYTES;
    plan_ = OnDevice(std::vector(plan_bytes_ + kGuardBytes, kPoison));

    const auto format = static_cast<KvFormat>(step.kv_format);
    const RowLayout layout = PackedLayout(format, shape());
    const EncodedRows rows = RandomRows(format, step.kv_pages * step.page_tokens, layout);
    rows_ = reference::Decode(rows.dtype, rows.data, rows.scales, layout);
    const int64_t page_stride = std::max(step.kv_page_stride, step.page_tokens);
    const int64_t slots = (step.kv_pages - 1) * page_stride + step.page_tokens;
    const int data_bytes = layout.data_bytes();
    const int scale_bytes = layout.scale_bytes();
    std::vector data(slots * (data_bytes + row_padding), kPoison);
    std::vector scales(slots * scale_bytes, kPoison);
    for (int64_t row = 0; row < step.kv_pages * step.page_tokens; ++row) {
      const int64_t slot = row / step.page_tokens * page_stride + row % step.page_tokens;
      std::copy_n(&rows.data[row * data_bytes], data_bytes,
                  &data[slot * (data_bytes + row_padding)]);
      std::copy_n(rows.scales.data() + row * scale_bytes, scale_bytes,
                  scales.data() + slot * scale_bytes);
    }
    const EncodedRows query = RandomRows(KvFormat::kBf16, queries(), layout);
    query_ = reference::Decode(DType::kBf16, query.data);
    args_ = {.struct_size = sizeof(args_),
             .query = OnDevice(query.data),
             .output = Allocate<float>(queries() * layout.value_width),
             .lse = Allocate<float>(queries()),
             .query_tokens = tokens(),
             .kv = OnDevice(data),
             .kv_rows = slots,
             .kv_scales = OnDevice(scales),
             .kv_scale_stride = scale_bytes,
             .softmax_scale = kSoftmaxScale,
             .output_dtype = MLA_OUTPUT_F32,
             .kv_row_stride = data_bytes + row_padding,
             .workspace = OnDevice(std::vector(workspace_bytes + kGuardBytes, kPoison)),
             .workspace_bytes = workspace_bytes};
    tables_ = {sizeof(tables_), Allocate<int32_t>(tokens() * step.columns), step.columns,
               Allocate<int32_t>(step.items)};
  }

  // Gives each item shuffled pages, and wild numbers after them.
  void SetLengths(const std::vector<int32_t>& lengths) {
    std::vector<int32_t> pages(step_.kv_pages);
    std::iota(pages.begin(), pages.end(), 0);
    std::vector<int32_t> table;
    seen_.clear();
    for (const int32_t length : lengths) {
      std::ranges::shuffle(pages, random_);
      for (int column = 0; column < step_.columns; ++column) {
        table.push_back(column * step_.page_tokens < length ? pages.at(column)
                                                            : INT32_MAX - column);
      }
      for (int64_t later = step_.query_tokens - 1; later >= 0; --later) {
        std::vector<int64_t>& rows = seen_.emplace_back().emplace();
        for (int row = 0; row < length - (step_.flags & MLA_STEP_NOT_CAUSAL ? 0 : later); ++row) {
          rows.push_back(pages[row / step_.page_tokens] * step_.page_tokens +
                         row % step_.page_tokens);
        }
      }
    }
    Upload(tables_.indices, table);
    Upload(tables_.lengths, lengths);
  }

  absl::Status PlanAndRun() {
    void* const stream = device_->stream().native;
    mla_status status = mla_step_plan(handle_.get(), &step_, &tables_, plan_, plan_bytes_, stream);
    if (status == MLA_OK) {
      status = mla_step_run(handle_.get(), &step_, plan_, plan_bytes_, &args_, stream);
    }
    return {static_cast<absl::StatusCode>(status), mla_last_error()};
  }

  absl::Status InOneCall() {
    const mla_status status = mla_step_plan_and_run(handle_.get(), &step_, &tables_, plan_,
                                                    plan_bytes_, &args_, device_->stream().native);
    return {static_cast<absl::StatusCode>(status), mla_last_error()};
  }

  std::vector<uint8_t> PlanBytes() {
    std::vector<uint8_t> bytes(plan_bytes_);
    Download(bytes, plan_);
    return bytes;
  }

  // Runs, and compares every token with the reference. Returns the output.
  std::vector<float> Check(const Device::Work& run = nullptr) {
    const int64_t keys = shape().key_width;
    const int64_t values = shape().value_width;
    std::vector<float> output(queries() * values, 1e9f), lse(queries(), 1e9f);
    Upload(args_.output, output);
    EXPECT_EQ(run ? run() : PlanAndRun(), absl::OkStatus());
    Download(output, args_.output);
    if (args_.lse != nullptr) Download(lse, args_.lse);
    for (const uint8_t* end :
         {plan_ + plan_bytes_, static_cast<uint8_t*>(args_.workspace) + args_.workspace_bytes}) {
      std::vector<uint8_t> guard(kGuardBytes);
      Download(guard, end);
      EXPECT_THAT(guard, testing::Each(kPoison));
    }
    const int64_t heads = step_.heads;
    const bool heads_first = args_.output_strides.head != 0;
    for (int64_t token = 0; token < tokens(); ++token) {
      SCOPED_TRACE(testing::Message() << "token " << token);
      std::vector<double> actual;
      for (int64_t head = 0; head < heads; ++head) {
        const int64_t at = heads_first ? head * tokens() + token : token * heads + head;
        std::copy_n(&output[at * values], values, std::back_inserter(actual));
      }
      const auto own_lse = std::span(lse).subspan(token * heads, args_.lse != nullptr ? heads : 0);
      const auto& seen = seen_.at(token);
      if (!seen) {
        ExpectNan(actual, own_lse);
        continue;
      }
      ExpectRight(
          actual, own_lse,
          reference::WithSinks(
              reference::Attend(
                  std::span(query_).subspan(token * heads * keys, heads * keys), seen->size(),
                  [&](size_t i) { return &rows_[(*seen)[i] * keys]; }, kSoftmaxScale, shape()),
              sinks_),
          shape());
    }
    return output;
  }

  RowShape shape() const { return ShapeOfWidth(step_.row_width).value_or(kDefaultShape); }
  int64_t tokens() const { return step_.items * step_.query_tokens; }
  int64_t queries() const { return tokens() * step_.heads; }

  mla_step step_ = {};
  mla_step_tables tables_ = {};
  mla_run_args args_ = {};
  std::vector<double> query_;
  std::vector<float> sinks_;
  // The rows that each token sees. Nothing, if it must get NaN.
  std::vector<std::optional<std::vector<int64_t>>> seen_;

 private:
  std::vector<double> rows_;
  uint8_t* plan_ = nullptr;
  size_t plan_bytes_ = 0;
};

TEST_P(StepTest, PagesOfAnyLengthAndSpacing) {
  for (const auto& [format, page_tokens, page_stride] : {std::tuple(MLA_KV_BF16, 64, 67),
                                                         {MLA_KV_FP8, 1280, 0},
                                                         {MLA_KV_FP8, 48, 96},
                                                         {MLA_KV_MXFP4, 96, 104}}) {
    SCOPED_TRACE(page_tokens);
    const int pages = 1400 / page_tokens + 1;
    ASSERT_NO_FATAL_FAILURE(Prepare({.items = 5,
                                     .query_tokens = 2,
                                     .heads = 3,
                                     .columns = pages,
                                     .kv_format = format,
                                     .kv_pages = pages,
                                     .page_tokens = page_tokens,
                                     .kv_page_stride = page_stride},
                                    /*row_padding=*/page_tokens == 48 ? 32 : 0));
    SetLengths({65, 0, 1400, 1, 96});
    Check();
  }
}

TEST_P(StepTest, Float16AndFlashMlasRowsHaveTheirOwnLimits) {
  using testing::HasSubstr;
  const std::string backend = GetParam();
  mla_step step = {sizeof(step), 1, 1, 1, 1, 0, 1, 64};
  const auto measure = [&] {
    size_t bytes = 0;
    return mla_step_measure(handle_.get(), &step, &bytes, &bytes) == MLA_OK ? "" : mla_last_error();
  };
  step.kv_format = MLA_KV_F16;
  EXPECT_STREQ(measure(), "");
  EXPECT_EQ(handle_->shared->tested_f16_widths.contains(576), backend != "cpu");
  step.kv_format = MLA_KV_FLASHMLA;
  EXPECT_STREQ(measure(), "");
  if (backend != "cpu") return;
  step.row_width = 512;
  EXPECT_STREQ(measure(), "row_width is 512, expected 576 for MLA_KV_FLASHMLA");

  Prepare({sizeof(step_), 1, 1, 1, 1, MLA_KV_BF16, 1, 64});
  SetLengths({1});
  step_.kv_format = MLA_KV_F16;
  EXPECT_THAT(PlanAndRun().ToString(), HasSubstr("query_dtype is 0, expected MLA_DTYPE_F16"));
  step_.kv_format = MLA_KV_FLASHMLA;
  args_.kv_row_stride = 640;
  EXPECT_THAT(PlanAndRun().ToString(), HasSubstr("kv_row_stride is 640, expected 656 to"));
}

TEST_P(StepTest, ACapturedStepFollowsItsTablesAndAWrongItemGetsNan) {
  Prepare({sizeof(step_), 3, 1, /*heads=*/70, 20, MLA_KV_BF16, 20, 16});
  const auto replay = device_->Capture(device_->stream(), [this] { return PlanAndRun(); });
  ASSERT_TRUE(replay.ok()) << replay.status();
  for (const auto& [address, value] : {std::pair(tables_.indices + 20, -1),
                                       {tables_.indices + 38, 20},
                                       {tables_.lengths + 1, -1},
                                       {tables_.lengths + 1, 321}}) {
    SetLengths({int32_t(random_() % 40), 300, 0});
    Upload(address, std::vector{value});
    seen_[1].reset();
    Check(*replay);
  }
  SetLengths({0, 0, 320});
  Check(*replay);
}

TEST_P(StepTest, OneCallPlansAndRunsOrDoesNeither) {
  Prepare({sizeof(step_), 2, 1, 2, 5, MLA_KV_BF16, 5, 64});
  SetLengths({300, 7});
  args_.softmax_scale = 0;
  EXPECT_THAT(InOneCall().ToString(), testing::HasSubstr("softmax_scale is 0"));
  EXPECT_THAT(PlanBytes(), testing::Each(kPoison));
  args_.softmax_scale = kSoftmaxScale;
  Check([this] { return InOneCall(); });

  const auto replay = device_->Capture(device_->stream(), [this] { return InOneCall(); });
  ASSERT_TRUE(replay.ok()) << replay.status();
  SetLengths({0, 130});
  Check(*replay);

  tables_.lengths = nullptr;
  EXPECT_THAT(InOneCall().ToString(), testing::HasSubstr("lengths is NULL"));
}

TEST_P(StepTest, ListsMayHaveGapsAnywhere) {
  constexpr int kEntries = portable::CompactLists::kChunk + 300;
  Prepare({sizeof(step_), 3, 2, 4, kEntries, MLA_KV_FP8, 7, 48, 50, 0, MLA_STEP_SPARSE});
  std::vector<std::vector<int32_t>> lists = {{0, -1, 1}, {}, {5, 336}, {-2, 7}, {}, {}};
  for (int i = 0; i < kEntries; ++i) {
    lists[4].push_back(random_() % 3 == 0 ? -1 : int32_t(random_() % 336));
    lists[5].push_back(335 - i % 336);
  }
  for (const int32_t length : {kEntries - 10, kEntries}) {
    seen_.clear();
    for (size_t token = 0; std::vector<int32_t>& list : lists) {
      list.resize(kEntries, -1);
      Upload(tables_.indices + token++ * kEntries, list);
      std::copy_if(list.begin(), list.begin() + length,
                   std::back_inserter(seen_.emplace_back().emplace()),
                   [](int32_t row) { return row != -1; });
    }
    seen_[2] = seen_[3] = std::nullopt;
    Upload(tables_.lengths, std::vector(3, length));
    if (length == kEntries) tables_.lengths = nullptr;
    Check();
  }
}

TEST_P(StepTest, AScaledFp8QueryInTwoPartsAndAnOutputWithHeadsFirst) {
  Prepare({sizeof(step_), 3, 3, 5, 4, MLA_KV_FP8, 4, 32, 0, 0, MLA_STEP_NOT_CAUSAL});
  SetLengths({100, 2, 9});
  Upload(tables_.indices + 8, std::vector{4});
  seen_[6] = seen_[7] = seen_[8] = std::nullopt;
  const EncodedRows query = RandomRows(KvFormat::kFp8, queries());
  query_ = reference::Decode(query.dtype, query.data, query.scales);
  std::vector<uint8_t> rotary;
  for (int64_t i = 0; i < queries(); ++i) {
    std::copy_n(&query.data[i * kRowValues + kLatentValues], 64, std::back_inserter(rotary));
  }
  args_.query = OnDevice(query.data);
  args_.query_scales = reinterpret_cast<float*>(OnDevice(query.scales));
  args_.query_dtype = MLA_DTYPE_FP8;
  args_.query_strides = {step_.heads * kRowValues, kRowValues};
  args_.lse = nullptr;
  args_.query_rotary = OnDevice(rotary);
  args_.output_strides = {4 * kLatentValues, tokens() * 4 * kLatentValues};
  Check();
}

TEST_P(StepTest, SinksAndAPriorResultShareOneSoftmax) {
  Prepare({sizeof(step_), 5, 1, 3, 4, MLA_KV_FP8, 4, 32});
  SetLengths({100, 0, 9, 0, 40});
  Upload(tables_.lengths + 4, std::vector{-1});
  ASSERT_EQ(PlanAndRun(), absl::OkStatus());
  const auto prior_rows = seen_;

  SetLengths({60, 7, 0, 0, 5});
  for (int item = 0; item < 4; ++item) {
    std::ranges::copy(*prior_rows[item], std::back_inserter(*seen_[item]));
  }
  seen_[4].reset();
  sinks_ = {-INFINITY, 5, 12};
  args_.sinks = OnDevice(sinks_);
  args_.prior_output =
      static_cast<float*>(std::exchange(args_.output, Allocate<float>(queries() * kLatentValues)));
  args_.prior_lse = args_.lse;
  args_.query_scales = OnDevice(std::vector(queries(), 1.0f));
  args_.output_strides = {4 * kLatentValues, tokens() * 4 * kLatentValues};
  Check();
}

TEST_P(StepTest, AnOutputMayTakeThePlaceOfAQueryOfItsSize) {
  for (const int heads : {3, 70}) {
    Prepare({sizeof(step_), 3, 1, heads, 5, MLA_KV_BF16, 5, 64, 0, 0, 0, 512});
    SetLengths({300, 0, 9});
    args_.output_dtype = MLA_OUTPUT_BF16;
    std::vector<uint16_t> apart(queries() * 512), in_place(apart.size());
    ASSERT_EQ(PlanAndRun(), absl::OkStatus());
    Download(apart, std::exchange(args_.output, const_cast<void*>(args_.query)));
    ASSERT_EQ(PlanAndRun(), absl::OkStatus());
    Download(in_place, args_.output);
    EXPECT_EQ(in_place, apart);
  }
}

// PyTorch's compiler relies on it.
TEST_P(StepTest, APlansSizeIsLinearInItsItemsAndInItsColumns) {
  for (const uint64_t flags : {0, 1, 4, 5}) {  // With and without lists and batch invariance.
    for (const auto& [tokens, heads] : {std::pair{1, 1}, {3, 16}, {65, 8}, {2, 128}}) {
      mla_step step = {sizeof(step), 0, tokens, heads, 0, MLA_KV_BF16, 9, 48, 0, 0, flags};
      const auto bytes = [&](int64_t items, int64_t columns) {
        step.items = items;
        step.columns = columns;
        size_t plan = 0, workspace = 0;
        EXPECT_EQ(mla_step_measure(handle_.get(), &step, &plan, &workspace), MLA_OK);
        return plan;
      };
      const size_t none = bytes(0, 1), one = bytes(1, 1), wider = bytes(1, 2);
      for (const int64_t items : {0, 2, 129, 1025}) {
        for (const int64_t columns : {1, 37, 4096}) {
          EXPECT_EQ(bytes(items, columns),
                    none + items * (one - none + (columns - 1) * (wider - one)))
              << items << " x " << tokens << " x " << heads << ", " << columns << ", " << flags;
        }
      }
    }
  }
}

TEST_P(StepTest, AnEmptyLogSumExpCanBePositive) {
  for (const int heads : {3, 70}) {
    Prepare({sizeof(step_), 2, 2, heads, 12, MLA_KV_BF16, 12, 64});
    SetLengths({1, 700});
    Check();
    std::vector<float> expected(queries()), lse(queries());
    Download(expected, args_.lse);
    std::fill_n(expected.begin(), heads, INFINITY);
    args_.flags = MLA_RUN_EMPTY_LSE_IS_POSITIVE | MLA_RUN_LSE_OMITS_SINKS;
    for (const float* sinks : {static_cast<float*>(nullptr), OnDevice(std::vector(heads, 1.0f))}) {
      args_.sinks = sinks;
      ASSERT_EQ(PlanAndRun(), absl::OkStatus());
      Download(lse, args_.lse);
      EXPECT_THAT(lse, testing::Pointwise(testing::FloatEq(), expected));
    }
  }
}

TEST_P(StepTest, MoreItemsThanThePlannersNotesHold) {
  if (device_->info().capabilities.simulated) GTEST_SKIP() << "it would take minutes";
  std::vector<int32_t> lengths(portable::DealNotes::kJobs + 9);
  for (int32_t& rows : lengths) rows = random_() % 50 == 0 ? 600 : int32_t(random_() % 9);
  Prepare({sizeof(step_), std::ssize(lengths), 1, 1, 10, MLA_KV_FP8, 10, 64});
  SetLengths(lengths);
  Check();
}

TEST_P(StepTest, VisibleRowsAndTreeMasks) {
  Prepare({sizeof(step_), 2, 3, 2, 2, MLA_KV_BF16, 2, 64, 0, 0, MLA_STEP_NOT_CAUSAL});
  SetLengths({100, 5});
  const std::vector<int32_t> visible = {100, 0, 70, 5, 6, 5};
  tables_.visible_rows = OnDevice(visible);
  for (int token = 0; token < 3; ++token) seen_[token]->resize(visible[token]);
  seen_[3] = seen_[4] = seen_[5] = std::nullopt;
  Check();

  args_.hidden_rows = OnDevice(std::vector<uint64_t>{0b110, 0, 0, 0, 0, 0});
  seen_[0]->erase(seen_[0]->end() - 3, seen_[0]->end() - 1);
  Check();
}

TEST_P(StepTest, NoMaskHidesAWrongLengthOrPage) {
  for (const auto& [heads, flags] :
       {std::pair<int, uint64_t>(2, 0), {20, 0}, {2, MLA_STEP_BATCH_INVARIANT}}) {
    Prepare({sizeof(step_), 4, 2, heads, 2, MLA_KV_BF16, 2, 64, 0, 0, flags});
    SetLengths({1, 1, 1, 100});
    Upload(tables_.lengths, std::vector{-1, 129});
    Upload(tables_.indices + 2 * step_.columns, std::vector{2});
    args_.hidden_rows = OnDevice(std::vector<uint64_t>{1, ~0ul, ~0ul, 1, 0, 1, 0, 0});
    std::fill_n(seen_.begin(), 6, std::nullopt);
    Check();
  }
}

TEST_P(StepTest, ABatchInvariantTokenHasTheSameBitsInAnyStep) {
  Prepare({sizeof(step_), 3, 2, 9, 8, MLA_KV_BF16, 8, 128, 0, 0, MLA_STEP_BATCH_INVARIANT});
  SetLengths({1000, 700, 3});
  const std::vector<float> among_others = Check();
  // The first item's first token, alone.
  step_.items = step_.query_tokens = 1;
  Upload(tables_.lengths, std::vector{999});
  const std::vector<float> alone = Check();
  EXPECT_TRUE(std::equal(alone.begin(), alone.end(), among_others.begin()));
}

TEST_P(StepTest, ABatchInvariantStepWithTooManyPartialsRunsInSeveralLaunches) {
  // The table's width promises 64 splits for each of the 132 tokens. Two tokens have a few.
  Prepare({sizeof(step_), 66, 2, 16, 1024, MLA_KV_FP8, 20, 64, 0, 0, MLA_STEP_BATCH_INVARIANT});
  std::vector<int32_t> lengths(step_.items, 2);
  lengths[40] = 0;
  lengths.back() = 1100;
  SetLengths(lengths);
  Check();
}

TEST_P(StepTest, OtherRowWidths) {
  for (const auto& [row_width, format] : {std::pair{512, MLA_KV_FP8}, {320, MLA_KV_MXFP4}}) {
    SCOPED_TRACE(row_width);
    ASSERT_NO_FATAL_FAILURE(Prepare({.items = 3,
                                     .query_tokens = 2,
                                     .heads = 3,
                                     .columns = 20,
                                     .kv_format = format,
                                     .kv_pages = 20,
                                     .page_tokens = 48,
                                     .row_width = row_width},
                                    /*row_padding=*/32));
    SetLengths({900, 0, 65});
    Check();
    EXPECT_EQ(handle_->shared->tested_rows.contains({static_cast<KvFormat>(format), row_width}),
              device_->info().capabilities.needs_self_test);
  }
}

TEST_P(StepTest, ARowWidthThatTheBackendLacksIsRefusedByName) {
  const auto measure = [&](int64_t row_width) -> std::string {
    const mla_step step = {sizeof(step), 1, 1, 1, 1, MLA_KV_BF16, 1, 16, 0, 0, 0, row_width};
    size_t bytes = 0;
    return mla_step_measure(handle_.get(), &step, &bytes, &bytes) == MLA_OK ? "" : mla_last_error();
  };
  EXPECT_EQ(measure(288), "row_width is 288, expected 576, 512 or 320");
  EXPECT_EQ(measure(320), "");
}

MLA_ON_EVERY_BACKEND(StepTest);

// A cpu device on which `spoil` changes the arguments of one portable kernel.
template <typename Args>
class SpoiltDevice : public FaultyDevice {
 public:
  SpoiltDevice(std::unique_ptr<Device>&& real, void (*spoil)(Args&))
      : SpoiltDevice(real.get(), real, spoil) {}

  absl::Status RunPortable(Stream stream, PortableKernel kernel, int32_t blocks,
                           const void* args) override {
    const bool chosen = portable::WithKernel(
        kernel, []<typename Kernel>() { return std::is_same_v<typename Kernel::Args, Args>; });
    if (!chosen) return real_.RunPortable(stream, kernel, blocks, args);
    Args spoilt = *static_cast<const Args*>(args);
    spoil_(spoilt);
    return real_.RunPortable(stream, kernel, blocks, &spoilt);
  }

 private:
  SpoiltDevice(Device* real, std::unique_ptr<Device>& owner, void (*spoil)(Args&))
      : FaultyDevice(std::move(owner), {}), real_(*real), spoil_(spoil) {}

  Device& real_;
  void (*const spoil_)(Args&);
};

template <typename Kernel>
std::string SelfTestWith(void (*spoil)(typename Kernel::Args&)) {
  SpoiltDevice device(OpenDevice({.backend = "cpu"}).value(), spoil);
  return SelfTestSteps(device, KvFormat::kFp8).ToString();
}

TEST(LibrarySelfTest, FindsAFaultInAPortableKernel) {
  using testing::HasSubstr;
  EXPECT_EQ(SelfTestWith<portable::PlanStep>([](auto&) {}), "OK");
  EXPECT_THAT(SelfTestWith<portable::PlanStep>([](auto& args) { args.page_pitch = 0; }),
              HasSubstr("narrow step: its error is"));
  EXPECT_THAT(SelfTestWith<portable::WriteSlots>([](auto& args) { --args.runs; }),
              HasSubstr("narrow step: its error is"));
  EXPECT_THAT(SelfTestWith<portable::GatherQueries>([](auto& args) { args.plan_scales = nullptr; }),
              HasSubstr("a wrong item did not get NaN"));
  EXPECT_THAT(SelfTestWith<portable::CompactLists>([](auto& args) { args.page_stride = 0; }),
              HasSubstr("sparse step"));
}

template <typename Kernel>
bool ChoicePassesWith(void (*spoil)(typename Kernel::Args&)) {
  SpoiltDevice device(OpenDevice({.backend = "cpu"}).value(), spoil);
  return SelfTestChoice(device).ok();
}

TEST(LibrarySelfTest, FindsAFaultAroundTheIndexer) {
  EXPECT_TRUE(ChoicePassesWith<portable::PlanStep>([](auto&) {}));
  EXPECT_FALSE(ChoicePassesWith<portable::PlanStep>([](auto& args) { args.page_pitch = 0; }));
  EXPECT_FALSE(ChoicePassesWith<portable::GatherQueries>([](auto& args) { args.queries = 0; }));
}

TEST(LibrarySelfTest, FindsSinksOrAPriorResultLeftOut) {
  using Args = portable::JoinResults::Args;
  const auto outcome = [](void (*spoil)(Args&)) {
    SpoiltDevice device(OpenDevice({.backend = "cpu"}).value(), spoil);
    return SelfTestSinks(device).ToString();
  };
  const auto fails = testing::HasSubstr("applying sinks: the error is");
  EXPECT_EQ(outcome([](Args&) {}), "OK");
  EXPECT_THAT(outcome([](Args& args) { args.sinks = nullptr; }), fails);
  EXPECT_THAT(outcome([](Args& args) { args.prior_output = nullptr; }), fails);
}

}  // namespace
}  // namespace mla::c_api
