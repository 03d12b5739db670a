// glibc keeps what a burst of large requests was received into. Giving it back makes the next
// burst slower, so that waits until the process has stopped growing and shrinking.
//
// jemalloc 5.3 and mimalloc 2.0 were measured in its place, on bursts of 150 MiB requests. mimalloc
// kept the memory too, and took twice the CPU. jemalloc gave it back, but mostly peaked higher, and
// by default it stays mapped, which RLIMIT_AS and RLIMIT_DATA count.
#pragma once

#include <malloc.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "server/memory/usage.h"

namespace mla {

// Tick it about once a second.
class HeapTrimmer {
 public:
  void Tick() {
    const int64_t now = ResidentBytes();
    const bool steady = std::abs(now - std::exchange(last_, now)) < kSteadyBytes;
    least_ = std::min(least_, now);
    if (!steady || now - least_ < kBurstBytes) return;
    // Asked last, since it locks the heaps. The burst may still be going on.
    const auto in_use = static_cast<int64_t>(mallinfo2().uordblks);
    if (now - least_ - in_use < kBurstBytes / 2) return;
    malloc_trim(0);
    least_ = ResidentBytes() - in_use;
  }

 private:
  static constexpr int64_t kSteadyBytes = 1 << 20;
  static constexpr int64_t kBurstBytes = 512 << 20;

  static int64_t ResidentBytes() { return MemoryUsage::Now().resident_bytes; }

  int64_t last_ = ResidentBytes();
  int64_t least_ = last_;  // Since the last trim, less the heap that was then in use.
};

}  // namespace mla
