// The sequences that a command holds on the server for as long as it runs.
#pragma once

#include <cstdint>
#include <functional>
#include <stop_token>
#include <string>
#include <vector>

#include "mla/client.h"

namespace mla::cli {

// Releases its sequences when destroyed, and names on stderr any that it could not.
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
  absl::StatusOr<std::string> Add(int64_t length, const RowSource& rows,
                                  const std::stop_token& stop);

 private:
  Client client_;
  std::string prefix_;
  std::vector<std::string> ids_;
};

// How many 576-wide float32 vectors to send in one message.
int64_t VectorsPerMessage(const v1::Limits& limits);

// INVALID_ARGUMENT, naming both, if `value` is above the server's `limit`.
absl::Status CheckLimit(const std::string& name, int64_t value, const char* limit_name,
                        int64_t limit);

}  // namespace mla::cli
