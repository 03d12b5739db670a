// What rounding costs outside the kernels' bounds. Prints the table of docs/accuracy.md.
#include <gtest/gtest.h>

#include <iostream>

#include "absl/strings/str_format.h"
#include "kernels/open_device.h"
#include "tests/kernels/problem.h"

namespace mla::test {
namespace {

constexpr int kHeads = 128;
constexpr int kLength = 1024;

std::vector<double> Exact(const std::vector<float>& values) {
  return {values.begin(), values.end()};
}

std::vector<double> Rounded(KvFormat format, const std::vector<float>& values) {
  const EncodedRows rows = EncodeRows(format, values);
  return reference::Decode(rows.dtype, rows.data, rows.scales);
}

// `documented` is the error over the tensor.
void Report(const char* what, double scale, const reference::Answer& actual,
            const reference::Answer& expected, double documented) {
  const double error = reference::RelativeError(actual.output, expected.output);
  std::cout << absl::StrFormat("%-16s scale %.6f: %.4f over the tensor, %.4f for the worst head\n",
                               what, scale, error,
                               reference::WorstQueryError(actual.output, expected.output));
  EXPECT_NEAR(error, documented, 0.1 * documented) << what;
}

TEST(Rounding, OfTheQueryAndOfTheRows) {
  struct Costs {
    double scale, query, fp8, mxfp4, flashmla;
  };
  const std::vector<float> queries = Normal(kHeads, 1);
  const std::vector<float> rows = Normal(kLength, 2);
  for (const Costs costs :
       {Costs{1.0 / 24, 0.0017, 0.029, 0.12, 0.029}, {0.135234, 0.0033, 0.057, 0.25, 0.056}}) {
    const auto attend = [&](const std::vector<double>& query, const std::vector<double>& cache) {
      return reference::Attend(query, cache, costs.scale);
    };
    const reference::Answer exact = attend(Exact(queries), Exact(rows));
    Report("query as bf16", costs.scale, attend(Rounded(KvFormat::kBf16, queries), Exact(rows)),
           exact, costs.query);
    Report("fp8 rows", costs.scale, attend(Exact(queries), Rounded(KvFormat::kFp8, rows)), exact,
           costs.fp8);
    Report("MXFP4 rows", costs.scale, attend(Exact(queries), Rounded(KvFormat::kMxfp4, rows)),
           exact, costs.mxfp4);
    Report("FlashMLA rows", costs.scale, attend(Exact(queries), Rounded(KvFormat::kFlashMla, rows)),
           exact, costs.flashmla);
  }
}

// On the gfx950 kernels, which round the query to fp8 for both.
TEST(Rounding, OfTheCoarserPrecisions) {
  const absl::StatusOr<std::unique_ptr<Device>> device = OpenDevice({.backend = "gfx950-sim"});
  if (absl::IsUnavailable(device.status())) GTEST_SKIP() << device.status().message();
  ASSERT_TRUE(device.ok()) << device.status();
  const auto report = [&](const char* what, KvFormat format, Precision precision, float scale,
                          double documented) {
    const Problem problem = {
        format, kHeads, {NormalItem(format, kLength, kHeads, 1, 2)}, scale, precision};
    const absl::StatusOr<reference::Answer> actual = Solve(**device, problem);
    ASSERT_TRUE(actual.ok()) << actual.status();
    Report(what, scale, *actual, Expected(problem), documented);
  };
  report("PRECISION_FP8", KvFormat::kFp8, Precision::kFp8, 1.0f / 24, 0.027);
  report("PRECISION_FP8", KvFormat::kFp8, Precision::kFp8, 0.135234f, 0.050);
  report("PRECISION_MXFP4", KvFormat::kMxfp4, Precision::kMxfp4, 1.0f / 24, 0.027);
  report("PRECISION_MXFP4", KvFormat::kMxfp4, Precision::kMxfp4, 0.135234f, 0.049);
}

}  // namespace
}  // namespace mla::test
