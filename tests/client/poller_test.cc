// The client's Poller over a queue of the test's own, so that ThreadSanitizer can follow it.
#include "client/lib/poller.h"

#include <gtest/gtest.h>

#include <deque>
#include <thread>
#include <vector>

namespace mla {
namespace {

using std::chrono_literals::operator""us;
using Clock = Poller::Clock;

// One thread may finish what another has begun, as gRPC's do.
class FakeQueue final : public Poller::Source {
 public:
  void Push(const Poller::Event& event) {
    {
      const MutexLock lock(mutex_);
      events_.push_back(event);
    }
    pushed_.NotifyOne();
  }

  std::optional<Poller::Event> Next(std::chrono::nanoseconds wait) override {
    const Clock::time_point deadline = Clock::now() + wait;
    const MutexLock lock(mutex_);
    while (events_.empty() && Clock::now() < deadline) pushed_.WaitUntil(mutex_, deadline);
    if (events_.empty()) return std::nullopt;
    const Poller::Event event = events_.front();
    events_.pop_front();
    return event;
  }

 private:
  Mutex mutex_;
  CondVar pushed_;
  std::deque<Poller::Event> events_ ABSL_GUARDED_BY(mutex_);
};

class ClientPollerTest : public testing::Test {
 protected:
  static Clock::time_point Soon() { return Clock::now() + 200us; }
  static Clock::time_point Never() { return Clock::now() + std::chrono::minutes(2); }

  FakeQueue queue_;
  Poller poller_{queue_};
};

// A wake-up that was lost would leave a caller asleep until its deadline.
TEST_F(ClientPollerTest, EachOfManyCallersIsWokenForItsOwnOperation) {
  FakeQueue begun;
  const std::jthread finisher([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (const auto event = begun.Next(1'000us)) queue_.Push(*event);
    }
  });
  std::vector<std::jthread> callers;
  for (const auto spin_time : {0us, 0us, 0us, 5us, 5us, 50us, 50us, 500us}) {
    callers.emplace_back([&, spin_time] {
      for (int call = 0; call < 500; ++call) {
        Poller::Operation operation;
        begun.Push({operation.Begin(), call % 2 == 0});
        const Clock::time_point deadline = Never();
        ASSERT_TRUE(poller_.Wait(operation, deadline, spin_time));
        ASSERT_LT(Clock::now(), deadline);
        ASSERT_EQ(operation.ok(), call % 2 == 0);
      }
    });
  }
}

TEST_F(ClientPollerTest, AnAbandonedOperationLivesUntilItIsDone) {
  auto abandoned = std::make_shared<Poller::Operation>();
  void* const tag = abandoned->Begin();
  EXPECT_FALSE(poller_.Wait(*abandoned, Soon(), {}));
  poller_.Abandon(*abandoned, abandoned);
  const std::weak_ptr<Poller::Operation> watched = std::exchange(abandoned, nullptr);
  EXPECT_FALSE(watched.expired());

  queue_.Push({tag, false});
  std::jthread([&] {
    Poller::Operation next;
    queue_.Push({next.Begin(), true});
    EXPECT_TRUE(poller_.Wait(next, Never(), {}));
  }).join();
  EXPECT_TRUE(watched.expired());
}

TEST_F(ClientPollerTest, AStopEndsAWaitThatNoEventWould) {
  Poller::Operation operation;
  operation.Begin();
  std::stop_source source;
  const std::jthread stopper([&] { source.request_stop(); });
  const Clock::time_point deadline = Never();
  EXPECT_FALSE(poller_.Wait(operation, deadline, {}, source.get_token()));
  EXPECT_LT(Clock::now(), deadline);
}

}  // namespace
}  // namespace mla
