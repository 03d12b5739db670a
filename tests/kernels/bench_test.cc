#include <gmock/gmock.h>

#include "kernels/bench/measure.h"
#include "kernels/open_device.h"
#include "tests/support/faulty_device.h"

namespace mla::bench {
namespace {

using ::testing::HasSubstr;

std::string ShapeError(const std::string& text) {
  return std::string(ParseShape(text).status().message());
}

TEST(Bench, ParsesShapesAndNamesWhatIsWrong) {
  const Shape shape = ParseShape("50x100-3000x9x2").value();
  EXPECT_EQ(shape.batch(), 50);
  EXPECT_EQ(shape.item_queries(), 18);
  EXPECT_THAT(shape.lengths,
              ::testing::Each(::testing::AllOf(::testing::Ge(100), ::testing::Le(3000))));
  EXPECT_THAT(ShapeError("4"), HasSubstr("expected BATCHxLENGTH"));
  EXPECT_THAT(ShapeError("4x64x129"), HasSubstr("heads is \"129\", expected 1 to 128"));
  EXPECT_THAT(ShapeError("4x9-3"), HasSubstr("length is \"3\", expected 9 to"));
}

TEST(Bench, TimesARightAnswerAndRefusesAWrongOne) {
  const std::unique_ptr<Device> device = OpenDevice({.backend = "cpu"}).value();
  const Shape shape = ParseShape("3x20-200x4x2").value();
  const MeasureOptions options = {.workload = {.rotate_bytes = 1 << 20}, .max_seconds = 0.05};
  RowBank bank(kFp8Rows);
  const absl::StatusOr<Measurement> result = Measure(*device, bank, shape, options);
  ASSERT_TRUE(result.ok()) << result.status();
  EXPECT_GT(result->step_us, 0);
  EXPECT_GT(result->error, 0);
  for (double& value : bank.values) value *= 1.01;
  EXPECT_THAT(std::string(Measure(*device, bank, shape, options).status().message()),
              HasSubstr("wrong answer"));
}

TEST(Bench, RefusesToTimeAGraphThatDoesNothing) {
  struct EmptyGraphs : FaultyDevice {
    using FaultyDevice::FaultyDevice;
    absl::StatusOr<Work> Capture(Stream /*stream*/, Work /*work*/) override {
      return Work(absl::OkStatus);
    }
  } device(OpenDevice({.backend = "cpu"}).value(), {});
  const absl::StatusOr<Measurement> result =
      Measure(device, RowBank(kFp8Rows), ParseShape("2x20").value(),
              {.workload = {.rotate_bytes = 1 << 20}, .max_seconds = 0.05});
  EXPECT_THAT(std::string(result.status().message()), HasSubstr("wrong answer"));
}

}  // namespace
}  // namespace mla::bench
