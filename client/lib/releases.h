// The releases that a Decoder still owes its server.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "kernels/base/mutex.h"
#include "mla/client.h"

namespace mla {

// Any thread may call.
class OwedReleases {
 public:
  using Clock = std::chrono::steady_clock;

  struct Release {
    std::string id;
    uint64_t owner = 0;
    uint64_t revision = 0;  // The last that we sent.
    Clock::time_point not_before;
  };

  explicit OwedReleases(const Client& client) : client_(client) {}

  // One attempt, which for several needs FEATURE_BATCH_CALLS. It succeeds, and leaves a sequence
  // alone, if another caller has taken that over.
  absl::Status Send(std::span<const Release> releases, const CallOptions& options) const;

  void Add(Release release);
  // Sends those that are due, with a short timeout, until one fails.
  void SendDue(Clock::time_point now, const std::stop_token& stop = {});

 private:
  const Client client_;
  Mutex mutex_;
  std::vector<Release> owed_ ABSL_GUARDED_BY(mutex_);
  // After a failure we wait ten times as long as it took, so that a hung server delays few callers.
  Clock::time_point next_attempt_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
