#include "server/supervisor.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/engine/engine_thread.h"
#include "server/log.h"
#include "server/memory/heap_trimmer.h"
#include "server/watchdog.h"

namespace mla {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// Times from the signal. Ten seconds are promised.
constexpr auto kLastLaunch = 5s;
constexpr auto kLastReply = 8s;
constexpr auto kLastMoment = 9s;
// A server whose device has failed stays up a little, for probes and watchers to see why it goes.
constexpr auto kFaultNoticeTime = 1s;
constexpr auto kLastMomentAfterFault = 3s;

constexpr auto kTick = 100ms;

// Set before SIGTERM is raised for it.
std::atomic<bool> device_failed = false;

int ExitCode() { return device_failed ? kExitFailure : EXIT_SUCCESS; }

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

// A step cannot be interrupted, so one that is very long or stuck is left behind.
void ExitAtTheLatest(TimePoint deadline) {
  std::thread([deadline] {
    std::this_thread::sleep_until(deadline);
    Log(LogLevel::kWarning, "stopped before all work had finished");
    FlushLog();
    std::_Exit(ExitCode());
  }).detach();
}

// Work that is due again and again.
class Period {
 public:
  explicit Period(Clock::duration length) : length_(length) {}

  bool Due(TimePoint now) {
    if (now < next_) return false;
    next_ = now + length_;
    return true;
  }

 private:
  const Clock::duration length_;
  TimePoint next_;
};

int WaitForSignal(const Supervised& server) {
  const sigset_t signals = StopSignals();
  const timespec tick = {.tv_nsec = std::chrono::nanoseconds(kTick).count()};
  Watchdog watchdog(server.step_timeout, kTick);
  Period memory_check(250ms);
  Period chores(1s);
  HeapTrimmer trimmer;
  absl::Status tokens;
  for (;;) {
    // This also returns early, when the process is continued after a stop.
    if (const int signal = sigtimedwait(&signals, nullptr, &tick); signal > 0) return signal;
    const TimePoint now = Clock::now();
    if (watchdog.Expired(server.engine.busy_since(), now)) {
      server.engine.Abandon(absl::DeadlineExceededError(absl::StrCat(
          "a step has not finished in --step-timeout, ", Seconds(server.step_timeout), " s")));
    }
    if (memory_check.Due(now)) server.memory.Refit();
    if (!chores.Due(now)) continue;
    server.rpc.EvictStalledReaders();
    trimmer.Tick();
    if (server.tokens == nullptr) continue;
    if (const absl::Status last = std::exchange(tokens, server.tokens->Reload());
        !tokens.ok() && tokens != last) {
      Log(LogLevel::kWarning, "kept the last good tokens",
          {{"error", std::string(tokens.message())}});
    }
  }
}

// It begins at once, so that a slow call cannot use up its time. It may then pass a queued fork,
// which a second save takes up.
void SaveAtStop(const Supervised& server, TimePoint deadline) {
  const bool has_calls = !server.rpc.WaitForReplies(Clock::now());
  SaveProgress saved = server.saver->SaveUntil(deadline);
  int64_t pages = saved.pages_written;
  if (has_calls && saved.error.ok() && server.rpc.WaitForReplies(deadline)) {
    saved = server.saver->SaveUntil(deadline);
    pages += saved.pages_written;
  }
  Log(LogLevel::kInfo, "saved", {{"sequences", saved.sequences_done}, {"pages", pages}});
}

}  // namespace

void BlockStopSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void Exit(int code) {
  // exit() flushes stderr too, and would wait for ever behind the log's thread.
  if (!FlushLog()) std::_Exit(code);
  std::exit(code);
}

void OnDeviceFault(const absl::Status& error) {
  Log(LogLevel::kError, "device fault", {{"error", std::string(error.message())}});
  device_failed = true;
  kill(getpid(), SIGTERM);
}

void OnStoreFault(const absl::Status& error) {
  Log(LogLevel::kError, "store fault", {{"error", std::string(error.message())}});
  FlushLog();
  std::_Exit(kExitFailure);
}

int RunUntilStopped(const Supervised& server) {
  {
    const EngineThread engine_thread(server.engine, server.spin_time);
    const int signal = WaitForSignal(server);

    // The calls that were accepted come before the last save, and the usual times run from its end.
    const bool saves = server.saver != nullptr && !device_failed && server.stop_save_time > 0s;
    const TimePoint stop = Clock::now() + (saves ? server.stop_save_time : 0s);
    ExitAtTheLatest(stop + (device_failed ? kLastMomentAfterFault : kLastMoment));
    server.engine.Close(stop + kLastLaunch);
    server.rpc.RefreshHealth();
    const char* signal_name = signal == SIGINT ? "SIGINT" : "SIGTERM";
    Log(LogLevel::kInfo, "stopping", {{"reason", device_failed ? "device fault" : signal_name}});
    if (saves) SaveAtStop(server, stop);
    if (device_failed) std::this_thread::sleep_for(kFaultNoticeTime);
    server.rpc.WaitForReplies(stop + kLastReply);
  }
  return ExitCode();
}

}  // namespace mla
