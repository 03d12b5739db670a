// The limit on calls in flight, with time as a value.
#include "client/lib/call_limit.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <vector>

namespace mla {
namespace {

class CallLimitTest : public testing::Test {
 protected:
  using Ending = CallLimit::Ending;
  using Milliseconds = std::chrono::milliseconds;
  static constexpr Milliseconds kTimeout{100};

  // How many more it admits, up to 10,000.
  int Room(Milliseconds timeout = kTimeout) const {
    CallLimit copy = limit_;
    int room = 0;
    while (room < 10'000 && copy.Admit(timeout, now_)) ++room;
    return room;
  }

  // All are sent at once, and answered after `time`.
  void Answer(int calls, Milliseconds time) {
    std::vector<CallLimit::Ticket> tickets;
    for (; calls > 0; --calls) tickets.push_back(limit_.Admit(kTimeout, now_).value());
    now_ += time;
    for (const CallLimit::Ticket& ticket : tickets) limit_.Finish(ticket, Ending::kAnswered, now_);
  }

  void MissWhileAnswering(int calls) {
    const CallLimit::Ticket missed = limit_.Admit(kTimeout, now_).value();
    Answer(calls, kTimeout);
    limit_.Finish(missed, Ending::kTimedOut, now_);
  }

  // Eight connections offer `load` times what a server with one queue can answer, for three
  // seconds. The server cannot tell which calls have expired. Returns the useful share.
  static double UsefulShare(int load, bool limited) {
    constexpr std::chrono::nanoseconds kServiceTime(40'000);
    constexpr int kCapacity = std::chrono::seconds(3) / kServiceTime;
    struct Sent {
      CallLimit* limit;
      CallLimit::Ticket ticket;
      CallLimit::Clock::time_point ends;
      Ending ending;
    };
    std::vector<CallLimit> limits(8);
    std::deque<Sent> sent;  // They end in the order sent.
    CallLimit::Clock::time_point now;
    CallLimit::Clock::time_point server_free;
    int useful = 0;
    for (int call = 0; call < load * kCapacity; ++call, now += kServiceTime / load) {
      for (; !sent.empty() && sent[0].ends <= now; sent.pop_front()) {
        if (limited) sent[0].limit->Finish(sent[0].ticket, sent[0].ending, sent[0].ends);
        useful += sent[0].ending == Ending::kAnswered ? 1 : 0;
      }
      CallLimit& limit = limits[call % limits.size()];
      const std::optional<CallLimit::Ticket> ticket = limit.Admit(kTimeout, now);
      if (!ticket) continue;
      server_free = std::max(server_free, now) + kServiceTime;
      sent.push_back({&limit, *ticket, std::min(server_free, now + kTimeout),
                      server_free <= now + kTimeout ? Ending::kAnswered : Ending::kTimedOut});
    }
    return static_cast<double>(useful) / kCapacity;
  }

  CallLimit limit_;
  CallLimit::Clock::time_point now_;
};

TEST_F(CallLimitTest, RefusesNothingUntilADeadlineIsMissed) {
  Answer(5'000, kTimeout);
  const CallLimit::Ticket cancelled = limit_.Admit(kTimeout, now_).value();
  now_ += 2 * kTimeout;
  limit_.Finish(cancelled, Ending::kDropped, now_);
  EXPECT_EQ(Room(), 10'000);
}

TEST_F(CallLimitTest, AMissLeavesRoomForHalfOfWhatWasAnsweredMeanwhile) {
  MissWhileAnswering(101);
  EXPECT_EQ(Room(), 51);
  EXPECT_EQ(Room(3 * kTimeout), 152);
  EXPECT_EQ(Room(Milliseconds(1)), 4);
}

TEST_F(CallLimitTest, ALateAnswerIsAMiss) {
  Answer(1, kTimeout + Milliseconds(1));
  EXPECT_EQ(Room(), 4);
}

TEST_F(CallLimitTest, GrowsFastWhileAnswersAreQuickAndThenSlowly) {
  MissWhileAnswering(79);
  ASSERT_EQ(Room(), 40);
  Answer(40, kTimeout / 2);
  EXPECT_EQ(Room(), 50);
  Answer(50, kTimeout);
  EXPECT_EQ(Room(), 51);
}

TEST_F(CallLimitTest, IsLiftedOnceItHasNotBeenNeededForAWhile) {
  MissWhileAnswering(0);
  now_ += CallLimit::kMemory;
  while (limit_.Admit(kTimeout, now_)) ASSERT_LE(limit_.in_flight(), 4);
  now_ += CallLimit::kMemory;
  EXPECT_EQ(Room(), 0);
  now_ += Milliseconds(1);
  EXPECT_EQ(Room(), 10'000);
}

TEST_F(CallLimitTest, LeavesPatientCallsAlone) {
  EXPECT_TRUE(CallLimit::Covers(Milliseconds(10'000)));
  EXPECT_FALSE(CallLimit::Covers(Milliseconds(10'001)));
  EXPECT_FALSE(CallLimit::Covers(Milliseconds(0)));
}

TEST_F(CallLimitTest, KeepsAModelledServerUsefulUnderAFlood) {
  EXPECT_LT(UsefulShare(2, /*limited=*/false), 0.1);
  EXPECT_GT(UsefulShare(1, /*limited=*/true), 0.99);
  EXPECT_GT(UsefulShare(2, /*limited=*/true), 0.9);
  EXPECT_GT(UsefulShare(4, /*limited=*/true), 0.8);
}

}  // namespace
}  // namespace mla
