// Device::ChooseRows, and the reference that judges it.
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>

#include "kernels/portable/keep_best.h"
#include "kernels/rows/index_reference.h"
#include "kernels/self_test.h"
#include "tests/kernels/devices.h"
#include "tests/kernels/index_problem.h"

namespace mla::test {
namespace {

TEST(IndexReference, SumsTheWeightedHeadsThatArePositive) {
  const std::vector<double> query = {1, 2, /**/ 3, -1};
  const std::vector<double> keys = {1, 1, /**/ -1, 0, /**/ 0, 4};
  const std::vector<float> weights = {10, -1};
  const auto values = [&](const std::vector<float>& scales) {
    std::vector<double> all;
    for (auto score : reference::ScoreKeys(query, scales, weights, keys))
      all.push_back(score.value);
    return all;
  };
  EXPECT_THAT(values({}), testing::ElementsAre(28, 0, 80));
  EXPECT_THAT(values({-2, 1}), testing::ElementsAre(-2, 20, 0));
}

TEST(IndexReference, AcceptsOnlyTheBestRowsOrNearTies) {
  const std::vector<reference::IndexScore> scores = {{NAN},    {5, 0.1},   {7},
                                                     {5, 0.1}, {4.9, 0.1}, {-9}};
  EXPECT_THAT(reference::ChooseRows(scores, 2), testing::ElementsAre(1, 2));
  EXPECT_THAT(reference::ChooseRows(scores, 5), testing::ElementsAre(1, 2, 3, 4, 5));
  EXPECT_THAT(reference::ChooseRows(scores, 5, 0b1001), testing::ElementsAre(0, 1, 3, 4, -1));
  const auto accepts = [&](const std::vector<int32_t>& list, uint64_t hidden = 0) {
    return reference::JudgeChoice(list, scores, hidden).ok();
  };
  EXPECT_TRUE(accepts({1, 2}) && accepts({2, 4}) && accepts({0, 1, 2, 3, 4, 5, -1}));
  for (const std::vector<int32_t>& list :
       {std::vector{2, 3}, {2, 1}, {1, 3}, {2, 5}, {0, 2}, {2, 2}, {2, -1}, {2, 6}}) {
    EXPECT_FALSE(accepts(list)) << testing::PrintToString(list);
  }
  EXPECT_FALSE(accepts({1, 2}, 0b1000));
}

class Indexer : public DeviceTest {
 protected:
  absl::Status Choose(const IndexProblem& problem) { return test::Choose(*device_, problem); }

  static bool HasHeats(const IndexProblem& problem) {
    return portable::KeepBest::PartsFor({.keys = {.layout = kIndexKeyRows},
                                         .tokens = static_cast<int32_t>(problem.visible.size()),
                                         .top_k = problem.top_k,
                                         .max_visible = problem.max_visible}) > 1;
  }
};

// This also writes, reads and copies index keys.
TEST_P(Indexer, PassesItsSelfTest) { EXPECT_EQ(SelfTestIndexer(*device_), absl::OkStatus()); }

TEST_P(Indexer, AnyNumberOfHeads) {
  for (const int heads : {1, 16, 17, 32, 33, kMaxIndexHeads}) {
    EXPECT_EQ(Choose(NormalKeys(heads, 40, {300, 65})), absl::OkStatus()) << heads << " heads";
  }
}

TEST_P(Indexer, LengthsAroundTopKAndPagesOfAnyLayout) {
  IndexProblem problem = WholeKeys(3, 63, {0, 1, 62, 63, 64, 255, 257});
  for (const auto& [page_tokens, together] : {std::pair{1, false}, {256, false}, {64, true}}) {
    problem.page_tokens = page_tokens;
    problem.scales_in_pages = together;
    EXPECT_EQ(Choose(problem), absl::OkStatus()) << "pages of " << page_tokens;
  }
  EXPECT_EQ(Choose(WholeKeys(3, 63, {5, 63})), absl::OkStatus());
  EXPECT_EQ(Choose(WholeKeys(3, 1, {1, 2, 90})), absl::OkStatus());
}

// With one head, half of all rows score zero, of either sign.
TEST_P(Indexer, TiesGoToTheLowerPosition) {
  for (const auto& [top_k, heats] : {std::pair{700, true}, {kMaxListedRows, false}}) {
    IndexProblem problem = WholeKeys(1, top_k, {8301, 8200, 701});
    problem.weights = {1, -1, 0};
    ASSERT_EQ(HasHeats(problem), heats);
    EXPECT_EQ(Choose(problem), absl::OkStatus()) << top_k;
  }
}

TEST_P(Indexer, EqualKeysTieWhereverTheyLie) {
  IndexProblem problem = NormalKeys(37, 75, {700});
  for (std::vector<uint8_t>* bytes : {&problem.keys.data, &problem.keys.scales}) {
    const size_t period = bytes->size() / 100;
    for (size_t i = period; i < bytes->size(); ++i) (*bytes)[i] = (*bytes)[i - period];
  }
  EXPECT_EQ(Choose(problem), absl::OkStatus());
}

// The model runs the same selection as the cpu backend, whose tests must also suit a sanitizer.
TEST_P(Indexer, TheLongestListOfALongContext) {
  const IndexProblem problem = NormalKeys(2, kMaxListedRows, {Sized(140'000, 17'000, 140'000), 9});
  ASSERT_TRUE(HasHeats(problem));
  EXPECT_EQ(Choose(problem), absl::OkStatus());
}

// With so many tokens, few blocks share a long one, and each passes over its part in pieces.
TEST_P(Indexer, LongTokensAmongManyShortOnes) {
  for (const auto& [tokens, longest] : {std::pair{40, 140'001}, {Sized(9, 260, 260), 40'001}}) {
    std::vector<int32_t> visible(tokens);
    for (int i = 0; i < tokens; ++i) visible[i] = i * 37 % 400;
    visible[1] = visible[tokens - 2] = Sized(500, 5000, longest);
    EXPECT_EQ(Choose(WholeKeys(2, 200, visible)), absl::OkStatus()) << tokens << " tokens";
  }
}

// Each head counts as much as before, though its query is far outside f16's range.
TEST_P(Indexer, HeadsOfAnySizeAndKeysOfAnySign) {
  constexpr int kHeads = 9;
  IndexProblem problem = NormalKeys(kHeads, 150, {600});
  for (int head = 0; head < kHeads; ++head) {
    const float size = std::ldexp(1.0f, 20 * head - 80);
    for (int c = 0; c < kIndexKeyWidth; ++c) problem.query[head * kIndexKeyWidth + c] *= size;
    problem.weights[head] /= size;
  }
  std::fill_n(problem.query.begin(), kIndexKeyWidth, 0.0f);
  for (int row = 0; row < 600; row += 3) problem.keys.scales[row * sizeof(float) + 3] ^= 0x80;
  EXPECT_EQ(Choose(problem), absl::OkStatus());
}

TEST_P(Indexer, NanRanksLast) {
  IndexProblem problem = WholeKeys(5, 100, {400, 120, 400, 400});
  const float nan = NAN;
  for (int row = 0; row < 400; row += 4) {
    problem.keys.data[row * kIndexKeyWidth + row % kIndexKeyWidth] = row % 8 == 0 ? 0x7f : 0xff;
    std::memcpy(&problem.keys.scales[(row + 1) * sizeof(nan)], &nan, sizeof(nan));
  }
  problem.query[2 * 5 * kIndexKeyWidth + 200] = nan;
  problem.weights.back() = nan;
  EXPECT_EQ(Choose(problem), absl::OkStatus());
}

// The last has fewer than top_k rows left.
TEST_P(Indexer, HiddenRowsAreNeverChosen) {
  constexpr uint64_t kAll = ~uint64_t{0};
  for (const int longest : {131, 8195}) {
    IndexProblem problem = WholeKeys(2, 50, {longest, 40, 64, 70, 100});
    problem.hidden = {kAll - 1, 0x5a5a'5a5a'5a5a'5a5a, kAll, uint64_t{1} << 63, kAll};
    EXPECT_EQ(Choose(problem), absl::OkStatus()) << longest;
  }
}

TEST_P(Indexer, ALengthOutOfRangeSpoilsOnlyItsOwnList) {
  for (const int max_visible : {90, 9000}) {
    IndexProblem problem = WholeKeys(2, 10, {90, 90, 90, 90});
    problem.visible = {-1, 90, max_visible + 1, INT32_MAX};
    problem.max_visible = max_visible;
    EXPECT_EQ(Choose(problem), absl::OkStatus()) << max_visible;
  }
}

INSTANTIATE_TEST_SUITE_P(On, Indexer, testing::ValuesIn(TargetsOf(KvFormat::kFp8)),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace mla::test
