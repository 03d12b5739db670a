// A fork-join pool in which the caller works too.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace mla::cpu {

class ThreadPool {
 public:
  using Task = absl::FunctionRef<void(int index, int thread)>;

  // `threads` counts the caller, which is thread 0.
  static absl::StatusOr<std::unique_ptr<ThreadPool>> Create(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Runs `task` once for each index in [0, count), and returns when all have finished. It never
  // waits for a thread that is slow to wake, and allocates nothing. One caller at a time.
  void Run(int count, Task task);

 private:
  static constexpr int kStop = -1;

  ThreadPool() = default;
  void Help(int thread);
  void Drain(int thread);
  void Await(std::condition_variable& signal, absl::FunctionRef<bool()> ready);
  void Publish(int unclaimed);

  // Read only by a thread that has claimed an index, which keeps Run from returning.
  const Task* task_ = nullptr;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;

  std::mutex sleep_mutex_;  // Orders a sleeper's last look at the counters with its wake-up.
  std::condition_variable work_ready_;
  std::condition_variable work_done_;
  std::vector<std::thread> helpers_;
};

}  // namespace mla::cpu
