// How much attention waits for the device, and the refusal of decodes that would wait too long.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "server/engine/call_order.h"
#include "server/engine/pace.h"
#include "server/engine/request.h"

namespace mla {

// Work is as in cost_model.h. Engine thread only.
class Backlog {
 public:
  // `max_wait` is 0 if only deadlines limit the wait.
  Backlog(const Pace& pace, Clock::duration max_wait) : pace_(pace), max_wait_(max_wait) {}

  // Counts a decode that has to wait, or refuses one that would wait too long: serving it would
  // only make others late too. `line` is what waits ahead of it on its own sequences.
  absl::Status Admit(Request& request, int64_t work, CallOrder::LineLength line, TimePoint now);
  // For a request whose sequences' earlier calls have all gone.
  void MarkReady(Request& request);
  // Takes up to `work` of `request` off the backlog.
  void Remove(Request& request, int64_t work = INT64_MAX);

 private:
  struct Load {
    int64_t& Of(const Request& request) { return request.heavy ? heavy : light; }
    // Light decodes pass heavy ones.
    int64_t AheadOf(bool is_heavy) const { return light + (is_heavy ? heavy : 0); }

    int64_t light = 0;
    int64_t heavy = 0;
  };

  const Pace& pace_;
  const Clock::duration max_wait_;
  Load all_;
  Load ready_;
};

}  // namespace mla
