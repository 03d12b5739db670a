#include "kernels/hip/sim/workgroup.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/hip/sim/instructions.h"

namespace mla::gfx950::model {
namespace {

constexpr int kShuffleLdsCycles = 4;  // A guess: a 32-bit write and a 32-bit read.

void Count(Wave wave, Counters& counters) {
  const Instruction& instruction = wave[0].instruction;
  const Op op = instruction.op;
  if (op == Op::kLdsLoad || op == Op::kLdsStore || op == Op::kLdsLoadTransposed ||
      op == Op::kLoadToLds) {
    const LdsCycles cycles = CountLdsCycles(wave);
    counters.lds_cycles += cycles.total;
    counters.lds_conflict_cycles += cycles.conflicts;
  }
  if (op == Op::kLoadToLds) {
    std::set<const uint8_t*> sources;
    for (const LaneState& lane : wave) {
      if (lane.active) sources.insert(lane.source);
    }
    counters.bytes_read += sources.size() * instruction.parameters[0];
  }
  if (op == Op::kShuffle) counters.lds_cycles += kShuffleLdsCycles;
  if (op == Op::kWaitForLoads) counters.waits.insert(NameOf(instruction.site));
  if (op == Op::kWaitForReads) counters.read_waits.insert(NameOf(instruction.site));
  if (op == Op::kBarrier) counters.barriers.insert(NameOf(instruction.site));
}

}  // namespace

std::string NameOf(Site site) {
  if (site.file == nullptr) return "the kernel's end";
  const char* slash = std::strrchr(site.file, '/');
  return absl::StrCat(slash != nullptr ? slash + 1 : site.file, ":", site.line);
}

absl::Status Workgroup::Run(const KernelInfo& info,
                            const std::function<absl::StatusOr<Instruction>(int)>& run_wave) {
  const int waves = info.threads / kLanes;
  for (lds_.Reset(info.lds_bytes, waves);; lds_.NextEpoch()) {
    MLA_ASSIGN_OR_RETURN(const Instruction first, run_wave(0));
    for (int index = 1; index < waves; ++index) {
      MLA_ASSIGN_OR_RETURN(const Instruction reached, run_wave(index));
      if (reached == first) continue;
      return absl::InternalError(absl::StrCat("divergent barrier: wave 0 is at ",
                                              NameOf(first.site), " and wave ", index, " at ",
                                              NameOf(reached.site)));
    }
    if (first.op == Op::kExit) return absl::OkStatus();
  }
}

absl::StatusOr<bool> Workgroup::Execute(Wave wave, int index) {
  const Instruction& instruction = wave[0].instruction;
  if (IsRemoved(instruction)) return false;
  if (options_.counters != nullptr) Count(wave, *options_.counters);
  if (const absl::Status status = Dispatch(wave, index); !status.ok()) {
    return absl::InternalError(
        absl::StrCat("wave ", index, " at ", NameOf(instruction.site), ": ", status.message()));
  }
  return instruction.op == Op::kBarrier || instruction.op == Op::kExit;
}

bool Workgroup::IsRemoved(const Instruction& instruction) const {
  const Op op = instruction.op;
  return (op == Op::kBarrier || op == Op::kWaitForLoads || op == Op::kWaitForReads) &&
         !options_.defects.removed_site.empty() &&
         NameOf(instruction.site) == options_.defects.removed_site;
}

absl::Status Workgroup::Dispatch(Wave wave, int index) {
  const Defects& defects = options_.defects;
  const int parameter = wave[0].instruction.parameters[0];
  switch (wave[0].instruction.op) {
    case Op::kUniform:
      for (const LaneState& lane : wave) {
        if (lane.a[0] != wave[0].a[0]) return absl::InternalError("a uniform value differs");
      }
      break;
    case Op::kAny: {
      const bool any = std::ranges::any_of(wave, &LaneState::active);
      for (LaneState& lane : wave) lane.c[0] = any;
      break;
    }
    case Op::kLdsLoad:
      return lds_.Read(wave, index, parameter);
    case Op::kLdsStore:
      return lds_.Write(wave, index, parameter);
    case Op::kLdsAdd:
      return lds_.Add(wave, index);
    case Op::kLdsLoadTransposed:
      MLA_RETURN_IF_ERROR(lds_.Read(wave, index, 8));
      Transpose(wave, defects);
      break;
    case Op::kLoadToLds:
      return lds_.StartLoad(wave, index, parameter);
    case Op::kWaitForLoads:
      lds_.LandLoads(index, parameter + (parameter > 0 && defects.loose_waits));
      break;
    case Op::kWaitForReads:
      lds_.FinishReads(index);
      break;
    case Op::kShuffle:
      ShuffleLanes(wave, defects);
      break;
    case Op::kSwap:
      SwapLanes(wave);
      break;
    case Op::kMfma:
      MultiplyMatrices(wave, defects);
      break;
    case Op::kExit:
      if (lds_.HasLoadsInFlight(index)) return absl::InternalError("loads are still in flight");
      break;
    case Op::kBarrier:
      break;
  }
  return absl::OkStatus();
}

}  // namespace mla::gfx950::model
