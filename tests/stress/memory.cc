// The server's peak memory while many callers send the dearest requests at once, or never read.
#include <deque>
#include <map>
#include <mutex>

#include "absl/strings/match.h"
#include "tests/stress/commands.h"
#include "tests/stress/costly_requests.h"
#include "tests/stress/witness.h"

namespace mla::stress {
namespace {

constexpr int64_t kLargestMiB = 256;
constexpr int64_t kCacheMiB = 264;        // The largest write, and the small caller's sequence.
constexpr uint32_t kReplyRows = 180'000;  // 100 MiB: no socket or HTTP/2 window swallows that.
constexpr int64_t kKeptMiB = kCacheMiB + 512;
constexpr Seconds kReadTime(10);

// What docs/server.md promises, beyond what the idle server holds.
int64_t BoundMiB(const MemoryOptions& options) {
  return options.queue_mib * 9 / 8 + options.receive_mib +
         std::max(1, options.rpc_threads / 2) * 2 * kLargestMiB + kLargestMiB +
         (TestBackend() == "cpu" ? kCacheMiB : 0);
}

// A fresh server, with a small caller beside whatever the case does.
class Trial {
 public:
  explicit Trial(const MemoryOptions& options)
      : options_(options),
        server_({absl::StrCat("--cache-bytes=", kCacheMiB * kMiB),
                 absl::StrCat("--queue-bytes=", options.queue_mib * kMiB),
                 absl::StrCat("--receive-bytes=", options.receive_mib * kMiB),
                 absl::StrCat("--rpc-threads=", options.rpc_threads)}),
        idle_bytes_(server_.ResidentBytes()),
        witness_(std::in_place, server_, Seconds(0.01)),
        sampler_([this](const std::stop_token& stop) {
          for (; !stop.stop_requested(); std::this_thread::sleep_for(Seconds(0.02))) {
            peak_bytes_ = std::max(peak_bytes_, server_.ResidentBytes());
          }
        }) {
    Must(server_.Connect().CreateSequence("large"));
    read_.set_sequence_id("large");
    read_.set_count(kReplyRows);
  }

  void Largest() {
    const grpc::ByteBuffer request = WriteOfSize("large", kLargestMiB * kMiB).Plain();
    for (int i = 0; i < options_.volleys; ++i) Volley("WriteKv", request, "OK");
    Must(Retried("WriteKv", request));
    Promise(Eventually([&] { return server_.ResidentBytes() - idle_bytes_ < kKeptMiB * kMiB; }),
            "the memory of the requests did not come back");
  }

  void Oversized() {
    const absl::Status status =
        Alone("WriteKv", WriteOfSize("large", (kLargestMiB + 1) * kMiB).Plain());
    Require(absl::StrContains(status.message(), "larger than max"), "got ", status.ToString());
    Volley("WriteKv", WriteOfSize("large", 7 * kLargestMiB * kMiB).Plain(), "larger than max",
           options_.connections);
  }

  void Compressed() { Volley("WriteKv", WriteOfSize("large", kLargestMiB * kMiB).Gzipped(), "OK"); }

  void Inflating() {
    Volley("WriteKv", WriteOfSize("large", 15 * kLargestMiB * kMiB).Gzipped(), "max_message_bytes");
    // Those were not marked as compressed, which the server does not look at. This one is.
    RawCall call;
    call.context().set_compression_algorithm(GRPC_COMPRESS_GZIP);
    const Link link(server_.address());
    call.Start(link, "WriteKv", WriteOfSize("large", (kLargestMiB + 1) * kMiB).Plain());
    const absl::Status status = call.Finish();
    Require(absl::StrContains(status.message(), "inflates"), "got ", status.ToString());
  }

  void TinyFields() {
    const std::string empty_item = {v1::DecodeRequest::kItemsFieldNumber << 3 | 2, 0};
    const std::string unknown_string = {14 << 3 | 2, 0};
    Volley("Decode", Repeated(empty_item, 16 * kMiB), "max_items");
    Volley("Decode", Repeated(unknown_string, 16 * kMiB), "bytes of fields");
  }

  // The queue is full of replies while the largest requests come in.
  void UnreadAndLargest() {
    const Link link(server_.address());
    const std::deque<LazyCall> calls = LeaveUnread(link);
    Volley("WriteKv", WriteOfSize("large", kLargestMiB * kMiB).Plain(), "OK");
  }

  void Unread() {
    const Link link(server_.address());
    const std::deque<LazyCall> calls = LeaveUnread(link);
    ExpectEviction();
  }

  void Frozen() {
    FillSequence();
    const Socket socket(server_.address());
    CallAndFreeze(socket, "ReadKv", read_, Readers());
    AwaitReaders();
    ExpectEviction();
  }

  void Judge(const std::string& name) {
    const Witness::Record small = witness_->Take();
    witness_->Take();  // Once more, now that it is all over.
    witness_.reset();
    sampler_ = {};
    server_.AwaitMetric("mla_queue_bytes", 0);
    const int64_t peak = (std::max(peak_bytes_, server_.PeakResidentBytes()) - idle_bytes_) / kMiB;
    Print("  idle %d MiB; peak %d MiB more, of a bound of %d; %d MiB more at the end",
          idle_bytes_ / kMiB, peak, BoundMiB(options_),
          (server_.ResidentBytes() - idle_bytes_) / kMiB);
    Print("  the small caller: %d calls, %d retries, the slowest %.0f ms", small.seconds.size(),
          small.retries, Quantile(small.seconds, 1) * 1e3);
    Promise(peak <= BoundMiB(options_), name + " took the server past its bound");
    server_.Stop();
  }

 private:
  absl::Status Alone(const std::string& method, const grpc::ByteBuffer& request) const {
    const Link link(server_.address());
    RawCall call;
    call.Start(link, method, request);
    return call.Finish();
  }

  absl::Status Retried(const std::string& method, const grpc::ByteBuffer& request) const {
    absl::Status status;
    Eventually([&] { return !IsShed(status = Alone(method, request)); });
    return status;
  }

  // Each call's status must have `expected` in it, or be overload.
  void Volley(const std::string& method, const grpc::ByteBuffer& request, const char* expected,
              int callers = 0) const {
    std::deque<Link> links;
    for (int i = 0; i < options_.connections; ++i) links.emplace_back(server_.address());
    const Clock::time_point start = Clock::now();
    std::deque<RawCall> calls(callers > 0 ? callers : options_.callers);
    for (size_t i = 0; i < calls.size(); ++i)
      calls[i].Start(links[i % links.size()], method, request);
    std::map<std::string, int> outcomes;
    for (RawCall& call : calls) {
      const absl::Status status = call.Finish();
      const std::string text = status.ToString();
      Promise(IsShed(status) || absl::StrContains(text, expected), "a call got " + text);
      ++outcomes[text.substr(0, text.find_first_of("0123456789"))];
    }
    Print("  %d calls of %.1f MiB, answered in %.1f s", calls.size(),
          static_cast<double>(request.Length()) / kMiB, SecondsSince(start));
    for (const auto& [outcome, count] : outcomes) Print("  %4d %s", count, outcome);
  }

  void FillSequence() const {
    Must(Alone("WriteKv", WriteOfSize("large", (kReplyRows + 1) * kRowValues).Plain()));
  }

  int Readers() const { return static_cast<int>(options_.queue_mib / 100) + options_.callers; }

  void AwaitReaders() const {
    const auto answered = [&](const char* status) {
      return server_.Metric(
          absl::StrCat(R"(mla_calls_total{method="ReadKv",status=")", status, "\"}"));
    };
    Require(
        Eventually([&] { return answered("OK") + answered("RESOURCE_EXHAUSTED") == Readers(); }),
        "not every read was answered");
    Require(answered("RESOURCE_EXHAUSTED") > 0, "unread replies do not count against the queue");
    Print("  %.0f replies of 100 MiB are unread, and %.0f reads were refused", answered("OK"),
          answered("RESOURCE_EXHAUSTED"));
  }

  std::deque<LazyCall> LeaveUnread(const Link& link) const {
    FillSequence();
    std::deque<LazyCall> calls;
    for (int i = 0; i < Readers(); ++i) {
      calls.emplace_back(link, PathOf("ReadKv"), ToBuffer(read_.SerializeAsString()));
    }
    AwaitReaders();
    return calls;
  }

  void ExpectEviction() const {
    const grpc::ByteBuffer request = ToBuffer(read_.SerializeAsString());
    const int64_t held_bytes = server_.ResidentBytes();
    std::this_thread::sleep_for(kReadTime);
    const auto unread_bytes = static_cast<int64_t>(server_.Metric("mla_queue_bytes"));
    Promise(unread_bytes > 99 * kMiB, "replies were cancelled though nobody needed their room");
    const Clock::time_point start = Clock::now();
    Must(Retried("ReadKv", request));
    Print("  after %.0f s another caller needed their room, and had it in %.1f s",
          kReadTime.count(), SecondsSince(start));
    Promise(Eventually([&] { return server_.Metric("mla_queue_bytes") < kMiB; }) &&
                Eventually([&] { return held_bytes - server_.ResidentBytes() > unread_bytes / 2; }),
            "the memory of the unread replies did not come back");
  }

  const MemoryOptions& options_;
  Server server_;
  const int64_t idle_bytes_;
  int64_t peak_bytes_ = 0;  // Sampled, for a kernel that has no VmHWM.
  v1::ReadKvRequest read_;
  std::optional<Witness> witness_;
  std::jthread sampler_;
};

}  // namespace

void RunMemory(const MemoryOptions& options) {
  const std::vector<std::pair<std::string, void (Trial::*)()>> cases = {
      {"the largest message", &Trial::Largest},
      {"oversized messages", &Trial::Oversized},
      {"gzip of the largest size", &Trial::Compressed},
      {"gzip that inflates past the limit", &Trial::Inflating},
      {"millions of tiny fields", &Trial::TinyFields},
      {"a full queue, and the largest message", &Trial::UnreadAndLargest},
      {"callers that never read", &Trial::Unread},
      {"a frozen caller", &Trial::Frozen}};
  int ran = 0;
  for (const auto& [name, run] : cases) {
    if (!absl::StrContains(name, options.only)) continue;
    Print("%s", name);
    Trial trial(options);
    (trial.*run)();
    trial.Judge(name);
    ++ran;
  }
  Require(ran > 0, "--only is in no case's name");
}

}  // namespace mla::stress
