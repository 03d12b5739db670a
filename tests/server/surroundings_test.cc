// The server among a stalled log reader, tight limits on memory, and callers that ping.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "kernels/open_device.h"
#include "server/memory/call_memory.h"
#include "server/net/socket.h"
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

constexpr int64_t kMebibyte = 1 << 20;

bool UnderASanitizer() { return MemoryUsage::Now().mapped_bytes > int64_t{1} << 40; }

class Surroundings : public WireTest {
 protected:
  bool Logged(const char* text) const { return server_->Log().find(text) != std::string::npos; }
};

TEST_F(Surroundings, AFullLogPipeStopsNeitherCallsNorSigterm) {
  std::array<int, 2> ends = {};
  ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
  const File reader(ends[0]);
  const File writer(ends[1]);
  server_ = ServerProcess::Spawn({"--log-level=debug"}, "mla-server", [&] {
              dup2(writer.get(), STDERR_FILENO);
            }).value();
  ASSERT_TRUE(server_
                  ->AwaitReady([&, log = std::string()]() mutable {
                    char byte = 0;
                    while (read(reader.get(), &byte, 1) == 1 && (log += byte).back() != '\n') {
                    }
                    return log;
                  })
                  .ok());
  Dial(server_->address());
  EXPECT_EQ(Metric("mla_log_lines_dropped_total"), 0);

  // Each logs a line. The pipe holds a few hundred, and 4,096 more can wait.
  for (int i = 0; i < 5000; ++i) ASSERT_THAT(Get(""), Fails(Code::INVALID_ARGUMENT, ""));
  EXPECT_GT(Metric("mla_log_lines_dropped_total"), 0);
  EXPECT_LT(Metric("mla_log_lines_dropped_total"), 1000);
  EXPECT_THAT(Create("a"), Succeeds());
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(), 0);
}

TEST_F(Surroundings, KeepalivePingsAreAllowed) {
  Start();
  EXPECT_THAT(Info()->features(), ::testing::Contains(v1::FEATURE_KEEPALIVE));
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 100);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  Dial(server_->address(), grpc::InsecureChannelCredentials(), arguments);
  ASSERT_THAT(Get("a"), Succeeds());
  // An idle client sends at least one ping a second. By default the fourth ends the connection.
  EXPECT_FALSE(channel_->WaitForStateChange(
      GRPC_CHANNEL_READY, std::chrono::system_clock::now() + std::chrono::seconds(6)));
}

TEST_F(Surroundings, OnlyTheGpuThatWouldAbortForACoreDumpForbidsThem) {
  if (UnderASanitizer()) GTEST_SKIP() << "a sanitizer sets its own limit on core dumps";
  rlimit ours = {};
  ASSERT_EQ(getrlimit(RLIMIT_CORE, &ours), 0);
  if (ours.rlim_max == 0) GTEST_SKIP() << "core dumps are forbidden here";
  const auto limit_of = [&](const std::vector<std::string>& flags) {
    const rlimit allowed = {ours.rlim_max, ours.rlim_max};
    server_ = ServerProcess::Start(flags, "mla-server", [&] {
                setrlimit(RLIMIT_CORE, &allowed);
              }).value();
    rlimit limit = {};
    EXPECT_EQ(prlimit(server_->pid(), RLIMIT_CORE, nullptr, &limit), 0);
    return limit.rlim_cur;
  };
  EXPECT_EQ(limit_of({"--backend=cpu"}), ours.rlim_max);
  if (absl::IsUnavailable(OpenDevice({.backend = "gfx950-sim"}).status()))
    GTEST_SKIP() << "this build has no hip backend";
  EXPECT_EQ(limit_of({"--backend=gfx950-sim", "--kv-format=bf16"}), 0);
  EXPECT_EQ(limit_of({"--backend=gfx950-sim", "--kv-format=bf16", "--allow-core-dumps"}),
            ours.rlim_max);
}

// A sanitizer maps terabytes, so none of these limits can be set under one.
class MemoryLimit : public Surroundings {
 protected:
  void SetUp() override {
    if (UnderASanitizer()) GTEST_SKIP() << "under a sanitizer";
  }

  void ExpectToOutliveAnOversizeMessage() {
    EXPECT_THAT(Write("a", 0, ZeroRows(1000)), Succeeds());
    auto request = About<v1::WriteKvRequest>("a");
    *request.mutable_rows() = ZeroRows(700 * kMebibyte / 1152);
    grpc::ClientContext context;
    v1::WriteKvResponse response;
    EXPECT_FALSE(stub_->WriteKv(&context, request, &response).ok());
    // Until it has freed that message gRPC itself may turn calls away, and it gives no reasons.
    v1::GetSequenceResponse sequence;
    EXPECT_TRUE(Eventually([&] {
      grpc::ClientContext next;
      return stub_->GetSequence(&next, About<v1::GetSequenceRequest>("a"), &sequence).ok();
    }));
    EXPECT_THAT(sequence.lengths(), ElementsAre(1000));
  }
};

TEST_F(MemoryLimit, AnAddressSpaceLimitSizesTheCacheAndTheBoundsOnCalls) {
  const rlimit limit = {1792 * kMebibyte, 1792 * kMebibyte};
  Connect(ServerProcess::Start(
              {"--backend=cpu", "--cache-bytes=auto", "--cpu-threads=1", "--rpc-threads=2"},
              "mla-server", [&] { setrlimit(RLIMIT_AS, &limit); })
              .value());
  const int64_t cache_bytes = static_cast<int64_t>(Info()->total_pages()) * 64 * 580;
  EXPECT_GT(cache_bytes, 256 * kMebibyte);
  EXPECT_LT(cache_bytes, (1792 * kMebibyte - kBufferBytes) / 2);
  EXPECT_TRUE(Logged("fitted the bounds on calls"));
  EXPECT_LT(Metric("mla_queue_limit_bytes"), 256 * kMebibyte);
  ExpectToOutliveAnOversizeMessage();
}

TEST_F(MemoryLimit, TheBoundsFollowALimitThatChanges) {
  Start({"--backend=cpu", "--queue-bytes=512MiB"});
  const double before = Metric("mla_queue_limit_bytes");
  const auto data_bytes =
      static_cast<rlim_t>(MemoryUsage::Of(std::to_string(server_->pid())).data_bytes);
  rlimit limit = {data_bytes + 500 * kMebibyte, RLIM_INFINITY};
  ASSERT_EQ(prlimit(server_->pid(), RLIMIT_DATA, &limit, nullptr), 0);
  ASSERT_TRUE(Eventually([&] { return Logged("fitted the bounds on calls"); }));
  ExpectToOutliveAnOversizeMessage();

  limit.rlim_cur = RLIM_INFINITY;
  ASSERT_EQ(prlimit(server_->pid(), RLIMIT_DATA, &limit, nullptr), 0);
  EXPECT_TRUE(Eventually([&] { return Metric("mla_queue_limit_bytes") == before; }));
}

TEST(FitCallBounds, KeepsWhatFitsAndFitsTheRest) {
  const CallBounds wanted = {1024 * kMebibyte, 1024 * kMebibyte, 256 * kMebibyte};
  EXPECT_EQ(FitCallBounds(wanted, /*parsers=*/4, 4480 * kMebibyte), wanted);
  for (const int parsers : {1, 4, 128}) {
    for (int64_t room = 64 * kMebibyte; room < 4480 * kMebibyte; room += room / 16) {
      const CallBounds bounds = FitCallBounds(wanted, parsers, room);
      const int64_t copied = std::min(bounds.receive_bytes, parsers * wanted.inflate_bytes);
      const int64_t parsing = std::max(copied, 2 * parsers * bounds.inflate_bytes);
      const int64_t queued = bounds.queue_bytes > 64 * kMebibyte ? bounds.queue_bytes / 8 * 9 : 0;
      EXPECT_LT(bounds.receive_bytes + parsing + queued, room) << parsers;
      EXPECT_LE(bounds.queue_bytes, wanted.queue_bytes);
      EXPECT_LE(bounds.receive_bytes, wanted.receive_bytes);
      EXPECT_LE(bounds.inflate_bytes, wanted.inflate_bytes);
      EXPECT_GE(bounds.receive_bytes, std::min(room / 3, 512 * kMebibyte));
    }
  }
}

}  // namespace
}  // namespace mla
