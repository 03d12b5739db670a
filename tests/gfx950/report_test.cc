// What each attention kernel's main loop costs, against the time that memory takes for a row.
// The instructions are counted as the compiled code runs; their cycles are estimates.
#include <iostream>

#include "absl/strings/str_format.h"
#include "tests/gfx950/fixtures.h"

namespace mla::gfx950 {
namespace {

constexpr int kSimds = 4;
constexpr int kIssueCycles = 4;

// The SIMD-cycles that a CU has for a row while 256 of them share 7 TB/s at 2.4 GHz, rounded down.
int BudgetCycles(Shape shape) { return shape.bf16() ? 400 : shape.fp8() ? 200 : 107; }

// From AMD's instruction set guide.
int MatrixCycles(const compiled::Line& line) {
  if (!line.opcode.starts_with("v_mfma")) return 0;
  const bool has_fp8 = line.Modifier("cbsz") == kE4m3 || line.Modifier("blgp") == kE4m3;
  return line.opcode.ends_with("f8f6f4") && has_fp8 ? 32 : 16;
}

// From LLVM's scheduling model, but with wide multiplications at quarter rate. A matrix instruction
// holds the vector unit while it issues.
int VectorCycles(const compiled::Line& line) {
  for (const char* slow : {"v_exp", "v_log", "v_rcp", "v_cvt_pk_fp8", "v_mad_u64", "v_mad_i64",
                           "v_mul_lo_u32", "v_mul_hi"}) {
    if (line.opcode.starts_with(slow)) return 4 * kIssueCycles;
  }
  if (line.opcode.starts_with("v_permlane")) return 2 * kIssueCycles;
  return line.opcode.starts_with("v_") ? kIssueCycles : 0;
}

// For one row. Cycles are a CU's times its four SIMDs, whether the kernel uses them all or not.
struct RowCost {
  double bytes = 0;
  double conflict_cycles = 0;
  double matrix_cycles = 0;
  double vector_cycles = 0;
  double lds_cycles = 0;
  std::vector<compiled::Line> loop;

  double busiest() const { return std::max({matrix_cycles, vector_cycles, lds_cycles}); }
};

class Report : public Compiled {
 protected:
  // The difference between a long split and a shorter one is the main loop alone.
  RowCost Measure(Shape shape, int page_tokens) {
    const int rows = 4 * shape.tile_rows();
    const double idle_simds = std::max(1.0, 1.0 * kSimds * kLanes / shape.threads());
    std::vector<int64_t> executions(interpreter_.executions.size());
    RowCost cost;
    for (const int sign : {-1, 1}) {
      test::Problem problem = ProblemFor(shape, {sign < 0 ? rows : 2 * rows});
      problem.page_tokens = page_tokens;
      model::Counters counters;
      std::ranges::fill(interpreter_.executions, 0);
      EXPECT_EQ(test::Solve(*Open({.counters = &counters}), problem).status(), absl::OkStatus());
      cost.bytes += 1.0 * sign * counters.bytes_read / rows;
      cost.conflict_cycles += 1.0 * sign * kSimds * counters.lds_conflict_cycles / rows;
      cost.lds_cycles += 1.0 * sign * kSimds * counters.lds_cycles / rows;
      for (size_t i = 0; i < executions.size(); ++i) {
        executions[i] += sign * interpreter_.executions[i];
      }
    }
    for (size_t i = 0; i < executions.size(); ++i) {
      if (executions[i] == 0) continue;
      const compiled::Line& line = cost.loop.emplace_back(interpreter_.listing().lines[i]);
      cost.matrix_cycles += idle_simds * executions[i] * MatrixCycles(line) / rows;
      cost.vector_cycles += idle_simds * executions[i] * VectorCycles(line) / rows;
    }
    return cost;
  }
};

// Also prints the table of docs/mi355x.md.
TEST_F(Report, MainLoopsKeepTheirBudgets) {
  std::cout << "| Kernel | Registers | Bytes | Of the least | Conflicts | Matrix | Vector | LDS "
               "| Budget | Busiest |\n|"
            << " --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |\n";
  for (const Shape shape : kShapes) {
    SCOPED_TRACE(NameOf(shape));
    const RowCost cost = Measure(shape, 64);
    const double load = cost.busiest() / BudgetCycles(shape);
    std::cout << absl::StrFormat(
        "| `%s` | %d | %.1f | %.3f | %g | %.0f | %.0f | %.0f | %d | %.0f%% |\n", NameOf(shape),
        interpreter_.listing().kernels.at(NameOf(shape)).notes.at("vgpr_count"), cost.bytes,
        cost.bytes / shape.rows.row_bytes(), cost.conflict_cycles, cost.matrix_cycles,
        cost.vector_cycles, cost.lds_cycles, BudgetCycles(shape), 100 * load);

    EXPECT_GE(cost.bytes, shape.rows.row_bytes());
    EXPECT_LE(cost.bytes, 1.02 * shape.rows.row_bytes());
    EXPECT_EQ(cost.conflict_cycles, 0);
    EXPECT_GT(std::min({cost.matrix_cycles, cost.vector_cycles, cost.lds_cycles}), 0);
    if (shape.panels == 1) {
      EXPECT_LT(load, shape.mxfp4() ? 1 : 0.7);
    }
  }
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
    EXPECT_EQ(loads, shape.strip_loads());
    // One wait, and not for zero: it leaves the loads of all later tiles in flight.
    EXPECT_THAT(waits, ::testing::ElementsAre((shape.stages() - 2) * loads));
    if (shape.panels == 1) {
      EXPECT_GE((shape.stages() - 1) * shape.tile_rows() * shape.rows.row_bytes(), 64 << 10);
    }
  }
}

TEST_F(Report, PagesOfOneTokenCostOnlyTheirPageNumbers) {
  for (const Shape shape : kShapes) {
    if (shape.panels > 1 || shape.precision != Precision::kDefault) continue;
    const RowCost cost = Measure(shape, 1);
    EXPECT_EQ(cost.bytes, shape.rows.row_bytes() + 4) << NameOf(shape);
    EXPECT_EQ(cost.busiest(), Measure(shape, 64).busiest()) << NameOf(shape);
  }
}

}  // namespace
}  // namespace mla::gfx950
