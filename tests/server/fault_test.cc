// Shutdown, device faults and steps that never end, through the wire.
#include <csignal>

#include "server/watchdog.h"
#include "tests/server/gated_fixture.h"
#include "tests/server/stream_fixture.h"

namespace mla {
namespace {

TEST_F(Gated, SigtermAnswersTheCallsInFlight) {
  StartGated();
  Pending running = Stall();
  Pending waiting = Enqueue(MeanRequest({{"b", 1, {3}}}));
  server_->Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return Metric("mla_serving") == 0; }));
  EXPECT_EQ(Health(), "NOT_SERVING");
  EXPECT_THAT(Create("late"), Fails(Code::UNAVAILABLE, "shutting down"));
  SetGate("open");
  ExpectMeans(running.get(), {1});
  ExpectMeans(waiting.get(), {3});
  EXPECT_EQ(server_->Wait(std::chrono::seconds(3)), 0);
}

TEST_F(Gated, SigtermExitsInTenSecondsEvenIfAStepNeverEnds) {
  StartGated();
  Pending stuck = Stall();
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(std::chrono::seconds(10)), 0);
  server_->Signal(SIGKILL);
  EXPECT_THAT(stuck.get(), Fails(Code::UNAVAILABLE, ""));
}

TEST_F(Gated, ADeviceFaultFailsCallsAndEndsTheProcess) {
  StartGated();
  Pending running = Stall();
  Pending waiting = Enqueue(MeanRequest({{"b"}}));
  SetGate("fail");
  const auto lost = Fails(Code::UNAVAILABLE, "the cache is lost: injected fault");
  EXPECT_THAT(running.get(), lost);
  EXPECT_THAT(waiting.get(), lost);
  EXPECT_THAT(Get("a"), lost);
  EXPECT_TRUE(Eventually([&] { return Health("mla.v1.DecodeService") == "NOT_SERVING"; }));
  EXPECT_EQ(server_->Wait(), 1);
  EXPECT_THAT(server_->Log(), HasSubstr(R"("message":"device fault","error":"injected fault")"));
}

TEST_F(Gated, SigtermWithQueuedCallsAndIdleStreamsExitsCleanly) {
  StartGated();
  BareStream unused(*stub_);
  BareStream idle(*stub_);
  ASSERT_TRUE(idle.Send(1, MeanRequest({{"b"}})));
  ASSERT_THAT(idle.Receive(1), Succeeds());
  std::vector<Pending> calls;
  calls.push_back(Stall());
  for (uint32_t i = 0; i < 20; ++i) calls.push_back(Enqueue(MeanRequest({{"b", 1, {1}}})));
  server_->Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return Metric("mla_serving") == 0; }));
  SetGate("open");
  for (Pending& call : calls) ExpectMeans(call.get(), {1});
  EXPECT_EQ(server_->Wait(std::chrono::seconds(8)), 0);
  EXPECT_THAT(server_->Log(), HasSubstr(R"("message":"stopped"})"));
  EXPECT_THAT(idle.Receive(2), Fails(Code::UNAVAILABLE, ""));
  EXPECT_THAT(unused.Receive(1), Fails(Code::UNAVAILABLE, ""));
}

class GatedFault : public Gated, public ::testing::WithParamInterface<const char*> {};

// The engine's own tests fail every call of a history in turn. This is what the process then does.
TEST_P(GatedFault, FailsTheCallAndEndsTheProcess) {
  StartGated({"--step-timeout=2s", "--health-listen=127.0.0.1:0"});
  ASSERT_THAT(Write("a", 0, FlatRows({1})), Succeeds());
  ASSERT_THAT(Fork("a", "c"), Succeeds());
  v1::DecodeRequest request = MeanRequest({{"c", 1, {3}, 1}});
  ListRows(request, 0, {0, 1});
  BareStream stream(*stub_);

  SetGate(GetParam());
  const auto begin = std::chrono::steady_clock::now();
  ASSERT_TRUE(stream.Send(1, request));
  const bool stuck = std::string(GetParam()) == "hold" || std::string(GetParam()) == "block";
  if (stuck) {
    EXPECT_TRUE(Eventually([&] { return Metric("mla_step_running_seconds") > 0.5; }));
  }
  const std::shared_ptr<grpc::Channel> keep_open = channel_;
  Dial(ReadyField("health_listen"));
  EXPECT_TRUE(Eventually([&] { return Health("serving") == "NOT_SERVING"; }));
  EXPECT_LT(std::chrono::steady_clock::now() - begin, std::chrono::seconds(4));
  EXPECT_THAT(stream.Receive(1), Fails(Code::UNAVAILABLE, ""));
  EXPECT_EQ(server_->Wait(std::chrono::seconds(5)), 1);
  EXPECT_THAT(server_->Log(), HasSubstr(stuck ? "--step-timeout, 2 s" : "injected fault"));
}

INSTANTIATE_TEST_SUITE_P(At, GatedFault,
                         ::testing::Values("Record", "CopyPinned", "UpdateTable", "CopyPages",
                                           "WriteRows", "LocateRows", "Attend", "Done",
                                           "SecondsSince", "hold", "block"),
                         [](const auto& info) { return info.param; });

TEST_F(Gated, AProcessThatWasFrozenIsNotTakenForStuck) {
  StartGated({"--step-timeout=2s"});
  Pending running = Stall();
  server_->Signal(SIGSTOP);
  std::this_thread::sleep_for(std::chrono::milliseconds(2500));
  server_->Signal(SIGCONT);
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  SetGate("open");
  ExpectMeans(running.get(), {1});
}

// Each pause cuts short one of the supervisor's sleeps. As whole ones they would come to 100 s.
TEST_F(Gated, AProcessThatIsPausedAgainAndAgainIsNotTakenForStuck) {
  StartGated({"--step-timeout=60s"});
  Pending running = Stall();
  for (int i = 0; i < 2000; ++i) {
    server_->Signal(i % 2 == 0 ? SIGSTOP : SIGCONT);
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
  SetGate("open");
  ExpectMeans(running.get(), {1});
}

TEST(Watchdog, CountsTheTimeThatPassedButAtMostAnIntervalForEachCheck) {
  using std::chrono::milliseconds;
  for (const auto& [between_checks, checks] : {std::pair(1, 1000), {100, 10}, {60'000, 10}}) {
    Watchdog watchdog(milliseconds(1000), milliseconds(100));
    const TimePoint began = TimePoint() + std::chrono::hours(1);
    for (int i = 0; i <= checks; ++i) {
      ASSERT_EQ(watchdog.Expired(began, began + i * milliseconds(between_checks)), i == checks);
    }
  }
}

}  // namespace
}  // namespace mla
