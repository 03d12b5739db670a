// What mla-client does for a server's operator: drain, list and release.
#pragma once

#include <chrono>
#include <cstdint>
#include <stop_token>
#include <string>
#include <vector>

#include "mla/client.h"

namespace mla::cli {

// Starts to drain, or resumes. Returns how many sequences the server holds.
absl::StatusOr<uint32_t> SetDraining(const Client& client, bool draining,
                                     const std::stop_token& stop);

// Returns once a draining server holds no sequence. Fails if it stops draining, or gives no answer
// for `patience`. Progress goes to stderr.
absl::Status WaitUntilDrained(const Client& client, std::chrono::milliseconds patience,
                              const std::stop_token& stop);

// Every page of the listing.
absl::StatusOr<std::vector<v1::SequenceSummary>> ListAll(const Client& client,
                                                         const std::string& prefix,
                                                         const std::stop_token& stop);

struct ReleaseOptions {
  std::vector<std::string> ids;  // If there are none, the next two choose.
  std::string prefix;
  int idle_seconds = 0;  // At least.
  bool dry_run = false;
};

struct Released {
  std::vector<v1::SequenceSummary> sequences;  // As they were listed.
  absl::Status outcome;                        // A failure leaves the rest alone.
};

// Releases the chosen sequences, whoever owns them. An id that the server lacks is NOT_FOUND, and
// then none is released.
Released ReleaseChosen(const Client& client, const ReleaseOptions& options,
                       const std::stop_token& stop);

}  // namespace mla::cli
