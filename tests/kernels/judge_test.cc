// The judge refuses what each precision does not allow.
#include "kernels/rows/judge.h"

#include <gtest/gtest.h>

#include <cmath>

#include "kernels/rows/names.h"

namespace mla::reference {
namespace {

class Judging : public ::testing::Test {
 protected:
  static constexpr size_t kQueries = 100;

  // Whether an answer passes whose first `queries` queries are off by these errors.
  bool Passes(Precision precision, size_t queries, double output_error, double lse_error) const {
    Answer actual = expected_;
    for (size_t i = 0; i < queries * kLatentValues; ++i) actual.output[i] += output_error;
    for (size_t i = 0; i < queries; ++i) actual.lse[i] += lse_error;
    return Judge(actual, expected_, precision).ok();
  }

  Answer expected_ = {std::vector<double>(kQueries * kLatentValues, 1),
                      std::vector<double>(kQueries, 2)};
};

TEST_F(Judging, Bf16HasABoundForTheTensorAndOneForEachQuery) {
  EXPECT_TRUE(Passes(Precision::kBf16, kQueries, 0.0029, 0));
  EXPECT_FALSE(Passes(Precision::kBf16, kQueries, 0.0031, 0));
  EXPECT_TRUE(Passes(Precision::kBf16, 1, 0.019, 0));
  EXPECT_FALSE(Passes(Precision::kBf16, 1, 0.021, 0));
  EXPECT_FALSE(Passes(Precision::kBf16, 1, 0, 0.013));
}

TEST_F(Judging, LogSumExpsCountAtEveryPrecision) {
  for (const Precision precision : kPrecisions) {
    SCOPED_TRACE(NameOf(precision));
    EXPECT_TRUE(Passes(precision, kQueries, 0, 0.01));
    EXPECT_FALSE(Passes(precision, kQueries, 0, 0.16));
    EXPECT_FALSE(Passes(precision, 1, 0, std::log(2)));
    EXPECT_FALSE(Passes(precision, 1, 0, NAN));
    EXPECT_FALSE(Passes(precision, 1, 0, -INFINITY));
  }
}

TEST_F(Judging, AQueryThatSeesNoRowPassesAtEveryPrecision) {
  expected_.lse[0] = -INFINITY;
  for (const Precision precision : kPrecisions) EXPECT_TRUE(Passes(precision, 1, 0, 0));
}

}  // namespace
}  // namespace mla::reference
