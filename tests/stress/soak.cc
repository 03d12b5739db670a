// The model's callers at a steady rate, with their sequences, streams, regions and connections
// coming and going. Nothing that the server holds may grow, and it may not slow down.
#include <atomic>
#include <deque>

#include "tests/stress/commands.h"
#include "tests/stress/random_caller.h"
#include "tests/stress/witness.h"

namespace mla::stress {
namespace {

constexpr int kWindows = 10;
constexpr int kLooksInAWindow = 20;

// Medians, but for the last two.
struct Window {
  double resident_mib;
  double descriptors;
  double latency_ms;
  double slowest_percent_ms;
  double cpu_us;  // The server's, for each operation.
};

Window Observe(const Server& server, Witness& witness, const std::atomic<int64_t>& operations,
               Seconds length) {
  const double cpu_before = server.CpuSeconds();
  const int64_t operations_before = operations;
  std::vector<double> resident;
  std::vector<double> descriptors;
  for (int look = 0; look < kLooksInAWindow; ++look) {
    std::this_thread::sleep_for(length / kLooksInAWindow);
    resident.push_back(static_cast<double>(server.ResidentBytes()) / kMiB);
    descriptors.push_back(static_cast<double>(server.Descriptors()));
  }
  const std::vector<double> seconds = witness.Take().seconds;
  const auto done = static_cast<double>(operations - operations_before);
  return {Quantile(resident, 0.5), Quantile(descriptors, 0.5), Quantile(seconds, 0.5) * 1e3,
          Quantile(seconds, 0.99) * 1e3, (server.CpuSeconds() - cpu_before) / done * 1e6};
}

// The first window is for warming up. The least of three is robust to a busy machine, and still
// shows whatever only grows.
void CheckFlat(const std::vector<Window>& windows, const char* name, double Window::* figure,
               double factor, double slack) {
  const auto least = [&](int first) {
    return std::min(
        {windows[first].*figure, windows[first + 1].*figure, windows[first + 2].*figure});
  };
  const double early = least(1);
  const double late = least(kWindows - 3);
  Print("%s: %.2f early, %.2f late", name, early, late);
  Promise(late <= early * factor + slack, absl::StrCat(name, " grew"));
}

}  // namespace

void RunSoak(const SoakOptions& options) {
  constexpr CacheShape kShape = {KvFormat::kFp8,
                                 16,
                                 72,
                                 /*prefix_cache=*/true,
                                 /*index_layer_bits=*/0b10,
                                 /*park_after_ms=*/20};
  Server server(kShape.Flags(options.callers));
  std::vector<Window> windows;
  Tally total;
  std::atomic<int64_t> operations = 0;
  {
    Witness witness(server, Seconds(0.02));
    std::deque<RandomCaller> callers;
    for (int i = 0; i < options.callers; ++i) callers.emplace_back(server, kShape, i + 1);
    std::jthread load([&](const std::stop_token& stop) {
      const Seconds interval(options.callers / options.rate);
      InParallel(options.callers, [&](int i) {
        const auto first = Clock::now() + interval * i / options.callers;
        for (int64_t step = 0; !stop.stop_requested(); ++step, ++operations) {
          std::this_thread::sleep_until(first + interval * step);
          callers[i].Step(/*may_abandon=*/true);
        }
      });
    });
    Print("minute  resident MiB  descriptors  median ms  p99 ms  CPU us/operation");
    for (int i = 1; i <= kWindows; ++i) {
      const Window& window = windows.emplace_back(
          Observe(server, witness, operations, Seconds(options.minutes * 60 / kWindows)));
      Print("%6.1f  %12.1f  %11.0f  %9.3f  %6.2f  %16.0f", options.minutes * i / kWindows,
            window.resident_mib, window.descriptors, window.latency_ms, window.slowest_percent_ms,
            window.cpu_us);
    }
    load = {};
    for (RandomCaller& caller : callers) {
      caller.CheckAll();
      caller.ReleaseAll();
      for (const auto& [name, count] : caller.tally()) total[name] += count;
    }
  }
  Print("%d operations, with %d sequences, %d streams, %d regions and %d connections",
        operations.load(), total["CreateSequence OK"] + total["ForkSequence OK"], total["stream"],
        total["region"], total["connection"]);
  Print("%d times, for a caller that gave up, %s", total[kReplyLost], kReplyLost);
  CheckFlat(windows, "resident MiB", &Window::resident_mib, 1, 8);
  CheckFlat(windows, "descriptors", &Window::descriptors, 1, options.callers);
  if (options.judge_latency) CheckFlat(windows, "median ms", &Window::latency_ms, 1.5, 0);
  for (const char* gauge :
       {"mla_queue_bytes", "mla_streams", "mla_shared_regions", "mla_connections"}) {
    server.AwaitMetric(gauge, 0);
  }
  server.Stop();
}

}  // namespace mla::stress
