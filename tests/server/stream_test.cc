// DecodeStream, and the health service's own stream.
#include <atomic>
#include <csignal>

#include "tests/server/gated_fixture.h"
#include "tests/server/stream_fixture.h"

namespace mla {
namespace {

using Streams = Gated;

TEST_F(Streams, RequestsInFlightShareStepsAndKeepEachSequencesOrder) {
  StartGated({"--kv-format=bf16"});
  [[maybe_unused]] const Pending first = Stall();
  BareStream stream(*stub_);
  constexpr uint32_t kRounds = 20;
  for (uint32_t i = 0; i < kRounds; ++i) {
    const auto level = static_cast<float>(2 * i);
    ASSERT_TRUE(stream.Send(i, MeanRequest({{"a", 1, {level}, i}})));
    ASSERT_TRUE(stream.Send(~uint64_t{i}, MeanRequest({{"b", 1, {-level}, i}})));
  }
  stream.CloseSending();
  EXPECT_TRUE(Eventually([&] { return Metric("mla_queue_bytes") > 2 * kRounds * (16 << 10); }));
  EXPECT_EQ(Metric("mla_streams"), 1);
  SetGate("open");
  for (uint32_t i = 0; i < kRounds; ++i) {
    ExpectMeans(stream.Receive(i), {1.0 * i});
    ExpectMeans(stream.Receive(~uint64_t{i}), {-1.0 * i});
  }
  EXPECT_TRUE(stream.Finish().ok());
  EXPECT_EQ(Calls("DecodeStream", "OK"), 2 * kRounds);
  EXPECT_LT(Metric("mla_batch_calls_count"), 1.5 * kRounds);
  EXPECT_TRUE(Eventually([&] { return Metric("mla_streams") == 0; }));
}

TEST_F(Streams, ABadRequestGetsItsOwnStatusAndTheStreamGoesOn) {
  Start();
  BareStream stream(*stub_);
  v1::DecodeRequest crowded = MeanRequest({{"a"}});
  while (crowded.items_size() < 2000) crowded.add_items();
  v1::DecodeStreamRequest corrupt;
  corrupt.set_tag(5);
  corrupt.GetReflection()->MutableUnknownFields(&corrupt)->AddLengthDelimited(2, "\x2a\x7f");

  stream.Send(1, MeanRequest({{"a", 1, {3}}}));
  stream.Send(2, MeanRequest({{"nobody"}}));
  stream.Send(3, MeanRequest({{"a", 0}}));
  stream.Send(4, crowded);
  stream.Send(corrupt);
  stream.Send({});
  stream.Send(7, MeanRequest({{"a"}}));
  ExpectMeans(stream.Receive(1), {3});
  EXPECT_THAT(stream.Receive(2), Fails(Code::NOT_FOUND, "\"nobody\""));
  EXPECT_THAT(stream.Receive(3), Fails(Code::INVALID_ARGUMENT, "items[0].query_tokens is 0"));
  EXPECT_THAT(stream.Receive(4), Fails(Code::INVALID_ARGUMENT, "items is 2000"));
  EXPECT_THAT(stream.Receive(5), Fails(Code::INVALID_ARGUMENT, "not a valid"));
  EXPECT_THAT(stream.Receive(0), Fails(Code::INVALID_ARGUMENT, "heads is 0"));
  ExpectMeans(stream.Receive(7), {3});
}

// The server parses each request into the message of an earlier one.
TEST_F(Streams, ARequestKeepsNothingOfTheOneBefore) {
  Start({"--kv-format=bf16"});
  BareStream stream(*stub_);
  v1::DecodeRequest full = MeanRequest({{"a", 1, {2, 4}}, {"b", 1, {8}}});
  full.mutable_items(0)->add_visible_rows(1);
  full.set_return_times(true);
  v1::DecodeRequest bare = MeanRequest({{"a"}});
  bare.clear_return_lse();
  for (int round = 0; round < 10; ++round) {
    stream.Send(9, full);
    ExpectMeans(stream.Receive(9), {2, 8});
    for (int i = 0; i < round % 3; ++i) {
      stream.Send(0, bare);
      const Reply<v1::DecodeResponse> reply = stream.Receive(0);
      ExpectMeans(reply, {3});
      EXPECT_FALSE(reply->has_lse() || reply->has_times());
    }
  }
}

TEST_F(Streams, ASlowReaderIsHeldBackAndHoldsUpNobody) {
  Start({"--queue-bytes=16MiB"});
  constexpr int kRequests = 1000;  // 128 MiB of replies.
  BareStream stream(*stub_);
  const v1::DecodeRequest request = MeanRequest({{"a"}}, 128, DType::kMxfp4);
  std::atomic<int> sent = 0;
  std::thread sender([&] {
    while (sent < kRequests && stream.Send(sent, request)) ++sent;
  });
  EXPECT_TRUE(Eventually([&] {
    const int before = sent;
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    return sent == before && Metric("mla_queue_bytes") >= 1 << 20;
  }));
  EXPECT_LT(sent, kRequests);
  EXPECT_LT(Metric("mla_queue_bytes"), 1.25 * (1 << 20));  // A sixteenth, and one more request.
  ExpectMeans(Decode(MeanRequest({{"b", 1, {2}}})), {2});
  for (int i = 0; i < kRequests; ++i) EXPECT_THAT(stream.Receive(i), Succeeds());
  sender.join();
  EXPECT_TRUE(Eventually([&] { return Metric("mla_queue_bytes") == 0; }));
}

TEST_F(Streams, CancellingDropsWhatIsStillQueued) {
  StartGated();
  [[maybe_unused]] const Pending first = Stall();
  const double stalled = Metric("mla_queue_bytes");
  BareStream stream(*stub_);
  stream.Send(1, MeanRequest({{"b", 1, {5}}}));
  EXPECT_TRUE(Eventually([&] { return Metric("mla_queue_bytes") > stalled; }));
  stream.Cancel();
  EXPECT_THAT(stream.Receive(1), Fails(Code::CANCELLED, ""));
  // These two round trips follow the cancellation.
  EXPECT_THAT(Info(), Succeeds());
  EXPECT_THAT(Info(), Succeeds());
  SetGate("open");
  EXPECT_THAT(Get("b")->lengths(), ElementsAre(0));
  EXPECT_TRUE(Eventually([&] { return Metric("mla_streams") + Metric("mla_queue_bytes") == 0; }));
  EXPECT_EQ(Calls("DecodeStream", "CANCELLED"), 1);
}

TEST_F(Streams, SigtermAnswersWhatWasAcceptedAndTellsHealthWatchers) {
  StartGated();
  // On the wire, a health request is like one for a sequence, and a response like a length.
  grpc::ClientContext context;
  const std::unique_ptr<grpc::ClientReader<v1::WriteKvResponse>> watch(
      grpc::internal::ClientReaderFactory<v1::WriteKvResponse>::Create(
          channel_.get(),
          {"/grpc.health.v1.Health/Watch", grpc::internal::RpcMethod::SERVER_STREAMING}, &context,
          About<v1::GetSequenceRequest>("mla.v1.DecodeService")));
  const auto next_health = [&] {
    v1::WriteKvResponse health;
    return watch->Read(&health) ? health.length() : 0;
  };
  EXPECT_EQ(next_health(), 1);

  BareStream idle(*stub_);
  BareStream stream(*stub_);
  SetGate("hold");
  AwaitAccepted([&] { stream.Send(1, MeanRequest({{"a", 1, {3}}})); });
  server_->Signal(SIGTERM);
  EXPECT_EQ(next_health(), 2);
  EXPECT_TRUE(Eventually([&] { return Metric("mla_serving") == 0; }));
  stream.Send(2, MeanRequest({{"b"}}));
  EXPECT_TRUE(Eventually([&] { return Metric("mla_queue_bytes") > 32 << 10; }));
  SetGate("open");
  ExpectMeans(stream.Receive(1), {3});
  EXPECT_THAT(stream.Receive(2), Fails(Code::UNAVAILABLE, "shutting down"));
  EXPECT_THAT(idle.Receive(0), Fails(Code::UNAVAILABLE, ""));
  EXPECT_EQ(server_->Wait(std::chrono::seconds(3)), 0);
}

// With polling on, as on a GPU, and with one thread and with several.
TEST_F(Streams, ManyCallersEachGetTheirOwnAnswersAndThenTheServerSleeps) {
  for (const char* threads : {"--rpc-threads=1", "--rpc-threads=4"}) {
    Start({"--kv-format=bf16", "--spin-us=500", threads});
    std::vector<std::jthread> callers;
    callers.reserve(12);
    for (int caller = 0; caller < 12; ++caller) {
      callers.emplace_back([this, caller] {
        const std::string id = std::to_string(caller);
        ASSERT_THAT(Create(id), Succeeds());
        BareStream stream(*stub_);
        for (int i = 0; i < 20; ++i) {
          const auto level = static_cast<float>(caller * 20 + i);
          stream.Send(i, MeanRequest({{id, 1, {level}}}, 4));
          ExpectMeans(stream.Receive(i), {level}, 4);
        }
      });
    }
  }
  EXPECT_TRUE(Eventually([&] {
    const double before = server_->CpuSeconds();
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    return server_->CpuSeconds() - before < 0.02 * 0.5;
  }));
}

}  // namespace
}  // namespace mla
