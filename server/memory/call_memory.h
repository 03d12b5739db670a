// Keeps the memory that calls can take within what the process may use.
#pragma once

#include <cstdint>
#include <functional>

#include "server/memory/usage.h"

namespace mla {

// What the server maps at start beside a cache in host memory: staging and the buffer pool.
inline constexpr int64_t kBufferBytes = int64_t{640} << 20;

struct CallBounds {
  bool operator==(const CallBounds&) const = default;

  int64_t queue_bytes = 0;
  int64_t receive_bytes = 0;
  int64_t inflate_bytes = 0;  // What one compressed request may grow to.
};

// `wanted`, if all that calls can then take fits in `room_bytes`, or else lower bounds that do.
// `parsers` is the number of threads that may each be parsing a huge request.
CallBounds FitCallBounds(const CallBounds& wanted, int parsers, int64_t room_bytes);

// Make it when the server has allocated all else, and is idle. For one thread.
class CallMemory {
 public:
  struct Options {
    CallBounds wanted;
    int parsers = 1;
    int64_t untouched_bytes = 0;  // Allocated, but not resident until they are first used.
    std::function<void(const CallBounds&)> apply;
  };

  explicit CallMemory(Options options);

  // Reads the limits of the control group and the process, which can change while it runs. Applies
  // and logs the bounds if they have changed.
  void Refit();

  int64_t room_bytes() const { return room_bytes_; }
  const CallBounds& bounds() const { return bounds_; }

 private:
  const Options options_;
  const MemoryUsage idle_ = MemoryUsage::Now();
  int64_t room_bytes_ = 0;
  CallBounds bounds_;
};

}  // namespace mla
