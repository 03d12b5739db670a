// mla-client save: has the server write its cache to its store, and waits for that.
#pragma once

#include <chrono>
#include <stop_token>

#include "mla/client.h"

namespace mla::cli {

// The save's last reply, whose `error` says what it left out. Fails if the server restarts, or
// gives no answer for `patience`. Progress goes to stderr.
absl::StatusOr<v1::SaveCacheResponse> SaveAndWait(const Client& client,
                                                  std::chrono::milliseconds patience,
                                                  const std::stop_token& stop);

}  // namespace mla::cli
