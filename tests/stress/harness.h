// What every stress test uses: verdicts, clocks, and a server process that can be measured.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <shared_mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "mla/client.h"
#include "tests/support/server_process.h"

namespace mla::stress {

using Clock = std::chrono::steady_clock;
using Code = absl::StatusCode;
using Seconds = std::chrono::duration<double>;

inline constexpr int64_t kMiB = 1 << 20;

inline double SecondsSince(Clock::time_point start) {
  return Seconds(Clock::now() - start).count();
}

template <typename... Values>
void Print(const absl::FormatSpec<Values...>& format, const Values&... values) {
  std::puts(absl::StrFormat(format, values...).c_str());
  std::fflush(stdout);
}

// Ends the program with 1, after the message and the end of the server's log. Any thread may call.
[[noreturn]] void Fail(const std::string& message);

template <typename... Parts>
void Require(bool holds, const Parts&... parts) {
  if (!holds) Fail(absl::StrCat(parts...));
}

inline void Must(const absl::Status& status) {
  if (!status.ok()) Fail(status.ToString());
}

template <typename Value>
Value Must(absl::StatusOr<Value> result) {
  Must(result.status());
  return *std::move(result);
}

// Like Require, but the run goes on to print its other figures, and fails at its end.
void Promise(bool holds, const std::string& promise);
bool PromisesHeld();

// Whether `holds` becomes true in time.
bool Eventually(const std::function<bool()>& holds, Seconds patience = Seconds(30));

// Runs `work(0)` to `work(count - 1)`, each on a thread of its own.
void InParallel(int count, const std::function<void(int)>& work);

// `values` must not be empty.
double Quantile(std::vector<double> values, double share);

// A refusal that may pass after a pause.
bool IsOverload(const absl::Status& status);
// That, or a connection that gRPC closed while it was idle because --receive-bytes was used up.
bool IsShed(const absl::Status& status);

// Thrown at a caller whose server is being stopped.
struct Interrupted {};

// One at a time, and from the main thread.
class Server {
 public:
  explicit Server(const std::vector<std::string>& flags);
  ~Server();

  const ServerProcess& process() const { return *process_; }
  const std::string& address() const { return process_->address(); }
  // On a connection of its own.
  Client Connect() const;
  double Metric(const std::string& series) const { return Must(process_->Metric(series)); }
  // Fails unless the series comes to `value`.
  void AwaitMetric(const std::string& series, double value) const;

  int64_t ResidentBytes() const { return StatusBytes("VmRSS:"); }
  int64_t PeakResidentBytes() const { return StatusBytes("VmHWM:"); }
  int64_t Descriptors() const;
  double CpuSeconds() const { return process_->CpuSeconds(); }

  // Fails unless SIGTERM ends it with 0.
  void Stop();
  // Kills it if it is running, and starts another, at another address. No call may be running.
  void Restart(const std::vector<std::string>& flags);

  // From Interrupt until GoOn or Restart, a call may go unanswered.
  void Interrupt();
  void GoOn() { interrupted_ = false; }
  // Any thread may call these three. The last keeps Interrupt waiting while its result lives.
  bool interrupted() const { return interrupted_; }
  void ThrowIfInterrupted() const;
  [[nodiscard]] std::shared_lock<std::shared_mutex> Uninterrupted() const;

 private:
  // 0 if the kernel does not keep that figure.
  int64_t StatusBytes(const std::string& key) const;

  std::unique_ptr<ServerProcess> process_;
  mutable std::shared_mutex interruption_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace mla::stress
