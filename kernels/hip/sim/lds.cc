#include "kernels/hip/sim/lds.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace mla::gfx950::model {
namespace {

constexpr size_t kMaxLoadsInFlight = 63;  // What the hardware's counter holds.

absl::Status Refuse(const char* what, int address) {
  return absl::InternalError(absl::StrCat(what, " at LDS address ", address));
}

// Lanes that are served in the same cycle.
int PhaseOf(int lane, int bytes, bool is_read) {
  if (bytes <= 4 || (bytes == 8 && is_read)) return lane / 32;
  if (!is_read) return lane / (bytes == 8 ? 16 : 8);
  const bool middle = lane % 16 >= 4 && lane % 16 < 12;
  return lane / 32 * 2 + (middle != (lane % 32 >= 16));
}

}  // namespace

void Lds::Reset(int bytes, int waves) {
  bytes_.assign(bytes, 0xff);
  history_.assign(bytes / 4, {});
  turns_.assign(waves, 0);
  loads_.resize(waves);
  for (std::deque<Load>& loads : loads_) loads.clear();
  epoch_ = 1;
}

inline absl::Status Lds::Touch(Access access, int index, int address, int bytes) {
  if (address < 0 || std::cmp_greater(address + bytes, bytes_.size())) {
    return Refuse("out-of-range access", address);
  }
  if ((address & (bytes - 1)) != 0) return Refuse("misaligned access", address);
  const uint16_t own = 1 << index;
  for (int dword = address / 4; dword * 4 < address + bytes; ++dword) {
    History& history = history_[dword];
    if (history.awaited) return Refuse("race with a load that no wait has covered", address);
    const bool written = history.write_epoch == epoch_;
    const bool shared = written && history.writer != index;
    const bool only_adds = access == Access::kAdd && (!written || history.only_added);
    if (shared && !only_adds) return Refuse("race with another wave's write", address);
    const uint16_t readers = history.read_epoch == epoch_ ? history.readers : 0;
    if (access == Access::kRead) {
      history.read_epoch = epoch_;
      history.read_turn = turns_[index];
      history.readers = readers | own;
      continue;
    }
    // A wave's reads are ordered with its own stores, but with its loads only by a wait.
    const bool ordered = access != Access::kLoad || history.read_turn != turns_[index];
    if ((ordered ? readers & ~own : readers) != 0) {
      return Refuse("race with a read", address);
    }
    history.write_epoch = epoch_;
    history.writer = shared ? kSeveralWaves : index;
    history.only_added = only_adds;
    history.awaited = access == Access::kLoad;
  }
  return absl::OkStatus();
}

absl::Status Lds::Read(Wave wave, int index, int bytes) {
  for (LaneState& lane : wave) {
    if (!lane.active) continue;
    MLA_RETURN_IF_ERROR(Touch(Access::kRead, index, lane.lds, bytes));
    std::memcpy(&lane.c, &bytes_[lane.lds], bytes);
  }
  return absl::OkStatus();
}

absl::Status Lds::Write(Wave wave, int index, int bytes) {
  for (const LaneState& lane : wave) {
    if (!lane.active) continue;
    MLA_RETURN_IF_ERROR(Touch(Access::kWrite, index, lane.lds, bytes));
    std::memcpy(&bytes_[lane.lds], &lane.a, bytes);
  }
  return absl::OkStatus();
}

absl::Status Lds::Add(Wave wave, int index) {
  for (const LaneState& lane : wave) {
    if (!lane.active) continue;
    uint32_t sum;
    MLA_RETURN_IF_ERROR(Touch(Access::kAdd, index, lane.lds, sizeof(sum)));
    std::memcpy(&sum, &bytes_[lane.lds], sizeof(sum));
    sum += lane.a[0];
    std::memcpy(&bytes_[lane.lds], &sum, sizeof(sum));
  }
  return absl::OkStatus();
}

absl::Status Lds::StartLoad(Wave wave, int index, int bytes) {
  Load load{wave[0].lds, bytes};
  if (loads_[index].size() == kMaxLoadsInFlight) return Refuse("a 64th load in flight", load.lds);
  for (int l = 0; l < kLanes; ++l) {
    if (wave[l].lds != load.lds) return Refuse("a load whose lanes disagree", wave[l].lds);
    if (!wave[l].active) continue;
    MLA_RETURN_IF_ERROR(
        Touch(Access::kLoad, index, load.lds + l * load.lane_bytes, load.lane_bytes));
    load.sources[l] = wave[l].source;
  }
  loads_[index].push_back(load);
  return absl::OkStatus();
}

void Lds::LandLoads(int index, int left_in_flight) {
  for (std::deque<Load>& loads = loads_[index]; std::cmp_greater(loads.size(), left_in_flight);
       loads.pop_front()) {
    const Load& load = loads.front();
    for (int l = 0; l < kLanes; ++l) {
      if (load.sources[l] == nullptr) continue;
      const int address = load.lds + l * load.lane_bytes;
      std::memcpy(&bytes_[address], load.sources[l], load.lane_bytes);
      for (int dword = address / 4; dword < (address + load.lane_bytes) / 4; ++dword) {
        history_[dword].awaited = false;
        history_[dword].write_epoch = epoch_;
      }
    }
  }
}

LdsCycles CountLdsCycles(Wave wave) {
  const Instruction& instruction = wave[0].instruction;
  const bool is_load = instruction.op == Op::kLoadToLds;
  const bool is_read = !is_load && instruction.op != Op::kLdsStore;
  const int bytes =
      instruction.op == Op::kLdsLoadTransposed ? 8 : std::max(instruction.parameters[0], 4);
  const int banks = is_read && bytes > 4 ? 64 : 32;

  // Accesses are aligned to their size, so two collide in all their banks or in none.
  std::array<std::set<int>, 8> phases;
  for (int l = 0; l < kLanes; ++l) {
    if (!wave[l].active) continue;
    phases[PhaseOf(l, bytes, is_read)].insert((wave[l].lds + (is_load ? l * bytes : 0)) / 4);
  }
  LdsCycles cycles;
  for (const std::set<int>& dwords : phases) {
    if (dwords.empty()) continue;
    std::array<int, 64> demand = {};
    for (const int dword : dwords) ++demand[dword % banks];
    const int worst = *std::ranges::max_element(demand);
    cycles.total += worst;
    cycles.conflicts += worst - 1;
  }
  return cycles;
}

}  // namespace mla::gfx950::model
