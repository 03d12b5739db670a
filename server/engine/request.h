// An operation on its way through the engine.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "server/base/clock.h"
#include "server/cache/operation.h"

namespace mla {

struct Request;

// Where a request stands in CallOrder.
struct Place {
  absl::InlinedVector<uint64_t, 2> lines;      // The hash of each id that it names.
  absl::InlinedVector<Request*, 1> followers;  // The next in each of those lines.
  int32_t lines_not_led = 0;
  int64_t work = 0;  // As it was on entering.
};

// Owned by the caller, who keeps it and all that its operation borrows alive until `on_done`.
struct Request {
  Operation operation;
  int64_t bytes = 0;  // Of its inputs and outputs.
  // A request that has expired or been cancelled before it joins a step is dropped. So is what
  // remains of a decode's attention.
  TimePoint deadline = TimePoint::max();
  std::atomic<bool> cancelled = false;
  // Called exactly once, on the engine's thread or inside Submit. It should be quick, and may
  // destroy the request.
  std::function<void(absl::Status)> on_done;

  // Set by the engine.
  TimePoint arrival;
  std::optional<Clock::duration> queue_wait;  // Unset if it never joined the queue.
  StepTimes times;                            // Of the steps that it was in.
  Progress progress;
  Place place;
  int64_t work = 0;    // What a decode has left, if it had to wait. An estimate.
  bool heavy = false;  // More work than one step takes.
  bool ready = false;  // No earlier call on its sequences is left.
};

}  // namespace mla
