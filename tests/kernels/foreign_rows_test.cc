// Other engines' rows, against values worked out here from the formats' definitions.
#include "kernels/rows/foreign_rows.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/reference.h"

namespace mla {
namespace {

double E4m3Value(uint8_t code, int bias) {
  const int exponent = code >> 3 & 15;
  const double significand = (exponent == 0 ? 0 : 1) + (code & 7) / 8.0;
  return (code >= 128 ? -1 : 1) * std::ldexp(significand, std::max(exponent, 1) - bias);
}

EncodedRows RoomFor(KvFormat format) { return EncodeRows(format, std::vector<float>(kRowValues)); }

EncodedRows FromFnuz(KvFormat format, const std::vector<uint8_t>& data, float scale) {
  EncodedRows rows = RoomFor(format);
  StoreFnuzRow(format, rows.data.data(), rows.scales.data(), data.data(),
               reinterpret_cast<const uint8_t*>(&scale));
  return rows;
}

EncodedRows Converted(KvFormat format, const EncodedRows& from) {
  EncodedRows rows = RoomFor(format);
  StoreRow(format, rows.data.data(), rows.scales.data(), from.dtype, from.data.data(),
           from.scales.data());
  return rows;
}

std::vector<double> StoredValues(const EncodedRows& rows) {
  return reference::Decode(rows.dtype, rows.data, rows.scales);
}

TEST(ForeignRows, EveryFnuzCodeKeepsItsValue) {
  std::vector<uint8_t> codes(kRowValues);
  for (int i = 0; i < kRowValues; ++i) codes[i] = static_cast<uint8_t>(i);
  const std::vector<double> bf16 = StoredValues(FromFnuz(KvFormat::kBf16, codes, 4));
  const std::vector<double> fp8 = StoredValues(FromFnuz(KvFormat::kFp8, codes, 0.3f));
  EXPECT_EQ(bf16[0x7f], 960) << "NaN in OCP, but 240 here";
  for (int i = 0; i < kRowValues; ++i) {
    if (codes[i] == 0x80) {
      EXPECT_TRUE(std::isnan(bf16[i]) && std::isnan(fp8[i])) << "-0 in OCP, but NaN here";
      continue;
    }
    const double value = E4m3Value(codes[i], 8);
    EXPECT_EQ(bf16[i], 4 * value) << i;
    // Beside 240, the smallest codes fall among OCP's subnormals, which are twice as far apart.
    EXPECT_NEAR(fp8[i] / 0.3f, value, std::abs(value) < 0x1p-6 ? 0x1.001p-10 : 1e-9) << i;
  }
}

TEST(ForeignRows, FnuzBelowItsLargestCodeLosesNothingAtAnyScale) {
  std::vector<uint8_t> codes(kRowValues);
  for (int i = 0; i < kRowValues; ++i) codes[i] = static_cast<uint8_t>(i % 0x7f);
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    const float scale = std::exp2(std::uniform_real_distribution<float>(-40, 40)(random));
    ASSERT_EQ(FromFnuz(KvFormat::kFp8, codes, scale).data, codes) << scale;
  }
}

struct FlashMlaRow {
  FlashMlaRow(const std::array<float, 4>& scales, float rotary_size) : bytes(656) {
    std::mt19937 random(2);
    for (int i = 0; i < kLatentValues; ++i) {
      bytes[i] = i % 128 == 0 ? 0x7e : (0x30 + random() % 0x4f) | (random() & 0x80);
      values.push_back(static_cast<float>(E4m3Value(bytes[i], 7) * scales[i / 128]));
    }
    std::memcpy(&bytes[512], scales.data(), sizeof scales);
    for (int i = 0; i < 64; ++i) {
      const uint16_t code = FloatToBf16(std::normal_distribution<float>(0, rotary_size)(random));
      std::memcpy(&bytes[528 + 2 * i], &code, sizeof code);
      values.push_back(Bf16ToFloat(code));
    }
  }

  std::vector<uint8_t> bytes;
  std::vector<float> values;
};

TEST(ForeignRows, FlashMlaRowsAreRoundedAsTheirValuesWouldBe) {
  const FlashMlaRow row({0.011f, 0.7f, 0.0003f, 0.05f}, 3);
  for (const KvFormat format : {KvFormat::kBf16, KvFormat::kMxfp4}) {
    EXPECT_EQ(StoredValues(Converted(format, {DType::kFlashMla, row.bytes})),
              StoredValues(EncodeRows(format, row.values)));
  }
  // Half a step of a three-bit mantissa, or of the subnormals.
  const auto fp8 = StoredValues(Converted(KvFormat::kFp8, {DType::kFlashMla, row.bytes}));
  for (int i = 0; i < kRowValues; ++i) {
    EXPECT_NEAR(fp8[i], row.values[i], std::max(std::abs(row.values[i]) / 16, 0.7f / 1024)) << i;
  }
}

TEST(ForeignRows, FlashMlaScalesThatArePowersOfTwoKeepEveryCodeInFp8) {
  for (const float rotary_size : {1.0f, 300.0f}) {
    const FlashMlaRow row({0.25f, 0.5f, 0.125f, 0.25f}, rotary_size);
    const auto fp8 = StoredValues(Converted(KvFormat::kFp8, {DType::kFlashMla, row.bytes}));
    for (int i = 0; i < kRowValues; ++i) {
      EXPECT_NEAR(fp8[i], row.values[i], i < 512 ? 0 : std::abs(row.values[i]) / 16 + 0.01) << i;
    }
  }
}

TEST(ForeignRows, FlashMlaRowsAreReadAndWrittenAsTheyAreDefined) {
  const FlashMlaRow row({0.011f, 0.7f, 0.0003f, 0.05f}, 3000);
  ASSERT_EQ(kFlashMlaRows.row_bytes(), 656);
  const std::vector<double> values = reference::Decode(DType::kFlashMla, row.bytes);
  EXPECT_EQ(std::vector<float>(values.begin(), values.end()), row.values);
  // Each group has a code of 448. We write scales that are powers of two, and clip nothing.
  const FlashMlaRow even({0x1p-7f, 1, 0x1p-12f, 0x1p-4f}, 3000);
  EXPECT_EQ(EncodeRows(KvFormat::kFlashMla, even.values).data, even.bytes);
  const EncodedRows encoded = EncodeRows(KvFormat::kFlashMla, row.values);
  EXPECT_EQ(reference::Decode(DType::kF32, std::span(encoded.data).subspan(512, 16)),
            (std::vector{0x1p-6, 1.0, 0x1p-11, 0x1p-4}));
  const std::vector<uint8_t> nans(656, 0xff);
  EXPECT_EQ(Converted(KvFormat::kFlashMla, {DType::kFlashMla, nans}).data, nans);
}

TEST(ForeignRows, Fp8CodesKeepTheirValuesInFlashMlaRowsAndBack) {
  const FlashMlaRow row({0.011f, 0.7f, 0.0003f, 0.05f}, 3);
  const EncodedRows fp8 = EncodeRows(KvFormat::kFp8, row.values);
  const EncodedRows moved = Converted(KvFormat::kFlashMla, fp8);
  const std::vector<double> before = StoredValues(fp8);
  const std::vector<double> after = StoredValues(moved);
  for (int i = 0; i < kRowValues; ++i) {
    EXPECT_NEAR(after[i], before[i], i < 512 ? 0 : std::abs(before[i]) / 256) << i;
  }
  EXPECT_EQ(StoredValues(Converted(KvFormat::kFp8, moved)), before);
}

}  // namespace
}  // namespace mla
