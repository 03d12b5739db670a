// The server as an operator meets it: flags, sockets, logs, metrics and signals.
#include <unistd.h>

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "kernels/base/host_limits.h"
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

using ::testing::StartsWith;

class Process : public WireTest {
 protected:
  void TearDown() override { std::filesystem::remove(path_); }

  const std::string path_ = absl::StrCat(::testing::TempDir(), "mla-", getpid(), ".sock");
};

TEST_F(Process, PrintsHelpAndVersion) {
  for (const auto& [flag, text] :
       {std::pair("--help", "--cache-bytes"), std::pair("--version", "mla-server " MLA_VERSION)}) {
    const std::unique_ptr<ServerProcess> server = ServerProcess::Spawn({flag}).value();
    EXPECT_EQ(server->Wait(), 0);
    EXPECT_THAT(server->Log(), HasSubstr(text));
  }
}

TEST_F(Process, ABadValueStopsTheStartWithOneLine) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--layers=0", "expected 1 to 256"},
      {"--layers=4294967297", "expected 1 to 256"},
      {"--page-tokens=48", "power of two"},
      {"--page-tokens=512", "power of two"},
      {"--kv-format=int8", "one of bf16, flashmla, fp8, mxfp4"},
      {"--row-width=0", "expected 576, 512 or 320"},
      {"--row-width=288", "expected 576, 512 or 320"},
      {"--cache-bytes=-1", "expected a size"},
      {"--cache-bytes=1e9", "expected a size"},
      {"--cache-bytes=8GiBs", "expected a size"},
      {"--cache-bytes=99999999999999999999GiB", "expected a size"},
      {"--cache-bytes=1KiB", "less than one page of 37120 bytes"},
      {"--cache-bytes=2TiB", "2^31 rows"},
      {"--listen=50051", "HOST:PORT"},
      {"--listen=127.0.0.1:70000", "0 to 65535"},
      {"--listen=unix:" + std::string(108, 'x'), "1 to 107 bytes"},
      {"--metrics-listen=unix:x", "HOST:PORT"},
      {"--token-file=", "expected the path of a file"},  // And not the flag that follows it.
      {"--backend=tpu", "tpu"},
      {"--device=-1", "expected 0 to 1023"},
      {"--device=1023", "device is 1023, expected 0"},
      {"--kernels=none", "none"},
      {"--on-self-test-failure=ignore", "one of exit, fallback"},
      {"--idle-lease=10", "such as 500ms, 90s or 10m"},
      {"--step-timeout=0.0001s", "from 1ms"},
      {"--receive-bytes=1MiB", "at least 512MiB"},
      {"--local-listen=127.0.0.1:1", "unix:PATH"},
      {"--allow-shared-memory=perhaps", "true or false"},
      {"--unknown=1", "--unknown"}};
  for (const auto& [flag, text] : cases) ExpectNoStart({flag}, 2, text);
}

TEST_F(Process, ServesMetricsOverIpv6) {
  const std::string addresses =
      (std::stringstream() << std::ifstream("/proc/net/if_inet6").rdbuf()).str();
  if (addresses.find(" lo\n") == std::string::npos) GTEST_SKIP() << "this machine has no IPv6";
  Start({"--metrics-listen=[::1]:0"});
  EXPECT_THAT(server_->metrics_address(), StartsWith("[::1]:"));
  EXPECT_EQ(Metric("mla_sequences"), 2);
}

TEST_F(Process, TooLittleMemoryStopsTheStart) {
  ExpectNoStart({"--kv-format=bf16", "--cache-bytes=2.2TiB"}, 1, "no room for the cache");
}

TEST_F(Process, SizesTakeUnits) {
  Start({"--cache-bytes=1.5MiB", "--queue-bytes=2MB", "--page-tokens=1"});
  EXPECT_EQ(Info()->total_pages(), (3 << 19) / 580);
  EXPECT_EQ(Metric("mla_queue_limit_bytes"), 2e6);
}

TEST_F(Process, AnAutomaticCacheTakesItsShare) {
  Start({"--backend=cpu", "--cache-bytes=auto"});
  const double bytes = static_cast<double>(Info()->total_pages()) * 64 * 580;
  EXPECT_NEAR(bytes / static_cast<double>(ProcessLimits().memory_bytes), 0.5, 0.01);
}

class Variables : public Process {
 protected:
  void TearDown() override {
    for (const char* name : names_) unsetenv(name);
  }
  void Set(const char* name, const char* value) { setenv(names_.emplace_back(name), value, 1); }

  std::vector<const char*> names_;
};

TEST_F(Variables, StandForFlagsThatAreNotGiven) {
  Set("MLA_KV_FORMAT", "bf16");
  Set("MLA_LAYERS", "3");
  Set("MLA_ALLOW_SHARED_MEMORY", "true");
  Start({"--layers=5"});
  EXPECT_EQ(Info()->kv_format(), v1::DTYPE_BF16);
  EXPECT_EQ(Info()->layers(), 5);
  EXPECT_GT(Info()->limits().max_regions(), 0);
  Set("MLA_ALLOW_SHARED_MEMORY", "0");
  Start();
  EXPECT_EQ(Info()->limits().max_regions(), 0);
}

TEST_F(Variables, ABadOneIsNamed) {
  Set("MLA_LAYERS", "many");
  ExpectNoStart({"--log-level=info"}, 2, "--layers (MLA_LAYERS) is");
}

TEST_F(Variables, AnEmptyOneDoesNotTurnProtectionOff) {
  Set("MLA_TOKEN_FILE", "");
  ExpectNoStart({"--log-level=info"}, 2, "expected the path of a file");
}

TEST_F(Process, TakesAKernelSetAndAThreadCount) {
  Start({"--backend=cpu", "--kernels=portable", "--cpu-threads=1", "--rpc-threads=1"});
  EXPECT_EQ(Info()->kernels(), "portable");
  EXPECT_THAT(server_->Log(), HasSubstr(R"("kernels":"portable")"));
  EXPECT_THAT(*server_->Scrape(), HasSubstr(R"(kernels="portable",kv_format="fp8"} 1)"));
}

class SelfTested : public Process {
 protected:
  void TearDown() override { unsetenv("MLA_SIM_DEFECT"); }
  static void Break(const char* primitive) { setenv("MLA_SIM_DEFECT", primitive, 1); }
};

TEST_F(SelfTested, RightKernelsAreKept) {
  Start({"--backend=gfx950-sim"});
  EXPECT_EQ(Info()->kernels(), "mfma");
  EXPECT_EQ(Info()->fallback_reason(), "");
  EXPECT_EQ(Metric("mla_kernel_fallback"), 0);
}

TEST_F(SelfTested, WrongKernelsGiveWayToPlainOnes) {
  Break("transposed-read");
  Start({"--backend=gfx950-sim"});
  EXPECT_EQ(Info()->kernels(), "plain");
  EXPECT_THAT(Info()->fallback_reason(), HasSubstr("the mfma kernels failed the self-test"));
  EXPECT_THAT(server_->Log(), HasSubstr(R"("warning","message":"fell back to slow kernels")"));
  EXPECT_EQ(Metric("mla_kernel_fallback"), 1);
  ExpectMeans(Decode(MeanRequest({{"a", 2, {2, 6}}})), {2, 4});
}

TEST_F(SelfTested, AFailureIsFatalOnRequestOrIfThePlainKernelsFailToo) {
  Break("transposed-read");
  for (const char* flag : {"--on-self-test-failure=exit", "--kernels=mfma"}) {
    ExpectNoStart({flag, "--backend=gfx950-sim"}, 1, "the mfma kernels failed the self-test");
  }
  Break("shuffle");
  ExpectNoStart({"--backend=gfx950-sim"}, 1, "then the plain kernels failed the self-test");
}

TEST_F(Process, ABusyPortStopsTheStart) {
  Start();
  ExpectNoStart({"--listen=" + server_->address()}, 1, "already in use");
  ExpectNoStart({"--metrics-listen=" + server_->metrics_address()}, 1, "already in use");
  ExpectNoStart({"--health-listen=" + server_->address()}, 1, "--health-listen: cannot listen");
}

TEST_F(Process, AUnixSocketIsTakenOverOnlyIfItIsDead) {
  const std::string flag = "--listen=unix:" + path_;
  Start({flag});
  ExpectNoStart({flag}, 1, "already in use");
  EXPECT_THAT(Get("a"), Succeeds());
  Start({flag});  // The first is killed, and leaves its socket behind.
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(), 0);
  EXPECT_FALSE(std::filesystem::exists(path_));

  std::ofstream(path_) << "precious";
  ExpectNoStart({flag}, 1, "not a socket");
  EXPECT_EQ(std::filesystem::file_size(path_), 8);
  ExpectNoStart({flag + "/below"}, 1, "Not a directory");
}

TEST_F(Process, EveryLogLineIsJsonWhateverCallersSend) {
  Start({"--log-level=debug"});
  EXPECT_THAT(Get("x\n\"}{%v\x1b"), Fails(Code::NOT_FOUND, ""));
  EXPECT_THAT(RawCall("/mla.v1.DecodeService/GetSequence", "\x0a\x01\xff"),
              Fails(Code::INVALID_ARGUMENT, ""));
  server_->Signal(SIGINT);
  EXPECT_EQ(server_->Wait(), 0);
  std::vector<std::string> messages;
  for (const std::string& line : Lines(server_->Log())) {
    google::protobuf::Struct entry;
    ASSERT_TRUE(google::protobuf::util::JsonStringToMessage(line, &entry).ok()) << line;
    EXPECT_TRUE(entry.fields().contains("time") && entry.fields().contains("level")) << line;
    messages.push_back(entry.fields().at("message").string_value());
  }
  EXPECT_THAT(messages,
              ::testing::IsSupersetOf({"ready", "refused a call", "stopping", "stopped"}));
}

TEST_F(Process, MetricsCountWhatHappened) {
  Start({"--page-tokens=4", "--cache-bytes=23200"});
  ASSERT_THAT(Write("a", 0, ZeroRows(9)), Succeeds());
  ASSERT_THAT(Fork("a", "c"), Succeeds());
  ASSERT_THAT(Decode(MeanRequest({{"a", 2, {1}, 9}, {"c"}})), Succeeds());
  ASSERT_THAT(Decode(MeanRequest({{"nobody"}})), Fails(Code::NOT_FOUND, ""));
  ASSERT_THAT(Decode({}), Fails(Code::INVALID_ARGUMENT, ""));
  for (const char* status : {"OK", "NOT_FOUND", "INVALID_ARGUMENT"}) {
    EXPECT_EQ(Calls("Decode", status), 1) << status;
  }
  const std::vector<std::pair<std::string, double>> samples = {
      {R"(mla_call_duration_seconds_count{method="Decode"})", 3},
      {R"(mla_queue_wait_seconds_count{method="Decode"})", 2},
      {R"(mla_copy_duration_seconds_count{direction="in"})", 3},
      {R"(mla_copy_duration_seconds_count{direction="out"})", 3},
      {"mla_kernel_duration_seconds_count", 3},
      {"mla_batch_size_sum", 2},
      {"mla_batch_calls_sum", 1},
      {"mla_rows_read_total", 19},
      {"mla_rows_written_total", 10},
      {"mla_pages_free", 6},
      {"mla_pages_used", 4},
      {"mla_pages_shared", 2},
      {"mla_sequences", 3},
      {"mla_queue_bytes", 0},
      {"mla_serving", 1},
      {"mla_build_info{version=\"" MLA_VERSION "\"}", 1}};
  for (const auto& [series, value] : samples) EXPECT_EQ(Metric(series), value) << series;
  EXPECT_GT(Metric("mla_kernel_duration_seconds_sum"), 0);
  EXPECT_GE(Metric(R"(mla_kernel_duration_seconds_bucket{le="5e-06"})"), 0);
  EXPECT_THAT(Lines(*server_->Scrape()),
              ::testing::Each(::testing::AnyOf(StartsWith("mla_"), StartsWith("# "))));
  EXPECT_FALSE(server_->Scrape("/").ok());
}

TEST_F(Process, AnIdleServerSleeps) {
  Start();
  ExpectMeans(Decode(MeanRequest({{"a", 1, {1}}})), {1});
  const double before = server_->CpuSeconds();
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  EXPECT_LT(server_->CpuSeconds() - before, 0.05);
}

TEST_F(Process, StopsCleanlyAmongCallersThatGiveUpAtEveryStage) {
  Start();
  std::atomic<int> answered = 0;
  std::vector<std::jthread> callers;
  callers.reserve(8);
  for (int seed = 0; seed < 8; ++seed) {
    callers.emplace_back([&, seed](const std::stop_token& stop) {
      const v1::DecodeRequest request = MeanRequest({{seed % 2 == 0 ? "a" : "b", 1, {2}}});
      for (std::mt19937 random(seed); !stop.stop_requested();) {
        grpc::ClientContext context;
        context.set_deadline(std::chrono::system_clock::now() +
                             std::chrono::microseconds(1 << random() % 20));
        const Reply<v1::DecodeResponse> reply = Call(&Stub::Decode, request, &context);
        if (reply.status.error_code() == Code::UNAVAILABLE) return;
        if (!reply.status.ok()) continue;
        ExpectMeans(reply, {2});
        ++answered;
      }
    });
  }
  EXPECT_TRUE(Eventually([&] { return answered >= 300; }));
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(), 0);
  EXPECT_THAT(server_->Log(), HasSubstr(R"("message":"stopped"})"));
}

}  // namespace
}  // namespace mla
