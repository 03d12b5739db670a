// The sequences that a command holds on the server for as long as it runs.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <stop_token>
#include <string>
#include <thread>

#include "kernels/rows/format.h"
#include "mla/client.h"

namespace mla::cli {

// Keeps its sequences' leases, however long the command is busy with something else. Releases them
// when destroyed, and names on stderr any that it could not.
class TemporarySequences {
 public:
  // Gives rows [first, first + count) of a sequence.
  using RowSource = std::function<absl::StatusOr<v1::Tensor>(int64_t first, int64_t count)>;

  explicit TemporarySequences(const Client& client);
  TemporarySequences(const TemporarySequences&) = delete;
  TemporarySequences& operator=(const TemporarySequences&) = delete;
  ~TemporarySequences();

  // Creates an empty sequence, and returns its id.
  absl::StatusOr<std::string> Create(const std::stop_token& stop);
  // Creates a sequence, writes `length` rows to its layer 0 a chunk at a time, and returns its id.
  // If that layer has index keys, they are zeros.
  absl::StatusOr<std::string> Add(int64_t length, RowShape shape, const RowSource& rows,
                                  const std::stop_token& stop);

 private:
  void KeepLeases(const std::stop_token& stop) const;
  std::string Id(size_t number) const;

  const Client client_;
  const uint64_t owner_;  // Random. It is also part of each id.
  std::atomic<size_t> created_ = 0;
  std::jthread renewer_;  // Runs only if the server has an idle lease.
};

bool HasIndexKeys(const v1::GetInfoResponse& server, uint32_t layer);

// How many of the widest float32 vectors to send in one message.
int64_t VectorsPerMessage(const v1::Limits& limits);

// INVALID_ARGUMENT, naming both, if `value` is above the server's `limit`.
absl::Status CheckLimit(const std::string& name, int64_t value, const char* limit_name,
                        int64_t limit);

}  // namespace mla::cli
