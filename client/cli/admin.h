// What mla-client does for a server's operator: drain and list.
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

}  // namespace mla::cli
