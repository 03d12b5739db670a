// Every shape and layout within the limits has a kernel that gets it right.
#include <gmock/gmock.h>

#include <cmath>
#include <random>
#include <thread>

#include "kernels/self_test.h"
#include "tests/kernels/devices.h"
#include "tests/kernels/problem.h"

namespace mla::test {
namespace {

class Shapes : public DeviceTest {
 protected:
  static Problem WithLengths(const std::vector<int>& lengths, int heads = 16, int tokens = 1) {
    Problem problem{format(), heads};
    for (const int length : lengths) {
      problem.items.push_back(NormalItem(format(), length, heads, tokens, problem.items.size()));
    }
    return problem;
  }
};

TEST_P(Shapes, LengthsAroundTileAndPageEdges) {
  EXPECT_TRUE(SolvesAccurately(*device_, WithLengths({0, 1, 2, 7, 8, 9, 15, 17, 31, 33, 63, 64, 65,
                                                      127, 128, 129, 257, 0})));
}

TEST_P(Shapes, HeadCounts) {
  const int stride = Sized(127, 9, 1);
  for (int heads = 1; heads <= kMaxHeads; ++heads) {
    const bool at_an_edge = heads == 9 || heads == 16 || heads == 17 || heads == 33 || heads == 65;
    if (!at_an_edge && heads % stride != 1 % stride && heads != kMaxHeads) continue;
    EXPECT_TRUE(SolvesAccurately(*device_, WithLengths({70, 3}, heads))) << heads << " heads";
  }
}

TEST_P(Shapes, QueryTokensThatDifferByItem) {
  for (const int heads : {1, 3, 9, Sized(2, 16, 16), Sized(4, 40, 128)}) {
    Problem problem{format(), heads};
    for (int tokens = 1; tokens <= 8; ++tokens) {
      // Some have fewer rows than tokens, and some have a tile's edge among their last rows.
      const int length = tokens % 3 == 0 ? tokens - 2 : tokens % 3 == 1 ? 66 : 20;
      problem.items.push_back(NormalItem(format(), length, heads, tokens, tokens));
    }
    EXPECT_TRUE(SolvesAccurately(*device_, problem)) << heads << " heads";
  }
}

TEST_P(Shapes, SeveralTokensOfTheMostHeads) {
  EXPECT_TRUE(SolvesAccurately(*device_, WithLengths({Sized(10, 200, 1500)}, kMaxHeads, 8)));
}

TEST_P(Shapes, ALongCausalItemBesideADecode) {
  Problem problem = WithLengths({70}, Sized(2, 3, 6));
  const int tokens = Sized(67, 270, 1500);
  problem.items.push_back(NormalItem(format(), tokens + 9, problem.heads, tokens, 1));
  EXPECT_TRUE(SolvesAccurately(*device_, problem));
}

TEST_P(Shapes, VisibleRowsInAnyOrder) {
  for (const int splits : {0, 1, 4}) {
    Problem problem = WithLengths({200}, 5, 6);
    problem.items[0].visible = {130, 0, 199, 1, 64, 0};
    problem.fixed_splits = splits;
    EXPECT_TRUE(SolvesAccurately(*device_, problem)) << splits << " splits";
  }
}

TEST_P(Shapes, PageSizes) {
  Problem problem = WithLengths({259, 5});
  for (problem.page_tokens = 1; problem.page_tokens <= kMaxPageTokens; problem.page_tokens *= 2) {
    EXPECT_TRUE(SolvesAccurately(*device_, problem)) << "pages of " << problem.page_tokens;
  }
}

TEST_P(Shapes, ContiguousRows) {
  Problem problem = WithLengths({3, 0, 150, 65});
  problem.page_tokens = 0;
  EXPECT_TRUE(SolvesAccurately(*device_, problem));
}

TEST_P(Shapes, ScalesWithAnyStride) {
  Problem problem = WithLengths({131});
  for (const int padding : format() == KvFormat::kMxfp4 ? std::vector{1, 6, 14} : std::vector{12}) {
    problem.scale_padding = padding;
    EXPECT_TRUE(SolvesAccurately(*device_, problem)) << padding << " bytes of padding";
  }
  problem.one_scale = format() == KvFormat::kFp8;
  EXPECT_TRUE(SolvesAccurately(*device_, problem));
}

TEST_P(Shapes, GapsBetweenRowsAndBetweenPages) {
  for (const int heads : {16, Sized(17, 32, 32), Sized(1, 1, 64)}) {
    Problem problem = WithLengths({200, 3}, heads);
    problem.page_padding = 5;
    for (const int row_padding : {0, 48}) {
      problem.row_padding = row_padding;
      EXPECT_TRUE(SolvesAccurately(*device_, problem)) << heads << " heads, " << row_padding;
    }
  }
}

// A bf16 output is off by about 0.0017, and a float32 one by what the kernel itself loses.
TEST_P(Shapes, Float32OutputsAreNotRoundedToBf16) {
  for (const int heads : {5, Sized(17, 32, 32), Sized(1, 70, 70)}) {
    Problem problem = WithLengths({150, 0, 9}, heads);
    problem.output_type = OutputType::kF32;
    const reference::Answer expected = Expected(problem);
    for (const int splits : {1, 3}) {
      problem.fixed_splits = splits;
      const absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
      ASSERT_TRUE(actual.ok()) << actual.status();
      EXPECT_TRUE(IsAccurate(*actual, expected)) << heads << " heads, " << splits << " splits";
      EXPECT_LT(reference::RelativeError(actual->output, expected.output), 0.001);
    }
  }
}

TEST_P(Shapes, AnySplitCountGivesTheAnswer) {
  for (const int heads : {16, Sized(3, 24, 24), Sized(1, 70, 70)}) {
    Problem problem = WithLengths({Sized(200, 700, 10000), 70}, heads);
    const reference::Answer expected = Expected(problem);
    for (const int splits : {1, 2, 11, Sized(3, 40, 40), Sized(4, 5, 300)}) {
      problem.fixed_splits = splits;
      const absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
      ASSERT_TRUE(actual.ok()) << actual.status();
      EXPECT_TRUE(IsAccurate(*actual, expected)) << heads << " heads, " << splits << " splits";
    }
  }
}

// A captured graph keeps the reduce that it was captured with, whatever the later plans.
TEST_P(Shapes, TheReduceIsRightWhateverItWasTunedFor) {
  Problem problem = WithLengths({Sized(200, 700, 3000), 70}, 7);
  const reference::Answer expected = Expected(problem);
  for (const int hint : {2, 4, 9, 16, 36, 144}) {
    for (const int splits : {Sized(2, 3, hint), Sized(3, 5, hint + 1)}) {
      problem.split_hint = hint;
      problem.fixed_splits = splits;
      const absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
      ASSERT_TRUE(actual.ok()) << actual.status();
      EXPECT_TRUE(IsAccurate(*actual, expected)) << splits << " splits, tuned for " << hint;
    }
  }
}

TEST_P(Shapes, LongSplitsOnSmallAndLargePages) {
  for (const int heads : {16, Sized(1, 1, 32), Sized(2, 2, 64)}) {
    Problem problem = WithLengths({Sized(130, 300, 1500), 200}, heads);
    problem.fixed_splits = 1;
    for (const int page_tokens : {2, 128}) {
      problem.page_tokens = page_tokens;
      EXPECT_TRUE(SolvesAccurately(*device_, problem)) << heads << " heads, " << page_tokens;
    }
  }
}

TEST_P(Shapes, OneLongSequenceAmongShortOnes) {
  EXPECT_TRUE(SolvesAccurately(*device_, WithLengths({5, 0, Sized(1500, 6000, 100000), 1, 90})));
}

// Workers go through many splits each, so that their rings wrap within and between splits.
TEST_P(Shapes, ManyRaggedItems) {
  for (const int heads : {4, Sized(1, 20, 20), Sized(2, 2, 40)}) {
    std::mt19937 random(heads);
    std::vector<int> lengths(Sized(8, 40, 600));
    for (int& length : lengths) length = std::exp2(random() % 1000 * 0.001 * Sized(7, 9, 10)) - 1;
    EXPECT_TRUE(SolvesAccurately(*device_, WithLengths(lengths, heads))) << heads << " heads";
  }
}

TEST_P(Shapes, ADeviceOpenedByIndexServesAnotherThread) {
  DeviceOptions options = {
      .backend = GetParam().backend, .kernels = GetParam().kernels, .index = 0};
  const absl::StatusOr<std::unique_ptr<Device>> device = OpenDevice(options);
  ASSERT_TRUE(device.ok()) << device.status();
  std::thread([&] { EXPECT_TRUE(SolvesAccurately(**device, WithLengths({9}, 2))); }).join();
  for (const int index : {-1, 999}) {
    options.index = index;
    EXPECT_THAT(
        OpenDevice(options).status().ToString(),
        ::testing::HasSubstr(absl::StrCat("INVALID_ARGUMENT: device is ", index, ", expected 0")));
  }
}

// Neighbouring workers have the same rows at first, and so may share their loads. An item with an
// odd number of groups then parts them, one pair in the middle of its work and one at its end.
TEST_P(Shapes, NeighboursThatPartWays) {
  Problem problem{format(), Sized(2, 8, 64)};
  problem.fixed_splits = 1;
  for (int item = 0; item < Sized(3, 9, 170); ++item) {
    const int tokens = item == Sized(1, 4, 100) ? 1 : 2;
    problem.items.push_back(NormalItem(format(), 64 + item * 7 % 200, problem.heads, tokens, item));
  }
  EXPECT_TRUE(SolvesAccurately(*device_, problem));
}

TEST_P(Shapes, TheSelfTestPasses) {
  EXPECT_EQ(SelfTest(*device_, PackedLayout(format()).Paged(64)), absl::OkStatus());
  EXPECT_EQ(SelfTestSinks(*device_), absl::OkStatus());
}

MLA_ON_EVERY_TARGET(Shapes);

}  // namespace
}  // namespace mla::test
