// The bound on the memory of calls that are waiting or running.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "server/base/errors.h"

namespace mla {

// Any thread may call. Must outlive its reservations.
class QueueBudget {
  using Count = std::atomic<int64_t>;
  struct Refund {
    void operator()(Count* used) const { *used -= bytes; }
    int64_t bytes;
  };

 public:
  // Holds its bytes until it is reset or destroyed.
  using Reservation = std::unique_ptr<Count, Refund>;

  explicit QueueBudget(int64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  // RESOURCE_EXHAUSTED if the queue is full; never waits. An empty queue takes a call of any size,
  // so that a small limit cannot make a valid call fail for ever. Small calls have an eighth more,
  // so that large ones cannot shut them out.
  absl::StatusOr<Reservation> Reserve(int64_t bytes) {
    if (Take(used_bytes_, bytes, limit_bytes_ - reader_bytes_)) {
      return Reservation(&used_bytes_, Refund{bytes});
    }
    if (bytes <= limit_bytes_ / 128 && Take(spare_bytes_, bytes, limit_bytes_ / 8)) {
      return Reservation(&spare_bytes_, Refund{bytes});
    }
    return Overflow(bytes, "");
  }

  // For a call that may wait for another to write. These get half of the queue, and do not keep it
  // from counting as empty, so they cannot shut out the writer.
  absl::StatusOr<Reservation> ReserveForReader(int64_t bytes) {
    if (Take(reader_bytes_, bytes, std::min(limit_bytes_ / 2, limit_bytes_ - used_bytes_))) {
      return Reservation(&reader_bytes_, Refund{bytes});
    }
    return Overflow(bytes, ", of which readers may have half");
  }

  // Reservations that exist stay, even if they are above the new limit.
  void SetLimit(int64_t bytes) { limit_bytes_ = bytes; }

  // Whether it has refused a call since this was last asked.
  bool TakeOverflow() { return overflowed_.exchange(false); }

  int64_t used_bytes() const { return used_bytes_ + spare_bytes_ + reader_bytes_; }
  int64_t limit_bytes() const { return limit_bytes_; }

 private:
  absl::Status Overflow(int64_t bytes, const char* more) {
    overflowed_ = true;
    return WithReason(Reason::kOverloaded,
                      absl::ResourceExhaustedError(absl::StrCat(
                          "the queue is full: the call needs ", bytes, " bytes, and ", used_bytes(),
                          " of --queue-bytes=", limit_bytes(), " are in use", more)));
  }

  static bool Take(Count& count, int64_t bytes, int64_t limit) {
    int64_t used = count;
    do {
      if (used > 0 && used + bytes > limit) return false;
    } while (!count.compare_exchange_weak(used, used + bytes));
    return true;
  }

  Count limit_bytes_;
  Count used_bytes_ = 0;
  Count spare_bytes_ = 0;
  Count reader_bytes_ = 0;
  std::atomic<bool> overflowed_ = false;
};

}  // namespace mla
