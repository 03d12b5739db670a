// What the store tells of itself.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"

namespace mla {

// Any of the store's threads may call these. Both are required.
struct StoreObserver {
  // Something was lost, or was not saved. `what` is a fixed phrase.
  std::function<void(const char* what, const absl::Status&)> on_error;
  // The disk cannot even be told that the store is out of date, so no more may be acknowledged.
  std::function<void(const absl::Status&)> on_fault;
};

// Counts since the start. Any thread may read them.
struct StoreTotals {
  std::atomic<int64_t> bytes_written = 0;
  std::atomic<int64_t> bytes_read = 0;
  std::atomic<double> write_seconds = 0;
  std::atomic<double> read_seconds = 0;
  std::atomic<int64_t> write_errors = 0;  // Saves that left something out, and notes that failed.
  std::atomic<int64_t> damages = 0;       // Pages and directories that could not be read.
  std::atomic<int64_t> restored_sequences = 0;
};

}  // namespace mla
