// A ring of buffers in shared memory that some warps fill and others drain.
#pragma once

#include <stdint.h>

#include <bit>

#include "kernels/cuda/sm90/ptx.cuh"

namespace mla::sm90 {

template <int kBuffers>
struct RingCursor {
  int buffer = 0;
  uint32_t parity = 0;

  __device__ void Advance() {
    if (++buffer == kBuffers) {
      buffer = 0;
      parity ^= 1;
    }
  }

  // `steps` is at most kBuffers.
  __device__ RingCursor After(int steps) const {
    if constexpr (std::has_single_bit(unsigned{kBuffers})) {
      const uint32_t sum = buffer + steps;
      return {static_cast<int>(sum % kBuffers), parity ^ sum / kBuffers};
    }
    const bool wraps = buffer + steps >= kBuffers;
    return {buffer + steps - (wraps ? kBuffers : 0), parity ^ wraps};
  }
};

// Holds only the barriers. Each Mark call is one thread's arrival.
template <int kBuffers>
class Ring {
 public:
  using Cursor = RingCursor<kBuffers>;

  // Barriers are slow to set up, so each buffer is one warp's job. Does nothing past the last
  // buffer.
  __device__ void Init(uint32_t buffer, int fill_arrivals, int drain_arrivals) {
    if (buffer >= kBuffers) return;
    filled_[buffer].Init(fill_arrivals);
    drained_[buffer].Init(drain_arrivals);
  }

  __device__ void WaitDrained(Cursor at) { drained_[at.buffer].Wait(at.parity ^ 1); }
  __device__ void MarkFilled(Cursor at) { filled_[at.buffer].Arrive(); }
  __device__ void WaitFilled(Cursor at) { filled_[at.buffer].Wait(at.parity); }
  __device__ void MarkDrained(Cursor at) { drained_[at.buffer].Arrive(); }

  // For a wait that is long and not urgent: takes fewer issue slots from the warps that work.
  __device__ void DozeUntilDrained(Cursor at) {
    while (!__all_sync(kAllLanes, drained_[at.buffer].IsOver(at.parity ^ 1))) __nanosleep(400);
  }

  __device__ Mbarrier& filled(Cursor at) { return filled_[at.buffer]; }

 private:
  Mbarrier filled_[kBuffers];
  Mbarrier drained_[kBuffers];
};

}  // namespace mla::sm90
