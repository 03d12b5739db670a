#include "client/cli/admin.h"

#include <iostream>
#include <optional>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/cli/patience.h"
#include "client/lib/pause.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

absl::StatusOr<std::vector<v1::SequenceSummary>> Choose(const Client& client,
                                                        const ReleaseOptions& options,
                                                        const std::stop_token& stop) {
  std::vector<v1::SequenceSummary> chosen;
  if (options.ids.empty()) {
    MLA_ASSIGN_OR_RETURN(chosen, ListAll(client, options.prefix, stop));
    std::erase_if(chosen, [&](const v1::SequenceSummary& sequence) {
      return sequence.idle_seconds() < options.idle_seconds;
    });
  }
  for (const std::string& id : std::set(options.ids.begin(), options.ids.end())) {
    v1::ListSequencesRequest request;
    request.set_prefix(id);
    request.set_page_size(1);  // An id sorts before all others that start with it.
    MLA_ASSIGN_OR_RETURN(const v1::ListSequencesResponse page, WhenThereIsRoom(stop, [&] {
                           return client.ListSequences(request, {.stop = stop});
                         }));
    if (page.sequences().empty() || page.sequences(0).sequence_id() != id) {
      return absl::NotFoundError(absl::StrCat("there is no sequence \"", absl::CHexEscape(id),
                                              "\", so none was released"));
    }
    chosen.push_back(page.sequences(0));
  }
  return chosen;
}

}  // namespace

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

Released ReleaseChosen(const Client& client, const ReleaseOptions& options,
                       const std::stop_token& stop) {
  const absl::StatusOr<std::vector<v1::SequenceSummary>> chosen = Choose(client, options, stop);
  if (!chosen.ok()) return {.outcome = chosen.status()};
  if (options.dry_run) return {.sequences = *chosen};
  Released released;
  for (const v1::SequenceSummary& sequence : *chosen) {
    released.outcome = WhenThereIsRoom(
        stop, [&] { return client.ReleaseSequence(sequence.sequence_id(), {.stop = stop}); });
    if (!released.outcome.ok()) break;
    released.sequences.push_back(sequence);
  }
  return released;
}

}  // namespace mla::cli
