// The self-test, on a model with a wrong primitive. tests/server has what the server then does.
#include "kernels/rows/names.h"
#include "kernels/self_test.h"
#include "tests/gfx950/fixtures.h"

namespace mla::gfx950 {
namespace {

TEST(Fallback, AWrongTransposeLeadsToPlainKernelsThatAnswerRightly) {
  for (const auto& [name, format] : KvFormatsByName()) {
    SCOPED_TRACE(name);
    const std::unique_ptr<Gfx950Device> device = OpenModel({{.transposed_read = true}});
    EXPECT_THAT(MessageOf(SelfTest(*device, PackedLayout(format).Paged(64))),
                HasSubstr("the error is"));
    EXPECT_EQ(device->info().kernels, kTunedKernels);

    ASSERT_EQ(SelfTestOrFallBack(*device, PackedLayout(format).Paged(64)), absl::OkStatus());
    EXPECT_EQ(device->info().kernels, kPlainKernels);
    EXPECT_THAT(device->info().fallback_reason, HasSubstr(name + " rows"));
    test::Problem problem = {.format = format, .heads = 5};
    for (const int rows : {0, 1, 70})
      problem.items.push_back(test::NormalItem(format, rows, 5, 3, 1));
    for (const int page_tokens : {0, 1, 64}) {
      problem.page_tokens = page_tokens;
      problem.fixed_splits = page_tokens % 3 + 1;
      EXPECT_TRUE(test::SolvesAccurately(*device, problem)) << "pages of " << page_tokens;
    }
  }
}

TEST(Fallback, OnlyTheKernelsThatTheFormatUsesAreJudged) {
  const model::Options wrong = {{.fp8_k_order = true}};
  for (const KvFormat format : {KvFormat::kBf16, KvFormat::kMxfp4}) {
    const std::unique_ptr<Gfx950Device> device = OpenModel(wrong);
    ASSERT_EQ(SelfTestOrFallBack(*device, PackedLayout(format).Paged(1)), absl::OkStatus());
    EXPECT_EQ(device->info().kernels, format == KvFormat::kBf16 ? kTunedKernels : kPlainKernels);
  }
}

// Each kernel that a request could select is spoilt in turn, by not running at all.
TEST_F(Compiled, TheSelfTestNoticesAnyOneKernelFailing) {
  const auto without = [&](Kernel kernel, const RowLayout& layout,
                           ForeignCache foreign = ForeignCache::kNone) {
    return MessageOf(SelfTest(*OpenWithout(kernel), layout.Paged(256), foreign));
  };
  for (const Shape shape : kShapes) {
    EXPECT_THAT(without(KernelFor(shape), shape.rows, shape.foreign), HasSubstr("the error is"))
        << NameOf(shape);
  }
  for (const Kernel kernel :
       {Kernel::mla_reduce, Kernel::mla_write_rows, Kernel::mla_read_rows, Kernel::mla_copy_pages,
        Kernel::mla_update_table, Kernel::mla_locate_rows}) {
    EXPECT_THAT(without(kernel, kBf16Rows), HasSubstr("failed the self-test"))
        << InfoOf(kernel).name;
  }
}

TEST(Fallback, APrimitiveThatBothSetsUseIsFatal) {
  const absl::Status status =
      SelfTestOrFallBack(*OpenModel({{.shuffle = true}}), kBf16Rows.Paged(64));
  EXPECT_THAT(MessageOf(status), ::testing::AllOf(HasSubstr("the mfma kernels failed"),
                                                  HasSubstr("then the plain kernels failed")));
}

TEST(Fallback, LackOfMemoryIsNotHeldAgainstTheKernels) {
  HipApi api = model::SimulateHip({});
  api.hipMalloc = [](void**, size_t) { return hipErrorOutOfMemory; };
  const std::unique_ptr<Gfx950Device> device = Gfx950Device::Create(api, "hip", "").value();
  EXPECT_TRUE(absl::IsResourceExhausted(SelfTestOrFallBack(*device, kFp8Rows.Paged(64))));
  EXPECT_EQ(device->info().kernels, kTunedKernels);
}

}  // namespace
}  // namespace mla::gfx950
