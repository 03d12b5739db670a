// Under a batch-invariant plan, a token's output has the same bits in any company.
#include <algorithm>
#include <cstring>

#include "tests/kernels/devices.h"
#include "tests/kernels/problem.h"

namespace mla::test {
namespace {

class Invariance : public DeviceTest {
 protected:
  // Float32 outputs keep the last bits, and short splits make merges of few rows.
  static Problem Invariant(int heads, std::vector<Item> items) {
    return {.format = format(),
            .heads = heads,
            .items = std::move(items),
            .output_type = OutputType::kF32,
            .mode = PlanMode::kBatchInvariant,
            .invariant_rows = Sized(128, 128, 0)};
  }

  // Token `token` of `item`, without the other tokens and the rows that it does not see.
  static Item Alone(const Item& item, int token) {
    const size_t values = item.query.size() / item.visible.size();
    Item alone = {item.rows,
                  {item.query.begin() + token * values, item.query.begin() + (token + 1) * values},
                  {item.visible[token]}};
    alone.rows.data.resize(alone.visible[0] * DataBytes(format()));
    alone.rows.scales.resize(alone.visible[0] * ScaleBytes(format()));
    return alone;
  }

  // Whether `all` has the bits of `one` at its token `token`.
  static bool SameBits(const reference::Answer& all, int token, const reference::Answer& one) {
    const auto same = [&](const std::vector<double>& whole, const std::vector<double>& part) {
      return std::memcmp(&whole[token * part.size()], part.data(), part.size() * sizeof(double)) ==
             0;
    };
    return same(all.output, one.output) && same(all.lse, one.lse);
  }

  // The subject's first token ends a split and the others start the next. Its second has huge
  // scores, which would make a whole group rescale, and only its third sees a row of outliers.
  static Problem Crowd(int heads) {
    const int length = Sized(heads > 16 ? 128 : 384, 384, 4096) + 2;
    Item subject = NormalItem(format(), length, heads, 3, 1);
    std::vector<float> rows = Normal(length, 1);
    rows[(length - 1) * kRowValues + 77] = 300;
    subject.rows = EncodeRows(format(), rows);
    for (float& value : std::span(subject.query).subspan(heads * kRowValues, heads * kRowValues)) {
      value *= 16;
    }
    // The first item has more splits than the subject, which would tune the reduce differently.
    return Invariant(heads, {NormalItem(format(), heads > 16 ? 9 : length + 300, heads, 1, 2),
                             subject, NormalItem(format(), 0, heads, 1, 3)});
  }

  void ExpectSameBitsAlone(const Problem& crowd, const std::vector<int>& tokens) {
    const absl::StatusOr<reference::Answer> together = Solve(*device_, crowd);
    ASSERT_TRUE(together.ok()) << together.status();
    if (crowd.precision == Precision::kDefault) {
      EXPECT_TRUE(IsAccurate(*together, Expected(crowd)));
    }
    for (const int token : tokens) {
      Problem problem = crowd;
      problem.items = {Alone(crowd.items[1], token)};
      const absl::StatusOr<reference::Answer> alone = Solve(*device_, problem);
      ASSERT_TRUE(alone.ok()) << alone.status();
      EXPECT_TRUE(SameBits(*together, 1 + token, *alone))
          << "token " << token << " of " << crowd.heads << " heads at " << NameOf(crowd.precision);
    }
  }
};

TEST_P(Invariance, ATokenHasTheSameBitsAloneAsAmongOthers) {
  for (const int heads : {3, Sized(17, 32, 32), Sized(0, 70, 128)}) {
    if (heads > 0) ExpectSameBitsAlone(Crowd(heads), {0, 1, 2});
  }
}

TEST_P(Invariance, CoarserPrecisionsKeepTheirBitsToo) {
  if (!HasPrecisions()) GTEST_SKIP() << "these kernels have one precision";
  Problem crowd = Crowd(Sized(17, 0, 64));
  for (const Precision precision : {Precision::kBf16, Precision::kFp8, Precision::kMxfp4}) {
    crowd.precision = precision;
    ExpectSameBitsAlone(crowd, {0});
  }
}

TEST_P(Invariance, NeitherTheLaunchesNorThePagesChangeABit) {
  Problem problem = Crowd(2);
  const reference::Answer first = Solve(*device_, problem).value();
  problem.max_partials = 1;
  problem.page_tokens = 4;
  EXPECT_TRUE(SameBits(Solve(*device_, problem).value(), 0, first));
}

TEST_P(Invariance, AnotherBranchOfADraftTreeChangesNoBit) {
  std::vector<float> rows = Normal(70, 1);
  Problem problem = Invariant(4, {{.rows = EncodeRows(format(), rows),
                                   .query = Normal(4, 2),
                                   .visible = {70},
                                   .hidden = {0b100}}});
  const reference::Answer first = Solve(*device_, problem).value();
  rows[67 * kRowValues + 77] = 3000;
  problem.items[0].rows = EncodeRows(format(), rows);
  EXPECT_TRUE(SameBits(Solve(*device_, problem).value(), 0, first));
}

MLA_ON_EVERY_TARGET(Invariance);

}  // namespace
}  // namespace mla::test
