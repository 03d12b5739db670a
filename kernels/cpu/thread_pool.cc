#include "kernels/cpu/thread_pool.h"

#include <chrono>
#include <system_error>

#include "absl/strings/str_cat.h"

namespace mla::cpu {
namespace {

// About what a sleep and a wake-up cost (a guess). It bridges the gaps between a step's kernels.
constexpr std::chrono::microseconds kPollTime{50};

void Relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

absl::StatusOr<std::unique_ptr<ThreadPool>> ThreadPool::Create(int threads) {
  std::unique_ptr<ThreadPool> pool(new ThreadPool);
  try {
    for (int i = 1; i < threads; ++i) pool->helpers_.emplace_back(&ThreadPool::Help, pool.get(), i);
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start ", threads, " threads: ", error.what()));
  }
  return pool;
}

ThreadPool::~ThreadPool() {
  Publish(kStop);
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::Run(int count, Task task) {
  if (count == 1) return task(0, 0);
  task_ = &task;
  unfinished_ = count;
  Publish(count);
  Drain(0);
  Await(work_done_, [this] { return unfinished_ == 0; });
}

void ThreadPool::Publish(int unclaimed) {
  {
    const std::lock_guard lock(sleep_mutex_);
    unclaimed_ = unclaimed;
  }
  work_ready_.notify_all();
}

void ThreadPool::Help(int thread) {
  while (unclaimed_ != kStop) {
    Drain(thread);
    Await(work_ready_, [this] { return unclaimed_ != 0; });
  }
}

void ThreadPool::Drain(int thread) {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    (*task_)(left - 1, thread);
    if (--unfinished_ == 0) {
      const std::lock_guard lock(sleep_mutex_);
      work_done_.notify_one();
    }
  }
}

void ThreadPool::Await(std::condition_variable& signal, absl::FunctionRef<bool()> ready) {
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (ready()) return;
    Relax();
  }
  std::unique_lock lock(sleep_mutex_);
  signal.wait(lock, ready);
}

}  // namespace mla::cpu
