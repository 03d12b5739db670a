// Takes each of the server's counted limits to its default value and past it. The refusal must be
// prompt and name the limit, other callers must not notice, and the room must come back.
#include <sys/resource.h>

#include <atomic>
#include <deque>

#include "absl/strings/match.h"
#include "tests/stress/commands.h"
#include "tests/stress/link.h"
#include "tests/stress/witness.h"

namespace mla::stress {
namespace {

constexpr int kMaxWatches = 1024;
constexpr int kPastTheLimit = 200;
constexpr rlim_t kFewDescriptors = 512;

class LimitsTrial {
 public:
  explicit LimitsTrial(const LimitsOptions& options)
      : options_(options),
        server_({"--health-listen=127.0.0.1:0"}),
        client_(server_.Connect()),
        witness_(std::in_place, server_, Seconds(0.02)) {}

  ~LimitsTrial() {
    witness_->Take();
    witness_->Take();  // Once more, now that it is all over.
    witness_.reset();
    server_.Stop();
  }

  void Streams() {
    v1::DecodeStreamRequest request;
    *request.mutable_request() = DecodeOf(RowPool(KvFormat::kFp8, 0), "witness", /*heads=*/1);
    const Link link(server_.address());
    std::deque<RawStream> streams;
    const auto open = [&] {
      RawStream& stream = streams.emplace_back(link);
      v1::DecodeStreamResponse reply;
      if (stream.call->Write(request) && stream.call->Read(&reply)) return StatusOf(reply);
      absl::Status status = FromGrpc(stream.call->Finish());
      streams.pop_back();
      return status;
    };
    const auto close_one = [&] {
      streams.back().call->WritesDone();
      Must(FromGrpc(streams.back().call->Finish()));
      streams.pop_back();
    };
    Exhaust("streams", client_.limits().max_streams(), "max_streams", open, close_one);
    while (!streams.empty()) close_one();
    server_.AwaitMetric("mla_streams", 0);
  }

  void Watches() {
    const Link link(server_.address());
    std::deque<LazyCall> watches;
    const auto open = [&] {
      LazyCall& watch = watches.emplace_back(link, "/grpc.health.v1.Health/Watch", ToBuffer(""));
      if (watch.Read()) return absl::OkStatus();
      absl::Status status = watch.Finish();
      watches.pop_back();
      return status;
    };
    Exhaust("health watches", kMaxWatches, "health watches", open, [&] { watches.pop_back(); });
    Require(Must(client_.CheckHealth()), "a health check fails beside the watches");
  }

  void Sequences() {
    std::atomic<int> made = 0;
    const auto open = [&] { return client_.CreateSequence(absl::StrCat(made++)); };
    const auto close_one = [&] { Must(client_.ReleaseSequence("0")); };
    Exhaust("sequences", client_.limits().max_sequences() - 1, "max_sequences", open, close_one,
            /*threads=*/16);
    const absl::Status fork = client_.ForkSequence("witness", "fork");
    Promise(absl::StrContains(fork.message(), "max_sequences"), "a fork got " + fork.ToString());
  }

  void Connections() {
    const uint32_t most = client_.limits().max_connections();
    server_.AwaitMetric("mla_connections", 2);
    const int64_t descriptors = server_.Descriptors();
    const int64_t resident_bytes = server_.ResidentBytes();
    std::deque<Socket> sockets;
    while (sockets.size() < most - 2 + kPastTheLimit) sockets.emplace_back(server_.address());
    server_.AwaitMetric("mla_connections_refused_total", kPastTheLimit);
    server_.AwaitMetric("mla_connections", most);
    Print("%d connections take %d KiB each", most,
          (server_.ResidentBytes() - resident_bytes) / 1024 / most);
    ExpectRefusal(Code::kUnavailable, "max_connections",
                  [&] { return Client::Connect(server_.address()).status(); });
    Require(Must(Client::CheckHealthAt(HealthAddress(), "")), "--health-listen does not answer");
    sockets.clear();
    ExpectRecovery(descriptors);
  }

  // As when something else has taken the descriptors that the server counted on.
  void NoDescriptorsLeft() {
    const int64_t descriptors = server_.Descriptors();
    const rlimit few = {static_cast<rlim_t>(descriptors) + 21,
                        static_cast<rlim_t>(descriptors) + 21};
    Require(prlimit(server_.process().pid(), RLIMIT_NOFILE, &few, nullptr) == 0, "prlimit failed");
    std::deque<Socket> sockets;
    while (sockets.size() < kPastTheLimit) sockets.emplace_back(server_.address());
    const double cpu_before = server_.CpuSeconds();
    std::this_thread::sleep_for(std::chrono::seconds(1));
    const double cpu = server_.CpuSeconds() - cpu_before;
    Print("out of descriptors for a second, the server used %.2f s of CPU", cpu);
    Promise(cpu < 0.5 || TestBackend() != "cpu", "the server spins while it cannot accept");
    sockets.clear();
    ExpectRecovery(descriptors);
  }

 private:
  using Attempt = std::function<absl::Status()>;

  void Exhaust(const char* what, int64_t room, const char* limit, const Attempt& open,
               const std::function<void()>& close_one, int threads = 1) const {
    const int64_t resident_bytes = server_.ResidentBytes();
    InParallel(threads, [&](int first) {
      for (int64_t i = first; i < room; i += threads) Must(open());
    });
    Print("%d %s take %.1f KiB each", room, what,
          static_cast<double>(server_.ResidentBytes() - resident_bytes) / 1024 /
              static_cast<double>(room));
    for (int i = 0; i < kPastTheLimit; ++i) Require(!open().ok(), "too many ", what, " are taken");
    ExpectRefusal(Code::kResourceExhausted, limit, open);
    close_one();
    Require(Eventually([&] { return open().ok(); }), "the room for ", what, " does not come back");
  }

  void ExpectRefusal(Code code, const char* limit, const Attempt& attempt) const {
    const Clock::time_point start = Clock::now();
    const absl::Status status = attempt();
    const double seconds = SecondsSince(start);
    Print("  one more, in %.1f ms: %s", seconds * 1e3, status.ToString());
    Promise(status.code() == code && absl::StrContains(status.message(), limit),
            absl::StrCat("the refusal does not name ", limit));
    Promise(seconds <= options_.prompt_seconds, "the refusal was slow");
  }

  void ExpectRecovery(int64_t descriptors) const {
    Require(Eventually([&] { return Client::Connect(server_.address()).ok(); }),
            "the server no longer accepts connections");
    Promise(Eventually([&] { return server_.Descriptors() <= descriptors; }),
            "descriptors have leaked");
  }

  std::string HealthAddress() const {
    const std::string log = server_.process().Log();
    const std::string key = R"("health_listen":")";
    const size_t begin = log.find(key) + key.size();
    return log.substr(begin, log.find('"', begin) - begin);
  }

  const LimitsOptions& options_;
  Server server_;
  const Client client_;
  std::optional<Witness> witness_;
};

}  // namespace

void RunLimits(const LimitsOptions& options) {
  for (const auto run : {&LimitsTrial::Streams, &LimitsTrial::Watches, &LimitsTrial::Connections,
                         &LimitsTrial::NoDescriptorsLeft, &LimitsTrial::Sequences}) {
    (LimitsTrial(options).*run)();
  }
  // Last, since the server inherits this limit and it cannot be raised again.
  const rlimit few = {kFewDescriptors, kFewDescriptors};
  Require(setrlimit(RLIMIT_NOFILE, &few) == 0, "setrlimit failed");
  Print("with a limit of %d descriptors:", kFewDescriptors);
  LimitsTrial(options).Connections();
}

}  // namespace mla::stress
