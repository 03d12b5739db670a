// A ring of buffers in shared memory that some warps fill and others drain.
#pragma once

#include <stdint.h>

#include "kernels/cuda/sm90/ptx.cuh"

namespace mla::sm90 {

template <int kSlots>
struct RingCursor {
  int slot = 0;
  uint32_t parity = 0;

  __device__ void Advance() {
    if (++slot == kSlots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// Holds only the barriers. Each Mark call is one thread's arrival.
template <int kSlots>
class Ring {
 public:
  using Cursor = RingCursor<kSlots>;

  // Barriers are slow to set up, so each slot is one warp's job. Does nothing past the last slot.
  __device__ void Init(uint32_t slot, int fill_arrivals, int drain_arrivals) {
    if (slot >= kSlots) return;
    filled_[slot].Init(fill_arrivals);
    drained_[slot].Init(drain_arrivals);
  }

  __device__ void WaitDrained(Cursor at) { drained_[at.slot].Wait(at.parity ^ 1); }
  __device__ void MarkFilled(Cursor at) { filled_[at.slot].Arrive(); }
  __device__ void WaitFilled(Cursor at) { filled_[at.slot].Wait(at.parity); }
  __device__ bool IsFilled(Cursor at) {
    return __all_sync(kAllLanes, filled_[at.slot].IsOver(at.parity));
  }
  __device__ void MarkDrained(Cursor at) { drained_[at.slot].Arrive(); }

  // For a wait that is long and not urgent: takes fewer issue slots from the warps that work.
  __device__ void DozeUntilDrained(Cursor at) {
    while (!__all_sync(kAllLanes, drained_[at.slot].IsOver(at.parity ^ 1))) __nanosleep(400);
  }

  __device__ Mbarrier& filled(Cursor at) { return filled_[at.slot]; }

 private:
  Mbarrier filled_[kSlots];
  Mbarrier drained_[kSlots];
};

}  // namespace mla::sm90
