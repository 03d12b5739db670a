// The RPC threads' loop, on a queue that ThreadSanitizer can see into.
#include "server/grpc/completion_loop.h"

#include <gtest/gtest.h>

#include <future>
#include <latch>

namespace mla {
namespace {

class PlainQueue final : public EventQueue {
 public:
  std::optional<Event> Next(bool wait) override {
    const MutexLock lock(mutex_);
    while (wait && events_.empty() && !shut_down_) changed_.Wait(mutex_);
    if (events_.empty()) return shut_down_ ? std::nullopt : std::optional(Event());
    const Event event = {events_.front()};
    events_.pop_front();
    return event;
  }

  void Push(const Completion& completion) override {
    const MutexLock lock(mutex_);
    events_.push_back(&completion);
    changed_.NotifyOne();
  }

  void Shutdown() override {
    const MutexLock lock(mutex_);
    shut_down_ = true;
    changed_.NotifyAll();
  }

 private:
  Mutex mutex_;
  CondVar changed_;
  std::deque<const Completion*> events_ ABSL_GUARDED_BY(mutex_);
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
};

// The parameter is how many microseconds the last thread spins.
class Loop : public ::testing::TestWithParam<int> {
 protected:
  static constexpr int kThreads = 4;

  void SetUp() override { loop_.Start(kThreads); }
  void TearDown() override { loop_.Stop(); }

  PlainQueue queue_;
  CompletionLoop loop_{queue_, std::chrono::microseconds(GetParam())};
};

// A wake-up that was lost would leave a caller waiting for ever.
TEST_P(Loop, RunsEachCompletionOnceHoweverItCame) {
  constexpr int kRounds = 600;
  const auto call = [&] {
    int runs = 0;  // Not atomic: the loop must order its threads with this one.
    for (int round = 0; round < kRounds; ++round) {
      const auto done = std::make_shared<std::promise<void>>();
      const Completion count = [&runs, done](bool) {
        ++runs;
        done->set_value();
      };
      const Completion slowly = [&](bool) { loop_.RunSlowly(count); };
      round % 2 == 0 ? loop_.Post(round % 3 == 0 ? slowly : count)
                     : queue_.Push(round % 3 == 0 ? slowly : count);
      done->get_future().wait();
    }
    return runs;
  };
  std::vector<std::future<int>> callers(6);
  for (std::future<int>& caller : callers) caller = std::async(std::launch::async, call);
  for (std::future<int>& caller : callers) EXPECT_EQ(caller.get(), kRounds);
}

TEST_P(Loop, SlowWorkLeavesHalfOfTheThreadsForQuickWork) {
  constexpr int kJobs = 2 * kThreads;
  std::atomic<int> started = 0;
  std::latch release(1);
  std::latch finished(kJobs);
  std::latch busy(kThreads / 2);
  std::latch quick_done(1);
  const Completion slow = [&](bool) {
    if (++started <= kThreads / 2) busy.count_down();
    release.wait();
    finished.count_down();
  };
  const Completion arrive = [&](bool) { loop_.RunSlowly(slow); };
  const Completion quick = [&](bool) { quick_done.count_down(); };
  for (int i = 0; i < kJobs; ++i) queue_.Push(arrive);
  busy.wait();
  queue_.Push(quick);
  quick_done.wait();
  EXPECT_EQ(started, kThreads / 2);
  release.count_down();
  finished.wait();
  loop_.Stop();  // While the latches still exist.
}

INSTANTIATE_TEST_SUITE_P(Spinning, Loop, ::testing::Values(0, 200));

}  // namespace
}  // namespace mla
