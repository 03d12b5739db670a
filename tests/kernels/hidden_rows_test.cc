// AttendArgs::hidden, by which a draft tree's tokens see their ancestors and no other branch.
#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/rows/judge.h"
#include "tests/kernels/devices.h"
#include "tests/kernels/problem.h"

namespace mla::test {
namespace {

class HiddenRows : public DeviceTest {
 protected:
  // Each token's parent is an earlier one, or none, at random.
  static Item Tree(int history, int heads, int tokens) {
    Item item = NormalItem(format(), history + tokens, heads, tokens, history);
    std::mt19937 random(tokens);
    for (int token = 0; token < tokens; ++token) {
      const int gap = random() % (token + 1);  // The tokens between its parent and itself.
      const uint64_t inherited = gap == token ? 0 : item.hidden[token - gap - 1] << (gap + 1);
      item.hidden.push_back(inherited | ((uint64_t{1} << gap) - 1) << 1);
    }
    return item;
  }
};

TEST(AttendUnhidden, CountsItsBitsFromTheLastRow) {
  const auto rows =
      reference::Decode(DType::kBf16, EncodeRows(KvFormat::kBf16, ConstantRows({1, 2, 4, 8})).data);
  const std::vector<double> query(kRowValues);
  EXPECT_EQ(reference::AttendUnhidden(query, rows, 0b0110, 1).output[0], (1 + 8) / 2.0);
  EXPECT_EQ(reference::AttendUnhidden(query, rows, 0b1'0011, 1).output[0], (1 + 2) / 2.0);
  EXPECT_EQ(reference::AttendUnhidden(query, rows, 0b1111, 1).lse[0], -INFINITY);
}

// One tree spans a tile's edge, one has no history, and a chain runs beside them.
TEST_P(HiddenRows, TreesOfEverySize) {
  for (const auto& [heads, tokens] :
       {std::pair{1, 64}, {3, 5}, {Sized(9, 40, 128), Sized(3, 7, 64)}}) {
    Problem problem{format(), heads};
    problem.items = {Tree(126, heads, tokens), NormalItem(format(), 9, heads, 2, 1),
                     Tree(0, heads, tokens)};
    for (const int splits : {1, 3}) {
      problem.fixed_splits = splits;
      EXPECT_TRUE(SolvesAccurately(*device_, problem))
          << heads << " heads, " << splits << " splits";
    }
  }
}

// All rows, a whole split, the first tile, the farthest row alone, and bits past the first row.
TEST_P(HiddenRows, AnyBitsAtAll) {
  constexpr uint64_t kAll = ~uint64_t{0};
  for (const int heads : {2, 4}) {
    Problem problem{format(), heads, {NormalItem(format(), 192, heads, 6, 1)}};
    problem.items[0].visible = {40, 192, 65, 129, 3, 0};
    problem.items[0].hidden = {kAll, kAll, kAll << 1, uint64_t{1} << 63, kAll << 2, kAll};
    for (const int splits : {1, 3}) {
      problem.fixed_splits = splits;
      EXPECT_TRUE(SolvesAccurately(*device_, problem))
          << heads << " heads, " << splits << " splits";
    }
  }
}

// The hidden rows are so large that they would take all the weight, or push the others' out of
// range.
TEST_P(HiddenRows, HugeRowsStayHiddenAtEveryPrecision) {
  constexpr uint64_t kHidden = 0x8000'0001'8000'0012;
  constexpr int kLength = 150;
  std::vector<float> rows = Normal(kLength, 1);
  for (int bit = 0; bit < 64; ++bit) {
    if ((kHidden >> bit & 1) == 0) continue;
    for (float& value : std::span(rows).subspan((kLength - 1 - bit) * kRowValues, kRowValues)) {
      value *= 1000;
    }
  }
  for (const int heads : {16, Sized(17, 32, 32), Sized(65, 65, 128)}) {
    const Item item = {.rows = EncodeRows(format(), rows),
                       .query = Normal(heads, 2),
                       .visible = {kLength},
                       .hidden = {kHidden}};
    Problem problem{format(), heads, {item}, 1.0f / 24};
    const reference::Answer expected = Expected(problem);
    for (const Precision precision : kPrecisions) {
      problem.precision = precision;
      const absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
      ASSERT_TRUE(actual.ok()) << actual.status();
      EXPECT_EQ(reference::Judge(*actual, expected, precision), absl::OkStatus())
          << heads << " heads at " << NameOf(precision) << " precision";
      if (!HasPrecisions()) break;
    }
  }
}

MLA_ON_EVERY_TARGET(HiddenRows);

}  // namespace
}  // namespace mla::test
