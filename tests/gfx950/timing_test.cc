// The report's simulation, on programs that are short enough to time by hand.
#include "tests/gfx950/interpreter/timing.h"

#include <gtest/gtest.h>

namespace mla::gfx950::compiled {
namespace {

Operand Vectors(int first, int count = 1) { return {Operand::kVector, first, count}; }

Line Product(int sums, const char* opcode = "v_mfma_f32_16x16x32_bf16") {
  return {.opcode = opcode,
          .operands = {Vectors(sums, 4), Vectors(100, 4), Vectors(104, 4), Vectors(sums, 4)}};
}
Line Vector(const char* opcode, int source = 50) {
  return {.opcode = opcode, .operands = {Vectors(60), Vectors(source)}};
}

// Each wave runs its program. Every read from LDS occupies it for 4 cycles.
int64_t CyclesOf(const std::vector<std::vector<Line>>& programs) {
  std::vector<Trace> traces;
  for (const std::vector<Line>& program : programs) {
    Trace& trace = traces.emplace_back();
    for (const Line& line : program)
      trace.push_back({&line, line.opcode == "ds_read_b128" ? 4 : 0});
  }
  return Time(traces).cycles;
}

TEST(Timing, TwoVectorInstructionsFitBesideAShortProductAndFiveBesideALongOne) {
  const Line add = Vector("v_add_f32");
  EXPECT_EQ(CyclesOf({{Product(0), Product(0)}}), 16 + 4);
  EXPECT_EQ(CyclesOf({{Product(0), add, add, Product(0)}}), 16 + 4);
  EXPECT_EQ(CyclesOf({{Product(0), add, add, add, Product(0)}}), 20 + 4);
  const Line longer = Product(0, "v_mfma_f32_16x16x128_f8f6f4");
  EXPECT_EQ(CyclesOf({{longer, add, add, add, add, add, longer}}), 32 + 4);
  EXPECT_EQ(CyclesOf({{longer, add, add, add, add, add, add, longer}}), 36 + 4);
}

TEST(Timing, AWaveWaitsForItsOperandsAndItsUnit) {
  EXPECT_EQ(CyclesOf({{Product(0), Vector("v_add_f32", 2)}}), 32 + 4);
  EXPECT_EQ(CyclesOf({{Vector("v_exp_f32"), Vector("v_add_f32")}}), 16 + 4);
}

TEST(Timing, TheWavesShareOneLdsAndMeetAtBarriers) {
  const Line read = {.opcode = "ds_read_b128"};
  const Line wait = {.opcode = "s_waitcnt", .modifiers = {{"lgkmcnt", 0}}};
  EXPECT_EQ(CyclesOf({{read, wait}}), 4 + 96 + 4);
  EXPECT_EQ(CyclesOf({{read, wait}, {read, wait}, {read, wait}}), 12 + 96 + 4);

  const Line barrier = {.opcode = "s_barrier"};
  EXPECT_EQ(CyclesOf({{read, wait, barrier}, {barrier, read, wait}}), (104 + 4) + 16 + 104);
}

TEST(Timing, AFifthWaveSharesTheFirstSimd) {
  const std::vector<Line> program = {Product(0), Product(0)};
  EXPECT_EQ(CyclesOf({4, program}), 16 + 4);
  EXPECT_EQ(CyclesOf({5, program}), 48 + 4);
}

}  // namespace
}  // namespace mla::gfx950::compiled
