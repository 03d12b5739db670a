#include "client/cli/sequences.h"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/patience.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"

namespace mla::cli {

TemporarySequences::TemporarySequences(const Client& client) : client_(client) {
  std::random_device random;
  prefix_ = absl::StrFormat("mla-client-%08x%08x-", random(), random());
}

TemporarySequences::~TemporarySequences() {
  for (; !ids_.empty(); ids_.pop_back()) {
    const absl::Status status = WhenThereIsRoom({}, [&] {
      return client_.ReleaseSequence(ids_.back(), {.timeout = std::chrono::seconds(10)});
    });
    if (status.ok()) continue;
    std::cerr << absl::StrCat("mla-client: could not release ", ids_.front(),
                              ids_.size() > 1 ? " to " + ids_.back() : "", ": ", status.message(),
                              "\n");
    return;
  }
}

absl::StatusOr<std::string> TemporarySequences::Create(const std::stop_token& stop) {
  if (stop.stop_requested()) return absl::CancelledError("interrupted");
  // Recorded first, since a call that fails on its way back has still created the sequence. It is
  // not stoppable, since the release could then overtake it.
  std::string id = ids_.emplace_back(absl::StrCat(prefix_, ids_.size()));
  MLA_RETURN_IF_ERROR(client_.CreateSequence(id));
  return id;
}

absl::StatusOr<std::string> TemporarySequences::Add(int64_t length, const RowSource& rows,
                                                    const std::stop_token& stop) {
  MLA_ASSIGN_OR_RETURN(std::string id, Create(stop));
  const int64_t chunk = VectorsPerMessage(client_.limits());
  v1::WriteKvRequest request;
  request.set_sequence_id(id);
  for (int64_t first = 0; first < length; first += chunk) {
    request.set_position(first);
    MLA_ASSIGN_OR_RETURN(*request.mutable_rows(), rows(first, std::min(chunk, length - first)));
    MLA_RETURN_IF_ERROR(client_.WriteKv(request, {.stop = stop}).status());
  }
  return id;
}

int64_t VectorsPerMessage(const v1::Limits& limits) {
  // Large enough to hide the round trip, and small enough to stay in the processors' caches.
  constexpr uint64_t kChunkBytes = 2 << 20;
  // Half of the server's limit leaves ample room for the other fields.
  const uint64_t bytes = std::min(kChunkBytes, limits.max_message_bytes() / 2);
  return std::max<int64_t>(1, bytes / DataBytes(DType::kF32));
}

absl::Status CheckLimit(const std::string& name, int64_t value, const char* limit_name,
                        int64_t limit) {
  if (value <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", value, ", above the server's ", limit_name, " of ", limit));
}

}  // namespace mla::cli
