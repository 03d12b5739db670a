// The proof can fail: each fault here is put in on purpose, and must be found.
#include "tests/gfx950/fixtures.h"

namespace mla::gfx950 {
namespace {

constexpr Shape kFp8Shape = ShapeOf(Kernel::mla_attend_fp8_16);

absl::Status RunRing(Shape shape, const model::Options& options) {
  return Attempt(*OpenModel(options), RingProblem(shape));
}

// The kernels share their source, so a site is needed if any of them needs it.
void ExpectEachSiteIsNeeded(std::set<std::string> model::Counters::* sites, size_t at_least) {
  std::set<std::string> all;
  std::set<std::string> needed;
  for (const Kernel kernel :
       {Kernel::mla_attend_bf16_16, Kernel::mla_attend_mxfp4_16, Kernel::mla_attend_mxfp4_64}) {
    model::Counters counters;
    ASSERT_EQ(RunRing(ShapeOf(kernel), {.counters = &counters}), absl::OkStatus());
    for (const std::string& site : counters.*sites) {
      all.insert(site);
      if (needed.contains(site)) continue;
      const absl::Status status = RunRing(ShapeOf(kernel), {{.removed_site = site}});
      if (MessageOf(status).find("race with") != std::string::npos) needed.insert(site);
    }
  }
  EXPECT_GE(all.size(), at_least);
  EXPECT_EQ(needed, all);
}

TEST(Mutation, RemovingAnyWaitIsARace) {
  ExpectEachSiteIsNeeded(&model::Counters::waits, 2);
  ExpectEachSiteIsNeeded(&model::Counters::read_waits, 1);
}

TEST(Mutation, RemovingAnyBarrierIsARace) { ExpectEachSiteIsNeeded(&model::Counters::barriers, 8); }

TEST(Mutation, TheWrongFp8OrderOfKGivesAWrongAnswer) {
  const model::Options wrong = {{.fp8_k_order = true}};
  for (const Kernel kernel : {Kernel::mla_attend_mxfp4_16, Kernel::mla_attend_mxfp4_q8_16}) {
    EXPECT_EQ(RunRing(ShapeOf(kernel), wrong).code(), absl::StatusCode::kDataLoss);
  }
}

TEST_F(Compiled, EachWaitIsNeededAndAllowsNoMoreLoads) {
  for (const Shape shape : kShapes) {
    SCOPED_TRACE(NameOf(shape));
    const test::Problem problem = RingProblem(shape);
    const auto fault = [&](const model::Options& options) {
      return MessageOf(test::Solve(*Open(options), problem).status());
    };
    model::Counters counters;
    ASSERT_EQ(fault({.counters = &counters}), "");
    // The main loop's, and the one that drains the ring. Any other is the compiler's.
    EXPECT_EQ(counters.waits.size(), 2);
    for (const std::string& site : counters.waits) {
      EXPECT_THAT(fault({{.removed_site = site}}), HasSubstr("no wait has covered")) << site;
    }
    EXPECT_THAT(fault({{.loose_waits = true}}), HasSubstr("no wait has covered"));
  }
}

TEST_F(Compiled, TheInterpreterRejectsWhatTheHardwareWouldGetWrong) {
  const auto fault_without = [&](const std::function<bool(const compiled::Line&)>& chosen) {
    compiled::Listing listing = interpreter_.listing();
    std::erase_if(listing.kernels, [](auto& entry) { return entry.first != NameOf(kFp8Shape); });
    compiled::KernelCode& code = listing.kernels.begin()->second;
    listing.lines = std::vector(&listing.lines[code.begin], &listing.lines[code.end]);
    std::erase_if(listing.lines, chosen);
    code = {0, listing.lines.size()};
    compiled::Interpreter mutant(listing);
    return MessageOf(RunRing(kFp8Shape, mutant.Drive({})));
  };
  using compiled::Line;
  EXPECT_EQ(fault_without([](const Line&) { return false; }), "");
  EXPECT_THAT(fault_without([](const Line& line) { return line.Modifier("lgkmcnt") > 0; }),
              HasSubstr("a register is used before its wait"));
  EXPECT_THAT(fault_without([](const Line& line) { return line.Modifier("vmcnt", 1) == 0; }),
              HasSubstr("a register is used before its wait"));
  EXPECT_THAT(fault_without([](const Line& line) { return line.opcode == "s_nop"; }),
              HasSubstr("m0 was written with no idle cycle"));
  EXPECT_THAT(fault_without([](const Line& line) { return line.opcode == "s_barrier"; }),
              HasSubstr("race with"));
}

}  // namespace
}  // namespace mla::gfx950
