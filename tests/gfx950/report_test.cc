// What each attention kernel's main loop costs, against the time that memory takes for a row. The
// instructions are those that the compiled code executes, and their times are simulated.
#include <iostream>
#include <map>

#include "absl/strings/str_format.h"
#include "kernels/hip/gfx950/costs.h"
#include "tests/gfx950/fixtures.h"

namespace mla::gfx950 {
namespace {

using compiled::kSimds;

// The SIMD-cycles that a CU has for a row while 256 of them share memory.
double BudgetCycles(Shape shape) {
  return shape.rows.row_bytes() * 256 / kMemoryBytesPerNs * kCyclesPerNs * kSimds;
}

// The most that a row may cost.
int TargetCycles(Shape shape) {
  if (shape.flashmla()) return shape.narrow() ? 280 : 390 * shape.group_queries / 64;
  if (shape.narrow()) return shape.bf16() ? 280 : shape.fp8() ? 140 : 100;
  const bool rounded = AllowsRoundedQuery(shape.precision);
  const int for_64 = shape.bf16()  ? 360
                     : shape.fp8() ? (rounded ? 170 : 240)
                                   : (rounded ? 190 : 250);
  return for_64 * shape.group_queries / 64;
}

// A row's time over memory's, which it cannot beat.
double OverReading(Shape shape, double cycles) {
  return std::max(cycles / BudgetCycles(shape), 1.0);
}

// For one row. Cycles are a CU's times its four SIMDs, whether the kernel uses them all or not.
struct RowCost {
  double bytes = 0;
  double cycles = 0;
  double matrix_cycles = 0;
  double vector_cycles = 0;
  double lds_cycles = 0;
  double conflict_cycles = 0;
  int64_t split_cycles = 0;          // Of the CU, for what a split does besides its main loop.
  std::vector<compiled::Line> loop;  // The first wave's, in the listing's order.
};

class Report : public Compiled {
 protected:
  // The difference between a long split and one of half its rows is the main loop alone. The
  // shorter one goes `rounds` times round the ring.
  RowCost Measure(Shape shape, int page_tokens, int rounds = 1, float softmax_scale = 1.0f / 24) {
    const int rows = rounds * shape.stages() * shape.tile_rows();
    std::map<const compiled::Line*, int> executions;
    RowCost cost;
    for (const int sign : {-1, 1}) {
      test::Problem problem = ProblemFor(shape, {sign < 0 ? rows : 2 * rows});
      problem.page_tokens = page_tokens;
      problem.softmax_scale = softmax_scale;
      model::Counters counters;
      EXPECT_EQ(test::Solve(*Open({.counters = &counters}), problem).status(), absl::OkStatus());
      const compiled::Timing timing = compiled::Time(interpreter_.traces);
      const double weight = 1.0 * sign * kSimds / rows;
      cost.bytes += 1.0 * sign * counters.bytes_read / rows;
      cost.cycles += weight * timing.cycles;
      cost.matrix_cycles += weight * timing.matrix_cycles;
      cost.vector_cycles += weight * timing.vector_cycles;
      cost.lds_cycles += weight * timing.lds_cycles;
      cost.conflict_cycles += weight * counters.lds_conflict_cycles;
      cost.split_cycles += (sign < 0 ? 2 : -1) * timing.cycles;
      for (const compiled::Executed& executed : interpreter_.traces[0])
        executions[executed.line] += sign;
    }
    for (const auto& [line, count] : executions) {
      if (count > 0) cost.loop.push_back(*line);
    }
    return cost;
  }
};

// Also prints the table of docs/mi355x.md.
TEST_F(Report, MainLoopsKeepTheirTargets) {
  std::cout
      << "| Kernel | Budget | Cycles | Matrix | Vector | LDS | Pages of one token | A split |\n"
      << "| --- | --- | --- | --- | --- | --- | --- | --- |\n";
  std::map<Kernel, double> over_reading;
  for (const Shape shape : kShapes) {
    SCOPED_TRACE(NameOf(shape));
    const RowCost cost = Measure(shape, 64);
    const RowCost scattered = Measure(shape, 1);
    std::cout << absl::StrFormat("| `%s` | %.0f | %.0f | %.0f | %.0f | %.0f | %.0f | %d |\n",
                                 NameOf(shape), BudgetCycles(shape), cost.cycles,
                                 cost.matrix_cycles, cost.vector_cycles, cost.lds_cycles,
                                 scattered.cycles, cost.split_cycles);

    EXPECT_LE(cost.cycles, TargetCycles(shape));
    // The default rows' kernel came earlier.
    over_reading[KernelFor(shape)] = OverReading(shape, cost.cycles);
    const Shape twin = {PackedLayout(shape.rows.format), shape.precision, shape.group_queries,
                        shape.foreign};
    EXPECT_LE(OverReading(shape, cost.cycles), 1.1 * over_reading.at(KernelFor(twin)));
    EXPECT_GT(std::min({cost.matrix_cycles, cost.vector_cycles, cost.lds_cycles}), 0);
    EXPECT_GT(cost.cycles, std::max({cost.matrix_cycles, cost.vector_cycles, cost.lds_cycles}));
    EXPECT_GE(cost.bytes, shape.rows.row_bytes());
    EXPECT_LE(cost.bytes, 1.02 * shape.rows.row_bytes());
    EXPECT_EQ(cost.conflict_cycles, 0);
    // Each row then has its own page number, and MXFP4 reads a dword's worth beyond its scales, or
    // half of one if they do not fill theirs. Neighbours in memory may share that.
    const int spare = shape.mxfp4() ? 4 - shape.rows.scale_bytes() % 4 : 0;
    EXPECT_NEAR(scattered.bytes, shape.rows.row_bytes() + 4 + spare, 0.1);
    EXPECT_LE(scattered.cycles, cost.cycles + 50);
  }
}

// f16 weights have the least room to grow, and in this kernel one wave's raise holds up the most.
TEST_F(Report, RaisesAreRareAtARealModelsScale) {
  const Shape shape = ShapeOf(Kernel::mla_attend_fp8_q8_128);
  const double cycles = Measure(shape, 64, 4, 0.135234f).cycles;
  std::cout << absl::StrFormat("Rows 1,024 to 2,048 at DeepSeek's scale: %.0f\n", cycles);
  EXPECT_LE(cycles, 1.1 * Measure(shape, 64).cycles);
}

TEST_F(Report, MainLoopsKeepTheRingInFlight) {
  for (const Shape shape : kShapes) {
    SCOPED_TRACE(NameOf(shape));
    std::vector<int> waits;
    int loads = 0;
    for (const compiled::Line& line : Measure(shape, 64).loop) {
      if (line.modifiers.contains("vmcnt")) waits.push_back(line.Modifier("vmcnt"));
      loads += line.opcode.starts_with("global_load_lds");
      // Any other access to memory would count in vmcnt, or stall in lgkmcnt.
      EXPECT_THAT(line.opcode, ::testing::Not(::testing::ContainsRegex(
                                   "^(global_(store|load_[^l])|s_load|scratch|buffer|flat)")));
    }
    EXPECT_EQ(loads, shape.wave_loads());
    // One wait, and not for zero: it leaves the loads of all later tiles in flight.
    EXPECT_THAT(waits,
                ::testing::ElementsAre((shape.tiles_ahead() - !shape.refills_first()) * loads));
    // It waits with its whole ring in flight.
    if (shape.narrow()) {
      EXPECT_GE(shape.stages() * shape.tile_rows() * shape.rows.row_bytes(),
                (shape.rows.shape() == kDefaultShape ? 64 : 63) << 10);
    }
  }
}

}  // namespace
}  // namespace mla::gfx950
