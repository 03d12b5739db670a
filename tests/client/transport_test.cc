// The C++ client's streams and shared memory, and mla-client bench over them.
#include <future>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/rows/format.h"
#include "mla/client.h"
#include "tests/client/served.h"

namespace mla {
namespace {

class TransportTest : public Served {
 protected:
  std::vector<std::string> ServerFlags() const override {
    return {"--allow-shared-memory=true", "--shared-memory-bytes=32MiB", "--layers=3"};
  }

  // Makes `level` the only row of `id`, which is then every output too.
  static v1::DecodeRequest Echo(const std::string& id, float level, int heads = 1) {
    v1::DecodeRequest request;
    request.set_heads(heads);
    request.set_softmax_scale(1);
    v1::DecodeItem& item = *request.add_items();
    item.set_sequence_id(id);
    item.set_query_tokens(1);
    item.set_new_rows(1);
    item.set_position(0);
    *request.mutable_query() = MakeTensor(std::vector<float>(heads * kRowValues));
    *request.mutable_new_rows() = MakeTensor(std::vector<float>(kRowValues, level));
    return request;
  }

  static void ExpectEcho(const absl::StatusOr<v1::DecodeResponse>& response, float level,
                         int heads = 1) {
    ASSERT_TRUE(response.ok()) << response.status();
    EXPECT_TRUE(ToFloats(response->output()).value() ==
                std::vector<float>(heads * kLatentValues, level));
  }
};

TEST_F(TransportTest, AStreamCarriesSeveralRequestsAndSurvivesABadOne) {
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  DecodeStream stream = client_->OpenStream();
  ASSERT_TRUE(stream.Send(10, Echo("a", 1)).ok());
  ASSERT_TRUE(stream.Send(20, Echo("nobody", 2)).ok());
  ASSERT_TRUE(
      stream.Send(~uint64_t{0}, std::make_shared<v1::DecodeRequest>(Echo("a", 3, 128))).ok());
  EXPECT_THAT(stream.Decode(Echo("a", 4)).status(),
              FailsWith(absl::StatusCode::kFailedPrecondition, "3 requests in flight"));
  std::map<uint64_t, absl::StatusOr<v1::DecodeResponse>> replies;
  for (int i = 0; i < 3; ++i) {
    DecodeStream::Reply reply = stream.Receive().value();
    replies[reply.tag] = std::move(reply.response);
  }
  ExpectEcho(replies[10], 1);
  EXPECT_THAT(replies[20].status(), FailsWith(absl::StatusCode::kNotFound, "nobody"));
  ExpectEcho(replies[~uint64_t{0}], 3, 128);
  ExpectEcho(stream.Decode(Echo("a", 5)), 5);
  EXPECT_TRUE(client_->ReleaseSequence("a").ok());
}

TEST_F(TransportTest, ThreadsThatSendAndReceiveAtOnceEachGetTheirOwnReplies) {
  for (const int spin_us : {0, 200}) {
    const Client client =
        Client::Connect(server_->address(), {.spin_time = std::chrono::microseconds(spin_us)})
            .value();
    std::vector<std::jthread> callers;
    callers.reserve(6);
    for (int caller = 0; caller < 6; ++caller) {
      callers.emplace_back([&client, caller] {
        const std::string id = std::to_string(caller);
        ASSERT_TRUE(client.CreateSequence(id).ok());
        DecodeStream stream = client.OpenStream();
        const auto level = [&](uint64_t tag) { return static_cast<float>(caller * 40 + tag); };
        const std::jthread sender([&] {
          for (int i = 0; i < 40; ++i) EXPECT_TRUE(stream.Send(i, Echo(id, level(i))).ok());
        });
        for (uint64_t i = 0; i < 40; ++i) {
          const DecodeStream::Reply reply = stream.Receive().value();
          EXPECT_EQ(reply.tag, i);
          ExpectEcho(reply.response, level(i));
        }
        EXPECT_TRUE(client.ReleaseSequence(id).ok());
      });
    }
  }
}

TEST_F(TransportTest, AStreamEndsForGoodAtATimeoutAStopOrALostServer) {
  using absl::StatusCode;
  const CallOptions brief = {.timeout = std::chrono::milliseconds(30)};
  DecodeStream late = client_->OpenStream();
  EXPECT_EQ(late.Decode(Echo("a", 1)).status().code(), StatusCode::kNotFound);
  FreezeServer();
  EXPECT_EQ(late.Decode(Echo("a", 1), brief).status().code(), StatusCode::kDeadlineExceeded);
  {
    // Its destructor must not wait for a write that the socket has no room for.
    DecodeStream stuck = client_->OpenStream();
    const auto large = std::make_shared<v1::DecodeRequest>(Echo("a", 1, 1000));
    EXPECT_EQ(stuck.Decode(large, brief).status().code(), StatusCode::kDeadlineExceeded);
  }
  server_->Signal(SIGCONT);
  // The late reply is not taken for this one's.
  EXPECT_EQ(late.Decode(Echo("a", 1)).status().code(), StatusCode::kDeadlineExceeded);

  DecodeStream stopped = client_->OpenStream();
  std::stop_source source;
  const std::jthread stopper([&] { source.request_stop(); });
  EXPECT_EQ(stopped.Receive({.stop = source.get_token()}).status().code(), StatusCode::kCancelled);

  DecodeStream lost = client_->OpenStream();
  EXPECT_EQ(lost.Decode(Echo("a", 1)).status().code(), StatusCode::kNotFound);
  server_.reset();
  client_.reset();
  EXPECT_EQ(lost.Decode(Echo("a", 1)).status().code(), StatusCode::kUnavailable);
}

// Unlike TCP's, its buffer does not grow.
class UnixSocketTest : public TransportTest {
  std::vector<std::string> ServerFlags() const override { return {"--listen=unix:server"}; }
};

// gRPC's own deadline and cancellation both wait for a write that has begun.
TEST_F(UnixSocketTest, ACallThatTheSocketHasNoRoomForStillEnds) {
  using std::chrono_literals::operator""ms;
  const auto large = std::make_shared<v1::DecodeRequest>(Echo("a", 1, 8000));
  const auto connect = [&] {
    Client client = Client::Connect(server_->address()).value();
    // This opens the connection's window, so that the socket is what fills.
    EXPECT_TRUE(absl::IsInvalidArgument(client.Decode(large).status()));
    return client;
  };
  const std::array clients = {connect(), connect(), connect()};
  DecodeStream stream = clients[2].OpenStream();
  EXPECT_TRUE(absl::IsNotFound(stream.Decode(Echo("a", 1)).status()));
  FreezeServer();

  std::stop_source source;
  const CallOptions endless = {std::chrono::milliseconds::max(), source.get_token()};
  auto stopped = std::async(std::launch::async, [&] { return clients[1].Decode(large, endless); });
  auto sent = std::async(std::launch::async, [&] {
    stream.Send(1, large, endless).IgnoreError();
    return stream.Send(2, large, endless);
  });
  auto late = std::async(std::launch::async, [&] { return clients[0].Decode(large, {200ms}); });
  EXPECT_EQ(late.wait_for(20'000ms), std::future_status::ready);
  source.request_stop();
  EXPECT_EQ(stopped.wait_for(20'000ms), std::future_status::ready);
  EXPECT_EQ(sent.wait_for(20'000ms), std::future_status::ready);
  server_->Signal(SIGCONT);
  EXPECT_EQ(late.get().status().code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_EQ(stopped.get().status().code(), absl::StatusCode::kCancelled);
  EXPECT_EQ(sent.get().code(), absl::StatusCode::kCancelled);
  for (const Client& client : clients) EXPECT_EQ(client.GetInfo().status(), absl::OkStatus());
}

class DirectStreamTest : public TransportTest {
 protected:
  std::vector<std::string> ServerFlags() const override {
    return {"--listen=unix:server", "--allow-shared-memory=true", "--log-level=debug"};
  }

  void SetUp() override {
    TransportTest::SetUp();
    region_ = client_->RegisterRegion(1 << 20).value();
  }

  // Echo through `stream`, with the output in the region.
  absl::StatusOr<float> EchoShared(DecodeStream& stream, const std::string& id, float level,
                                   const CallOptions& options = {}, int heads = 1) {
    const SharedBuffer output = region_->Allocate(heads * kLatentValues * sizeof(float)).value();
    v1::DecodeRequest request = Echo(id, level, heads);
    request.set_output_dtype(v1::DTYPE_F32);
    *request.mutable_output_to() = output.span();
    absl::Status status = stream.Decode(request, options).status();
    if (!status.ok()) return status;
    return output.as<float>().back();
  }

  // The log names the peer of a call that was refused.
  bool GoesDirectly(DecodeStream& stream, const std::string& id, int heads = 1) {
    EXPECT_THAT(EchoShared(stream, id, 1, {}, heads).status(),
                FailsWith(absl::StatusCode::kNotFound, id));
    EXPECT_TRUE(Eventually([&] { return absl::StrContains(server_->Log(), id); }));
    return absl::StrContains(server_->Log().substr(server_->Log().find(id)), "a direct stream");
  }

  std::optional<SharedRegion> region_;
};

TEST_F(DirectStreamTest, CarriesWhatItCanAndLeavesTheRestToGrpc) {
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  for (const int spin_us : {0, 200}) {
    const ClientOptions options = {.spin_time = std::chrono::microseconds(spin_us)};
    DecodeStream stream = Client::Connect(server_->address(), options)->OpenStream();
    EXPECT_TRUE(GoesDirectly(stream, absl::StrCat("small-", spin_us)));
    EXPECT_FALSE(GoesDirectly(stream, absl::StrCat("large-", spin_us), 64));
    EXPECT_EQ(EchoShared(stream, "a", 2).value(), 2);
    ExpectEcho(stream.Decode(Echo("a", 3)), 3);
    EXPECT_EQ(EchoShared(stream, "a", 4, {}, 64).value(), 4);
  }
  // The server has only so many.
  std::vector<DecodeStream> streams;
  for (int i = 0; i < 130; ++i) {
    EXPECT_EQ(EchoShared(streams.emplace_back(client_->OpenStream()), "a", i).value(), i);
  }
  EXPECT_FALSE(GoesDirectly(streams.back(), "one-too-many"));
  EXPECT_TRUE(client_->ReleaseSequence("a").ok());
}

TEST_F(DirectStreamTest, EndsForGoodAtATimeoutAStopOrALostServer) {
  using absl::StatusCode;
  std::array streams = {client_->OpenStream(), client_->OpenStream(), client_->OpenStream()};
  auto& [late, stopped, lost] = streams;
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(GoesDirectly(streams[i], absl::StrCat("nobody-", i)));
  const auto code = [&](DecodeStream& stream, const CallOptions& options = {}) {
    return EchoShared(stream, "a", 1, options).status().code();
  };
  FreezeServer();
  EXPECT_EQ(code(late, {.timeout = std::chrono::milliseconds(30)}), StatusCode::kDeadlineExceeded);
  std::stop_source source;
  auto waiting = std::async(std::launch::async, [&] {
    return code(streams[1], {std::chrono::milliseconds::max(), source.get_token()});
  });
  EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  source.request_stop();
  EXPECT_EQ(waiting.get(), StatusCode::kCancelled);
  server_->Signal(SIGCONT);
  EXPECT_EQ(code(late), StatusCode::kDeadlineExceeded);  // The late reply is not taken for its own.
  server_.reset();
  client_.reset();
  EXPECT_EQ(code(lost), StatusCode::kUnavailable);
  EXPECT_TRUE(late.ended() && stopped.ended() && lost.ended());
}

TEST_F(TransportTest, ARegionHandsOutBuffersThatCallsReadAndWrite) {
  using absl::StatusCode;
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  SharedRegion region = client_->RegisterRegion(8192).value();
  EXPECT_EQ(region.Allocate(1)->span().offset(), 0);
  const SharedBuffer row = region.Allocate(kRowValues * sizeof(float)).value();
  const SharedBuffer output = region.Allocate(2048)->Part(1024, 1024).value();
  EXPECT_EQ(row.span().offset(), 256);
  EXPECT_THAT(region.Allocate(4096).status(), FailsWith(StatusCode::kResourceExhausted, "3584 of"));
  EXPECT_EQ(output.Part(1, 1024).status().code(), StatusCode::kOutOfRange);

  std::ranges::fill(row.as<float>(), 1.5f);
  v1::DecodeRequest request = Echo("a", 0);
  *request.mutable_new_rows() = MakeTensor(v1::DTYPE_F32, row);
  *request.mutable_output_to() = output.span();
  const v1::DecodeResponse response = client_->OpenStream().Decode(request).value();
  EXPECT_THAT(ToFloats(response.output()).status(),
              FailsWith(StatusCode::kInvalidArgument, "shared"));

  ASSERT_TRUE(region.Unregister().ok());
  EXPECT_THAT(client_->Decode(request).status(), FailsWith(StatusCode::kNotFound, "no region"));
  region = client_->RegisterRegion(32 << 20).value();  // The first one's buffers outlive it.
  EXPECT_EQ(std::ranges::count(output.as<uint16_t>(), 0x3fc0), kLatentValues);
  EXPECT_THAT(client_->RegisterRegion(1).status(),
              FailsWith(StatusCode::kResourceExhausted, "--shared-memory-bytes"));
  EXPECT_THAT(client_->RegisterRegion(size_t{1} << 60).status(),
              FailsWith(StatusCode::kInvalidArgument, "max_shared_bytes of 33554432"));
  EXPECT_TRUE(client_->ReleaseSequence("a").ok());
}

TEST_F(TransportTest, BenchTimesWholeTokensOverEachTransport) {
  const auto metric = [&](const std::string& name) { return server_->Metric(name).value(); };
  for (const std::string transport : {"unary", "stream", "shm"}) {
    const std::string calls =
        absl::StrCat("mla_calls_total{method=\"", transport == "unary" ? "Decode" : "DecodeStream",
                     "\",status=\"OK\"}");
    const double calls_before = metric(calls);
    const double rows_before = metric("mla_rows_read_total");
    const Outcome outcome = Finish(Spawn(
        Command(server_->address(), {"bench", "--transport=" + transport, "--batch=2",
                                     "--kv-len=63", "--tokens=4", "--warmup-calls=0", "--json"})));
    ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
    // One call is checked. Then each token is a row longer than the last, in each of three layers.
    EXPECT_EQ(metric(calls) - calls_before, 1 + 4 * 3);
    EXPECT_EQ(metric("mla_rows_read_total") - rows_before, 2 * (63 + 3 * (63 + 64 + 65 + 66)));
    WriteFile("bench.json", outcome.out);
    EXPECT_TRUE(Python("transport = '" + transport + R"('
import json
r = json.load(open("bench.json"))
assert (r["transport"], r["layers"], r["total_calls"]) == (transport, 3, 12), r
assert 0 < r["kernel_p50_us"] < r["server_p50_us"] < r["p50_us"] < r["token_p99_us"], r
assert 0 < r["checked_error"] <= 0.006, r
)"));
  }
}

TEST_F(TransportTest, BenchKeepsCallsInFlightOrGoesThroughADecoder) {
  const auto rows_read = [&] { return server_->Metric("mla_rows_read_total").value(); };
  const auto bench = [&](std::vector<std::string> words) {
    words.insert(words.begin(), {"bench", "--batch=2", "--kv-len=63", "--warmup-calls=1"});
    const double before = rows_read();
    const Outcome outcome = Finish(Spawn(Command(server_->address(), words)));
    return outcome.exit_code == 0 ? absl::StrCat((rows_read() - before) / 2) : outcome.err;
  };
  // The rows that a sequence of each batch is read for: in the check, the warm-up and the timing.
  EXPECT_EQ(bench({"--transport=shm", "--in-flight=2", "--tokens=2"}),
            absl::StrCat(63 + 2 * 3 * (63 + 64 + 65)));
  EXPECT_EQ(bench({"--transport=shm", "--connections=1", "--tokens=2"}),
            absl::StrCat(63 + 3 * (63 + 64 + 65)));
  EXPECT_EQ(bench({"--connections=4", "--calls=3", "--listed-rows=9"}), absl::StrCat(5 * 9));
  EXPECT_THAT(bench({"--in-flight=2"}), testing::HasSubstr("needs --transport=shm"));
}

TEST_F(TransportTest, BenchListsRowsOverEachTransport) {
  const auto rows_read = [&] { return server_->Metric("mla_rows_read_total").value(); };
  for (const std::string transport : {"unary", "stream", "shm"}) {
    const double before = rows_read();
    const Outcome outcome = Finish(Spawn(Command(
        server_->address(), {"bench", "--transport=" + transport, "--batch=2", "--kv-len=900",
                             "--listed-rows=70", "--calls=4", "--warmup-calls=0"})));
    ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
    EXPECT_EQ(rows_read() - before, (1 + 4) * 2 * 70);
  }
  // Mostly padding, and more calls than there are lists.
  const Outcome padded = Finish(
      Spawn(Command(server_->address(),
                    {"bench", "--transport=shm", "--batch=32", "--query-tokens=8", "--heads=1",
                     "--kv-len=9", "--listed-rows=2048", "--calls=1", "--warmup-calls=3"})));
  EXPECT_EQ(padded.exit_code, 0) << padded.err;
}

}  // namespace
}  // namespace mla
