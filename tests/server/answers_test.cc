// Numbers through the wire, for every cache format.
#include <cmath>
#include <cstring>

#include "kernels/rows/names.h"
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

class Answers : public WireTest, public ::testing::WithParamInterface<KvFormat> {
 protected:
  void StartWith(int page_tokens) {
    Start({absl::StrCat("--kv-format=", NameOf(GetParam())), "--layers=2",
           absl::StrCat("--page-tokens=", page_tokens)});
  }

  // Each kind of tensor that the wire allows, holding values of about 1.
  std::vector<v1::Tensor> EveryKind(int rows) {
    std::vector<float> values(rows * kRowValues);
    std::vector<uint16_t> halves(values.size());
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    for (uint16_t& half : halves) half = (random_() & 0x8fff) | 0x3000;  // 1/8 to 2, either sign.
    v1::Tensor one_scale = Encode(KvFormat::kFp8, values);
    one_scale.mutable_scales()->resize(4);
    return {Encode(KvFormat::kBf16, values),
            MakeTensor(v1::DTYPE_F16, {reinterpret_cast<char*>(halves.data()), halves.size() * 2}),
            MakeTensor(v1::DTYPE_F32, {reinterpret_cast<char*>(values.data()), values.size() * 4}),
            Encode(KvFormat::kFp8, values),
            one_scale,
            Encode(KvFormat::kMxfp4, values)};
  }

  // What FlatRows({level}) holds once it is stored.
  static double Stored(float level) {
    return ValuesOf(Encode(GetParam(), std::vector<float>(kRowValues, level)))[0];
  }

  // Float64 attention for `request`, whose writes have been made, over the rows that ReadKv gives.
  reference::Answer Expected(const v1::DecodeRequest& request) {
    const std::vector<double> queries = ValuesOf(request.query());
    const size_t token_values = request.heads() * kRowValues;
    reference::Answer all;
    size_t offset = 0;
    for (const v1::DecodeItem& item : request.items()) {
      const uint32_t length = Get(item.sequence_id())->lengths(static_cast<int>(request.layer()));
      for (uint32_t later = item.query_tokens(); later-- > 0; offset += token_values) {
        const reference::Answer token = reference::Attend(
            std::span(queries).subspan(offset, token_values),
            ValuesOf(Read(item.sequence_id(), 0, length - later, request.layer())->rows()),
            request.softmax_scale());
        all.output.insert(all.output.end(), token.output.begin(), token.output.end());
        all.lse.insert(all.lse.end(), token.lse.begin(), token.lse.end());
      }
    }
    return all;
  }

  std::mt19937 random_{7};
};

TEST_P(Answers, RowsOfEveryTypeAreStoredAsTheFormatSays) {
  StartWith(2);
  for (const v1::Tensor& rows : EveryKind(5)) {
    ASSERT_THAT(Write("a", 0, rows, 1), Succeeds());
    const v1::Tensor stored = Read("a", 0, 5, 1)->rows();
    const std::vector<double> exact = ValuesOf(rows);
    v1::Tensor expected = Encode(GetParam(), {exact.begin(), exact.end()});
    if (rows.dtype() == expected.dtype()) {
      const size_t scale_bytes = expected.scales().size();
      expected = rows;
      while (expected.scales().size() < scale_bytes) *expected.mutable_scales() += rows.scales();
    }
    if (rows.dtype() == v1::DTYPE_FP8_E4M3 && GetParam() == KvFormat::kFlashMla) {
      const std::vector<double> values = ValuesOf(stored);  // The codes move, and are not rounded.
      for (size_t i = 0; i < exact.size(); ++i) {
        ASSERT_NEAR(values[i], exact[i], i % 576 < 512 ? 0 : std::abs(exact[i]) / 256) << i;
      }
      continue;
    }
    EXPECT_TRUE(stored.SerializeAsString() == expected.SerializeAsString()) << rows.dtype();
  }
}

TEST_P(Answers, QueriesAndNewRowsOfEveryTypeMatchTheReference) {
  StartWith(16);
  ASSERT_THAT(Write("a", 0, EveryKind(70)[0], 1), Succeeds());
  constexpr int kHeads = 5;
  const std::vector<v1::Tensor> queries = EveryKind(3 * kHeads);
  const std::vector<v1::Tensor> rows = EveryKind(4);
  for (size_t kind = 0; kind < queries.size(); ++kind) {
    SCOPED_TRACE(kind);
    v1::DecodeRequest request = MeanRequest({{"a", 1, {0}, 70}, {"b", 2, {0, 0, 0}}}, kHeads);
    request.set_layer(1);
    *request.mutable_query() = queries[kind];
    *request.mutable_new_rows() = rows[kind];
    const Reply<v1::DecodeResponse> reply = Decode(request);
    ASSERT_THAT(reply, Succeeds());
    const reference::Answer expected = Expected(request);
    EXPECT_LE(reference::WorstQueryError(ValuesOf(reply->output()), expected.output),
              reference::kDefaultBound);
    EXPECT_THAT(ValuesOf(reply->lse()), ::testing::Pointwise(::testing::Truly([](const auto& pair) {
                                                               return std::apply(
                                                                   reference::LseMatches, pair);
                                                             }),
                                                             expected.lse));

    // Each item got its own share of new_rows.
    std::vector<double> written = ValuesOf(Read("a", 70, 1, 1)->rows());
    std::ranges::copy(ValuesOf(Read("b", 0, 3, 1)->rows()), std::back_inserter(written));
    ASSERT_THAT(Write("b", 0, rows[kind]), Succeeds());
    EXPECT_TRUE(written == ValuesOf(Read("b", 0, 4)->rows()));
  }
}

TEST_P(Answers, CoarserPrecisionsKeepTheirBounds) {
  StartWith(64);
  ASSERT_THAT(Write("a", 0, EveryKind(256)[0]), Succeeds());
  v1::DecodeRequest request = MeanRequest({{"a"}}, 16);
  *request.mutable_query() = EveryKind(16)[0];
  const reference::Answer expected = Expected(request);
  for (const auto& [precision, bound] : {std::pair(v1::PRECISION_FP8, reference::kFp8Bound),
                                         std::pair(v1::PRECISION_MXFP4, reference::kMxfp4Bound)}) {
    request.set_precision(precision);
    EXPECT_LE(reference::RelativeError(ValuesOf(Decode(request)->output()), expected.output),
              bound);
  }
}

TEST_P(Answers, Float32OutputsAreNotRoundedToBf16) {
  StartWith(64);
  EXPECT_THAT(Info()->features(),
              ::testing::IsSupersetOf({v1::FEATURE_F32_OUTPUT, v1::FEATURE_PRECISION_BF16}));
  v1::DecodeRequest request = MeanRequest({{"a", 1, {1, 0, 0}}}, 3);
  request.set_output_dtype(v1::DTYPE_F32);
  for (const v1::Precision precision : {v1::PRECISION_UNSPECIFIED, v1::PRECISION_BF16}) {
    request.set_precision(precision);
    const Reply<v1::DecodeResponse> reply = Decode(request);
    EXPECT_EQ(reply->output().dtype(), v1::DTYPE_F32);
    EXPECT_THAT(ValuesOf(reply->output()),
                ::testing::AllOf(::testing::SizeIs(3 * kLatentValues),
                                 ::testing::Each(::testing::DoubleNear(1.0 / 3, 1e-5))));
  }
}

TEST_P(Answers, NanReachesOnlySequencesThatStillHoldIt) {
  StartWith(64);
  const std::vector<double> both =
      ValuesOf(Decode(MeanRequest({{"a", 1, {1, NAN}}, {"b", 1, {2}}}))->output());
  ASSERT_EQ(both.size(), 1024);
  EXPECT_TRUE(std::isnan(both[0]));
  EXPECT_EQ(both[512], 2);
  ASSERT_THAT(Truncate("a", 1), Succeeds());
  ExpectMeans(Decode(MeanRequest({{"a"}})), {1});
}

TEST_P(Answers, AnEmptySequenceGivesZerosAndMinusInfinity) {
  StartWith(64);
  const Reply<v1::DecodeResponse> reply = Decode(MeanRequest({{"a"}, {"b", 1, {3}}}));
  ExpectMeans(reply, {0, 3});
  EXPECT_THAT(ValuesOf(reply->lse()), ElementsAre(-INFINITY, ::testing::DoubleNear(0, 0.01)));
}

TEST_P(Answers, ShardsMergeByTheirLogSumExps) {
  StartWith(64);
  const Reply<v1::DecodeResponse> reply =
      Decode(MeanRequest({{"a", 1, {0, 0}}, {"b", 1, std::vector<float>(8, 1)}}));
  ASSERT_THAT(reply, Succeeds());
  const std::vector<double> output = ValuesOf(reply->output());
  const std::vector<double> lse = ValuesOf(reply->lse());
  const double total = std::exp(lse[0]) + std::exp(lse[1]);
  EXPECT_TRUE(reference::LseMatches(std::log(total), 2.3026));
  EXPECT_NEAR((output[0] * std::exp(lse[0]) + output[512] * std::exp(lse[1])) / total, 0.8,
              0.8 * reference::kDefaultBound);
}

TEST_P(Answers, PagesOfASequenceNeedNotBeNeighbours) {
  for (int page_tokens = 1; page_tokens <= 256; page_tokens *= 2) {
    SCOPED_TRACE(page_tokens);
    StartWith(page_tokens);
    ASSERT_THAT(Write("a", 0, ZeroRows(64)), Succeeds());
    ASSERT_THAT(Write("b", 0, FlatRows({1000})), Succeeds());
    ExpectMeans(Decode(MeanRequest({{"a", 1, {65}, 64}})), {Stored(65) / 65});
  }
}

TEST_P(Answers, QueryTokensAreCausalWithinEachItem) {
  StartWith(64);
  ExpectMeans(Decode(MeanRequest({{"a", 2, {0, 2}}, {"b", 2, {4, 8}}})), {0, 1, 4, 6});
  ExpectMeans(Decode(MeanRequest({{"a", 5, {1, 1, 1, 1, 1}}}, 9)), {1, 1, 1, 1, 1}, 9);
  ExpectMeans(Decode(MeanRequest({{"a", 8}, {"b"}}, 128)), {0, 0, 0, 1, 1, 1, 1, 1, 6}, 128);
}

INSTANTIATE_TEST_SUITE_P(Formats, Answers,
                         ::testing::Values(KvFormat::kBf16, KvFormat::kFp8, KvFormat::kMxfp4,
                                           KvFormat::kFlashMla),
                         [](const auto& info) { return NameOf(info.param); });

}  // namespace
}  // namespace mla
