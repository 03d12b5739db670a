// mla::Decoder against the real server, when nothing goes wrong on the way.
#include <limits>

#include "mla/merge.h"
#include "tests/client/decoding.h"

namespace mla {
namespace {

using DecoderTest = Decoding;
using testing::ElementsAre;

TEST_P(DecoderTest, TracksPositionsThroughForksAndRollbacks) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence a = Filled(decoder, {1, 2, 3, 4, 5});
  TrackedSequence b = a.Fork(2).value();
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 2, 2}, {&b, 1, 1}}, {9, 11, 6}), {{6, 4}, {7, 5}, {3, 3}}));
  EXPECT_THAT(a.lengths(), ElementsAre(7, 5));
  TrackedSequence uneven = a.Fork().value();
  ASSERT_TRUE(a.Truncate(6).ok());
  EXPECT_THAT(client_->GetSequence(a.id())->lengths(), ElementsAre(6, 5));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}, {&uneven}}, {4}), {{7, 4}, {7, 5}}));
  EXPECT_TRUE(
      Saw(Attend(decoder, {{&b, 3}, {&a, 1, 0, {3}}}, {}, 1), {{0, 0}, {1, 1}, {2, 1.5}, {3, 2}}));

  const std::string replaced = b.id();
  b = std::move(uneven);
  EXPECT_TRUE(absl::IsNotFound(client_->GetSequence(replaced).status()));
  EXPECT_TRUE(b.Release().ok());
  EXPECT_TRUE(absl::IsNotFound(client_->GetSequence(b.id()).status()));
  EXPECT_THAT(b.Truncate(0), FailsWith(absl::StatusCode::kFailedPrecondition, "released"));
}

TEST_P(DecoderTest, AttendsOverListedRows) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence a = Filled(decoder, {1, 2, 4, 8});
  TrackedSequence b = Filled(decoder, {3});
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 2, 1, {}, 3}, {&b}}, {16}, 0, {4, -1, 1, 3, 0, 0}),
                  {{2, 9}, {3, 10.0f / 3}, {1, 3}}));
}

TEST_P(DecoderTest, CutsScalesAlongWithTheirRows) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence a = decoder.Create().value();
  const std::vector<std::byte> ones(11 * kRowValues, std::byte{0x38});  // Two chunks of E4M3.
  const Levels scales = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const std::span<const std::byte> bytes = std::as_bytes(std::span(scales));
  ASSERT_TRUE(a.Prefill(0, {v1::DTYPE_FP8_E4M3, ones, bytes}).ok());
  ASSERT_TRUE(a.Prefill(1, {v1::DTYPE_FP8_E4M3, ones, bytes.last(4)}).ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{11, 6}}));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}, {}, 1), {{11, 11}}));
  EXPECT_THAT(a.Prefill(0, {v1::DTYPE_FP8_E4M3, ones, bytes.last(8)}),
              FailsWith(absl::StatusCode::kInvalidArgument, "8 bytes, expected 44"));
}

TEST_P(DecoderTest, TellsAFullCacheADrainAndAMistakeApart) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence a = Filled(decoder, {2});
  TrackedSequence empty = decoder.Create("empty").value();
  EXPECT_THAT(empty.id(), testing::MatchesRegex("empty-[0-9a-f]{32}"));
  ASSERT_TRUE(a.Reserve(client_->GetInfo()->total_pages() * 64).ok());
  EXPECT_EQ(KindOf(Attend(decoder, {{&a, 1, 1}, {&empty, 1, 1}}, {4, 4}).status()),
            FailureKind::kCacheFull);
  ASSERT_TRUE(client_->Drain().ok());
  EXPECT_EQ(KindOf(decoder.Create().status()), FailureKind::kDraining);
  EXPECT_EQ(KindOf(a.Fork().status()), FailureKind::kDraining);

  const std::vector<float> row = Rows({1});
  const std::pair<absl::Status, const char*> mistakes[] = {
      {Attend(decoder, {{&a}}, {}, 2).status(), "layer is 2, expected 0 to 1"},
      {Attend(decoder, {{&a}, {nullptr}}).status(), "items[1].sequence is null"},
      {Attend(Open(server_->address()), {{&a}}).status(), "of another Decoder"},
      {Attend(decoder, {{&a, 1, 1 << 20}}).status(), "with the new rows is 1048577"},
      {Attend(decoder, {{&a, 1, 0, {2}}}).status(), "visible_rows is 2, expected 0 to 1"},
      {Attend(decoder, {{&a, 1, 0, {}, 2}}, {}, 0, {0}).status(), "needs 2 positions"},
      {Attend(decoder, {{&a, 1, 2}}, {1}).status(), "new_rows"},
      {a.Prefill(2, TensorRef::F32(row)), "layer is 2"},
      {a.Prefill(0, TensorRef::F32(std::span(row).first(5))), "a multiple of 2304"},
      {a.Prefill(0, {}), "rows.dtype is 0"},
      {a.ResumePrefill(0, TensorRef::F32(row)), "no unfinished prefill"},
      {a.Fork(2).status(), "length is 2, expected 0 to 1"},
      {decoder.Create(std::string(224, 'n')).status(), "expected 0 to 223"}};
  for (const auto& [status, words] : mistakes) {
    EXPECT_EQ(KindOf(status), FailureKind::kBadRequest) << words;
    EXPECT_THAT(std::string(status.message()), testing::HasSubstr(words));
  }
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}, {&empty}}, {4}), {{2, 3}, {0, 0}}));
}

TEST_P(DecoderTest, ServesManyThreadsAndGrowingBatches) {
  const Decoder decoder = Open(server_->address());
  std::vector<std::jthread> callers;
  for (const float level : {1.0f, 2.0f, 3.0f, 4.0f}) {
    callers.emplace_back([&decoder, level] {
      TrackedSequence own = decoder.Create().value();
      for (int i = 1; i <= 20; ++i) {
        EXPECT_TRUE(Saw(Attend(decoder, {{&own, 1, 1}}, {level}), {{i, level}}));
        EXPECT_TRUE(Saw(Attend(decoder, std::vector<Decoder::Item>(i, {&own})),
                        std::vector<Seen>(i, {i, level})));
      }
    });
  }
}

TEST_P(DecoderTest, MergesShardsEvenEmptyOnes) {
  const Decoder decoder = Open(server_->address());
  const auto shard = [&](const Levels& levels) {
    TrackedSequence rows = Filled(decoder, levels);
    return Attend(decoder, {{&rows}}).value();
  };
  const v1::DecodeResponse none = shard({});
  const v1::DecodeResponse merged =
      MergeShards(std::array{none, shard({0, 0}), none, shard(Levels(8, 1))}).value();
  EXPECT_TRUE(Saw(merged, {{10, 0.8f}}));
  EXPECT_TRUE(Saw(MergeShards(std::array{merged, shard({3})}), {{11, 1}}));
  EXPECT_TRUE(Saw(MergeShards(std::array{none, none}), {{0, 0}}));
}

TEST_P(DecoderTest, Float32OutputsSurviveAMergeThatCancels) {
  const Decoder decoder = Open(server_->address());
  const std::vector<uint16_t> query(kRowValues);
  const auto shard = [&](const Levels& levels) {
    TrackedSequence rows = Filled(decoder, levels);
    return decoder
        .Decode({.heads = 1,
                 .softmax_scale = 1,
                 .items = {{&rows}},
                 .query = TensorRef::Bf16(query),
                 .return_lse = true,
                 .output_dtype = v1::DTYPE_F32})
        .value();
  };
  // The first mean, 128.5, lies between two bf16 values.
  EXPECT_TRUE(Saw(MergeShards(std::array{shard({128, 129}), shard({-128, -128})}), {{4, 0.25f}}));
}

TEST(MergeTest, KeepsTheWeightsOfManyShardsWithHugeScores) {
  std::vector<v1::DecodeResponse> shards(4);
  for (size_t i = 0; i < shards.size(); ++i) {
    *shards[i].mutable_output() = MakeTensor(std::vector<float>(kLatentValues, i == 3 ? 8 : 0));
    *shards[i].mutable_lse() = MakeTensor(std::array{1e9f});  // Adding log(2) leaves it as it is.
  }
  EXPECT_EQ(ToFloats(MergeShards(shards)->output())->at(0), 2);
}

TEST(MergeTest, SurvivesHugeScoresKeepsNansAndRefusesMismatches) {
  const auto shard = [](float level, float lse, size_t queries = 1) {
    v1::DecodeResponse response;
    *response.mutable_output() = MakeTensor(std::vector<float>(queries * kLatentValues, level));
    *response.mutable_lse() = MakeTensor(std::vector<float>(queries, lse));
    return response;
  };
  const auto first_output = [](const v1::DecodeResponse& a, const v1::DecodeResponse& b) {
    return ToFloats(MergeShards(std::array{a, b})->output())->at(0);
  };
  const float nan = std::numeric_limits<float>::quiet_NaN();
  EXPECT_EQ(first_output(shard(1, 5000), shard(3, 5000)), 2);
  EXPECT_EQ(first_output(shard(1, -5000), shard(3, 5000)), 3);
  EXPECT_EQ(first_output(shard(nan, -std::numeric_limits<float>::infinity()), shard(3, 0)), 3);
  EXPECT_TRUE(std::isnan(first_output(shard(1, nan), shard(3, 0))));
  EXPECT_TRUE(std::isnan(first_output(shard(3, 0), shard(1, nan))));
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_THAT(MergeShards({}).status(), FailsWith(kInvalid, "no shards"));
  EXPECT_THAT(MergeShards(std::array{shard(1, 0), shard(1, 0, 2)}).status(),
              FailsWith(kInvalid, "shards[1] has 1024 outputs"));
  EXPECT_THAT(MergeShards(std::array{v1::DecodeResponse()}).status(),
              FailsWith(kInvalid, "return_lse"));
}

INSTANTIATE_TEST_SUITE_P(Each, DecoderTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
