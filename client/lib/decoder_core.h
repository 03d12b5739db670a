// What a Decoder and its sequences share: the retries, the verdicts on losses, and the carriers.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "carrier.h"
#include "holdings.h"
#include "kernels/base/mutex.h"
#include "mla/decoder.h"
#include "releases.h"

namespace mla {

// Any thread may call.
class DecoderCore {
 public:
  using Clock = std::chrono::steady_clock;
  using Sequences = std::span<TrackedSequence* const>;
  using Attempt = std::function<absl::Status()>;

  DecoderCore(const Client& client, const DecoderOptions& options, const v1::GetInfoResponse& info)
      : client(client),
        options(options),
        layers(info.layers()),
        holdings(client, info.instance_id()),
        releases(client) {}
  DecoderCore(const DecoderCore&) = delete;
  DecoderCore& operator=(const DecoderCore&) = delete;
  ~DecoderCore() { releases.SendDue(Clock::time_point::max()); }

  // Makes attempts until one is answered or the time is up. If the answer suggests that the server
  // no longer holds all that `sequences` have recorded, it finds out which, and marks them lost.
  absl::Status Run(Sequences sequences, const CallOptions& call, const Attempt& attempt);
  // Run for a create or a fork of `created`, which an earlier attempt may have done already.
  absl::Status RunCreation(TrackedSequence& created, Sequences parents, const CallOptions& call,
                           const Attempt& attempt);
  // Lends a carrier that no other thread has.
  absl::Status WithCarrier(const std::function<absl::Status(Carrier&)>& use);

  const Client client;
  const DecoderOptions options;
  const uint32_t layers;
  Holdings holdings;
  OwedReleases releases;

 private:
  absl::Status Retry(const CallOptions& call, const Attempt& attempt);
  // Asks the server whether it still holds the sequence for us, with all its recorded rows.
  absl::Status Probe(TrackedSequence& sequence, const CallOptions& call);
  // Marks `sequences` lost, unless the server shows any sign of life.
  void GiveUpIfSilent(Sequences sequences, const CallOptions& call);

  // An attempt has found the server unreachable since we last asked whether it had restarted.
  std::atomic<bool> may_have_restarted_ = false;
  Mutex mutex_;
  std::vector<std::unique_ptr<Carrier>> idle_carriers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
