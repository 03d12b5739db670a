// What a Decoder and its sequences share: the retries, the carriers and the releases still owed.
// For the library's own files only.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "carrier.h"
#include "mla/decoder.h"

namespace mla {

// Any thread may call.
class DecoderCore {
 public:
  using Sequences = std::span<TrackedSequence* const>;
  using Attempt = std::function<absl::Status()>;

  DecoderCore(const Client& client, const DecoderOptions& options, uint32_t layers)
      : client(client), options(options), layers(layers) {}
  DecoderCore(const DecoderCore&) = delete;
  DecoderCore& operator=(const DecoderCore&) = delete;
  ~DecoderCore() { SendReleases(Clock::time_point::max()); }

  // Makes attempts until one is answered or the time is up. If the answer suggests that the server
  // no longer holds all that `sequences` have recorded, it finds out which, and marks them lost.
  absl::Status Run(Sequences sequences, const CallOptions& call, const Attempt& attempt);
  // Run for a create or a fork, which an earlier attempt may have done already.
  absl::Status RunCreation(Sequences parents, const CallOptions& call, const Attempt& attempt);
  // Lends a carrier that no other thread has.
  absl::Status WithCarrier(const std::function<absl::Status(Carrier&)>& use);

  // Brief, for a destructor. What it cannot release is tried again after a later call.
  void ReleaseSoon(const std::string& id);

  const Client client;
  const DecoderOptions options;
  const uint32_t layers;

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status Retry(const CallOptions& call, const Attempt& attempt) const;
  absl::Status Probe(TrackedSequence& sequence, const CallOptions& call) const;
  void SendReleases(Clock::time_point now);

  std::mutex mutex_;  // Guards the rest.
  std::vector<std::unique_ptr<Carrier>> idle_carriers_;
  std::vector<std::string> unreleased_;
  // After a failure, ten times as far off as that took, so that a hung server delays few callers.
  Clock::time_point next_release_;
};

}  // namespace mla
