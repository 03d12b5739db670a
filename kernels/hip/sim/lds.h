// One workgroup's LDS: its bytes, the loads on their way into it, and who last touched each dword.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "absl/status/status.h"
#include "kernels/hip/sim/lane.h"

namespace mla::gfx950::model {

// An *epoch* is the time between two barriers. Two waves race if they touch one dword in one epoch
// and either writes it, unless both only add, whatever order the model happens to run them in. A
// load into LDS owns its dwords from its start until the wait that covers it, and only then do its
// bytes arrive.
class Lds {
 public:
  // Every byte starts as 0xff, which is NaN in all the formats that have one.
  void Reset(int bytes, int waves);
  void NextEpoch() { ++epoch_; }

  // The operands are in the lanes; a read leaves its result in `c`. `index` numbers the wave.
  absl::Status Read(Wave wave, int index, int bytes);
  absl::Status Write(Wave wave, int index, int bytes);
  absl::Status Add(Wave wave, int index);
  absl::Status StartLoad(Wave wave, int index, int bytes);
  void FinishReads(int index) { ++turns_[index]; }
  void LandLoads(int index, int left_in_flight);
  bool HasLoadsInFlight(int index) const { return !loads_[index].empty(); }

 private:
  static constexpr uint8_t kSeveralWaves = 0xff;

  struct History {
    uint32_t write_epoch = 0;
    uint32_t read_epoch = 0;
    uint32_t read_turn = 0;   // Of its last reader.
    uint16_t readers = 0;     // A bit for each wave that read it in read_epoch.
    uint8_t writer = 0;       // Or kSeveralWaves.
    bool only_added = false;  // In write_epoch.
    bool awaited = false;     // A load into it is in flight.
  };

  struct Load {
    int lds;
    int lane_bytes;
    std::array<const uint8_t*, kLanes> sources;  // Null for an idle lane.
  };

  enum class Access { kRead, kWrite, kAdd, kLoad };
  absl::Status Touch(Access access, int index, int address, int bytes);

  std::vector<uint8_t> bytes_;
  std::vector<History> history_;
  std::vector<std::deque<Load>> loads_;  // Each wave's, oldest first.
  std::vector<uint32_t> turns_;          // How often each wave has waited for its reads.
  uint32_t epoch_ = 1;
};

struct LdsCycles {
  int total = 0;
  int conflicts = 0;  // Included in the total.
};

// What the wave's read, store or load into LDS costs. Its lanes are served in phases, and those of
// one phase conflict if they touch different dwords of one bank.
LdsCycles CountLdsCycles(Wave wave);

}  // namespace mla::gfx950::model
