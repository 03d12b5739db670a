// Sparse attention, and rows in other engines' formats.
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

class Sparse : public WireTest {};

TEST_F(Sparse, MatchesTheReferenceOverTheListedRows) {
  constexpr int kLength = 300;
  constexpr int kTokens = 3;
  constexpr int kHeads = 5;
  const int width = TestBackend() == "gfx950-sim" ? 70 : kMaxListedRows;
  std::mt19937 random(1);
  const auto normal = [&](int rows) {
    std::vector<float> values(rows * kRowValues);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    return Encode(KvFormat::kBf16, values);
  };
  for (const auto& [format, page] : {std::pair("bf16", "1"), {"fp8", "64"}, {"mxfp4", "16"}}) {
    Start(
        {absl::StrCat("--kv-format=", format), absl::StrCat("--page-tokens=", page), "--layers=2"});
    ASSERT_THAT(Write("b", 0, ZeroRows(20), 1), Succeeds());
    ASSERT_THAT(Write("a", 0, normal(kLength), 1), Succeeds());
    const std::vector<double> rows = ValuesOf(Read("a", 0, kLength, 1)->rows());

    v1::DecodeRequest request = MeanRequest({{"a", kTokens}}, kHeads);
    request.set_layer(1);
    request.set_softmax_scale(0.135234f);
    *request.mutable_query() = normal(kTokens * kHeads);
    std::vector<int32_t> positions(kTokens * width);
    for (int i = 0; i < kTokens * width; ++i) {  // Token 0 has no padding, and token 2 the most.
      positions[i] =
          std::cmp_less(random() % 3, i / width) ? -1 : static_cast<int>(random() % kLength);
    }
    ListRows(request, 0, positions);
    const Reply<v1::DecodeResponse> reply = Decode(request);
    ASSERT_THAT(reply, Succeeds());

    const std::vector<double> query = ValuesOf(request.query());
    const std::vector<double> output = ValuesOf(reply->output());
    for (int token = 0; token < kTokens; ++token) {
      std::vector<int32_t> seen(&positions[token * width], &positions[token * width] + width);
      std::erase(seen, -1);
      const reference::Answer expected = reference::Attend(
          std::span(query).subspan(token * kHeads * kRowValues, kHeads * kRowValues), seen.size(),
          [&](size_t i) { return &rows[seen[i] * kRowValues]; }, request.softmax_scale());
      const auto own =
          std::span(output).subspan(token * expected.output.size(), expected.output.size());
      EXPECT_LE(reference::WorstQueryError(own, expected.output), reference::kDefaultBound)
          << format;
      EXPECT_TRUE(reference::LseMatches(ValuesOf(reply->lse())[token * kHeads], expected.lse[0]));
    }
  }
}

TEST_F(Sparse, MixesWithDenseItemsAndSeesItsOwnNewRows) {
  Start({"--kv-format=bf16"});
  ASSERT_THAT(Create("c"), Succeeds());
  ASSERT_THAT(Write("a", 0, FlatRows({1, NAN, 7})), Succeeds());
  v1::DecodeRequest request = MeanRequest({{"a", 3, {4}, 3}, {"b", 1, {2, 6}}, {"c", 1, {9}}});
  ListRows(request, 0, {3, -1, 0, /**/ -1, -1, -1, /**/ 2, 0, 0});
  ListRows(request, 2, {0});
  const Reply<v1::DecodeResponse> reply = Decode(request);
  ExpectMeans(reply, {2.5, 0, 3, 4, 9});
  EXPECT_EQ(ValuesOf(reply->lse())[1], -INFINITY);
  EXPECT_EQ(Metric("mla_rows_read_total"), 2 + 0 + 3 + 2 + 1);
}

TEST_F(Sparse, ABadListIsRefusedAndNothingIsWritten) {
  Start();
  const auto with = [](const std::vector<int32_t>& positions) {
    v1::DecodeRequest request = MeanRequest({{"a", 1, {1, 1}}});
    ListRows(request, 0, positions);
    return request;
  };
  EXPECT_THAT(Decode(with({0, 2})),
              Fails(Code::OUT_OF_RANGE, "items[0].listed_rows has 2 for token 0"));
  EXPECT_THAT(Decode(with({-1, -2})), Fails(Code::OUT_OF_RANGE, "has -2"));
  EXPECT_THAT(Decode(with({INT32_MIN})), Fails(Code::OUT_OF_RANGE, "has -2147483648"));
  EXPECT_THAT(Decode(with(std::vector<int32_t>(kMaxListedRows + 1))),
              Fails(Code::INVALID_ARGUMENT,
                    absl::StrCat("expected 1 to ", kMaxListedRows, " (max_listed_rows)")));
  v1::DecodeRequest request = with({0, 1});
  request.mutable_items(0)->set_listed_rows(3);
  EXPECT_THAT(Decode(request), Fails(Code::INVALID_ARGUMENT, "has 8 bytes, expected 12"));
  request.mutable_items(0)->set_listed_rows(0);
  EXPECT_THAT(Decode(request), Fails(Code::INVALID_ARGUMENT, "has 8 bytes, expected 0"));
  request = with({0});
  request.mutable_items(0)->add_visible_rows(1);
  EXPECT_THAT(Decode(request), Fails(Code::INVALID_ARGUMENT, "expected 0 when listed_rows is set"));
  request = with({0});
  request.mutable_listed_rows()->set_dtype(v1::DTYPE_F32);
  EXPECT_THAT(Decode(request), Fails(Code::INVALID_ARGUMENT, "DTYPE_I32"));
  EXPECT_THAT(Get("a")->lengths(), ElementsAre(0));
}

class Foreign : public WireTest {
 protected:
  static std::string FloatBytes(const std::vector<float>& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
  }
};

TEST_F(Foreign, FnuzCodesAreHalfWhatTheyWouldBeInOcp) {
  Start();
  const std::string codes = std::string(576, '\x40') + std::string(576, '\x7f');  // 1 and 240.
  ASSERT_THAT(Write("a", 0, MakeTensor(v1::DTYPE_FP8_E4M3_FNUZ, codes, FloatBytes({3, 0.5}))),
              Succeeds());
  v1::DecodeRequest request = MeanRequest({{"a", 1, {0, 0}, 2}});
  *request.mutable_new_rows() = MakeTensor(v1::DTYPE_FP8_E4M3_FNUZ, codes, FloatBytes({1}));
  ExpectMeans(Decode(request), {(3 + 120 + 1 + 240) / 4.0});
  const std::vector<double> stored = ValuesOf(Read("a", 0, 4)->rows());
  EXPECT_THAT((std::array{stored[0], stored[576], stored[1152], stored.back()}),
              ElementsAre(3, 120, 1, 240));

  *request.mutable_query() =
      MakeTensor(v1::DTYPE_FP8_E4M3_FNUZ, codes.substr(576), FloatBytes({1}));
  EXPECT_THAT(Decode(request), Fails(Code::INVALID_ARGUMENT, "query.dtype is 6, expected 1"));
}

TEST_F(Foreign, FlashMlaRowsHaveAScaleForEach128Values) {
  std::string row = std::string(512, '\x38') + FloatBytes({1, 2, 4, 0.5});  // Codes of 1.
  for (int i = 0; i < 64; ++i) row += "\x40\x40";                           // 3 in bf16.
  for (const char* format :
       {"--kv-format=bf16", "--kv-format=fp8", "--kv-format=mxfp4", "--kv-format=flashmla"}) {
    Start({format});
    ASSERT_EQ(Write("a", 0, MakeTensor(v1::DTYPE_FLASHMLA_FP8, row + row))->length(), 2);
    const std::vector<double> stored = ValuesOf(Read("a", 1, 1)->rows());
    EXPECT_THAT((std::array{stored[127], stored[128], stored[256], stored[511], stored[512]}),
                ElementsAre(1, 2, 4, 0.5, 3))
        << format;
  }
  EXPECT_THAT(Write("a", 0, MakeTensor(v1::DTYPE_FLASHMLA_FP8, row + "x")),
              Fails(Code::INVALID_ARGUMENT, "expected a multiple of 656"));
  EXPECT_THAT(Write("a", 0, MakeTensor(v1::DTYPE_FLASHMLA_FP8, row, FloatBytes({1}))),
              Fails(Code::INVALID_ARGUMENT, "rows.scales has 4 bytes, expected 0"));
}

TEST_F(Sparse, TheListsOfLongItemsMustFitAMessage) {
  Start();
  v1::DecodeRequest request = MeanRequest(std::vector<ItemSpec>(5, {"a", 8192}), 1, DType::kMxfp4);
  for (v1::DecodeItem& item : *request.mutable_items()) item.set_listed_rows(2048);
  EXPECT_THAT(Decode(request), Fails(Code::INVALID_ARGUMENT, "listed_rows is 83886080, whose"));
}

}  // namespace
}  // namespace mla
