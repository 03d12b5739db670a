#include "client/cli/sequences.h"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/patience.h"
#include "client/lib/pause.h"
#include "client/lib/random_bits.h"
#include "client/lib/vectors.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"

namespace mla::cli {

TemporarySequences::TemporarySequences(const Client& client)
    : client_(client), owner_(RandomBits()) {
  if (client_.renewal_interval().count() == 0) return;
  renewer_ = std::jthread([this](const std::stop_token& stop) { KeepLeases(stop); });
}

TemporarySequences::~TemporarySequences() {
  for (; created_ > 0; --created_) {
    v1::ReleaseSequenceRequest request;
    request.set_sequence_id(Id(created_ - 1));
    request.set_owner(owner_);
    const absl::Status status = WhenThereIsRoom({}, [&] {
      return client_.ReleaseSequence(request, {.timeout = std::chrono::seconds(10)});
    });
    if (status.ok() || ErrorReasonOf(status) == v1::ERROR_REASON_NOT_OWNER) continue;
    std::cerr << absl::StrCat("mla-client: could not release ", Id(0),
                              created_ > 1 ? " to " + request.sequence_id() : "", ": ",
                              status.message(), "\n");
    return;
  }
}

std::string TemporarySequences::Id(size_t number) const {
  return absl::StrFormat("mla-client-%016x-%d", owner_, number);
}

void TemporarySequences::KeepLeases(const std::stop_token& stop) const {
  std::vector<std::string> ids;
  while (!stop.stop_requested()) {
    Pause(client_.renewal_interval(), stop);
    while (ids.size() < created_) ids.push_back(Id(ids.size()));
    // If a lease runs out all the same, the command's next call on that sequence says so.
    client_.RenewLeases(ids, {.stop = stop}).IgnoreError();
  }
}

absl::StatusOr<std::string> TemporarySequences::Create(const std::stop_token& stop) {
  if (stop.stop_requested()) return absl::CancelledError("interrupted");
  // Counted first, since a call that fails on its way back has still created the sequence. It is
  // not stoppable, since the release could then overtake it.
  v1::CreateSequenceRequest request;
  request.set_sequence_id(Id(created_++));
  request.set_owner(owner_);
  MLA_RETURN_IF_ERROR(client_.CreateSequence(request));
  return request.sequence_id();
}

absl::StatusOr<std::string> TemporarySequences::Add(int64_t length, RowShape shape,
                                                    const RowSource& rows,
                                                    const std::stop_token& stop) {
  MLA_ASSIGN_OR_RETURN(const v1::GetInfoResponse server, client_.GetInfo({.stop = stop}));
  MLA_ASSIGN_OR_RETURN(std::string id, Create(stop));
  const int64_t chunk = VectorsPerMessage(client_.limits());
  v1::WriteKvRequest request;
  request.set_sequence_id(id);
  request.set_row_width(shape.key_width);
  for (int64_t first = 0; first < length; first += chunk) {
    const int64_t count = std::min(chunk, length - first);
    request.set_position(first);
    MLA_ASSIGN_OR_RETURN(*request.mutable_rows(), rows(first, count));
    if (HasIndexKeys(server, 0)) {
      *request.mutable_index_keys() =
          MakeTensor(std::vector<float>(count * kIndexVectorShape.key_width));
    }
    MLA_RETURN_IF_ERROR(client_.WriteKv(request, {.stop = stop}).status());
  }
  return id;
}

bool HasIndexKeys(const v1::GetInfoResponse& server, uint32_t layer) {
  return std::ranges::binary_search(server.index_layers(), layer);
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
