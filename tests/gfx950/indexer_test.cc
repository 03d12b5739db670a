// The indexer as it was compiled. tests/kernels runs its source on the model.
#include "kernels/self_test.h"
#include "tests/gfx950/fixtures.h"
#include "tests/kernels/index_problem.h"

namespace mla::gfx950 {
namespace {

TEST_F(Compiled, BothKernelSetsChooseTheBestRows) {
  for (const char* kernels : {kTunedKernels, kPlainKernels}) {
    for (const int heads : {3, 17, 64}) {
      test::IndexProblem problem = test::WholeKeys(heads, 20, {270, 20, 0, 70});
      problem.keys.data[5] = 0x7f;  // NaN.
      problem.hidden = {0xff00'ff00'ff00'ff00, 6, 1, ~uint64_t{0}};
      problem.scales_in_pages = heads == 17;
      EXPECT_EQ(test::Choose(*Open({}, kernels), problem), absl::OkStatus())
          << kernels << ", " << heads << " heads";
    }
  }
}

// Each kernel is spoilt in turn, by not running at all.
TEST_F(Compiled, TheIndexerPassesASelfTestThatNoticesAnyOneKernelFailing) {
  EXPECT_EQ(SelfTestIndexer(*Open()), absl::OkStatus());
  for (const Kernel kernel : {Kernel::mla_index_16, Kernel::mla_index_32, Kernel::mla_index_64,
                              Kernel::mla_portable_KeepBest}) {
    EXPECT_THAT(MessageOf(SelfTestIndexer(*OpenWithout(kernel))), HasSubstr("choosing rows"))
        << InfoOf(kernel).name;
  }
}

TEST_F(Compiled, TheIndexersBarriersAreNeeded) {
  const test::IndexProblem problem = test::WholeKeys(1, 700, {2500});
  model::Counters counters;
  ASSERT_EQ(test::Choose(*Open({.counters = &counters}), problem), absl::OkStatus());
  int races = 0;
  for (const std::string& site : counters.barriers) {
    const absl::Status status = test::Choose(*Open({{.removed_site = site}}), problem);
    races += MessageOf(status).find("race with") != std::string::npos;
  }
  EXPECT_EQ(races, counters.barriers.size() - 1);  // Nothing follows the last.
}

}  // namespace
}  // namespace mla::gfx950
