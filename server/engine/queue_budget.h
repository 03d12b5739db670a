// The bound on the memory of calls that are waiting or running.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace mla {

// Any thread may call. Must outlive its reservations.
class QueueBudget {
  struct Refund {
    void operator()(QueueBudget* budget) const { budget->used_bytes_ -= bytes; }
    int64_t bytes;
  };

 public:
  // Holds its bytes until it is reset or destroyed.
  using Reservation = std::unique_ptr<QueueBudget, Refund>;

  explicit QueueBudget(int64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  // RESOURCE_EXHAUSTED if the queue is full; never waits. An empty queue takes a call of any size,
  // so that a small limit cannot make a valid call fail for ever.
  absl::StatusOr<Reservation> Reserve(int64_t bytes) {
    int64_t used = used_bytes_;
    do {
      if (used > 0 && used + bytes > limit_bytes_) {
        return absl::ResourceExhaustedError(
            absl::StrCat("the queue is full: the call needs ", bytes, " bytes, and ", used,
                         " of --queue-bytes=", limit_bytes_, " are in use"));
      }
    } while (!used_bytes_.compare_exchange_weak(used, used + bytes));
    return Reservation(this, Refund{bytes});
  }

  int64_t used_bytes() const { return used_bytes_; }
  int64_t limit_bytes() const { return limit_bytes_; }

 private:
  const int64_t limit_bytes_;
  std::atomic<int64_t> used_bytes_ = 0;
};

}  // namespace mla
