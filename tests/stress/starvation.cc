// A small caller's latency while two others send huge calls without a pause.
#include <mutex>

#include "tests/stress/commands.h"
#include "tests/stress/costly_requests.h"
#include "tests/stress/long_context.h"

namespace mla::stress {
namespace {

constexpr int kGreedyCallers = 2;
constexpr int kHugeDecodeTimes = 256;

// Returns how long each call took.
std::vector<double> Hog(const Server& server, const std::string& method,
                        const grpc::ByteBuffer& request, Seconds length) {
  std::mutex mutex;
  std::vector<double> seconds;
  const Clock::time_point start = Clock::now();
  InParallel(kGreedyCallers, [&](int) {
    const Link link(server.address());
    do {
      const Clock::time_point sent = Clock::now();
      RawCall call;
      call.Start(link, method, request);
      const absl::Status status = call.Finish();
      if (IsOverload(status)) continue;
      Must(status);
      const std::lock_guard lock(mutex);
      seconds.push_back(SecondsSince(sent));
    } while (Clock::now() - start < length);
  });
  return seconds;
}

}  // namespace

void RunStarvation(const StarvationOptions& options) {
  Server server(LongContext::Flags());
  const Client client = server.Connect();
  const LongContext context(client);
  Must(client.CreateSequence("large"));
  const auto largest = static_cast<int64_t>(client.limits().max_message_bytes());
  v1::ReadKvRequest read;
  read.set_sequence_id("large");
  read.set_count(largest / RowBytes(KvFormat::kFp8) - 1);
  const std::vector<std::tuple<std::string, std::string, grpc::ByteBuffer>> huge_calls = {
      {"decodes", "Decode", ToBuffer(context.Decode(kHugeDecodeTimes).SerializeAsString())},
      {"writes", "WriteKv", WriteOfSize("large", largest).Plain()},
      {"gzip", "WriteKv", WriteOfSize("large", largest).Gzipped()},
      {"reads", "ReadKv", ToBuffer(read.SerializeAsString())}};
  {
    Witness witness(server, Seconds(0.002));
    const auto report = [&](const std::string& beside, double huge_seconds) {
      const std::vector<double> seconds = witness.Take().seconds;
      const auto ms = [&](double share) { return Quantile(seconds, share) * 1e3; };
      Print("%-8s  %12.0f  %11d  %6.2f  %6.2f  %6.2f  %7.2f", beside, huge_seconds * 1e3,
            seconds.size(), ms(0.5), ms(0.9), ms(0.99), ms(1));
      Promise(ms(0.9) <= options.most_ms, "the small caller starves beside " + beside);
    };
    Print("beside    huge call ms  small calls  p50 ms  p90 ms  p99 ms  most ms");
    std::this_thread::sleep_for(Seconds(options.seconds / 4));
    report("nothing", 0);
    for (const auto& [name, method, request] : huge_calls) {
      report(name, Quantile(Hog(server, method, request, Seconds(options.seconds)), 0.5));
    }
  }
  server.Stop();
}

}  // namespace mla::stress
