// What the compiler made of the kernels: their resources, their instructions, and their answers.
#include <fstream>
#include <iterator>

#include "kernels/device_memory.h"
#include "kernels/rows/codec.h"
#include "kernels/self_test.h"
#include "tests/gfx950/fixtures.h"
#include "tests/kernels/long_context.h"

namespace mla::gfx950 {
namespace {

std::set<std::string> OpcodesOf(const compiled::Listing& listing, const std::string& kernel) {
  const compiled::KernelCode& code = listing.kernels.at(kernel);
  std::set<std::string> opcodes;
  for (size_t i = code.begin; i < code.end; ++i) opcodes.insert(listing.lines[i].opcode);
  return opcodes;
}

TEST(CodeObjectFile, IsTheOneThatIsEmbedded) {
  std::ifstream file(MLA_CODE_OBJECT_STEM ".hsaco", std::ios::binary);
  const std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
  EXPECT_TRUE(std::ranges::equal(bytes, CodeObject()));
}

TEST(CodeObjectFile, EachKernelFitsItsLaunchWithoutScratchOrSpills) {
  const compiled::Listing listing = ReadCodeObject();
  ASSERT_EQ(listing.kernels.size(), kKernelCount);
  for (const KernelInfo& info : kKernels) {
    SCOPED_TRACE(info.name);
    const std::map<std::string, int>& notes = listing.kernels.at(info.name).notes;
    EXPECT_EQ(notes.at("private_segment_fixed_size"), 0);
    EXPECT_EQ(notes.at("vgpr_spill_count"), 0);
    EXPECT_EQ(notes.at("sgpr_spill_count"), 0);
    EXPECT_EQ(notes.at("wavefront_size"), kLanes);
    EXPECT_EQ(notes.at("max_flat_workgroup_size"), info.threads);
    EXPECT_EQ(notes.at("kernarg_segment_size"), info.argument_bytes);
    // Any more would be a second variable, and might move ours from address 0.
    EXPECT_EQ(notes.at("group_segment_fixed_size"), info.lds_bytes);
    EXPECT_LE(info.lds_bytes, kLdsBytes);
    // An attention workgroup has a CU to itself. The other kernels hide latency with four waves on
    // each SIMD, or the indexer's with two. A SIMD has 512 registers, allotted in eights.
    const int sharing = std::string_view(info.name).starts_with("mla_index_") ? 2 : 4;
    const int simd_waves =
        info.lds_bytes > kLdsBytes / 2 ? (info.threads / kLanes + 3) / 4 : sharing;
    EXPECT_LE((notes.at("vgpr_count") + 7) / 8 * 8 * simd_waves, 512);
  }
}

TEST(CodeObjectFile, AttentionUsesTheIntendedInstructions) {
  const compiled::Listing listing = ReadCodeObject();
  for (const Shape shape : kShapes) {
    const char* scores = shape.mxfp4()                         ? "v_mfma_scale_f32_16x16x128_f8f6f4"
                         : AllowsRoundedQuery(shape.precision) ? "v_mfma_f32_16x16x128_f8f6f4"
                         : shape.f16()                         ? "v_mfma_f32_16x16x32_f16"
                                                               : "v_mfma_f32_16x16x32_bf16";
    const char* values = shape.weight_type() == WeightType::kF16 ? "v_mfma_f32_16x16x32_f16"
                                                                 : "v_mfma_f32_16x16x32_bf16";
    const char* transpose = shape.fp8_values() ? "ds_read_b64_tr_b8" : "ds_read_b64_tr_b16";
    EXPECT_THAT(OpcodesOf(listing, NameOf(shape)),
                ::testing::IsSupersetOf(
                    std::set<std::string>{scores, values, transpose, "global_load_lds_dwordx4"}))
        << NameOf(shape);

    const compiled::KernelCode& code = listing.kernels.at(NameOf(shape));
    for (size_t i = code.begin; i < code.end; ++i) {
      const compiled::Line& line = listing.lines[i];
      // How a byte lands in LDS is not known.
      EXPECT_THAT(line.opcode, ::testing::Not(::testing::ContainsRegex("_lds_.*(byte|short)")));
      if (!line.opcode.starts_with("v_mfma_scale")) continue;
      EXPECT_EQ(line.Modifier("cbsz"), kE2m1) << "line " << line.number;
      EXPECT_EQ(line.Modifier("blgp"), kE4m3);
    }
  }
}

TEST(CodeObjectFile, TheFallbackUsesNoSpecialInstruction) {
  const compiled::Listing listing = ReadCodeObject();
  for (const char* kernel :
       {"mla_attend_plain", "mla_attend_plain_f16", "mla_reduce", "mla_write_rows", "mla_read_rows",
        "mla_copy_pages", "mla_update_table", "mla_locate_rows"}) {
    EXPECT_THAT(OpcodesOf(listing, kernel),
                ::testing::Each(::testing::Not(::testing::ContainsRegex(
                    "mfma|_lds|ds_read|ds_write|permlane|scalef32|fp8|fp4|bf16|barrier"))))
        << kernel;
  }
}

TEST(CodeObjectFile, OnlyTheTunedIndexerUsesSpecialInstructions) {
  const compiled::Listing listing = ReadCodeObject();
  for (const int heads : {16, 32, 64}) {
    EXPECT_THAT(OpcodesOf(listing, InfoOf(IndexKernelFor(heads)).name),
                ::testing::Contains("v_mfma_f32_16x16x32_bf16"));
  }
  for (const char* kernel : {"mla_portable_ScoreKeys", "mla_portable_KeepBest"}) {
    EXPECT_THAT(OpcodesOf(listing, kernel), ::testing::Each(::testing::Not(::testing::ContainsRegex(
                                                "mfma|_lds|_tr_|permlane|scalef32|fp8|fp4|bf16"))))
        << kernel;
  }
}

TEST_F(Compiled, EachKernelIsRightUnderItsOwnWaits) {
  for (const Shape shape : kShapes) {
    EXPECT_EQ(Attempt(*Open(), RingProblem(shape)), absl::OkStatus()) << NameOf(shape);
  }
}

TEST_F(Compiled, ShortSplitsAndOddLayoutsAreRightToo) {
  for (const Shape shape : kShapes) {
    if (shape.precision != Precision::kDefault) continue;
    test::Problem problem = {.format = shape.rows.format,
                             .heads = shape.narrow() ? 3 : shape.group_queries / 4 + 3,
                             .shape = shape.rows,
                             .scale_padding = shape.mxfp4() ? 1 : 4};
    for (const int tiles : {0, 1, 2, 3}) {
      const int rows = std::max(tiles * shape.tile_rows() - 7, 0);
      problem.items.push_back(
          test::NormalItem(shape.rows.format, rows, problem.heads, 2, tiles, shape.rows));
    }
    for (int i = 0; i < 8 * problem.heads; ++i)
      problem.query_scales.push_back(0.3f * (i % 5) - 0.5f);
    if (shape.f16()) problem = test::InFloat16(problem);
    for (const int page_tokens : {0, 1}) {
      problem.page_tokens = page_tokens;
      problem.fixed_splits = page_tokens + 1;
      EXPECT_EQ(Attempt(*Open(), problem), absl::OkStatus())
          << NameOf(shape) << ", pages of " << page_tokens;
    }
  }
}

// With a team of two, and of one.
TEST_F(Compiled, ASplitOfTwoLapsIsRight) {
  for (const auto& [format, heads] : {std::pair{KvFormat::kMxfp4, 17}, {KvFormat::kFp8, 65}}) {
    test::Problem problem = test::SinkProblem(format, heads, kLapRows + 1000);
    problem.softmax_scale = 0.1f;  // So that the second lap counts.
    EXPECT_TRUE(test::SolvesAccurately(*Open(), problem, test::kSinkBound)) << heads << " heads";
  }
  // A carry is as wide as the values.
  EXPECT_EQ(
      Attempt(*Open(), ProblemFor(ShapeOf(Kernel::mla_attend_r320_fp8_16), {kLapRows + 1000})),
      absl::OkStatus());
}

// This also runs the row writer, the reader, the page copy and the reduce.
TEST_F(Compiled, BothKernelSetsPassTheSelfTest) {
  for (const char* kernels : {kTunedKernels, kPlainKernels}) {
    for (const RowLayout& layout : AllLayouts()) {
      EXPECT_EQ(SelfTest(*Open({}, kernels), layout.Paged(16)), absl::OkStatus())
          << layout.key_width;
    }
    EXPECT_EQ(SelfTest(*Open({}, kernels), kBf16Rows.Paged(16), ForeignCache::kF16),
              absl::OkStatus());
  }
}

TEST_F(Compiled, RowsMayLieBeyondFourAndEightGibibytes) {
  const std::unique_ptr<Gfx950Device> device = Open();
  for (const Shape shape : kShapes) {
    // Float16 rows are loaded as bf16 ones are.
    if (shape.precision != Precision::kDefault || shape.f16()) continue;
    // The model maps only the pages that are touched.
    const int32_t slot = (int64_t{9} << 30) / shape.rows.data_bytes();
    const EncodedRows row =
        EncodeRows(shape.rows.format, test::ConstantRows({6}, shape.rows), shape.rows);
    const auto place = [&](const std::vector<uint8_t>& bytes) {
      Buffer pool =
          device->Allocate(Memory::kDevice, (slot + size_t{1}) * bytes.size() + 1).value();
      EXPECT_EQ(device->CopyToDevice(device->stream(), pool.get() + slot * bytes.size(),
                                     bytes.data(), bytes.size()),
                absl::OkStatus());
      return pool;
    };
    const Buffer rows = place(row.data);
    const Buffer scales = place(row.scales);
    const Buffer table = Upload<int32_t>(*device, {slot}).value();
    const Buffer splits = Upload<Split>(*device, {{{}, 0, 1, 0, 1, kUnsplit, kNoSplit}}).value();
    const Buffer query = Upload(*device, std::vector<uint16_t>(shape.rows.key_width)).value();
    const Buffer visible = Upload<int32_t>(*device, {1}).value();
    const Buffer output =
        AllocatePoisoned(*device, shape.rows.output_bytes(OutputType::kBf16)).value();
    const Buffer lse = AllocatePoisoned(*device, 4).value();
    ASSERT_EQ(device->Attend(device->stream(),
                             {.cache = {rows.get(), scales.get(), As<int32_t>(table), shape.rows},
                              .plan = {{.worker_count = 1, .group_queries = shape.group_queries},
                                       As<Split>(splits)},
                              .query = As<uint16_t>(query),
                              .visible = As<int32_t>(visible),
                              .output = As<uint16_t>(output),
                              .lse = As<float>(lse),
                              .heads = 1}),
              absl::OkStatus());
    const auto result = Download<uint16_t>(*device, output.get(), shape.rows.value_width);
    ASSERT_TRUE(result.ok()) << result.status();
    EXPECT_THAT(*result, ::testing::Each(FloatToBf16(6))) << NameOf(shape);
  }
}

}  // namespace
}  // namespace mla::gfx950
