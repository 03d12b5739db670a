#include "tests/gfx950/interpreter/timing.h"

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <utility>

#include "kernels/hip/gfx950/probes.h"

namespace mla::gfx950::compiled {
namespace {

// A wave issues at most one instruction, of any kind, in a slot.
constexpr int kSlotCycles = 4;
constexpr int kLdsLatency = 96;      // From the end of an access to its result.
constexpr int kBarrierLatency = 16;  // A guess.
// From LLVM's rules for gfx950: a matrix instruction holds up memory instructions for two slots,
// and its result can be read four slots after its last.
constexpr int kMatrixMemoryCycles = 2 * kSlotCycles;
constexpr int kMatrixLatency = 4 * kSlotCycles;
constexpr size_t kMaxLdsInFlight = 15;  // What the counter holds.

// From AMD's instruction set guide.
int MatrixCycles(const Line& line) {
  if (!line.opcode.starts_with("v_mfma")) return 0;
  const bool has_fp8 = line.Modifier("cbsz") == kE4m3 || line.Modifier("blgp") == kE4m3;
  return line.opcode.ends_with("f8f6f4") && has_fp8 ? 32 : 16;
}

// From LLVM's scheduling model, but with wide multiplications at quarter rate.
int VectorCycles(const Line& line) {
  if (!line.opcode.starts_with("v_")) return 0;
  if (const int cycles = MatrixCycles(line); cycles > 0) return (cycles > 16 ? 3 : 2) * kSlotCycles;
  for (const char* slow : {"v_exp", "v_log", "v_rcp", "v_cvt_pk_fp8", "v_mad_u64", "v_mad_i64",
                           "v_mul_lo_u32", "v_mul_hi"}) {
    if (line.opcode.starts_with(slow)) return 4 * kSlotCycles;
  }
  return line.opcode.starts_with("v_permlane") ? 2 * kSlotCycles : kSlotCycles;
}

// A unit serves one instruction at a time.
struct Unit {
  int64_t free = 0;
  int64_t busy = 0;

  void Take(int64_t from, int cycles) {
    if (cycles == 0) return;
    free = std::max(free, from) + cycles;
    busy += cycles;
  }
};

struct Simd {
  Unit matrix;
  Unit vector;
  Unit memory;  // Only the issue of LDS and global accesses.
};

class TimedWave {
 public:
  TimedWave(const Trace& trace, Simd& simd, Unit& lds) : trace_(trace), simd_(simd), lds_(lds) {}

  // When the next instruction can issue. Nothing at a barrier or the end.
  std::optional<int64_t> Next() const {
    if (held_ || next_ == trace_.size()) return std::nullopt;
    const Line& line = *trace_[next_].line;
    int64_t at = clock_;
    if (MatrixCycles(line) > 0) at = std::max(at, simd_.matrix.free);
    if (VectorCycles(line) > 0) at = std::max(at, simd_.vector.free);
    if (IsMemory(line)) at = std::max(at, simd_.memory.free);
    if (line.opcode.starts_with("ds_")) at = std::max(at, LdsDoneBut(kMaxLdsInFlight - 1));
    at = std::max(at, LdsDoneBut(line.Modifier("lgkmcnt", -1)));
    // The matrix unit forwards a sum to its next instruction, which is operand 0 and 3.
    for (size_t i = 0; i < line.operands.size(); ++i) {
      const Operand& operand = line.operands[i];
      if (operand.kind != Operand::kVector || (MatrixCycles(line) > 0 && i % 3 == 0)) continue;
      for (int j = 0; j < operand.count; ++j) at = std::max(at, ready_[operand.index + j]);
    }
    return at;
  }

  void Issue(int64_t at) {
    const auto& [line, lds_cycles] = trace_[next_];
    ++next_;
    clock_ = at + kSlotCycles * (line->opcode == "s_nop" ? line->operands[0].constant + 1 : 1);
    held_ = line->opcode == "s_barrier";
    simd_.vector.Take(at, VectorCycles(*line));
    lds_.Take(at, lds_cycles);
    if (IsMemory(*line)) simd_.memory.Take(at, kSlotCycles);
    if (line->opcode.starts_with("ds_")) {
      lds_done_.push_back(lds_.free + kLdsLatency);
      if (lds_done_.size() > kMaxLdsInFlight) lds_done_.pop_front();
    }
    if (const int cycles = MatrixCycles(*line); cycles > 0) {
      simd_.matrix.Take(at, cycles);
      simd_.memory.free = std::max(simd_.memory.free, at + kMatrixMemoryCycles);
      const Operand& sums = line->operands[0];
      std::fill_n(&ready_[sums.index], sums.count, at + cycles + kMatrixLatency);
    }
  }

  // Whether it was at a barrier.
  bool Release(int64_t at) {
    if (held_) clock_ = at;
    return std::exchange(held_, false);
  }

  int64_t clock() const { return clock_; }

 private:
  static bool IsMemory(const Line& line) {
    return line.opcode.starts_with("ds_") || line.opcode.starts_with("global_");
  }

  int64_t LdsDoneBut(size_t newest) const {
    return newest < lds_done_.size() ? lds_done_[lds_done_.size() - 1 - newest] : 0;
  }

  const Trace& trace_;
  Simd& simd_;
  Unit& lds_;
  size_t next_ = 0;
  int64_t clock_ = 0;
  bool held_ = false;
  std::deque<int64_t> lds_done_;
  std::array<int64_t, 2 * kFirstAccumulator> ready_ = {};  // Of the matrix unit's results.
};

// Issues the instruction that can go first, if there is one.
bool IssueEarliest(std::vector<TimedWave>& waves) {
  TimedWave* first = nullptr;
  int64_t earliest = INT64_MAX;
  for (TimedWave& wave : waves) {
    if (const std::optional<int64_t> at = wave.Next(); at && *at < earliest) {
      first = &wave;
      earliest = *at;
    }
  }
  if (first != nullptr) first->Issue(earliest);
  return first != nullptr;
}

}  // namespace

Timing Time(std::span<const Trace> traces) {
  std::array<Simd, kSimds> simds;
  Unit lds;
  std::vector<TimedWave> waves;
  for (const Trace& trace : traces) waves.emplace_back(trace, simds[waves.size() % kSimds], lds);

  Timing timing;
  for (bool released = true; released;) {
    while (IssueEarliest(waves)) {
    }
    for (const TimedWave& wave : waves) timing.cycles = std::max(timing.cycles, wave.clock());
    released = false;
    for (TimedWave& wave : waves) released |= wave.Release(timing.cycles + kBarrierLatency);
  }
  for (const Simd& simd : simds) {
    timing.matrix_cycles = std::max(timing.matrix_cycles, simd.matrix.busy);
    timing.vector_cycles = std::max(timing.vector_cycles, simd.vector.busy);
  }
  timing.lds_cycles = lds.busy;
  return timing;
}

}  // namespace mla::gfx950::compiled
