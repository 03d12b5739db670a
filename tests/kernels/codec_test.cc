// The number formats, against the reference's independent tables and against known values.
#include "kernels/rows/codec.h"

#include <gtest/gtest.h>

#include <cmath>

#include "kernels/rows/host_rows.h"
#include "kernels/rows/reference.h"

namespace mla {
namespace {

// The reference's value of a code, with a scale of 1.
double TrueValue(DType dtype, uint32_t code) {
  const std::vector<uint8_t> data = {static_cast<uint8_t>(code), static_cast<uint8_t>(code >> 8)};
  const std::vector<uint8_t> one =
      dtype == DType::kFp8 ? std::vector<uint8_t>{0, 0, 0x80, 0x3f} : std::vector<uint8_t>{127};
  return reference::Decode(dtype, data, one)[0];
}

bool SameValue(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

TEST(Codec, EveryCodeDecodesAsTheReferenceSays) {
  for (uint32_t code = 0; code < 0x10000; ++code) {
    ASSERT_TRUE(SameValue(Bf16ToFloat(code), TrueValue(DType::kBf16, code))) << code;
    ASSERT_TRUE(SameValue(F16ToFloat(code), TrueValue(DType::kF16, code))) << code;
    ASSERT_TRUE(SameValue(Fp8ToFloat(code), TrueValue(DType::kFp8, code))) << code;
    ASSERT_TRUE(SameValue(Fp4ToFloat(code), TrueValue(DType::kMxfp4, code))) << code;
  }
  for (int code = 0; code < 255; ++code) EXPECT_EQ(E8m0ToFloat(code), std::ldexp(1.0, code - 127));
  EXPECT_TRUE(std::isnan(E8m0ToFloat(255)));
}

template <typename Encode>
void ExpectNearestEven(DType dtype, uint32_t largest_code, uint32_t sign_bit, Encode encode) {
  for (uint32_t code = 0; code < largest_code; ++code) {
    const auto middle =
        static_cast<float>((TrueValue(dtype, code) + TrueValue(dtype, code + 1)) / 2);
    ASSERT_EQ(encode(TrueValue(dtype, code)), code);
    ASSERT_EQ(encode(std::nextafter(middle, 0.0f)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(-std::nextafter(middle, INFINITY)), (code + 1) | sign_bit);
  }
}

TEST(Codec, RoundsToNearestEven) {
  ExpectNearestEven(DType::kBf16, 0x7f7f, 0x8000, FloatToBf16);
  ExpectNearestEven(DType::kFp8, 0x7e, 0x80, FloatToFp8);
  ExpectNearestEven(DType::kMxfp4, 7, 8, FloatToFp4);
}

TEST(Codec, KnownValues) {
  EXPECT_EQ(TrueValue(DType::kFp8, 0x7e), 448);
  EXPECT_EQ(TrueValue(DType::kFp8, 1), 0x1p-9);
  EXPECT_EQ(TrueValue(DType::kF16, 0x7bff), 65504);
  EXPECT_EQ(TrueValue(DType::kMxfp4, 0xd), -3);
  EXPECT_EQ(FloatToFp8(1e9f), 0x7e);
  EXPECT_EQ(FloatToFp8(-INFINITY), kFp8Nan);
  EXPECT_EQ(FloatToFp4(6.99f), 7);
  EXPECT_EQ(FloatToBf16(FloatOf(0xffffffff)), 0x7fc0);
}

TEST(Codec, MxScaleStepsUpAtOnePointSevenFive) {
  EXPECT_EQ(MxScale(BitsOf(4)), 127);
  EXPECT_EQ(MxScale(BitsOf(6.99f)), 127);
  EXPECT_EQ(MxScale(BitsOf(7)), 128);
  EXPECT_EQ(MxScale(0), 0);
  EXPECT_EQ(MxScale(BitsOf(INFINITY)), kE8m0Nan);
}

TEST(Codec, RowLayouts) {
  std::vector<float> row(kRowValues);
  row[0] = 1;
  row[1] = -6;
  const EncodedRows mxfp4 = EncodeRows(KvFormat::kMxfp4, row);
  EXPECT_EQ(mxfp4.data[0], 0xf2);
  EXPECT_EQ(mxfp4.scales[0], 127);
  const EncodedRows fp8 = EncodeRows(KvFormat::kFp8, row);
  EXPECT_EQ(fp8.data[1], 0xfe);
  EXPECT_EQ(LoadF32(fp8.scales.data()), 6.0f / 448);
}

TEST(Reference, WeighsRowsByTheirScores) {
  std::vector<double> query(kRowValues);
  std::vector<double> rows(2 * kRowValues);
  query[575] = 2;
  rows[0] = 4;
  rows[kRowValues + 575] = std::log(3);
  const reference::Answer answer = reference::Attend(query, rows, 0.5);
  EXPECT_NEAR(answer.output[0], 1, 1e-12);
  EXPECT_NEAR(answer.lse[0], std::log(4), 1e-12);
}

TEST(Reference, NoComparisonLetsNanOrZerosPass) {
  const std::vector<double> right(kLatentValues, 0.01);
  const std::vector<double> zeros(kLatentValues);
  std::vector<double> nan = right;
  nan[5] = NAN;
  EXPECT_EQ(reference::WorstQueryError(zeros, right), 1);
  EXPECT_EQ(reference::WorstQueryError(nan, right), INFINITY);
  EXPECT_EQ(reference::WorstQueryError(right, zeros), INFINITY);
  EXPECT_FALSE(reference::LseMatches(NAN, 1));
  EXPECT_FALSE(reference::LseMatches(-1e30, -INFINITY));
}

}  // namespace
}  // namespace mla
