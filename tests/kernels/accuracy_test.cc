// The accuracy bounds hold on data that breaks fast kernels.
#include <cmath>
#include <cstring>

#include "tests/kernels/devices.h"
#include "tests/kernels/problem.h"

namespace mla::test {
namespace {

class Accuracy : public DeviceTest {
 protected:
  static constexpr int kLength = 300;

  // Tests change these, and then call Holds.
  std::vector<float> rows_ = Normal(kLength, 1);
  std::vector<float> query_ = Normal(16, 2);
  float softmax_scale_ = 0.135234f;

  float* Row(int row) { return &rows_[static_cast<size_t>(row) * kRowValues]; }

  Problem Make() const {
    return {format(), 16, {{EncodeRows(format(), rows_), query_, {kLength}}}, softmax_scale_};
  }

  // In one pass and in three splits; on fast devices also with the kernel for many heads.
  ::testing::AssertionResult Holds(Problem problem) {
    for (const auto& [copies, splits] : {std::pair{1, 1}, {1, 3}, {Sized(0, 0, 4), 2}}) {
      if (copies == 0) continue;
      for (int copy = 1; copy < copies; ++copy) {
        problem.items[0].query.insert(problem.items[0].query.end(), query_.begin(), query_.end());
      }
      problem.heads = 16 * copies;
      problem.fixed_splits = splits;
      if (!problem.query_scales.empty()) problem.query_scales.resize(problem.heads, 1);
      ::testing::AssertionResult result = SolvesAccurately(*device_, problem);
      if (!result) return result << " (" << problem.heads << " heads, " << splits << " splits)";
    }
    return ::testing::AssertionSuccess();
  }
  ::testing::AssertionResult Holds() { return Holds(Make()); }

  // Gives `row` a score `gap` above the typical one, for every head, through a rotary column.
  void Lift(int row, float gap) {
    for (int head = 0; head < 16; ++head) query_[head * kRowValues + 570] = 16;
    if (!lifted_) {
      for (int other = 0; other < kLength; ++other) Row(other)[570] = 0;
    }
    lifted_ = true;
    Row(row)[570] = gap / 16 / softmax_scale_;
  }

  double TensorError(Precision precision, int heads) {
    Problem problem{
        format(), heads, {NormalItem(format(), 1024, heads, 1, 3)}, 1.0f / 24, precision};
    const absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
    EXPECT_TRUE(actual.ok()) << actual.status();
    return actual.ok() ? reference::RelativeError(actual->output, Expected(problem).output) : 1;
  }

 private:
  bool lifted_ = false;
};

TEST_P(Accuracy, FlatAndPeakedScores) {
  for (const float scale : {1e-4f, 1.0f / 24, 2.0f}) {
    softmax_scale_ = scale;
    EXPECT_TRUE(Holds()) << "scale " << scale;
  }
}

TEST_P(Accuracy, MaximumInTheLastPage) {
  Lift(kLength - 2, 60);
  Lift(kLength - 1, 59);
  EXPECT_TRUE(Holds());
}

// Slopes on either side of the point at which a kernel that rescales lazily has to.
TEST_P(Accuracy, ScoresThatKeepRisingOrFalling) {
  softmax_scale_ = 0.02f;
  for (const float slope : {0.05f, 0.12f, -0.5f}) {
    for (int row = 0; row < kLength; ++row) Lift(row, slope * row);
    EXPECT_TRUE(Holds()) << "slope " << slope;
  }
}

TEST_P(Accuracy, AllScoresFarBelowZero) {
  for (int row = 0; row < kLength; ++row) Lift(row, -300);
  EXPECT_TRUE(Holds());
}

// The sink takes nearly all the weight and adds nothing, so the tiny weights are the whole answer.
TEST_P(Accuracy, SinkWithNoValue) {
  std::fill_n(Row(0), kLatentValues, 0);
  for (const float gap : {12, 35}) {
    Lift(0, gap);
    EXPECT_TRUE(Holds()) << "gap " << gap;
  }
}

TEST_P(Accuracy, OutlierColumns) {
  for (int row = 0; row < kLength; ++row) {
    Row(row)[7] *= 100;
    Row(row)[530] = 50 + Row(row)[530];
    Row(row)[300] /= 2000;
  }
  for (int head = 0; head < 16; ++head) {
    query_[head * kRowValues + 7] /= 100;
    query_[head * kRowValues + 300] *= 2000;
  }
  EXPECT_TRUE(Holds());
}

TEST_P(Accuracy, InputsScaledByLargePowersOfTwo) {
  const auto scale = [](std::vector<float> values, int exponent) {
    for (float& value : values) value = std::ldexp(value, exponent);
    return values;
  };
  const std::vector<float> rows = rows_;
  const std::vector<float> query = query_;
  for (const auto& [of_rows, of_query] : {std::pair{-20, -20}, {-20, 20}, {20, -20}, {20, 20}}) {
    rows_ = scale(rows, of_rows);
    query_ = scale(query, of_query);
    softmax_scale_ = std::ldexp(0.1f, -of_rows - of_query);
    EXPECT_TRUE(Holds()) << "rows 2^" << of_rows << ", query 2^" << of_query;
  }
  softmax_scale_ = 0.1f;  // Scores of about 2^40: the best row alone counts.
  EXPECT_TRUE(Holds());
}

TEST_P(Accuracy, RowsGroupsAndHeadsOfDifferentSizes) {
  for (size_t i = 0; i < rows_.size(); ++i) {
    const auto row = static_cast<int>(i / kRowValues);
    const auto group = static_cast<int>(i / kMxGroupValues);
    rows_[i] = row % 50 == 9 ? 0 : std::ldexp(rows_[i], -(row * 7 % 24) + group * 3 % 5);
  }
  for (size_t i = 0; i < query_.size(); ++i) {
    query_[i] = std::ldexp(query_[i], -2 * static_cast<int>(i / kRowValues));
  }
  std::fill_n(query_.begin() + kRowValues, kRowValues, 0);
  EXPECT_TRUE(Holds());
}

// A caller's own encoder may use every finite code, and fp8 scales of any sign.
TEST_P(Accuracy, CodesThatOurWriterWouldNotChoose) {
  Problem problem = Make();
  EncodedRows& rows = problem.items[0].rows;
  if (format() == KvFormat::kFp8) {
    for (size_t i = 0; i < rows.data.size(); ++i) {
      if (i / kRowValues % 2 == 0) rows.data[i] &= 0x87;  // Subnormals.
    }
    for (size_t row = 0; row < kLength; ++row) {
      const float scale = (row % 2 == 0 ? 97.0f : 0.0051f) * (static_cast<int>(row % 3) - 1.0f);
      std::memcpy(&rows.scales[row * sizeof(float)], &scale, sizeof(float));
    }
  } else if (format() == KvFormat::kMxfp4) {
    for (uint8_t& pair : rows.data) pair &= 0x99;  // Zeros and halves.
    for (size_t i = 0; i < rows.scales.size(); ++i) rows.scales[i] = i % 7 == 0 ? 0 : 127 + i % 3;
  } else {
    for (size_t i = 1; i < rows.data.size(); i += 6) rows.data[i] &= 0x80;  // Subnormals.
  }
  EXPECT_TRUE(Holds(problem));
}

TEST_P(Accuracy, QueryScales) {
  Problem problem = Make();
  for (int head = 0; head < 16; ++head) problem.query_scales.push_back(0.37f * (head - 5));
  EXPECT_TRUE(Holds(problem));
}

TEST_P(Accuracy, NanReachesItsOwnItemAndNoOther) {
  for (const int column : {3, 575}) {
    Row(200)[column] = NAN;
    Problem problem = Make();
    Row(200)[column] = 0;
    problem.items.push_back(NormalItem(format(), 70, 16, 1, 5));
    problem.fixed_splits = column == 3 ? 1 : 3;
    absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
    ASSERT_TRUE(actual.ok()) << actual.status();
    const auto second = actual->output.begin() + 16 * kLatentValues;
    EXPECT_TRUE(
        std::all_of(actual->output.begin(), second, [](double x) { return std::isnan(x); }));
    actual->output.erase(actual->output.begin(), second);
    actual->lse.erase(actual->lse.begin(), actual->lse.begin() + 16);
    problem.items.erase(problem.items.begin());
    EXPECT_TRUE(IsAccurate(*actual, Expected(problem)));
  }
}

TEST_P(Accuracy, CoarserPrecisionsKeepTheirBounds) {
  for (const int heads : {16, Sized(0, 0, 100)}) {
    if (heads == 0) continue;
    EXPECT_LE(TensorError(Precision::kFp8, heads), reference::kFp8Bound) << heads << " heads";
    EXPECT_LE(TensorError(Precision::kMxfp4, heads), reference::kMxfp4Bound) << heads << " heads";
  }
}

MLA_ON_EVERY_TARGET(Accuracy);

}  // namespace
}  // namespace mla::test
