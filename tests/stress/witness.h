// A small, well-behaved caller, which shows what the other callers do to it.
#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include "tests/stress/harness.h"
#include "tests/stress/row_pool.h"

namespace mla::stress {

inline constexpr float kSoftmaxScale = 0.03F;

// Makes the sequence, with CountingRows(rows) in layer 0.
void Prefill(const Client& client, const RowPool& pool, const std::string& id, int64_t rows);

// `items` items of one token on the sequence, with no new rows. Its queries are CountingRows.
v1::DecodeRequest DecodeOf(const RowPool& pool, const std::string& id, int heads, int items = 1);

// Decodes over a short sequence for as long as it lives, on a thread and a connection of its own.
// It retries overload; any other error, or a wrong answer, ends the program. The cache is fp8.
class Witness {
 public:
  struct Record {
    std::vector<double> seconds;  // For each call, with its retries.
    int64_t retries = 0;
  };

  Witness(const Server& server, Seconds pause);

  // What happened since the last time. Waits until that is at least one call.
  Record Take();

 private:
  void Run(const std::stop_token& stop, Seconds pause);

  const Client client_;
  const RowPool pool_;
  std::mutex mutex_;
  Record record_;  // Guarded by mutex_.
  std::jthread thread_;
};

}  // namespace mla::stress
