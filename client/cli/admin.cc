#include "client/cli/admin.h"

#include <iostream>
#include <optional>

#include "client/cli/patience.h"
#include "client/lib/pause.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {

absl::StatusOr<uint32_t> SetDraining(const Client& client, bool draining,
                                     const std::stop_token& stop) {
  return WhenThereIsRoom(stop, [&] {
    return draining ? client.Drain({.stop = stop}) : client.Resume({.stop = stop});
  });
}

absl::Status WaitUntilDrained(const Client& client, std::chrono::milliseconds patience,
                              const std::stop_token& stop) {
  using Clock = std::chrono::steady_clock;
  std::optional<uint32_t> reported;
  for (Clock::time_point answered = Clock::now();;) {
    Pause(std::chrono::milliseconds(100), stop);
    const absl::StatusOr<v1::GetInfoResponse> info = client.GetInfo({.stop = stop});
    if (!info.ok()) {
      if (stop.stop_requested() || Clock::now() - answered > patience) return info.status();
      continue;
    }
    answered = Clock::now();
    if (!info->draining()) {
      return absl::AbortedError("the server is no longer draining: it was resumed or restarted");
    }
    if (info->sequences() == 0) return absl::OkStatus();
    if (std::exchange(reported, info->sequences()) != info->sequences()) {
      std::cerr << "sequences left: " << *reported << "\n";
    }
  }
}

absl::StatusOr<std::vector<v1::SequenceSummary>> ListAll(const Client& client,
                                                         const std::string& prefix,
                                                         const std::stop_token& stop) {
  std::vector<v1::SequenceSummary> all;
  v1::ListSequencesRequest request;
  request.set_prefix(prefix);
  const auto next_page = [&] { return client.ListSequences(request, {.stop = stop}); };
  do {
    MLA_ASSIGN_OR_RETURN(const v1::ListSequencesResponse page, WhenThereIsRoom(stop, next_page));
    all.insert(all.end(), page.sequences().begin(), page.sequences().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return all;
}

}  // namespace mla::cli
