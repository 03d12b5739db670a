// Waits out a full queue, which is often just when a server is drained, listed or cleaned up.
#pragma once

#include <chrono>
#include <stop_token>

#include "absl/status/statusor.h"
#include "client/lib/pause.h"
#include "mla/failure.h"

namespace mla::cli {

inline bool FoundNoRoom(const absl::Status& status) {
  return KindOf(status) == FailureKind::kOverloaded;
}

template <typename Value>
bool FoundNoRoom(const absl::StatusOr<Value>& result) {
  return FoundNoRoom(result.status());
}

// Repeats `call` for about five seconds, and returns its last result.
template <typename Call>
auto WhenThereIsRoom(const std::stop_token& stop, const Call& call) {
  for (std::chrono::milliseconds pause(10);; pause *= 2) {
    auto result = call();
    if (!FoundNoRoom(result) || pause.count() > 5'000) return result;
    Pause(pause, stop);
  }
}

}  // namespace mla::cli
