// All the sequences that one Decoder holds on its server.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "kernels/base/mutex.h"
#include "mla/client.h"

namespace mla {

// What any thread may know of a TrackedSequence.
struct SequenceClaim {
  enum class Fate { kHeld, kLost, kTakenOver };

  // The first verdict is final.
  void End(Fate verdict) {
    Fate held = Fate::kHeld;
    fate.compare_exchange_strong(held, verdict);
  }

  const std::string id;
  const uint64_t owner;
  std::atomic<Fate> fate = Fate::kHeld;
  std::atomic<bool> needs_resume = false;  // Before its next call.
};

// Keeps their leases, and finds them all lost at once after a restart. Any thread may call.
class Holdings {
 public:
  using Claim = std::shared_ptr<SequenceClaim>;

  Holdings(const Client& client, std::string instance_id)
      : client_(client), instance_id_(std::move(instance_id)) {}

  // Only for a sequence that the server has confirmed.
  void Add(const Claim& claim);
  void Remove(const Claim& claim);

  absl::Status Renew(const CallOptions& options);
  // For an operation that keeps its caller from naming the other sequences. One attempt, if the
  // last was a while ago.
  void RenewIfDue(const std::stop_token& stop);

  // If the server has restarted, marks every sequence that it no longer has as lost. The others
  // need a resume, if it has a store.
  absl::Status NoticeRestart(const CallOptions& options);

 private:
  using Clock = std::chrono::steady_clock;

  std::vector<Claim> Held();

  const Client client_;
  Mutex mutex_;
  std::set<Claim> claims_ ABSL_GUARDED_BY(mutex_);
  std::string instance_id_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point renewed_at_ ABSL_GUARDED_BY(mutex_) = Clock::now();
};

}  // namespace mla
