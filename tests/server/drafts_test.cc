// Draft trees, and the keeping of their accepted paths.
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

class Drafts : public WireTest {
 protected:
  static v1::DecodeRequest WithParents(v1::DecodeRequest request, const std::vector<int>& parents) {
    request.mutable_items(0)->mutable_parents()->Add(parents.begin(), parents.end());
    return request;
  }
};

TEST_F(Drafts, ATokenSeesTheHistoryItsAncestorsAndItself) {
  Start({"--kv-format=bf16"});
  EXPECT_EQ(std::ranges::count(Info()->features(), v1::FEATURE_DRAFT_TREES), 1);
  ASSERT_THAT(Write("a", 0, FlatRows({3, 5})), Succeeds());
  std::mt19937 random(1);
  std::vector<int> parents;
  std::vector<float> levels;
  std::vector<double> means;
  for (int token = 0; token < 64; ++token) {
    parents.push_back(token == 63 ? -1 : static_cast<int>(random() % (token + 1)) - 1);
    levels.push_back(static_cast<float>(random() % 200));
    double sum = 3 + 5;
    int count = 2;
    for (int seen = token; seen >= 0; seen = parents[seen], ++count) sum += levels[seen];
    means.push_back(sum / count);
  }
  means.insert(means.end(), {2, 3});
  ExpectMeans(
      Decode(WithParents(MeanRequest({{"a", 64, levels, 2}, {"b", 2, {2, 4}}}, 3), parents)), means,
      3);
  // The last tokens of a tree that is already written.
  ExpectMeans(Decode(WithParents(MeanRequest({{"a", 4}}), parents)), {&means[60], &means[64]});
}

TEST_F(Drafts, ParentsThatFormAChainAreCausal) {
  Start({"--kv-format=bf16"});
  const v1::DecodeRequest request = MeanRequest({{"a", 2, {2, 4}}});
  ExpectMeans(Decode(WithParents(request, {-1, 0})), {2, 3});
}

TEST_F(Drafts, APathsRowsAndScalesMoveBitForBit) {
  std::mt19937 random(2);
  std::vector<float> values(6 * kRowValues);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  for (const std::string format : {"bf16", "fp8", "mxfp4"}) {
    Start({"--kv-format=" + format, "--layers=2", "--page-tokens=2"});
    ASSERT_THAT(Write("a", 0, Encode(KvFormat::kBf16, values), /*layer=*/1), Succeeds());
    const auto row = [&](int position) { return Read("a", position, 1, 1)->SerializeAsString(); };
    const std::array expected = {row(0), row(2), row(3), row(5)};
    for (int attempt = 0; attempt < 2; ++attempt) {
      ASSERT_THAT(
          Say(&Stub::KeepPaths, "items {sequence_id: 'a' position: 1 path: [1, 2, 4] revision: 1}"),
          Succeeds());
    }
    EXPECT_THAT(Get("a")->lengths(), ElementsAre(0, 4));
    EXPECT_TRUE((std::array{row(0), row(1), row(2), row(3)} == expected)) << format;
    EXPECT_EQ(Metric("mla_rows_moved_total"), 3);
  }
}

TEST_F(Drafts, RefusalsNameTheField) {
  Start();
  const auto invalid = [](const char* text) { return Fails(Code::INVALID_ARGUMENT, text); };
  v1::DecodeRequest two = MeanRequest({{"a", 2}});
  EXPECT_THAT(Decode(WithParents(two, {-1})), invalid("items[0].parents has 1 entries"));
  EXPECT_THAT(Decode(WithParents(two, std::vector(65, -1))), invalid("to 64 (max_tree_tokens)"));
  EXPECT_THAT(Decode(WithParents(two, {-1, 1})), invalid("parents[1] is 1, expected -1 to 0"));
  EXPECT_THAT(Decode(WithParents(two, {-2, 0})), invalid("parents[0] is -2"));
  EXPECT_THAT(Decode(WithParents(two, {-1, 0})), Fails(Code::OUT_OF_RANGE, "items[0].parents"));
  ListRows(two, 0, {0, 0});
  EXPECT_THAT(Decode(WithParents(two, {-1, 0})), invalid("neither visible_rows nor listed_rows"));

  const auto keep = [&](const std::string& fields) {
    return Say(&Stub::KeepPaths, "items {sequence_id: 'a' " + fields + "}");
  };
  EXPECT_THAT(keep("path: [1, 1]"), invalid("items[0].path[1] is 1, expected above"));
  EXPECT_THAT(keep("path: 64"), invalid("(max_tree_tokens)"));
  EXPECT_THAT(keep("} items {sequence_id: 'a'"), invalid("is also in items[0]"));
  EXPECT_THAT(keep(""), Fails(Code::ABORTED, "items[0].revision is 0, not above"));
  EXPECT_THAT(keep("path: 0 revision: 1"), Fails(Code::OUT_OF_RANGE, "items[0].path"));
}

}  // namespace
}  // namespace mla
