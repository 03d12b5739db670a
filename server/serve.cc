#include "server/serve.h"

#include <malloc.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/names.h"
#include "kernels/open_device.h"
#include "kernels/self_test.h"
#include "kernels/status_macros.h"
#include "server/engine/cache_layout.h"
#include "server/engine/engine_thread.h"
#include "server/log.h"
#include "server/metrics/endpoint.h"
#include "server/metrics/metrics.h"
#include "server/service/convert.h"
#include "server/service/region_socket.h"
#include "server/service/rpc_server.h"

namespace mla {
namespace {

constexpr int kExitFailure = 1;
constexpr int kExitBadFlags = 2;

// Times from the signal. Ten seconds are promised.
constexpr std::chrono::seconds kLastLaunch(5);
constexpr std::chrono::seconds kLastReply(8);
constexpr std::chrono::seconds kLastMoment(9);
// How long a server whose device has failed stays up, for probes and watchers to see why it goes.
constexpr std::chrono::seconds kFaultNoticeTime(1);

// Set by the engine's thread, which then raises SIGTERM.
std::atomic<bool> device_failed = false;

int ExitCode() { return device_failed ? kExitFailure : EXIT_SUCCESS; }

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

void ConfigureProcess() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // Threads inherit this; only sigwait takes them.
  std::signal(SIGPIPE, SIG_IGN);
  // By default glibc maps and unmaps each large message, and every call pays for its page faults.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
  ConfigureRpcLibraries();
}

int Cores() {
  cpu_set_t cores;
  // It fails if there are more than the set can hold.
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

int RpcThreads(const Flags& flags) {
  return flags.rpc_threads > 0 ? flags.rpc_threads : std::clamp(Cores() / 2, 2, 8);
}

// By default, long enough to bridge the rest of a model's layer, unless others need the cores.
Clock::duration SpinTime(const Flags& flags, const DeviceInfo& device) {
  const bool gpu = device.backend == "hip" || device.backend == "cuda";
  return std::chrono::microseconds(flags.spin_us.value_or(gpu && Cores() >= 4 ? 5000 : 0));
}

absl::Status AboutFlag(const char* flag, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(flag, ": ", status.message()));
}

int CannotStart(const absl::Status& error) {
  Log(LogLevel::kError, "cannot start", {{"error", std::string(error.message())}});
  return absl::IsInvalidArgument(error) ? kExitBadFlags : kExitFailure;
}

void OnFault(const absl::Status& error) {
  Log(LogLevel::kError, "device fault", {{"error", std::string(error.message())}});
  device_failed = true;
  kill(getpid(), SIGTERM);
}

// A step cannot be interrupted, so one that is very long or stuck is left behind.
void ExitAtTheLatest(TimePoint deadline) {
  std::thread([deadline] {
    std::this_thread::sleep_until(deadline);
    Log(LogLevel::kWarning, "stopped before all work had finished");
    std::_Exit(ExitCode());
  }).detach();
}

void LogReady(const RpcServer& rpc, const MetricsEndpoint& endpoint, const DeviceInfo& device,
              const BackendOptions& layout, const std::string& instance_id) {
  Log(LogLevel::kInfo, "ready",
      {{"listen", rpc.address().ToString()},
       {"metrics_listen", endpoint.address().ToString()},
       {"version", MLA_VERSION},
       {"instance_id", instance_id},
       {"backend", device.backend},
       {"device", device.device_name},
       {"kernels", device.kernels},
       {"kv_format", NameOf(layout.format)},
       {"layers", layout.layers},
       {"page_tokens", layout.page_tokens},
       {"pages", layout.pages},
       {"tokens", int64_t{layout.pages} * layout.page_tokens}});
}

absl::Status TestDevice(Device& device, const Flags& flags) {
  if (device.info().backend == "cpu") return absl::OkStatus();
  // Like a backend, a kernel set that was asked for by name is never replaced.
  const bool fallback = flags.self_test_fallback && flags.device.kernels.empty();
  MLA_RETURN_IF_ERROR(
      (fallback ? SelfTestOrFallBack : SelfTest)(device, flags.kv_format, flags.page_tokens));
  if (const DeviceInfo& info = device.info(); !info.fallback_reason.empty()) {
    Log(LogLevel::kWarning, "fell back to slow kernels",
        {{"kernels", info.kernels}, {"reason", info.fallback_reason}});
  }
  return absl::OkStatus();
}

// Nothing, unless the flags allow shared memory. Adds its limits to `info`.
absl::StatusOr<std::unique_ptr<RegionSocket>> StartRegionSocket(const Flags& flags,
                                                                Backend& backend, Metrics& metrics,
                                                                v1::GetInfoResponse& info) {
  if (!flags.allow_shared_memory) return nullptr;
  info.mutable_limits()->set_max_shared_bytes(flags.shared_memory_bytes);
  info.mutable_limits()->set_max_regions(Regions::kMaxRegions);
  const auto on_usage = [&metrics](Regions::Usage usage) {
    metrics.SetSharedMemory(usage.regions, usage.bytes);
  };
  absl::StatusOr<std::unique_ptr<RegionSocket>> socket = RegionSocket::Start(
      backend, {flags.listen, info.instance_id(), flags.shared_memory_bytes, on_usage});
  MLA_RETURN_IF_ERROR(AboutFlag("--allow-shared-memory", socket.status()));
  return socket;
}

// Waits for a signal, then answers what is owed.
void RunUntilStopped(RpcServer& rpc, Engine& engine, Clock::duration spin_time) {
  const EngineThread engine_thread(engine, spin_time);
  const sigset_t signals = StopSignals();
  int signal = 0;
  sigwait(&signals, &signal);

  const TimePoint stop = Clock::now();
  ExitAtTheLatest(stop + kLastMoment);
  rpc.StopServing();
  engine.Close(stop + kLastLaunch);
  const char* signal_name = signal == SIGINT ? "SIGINT" : "SIGTERM";
  Log(LogLevel::kInfo, "stopping", {{"reason", device_failed ? "device fault" : signal_name}});
  if (device_failed) std::this_thread::sleep_for(kFaultNoticeTime);
  rpc.WaitForReplies(stop + kLastReply);
}

// Returns only if the server could not start.
absl::Status Serve(const Flags& flags, const BackendFactory& start_backend) {
  MLA_ASSIGN_OR_RETURN(
      const BackendOptions layout,
      LayOutCache(flags.kv_format, flags.layers, flags.page_tokens, flags.cache_bytes));
  // Before the device is opened, which is slow and takes memory that another server may be using.
  MLA_RETURN_IF_ERROR(AboutFlag("--listen", CheckCanListen(flags.listen)));
  MLA_RETURN_IF_ERROR(AboutFlag("--metrics-listen", CheckCanListen(flags.metrics_listen)));
  MLA_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend, start_backend(flags, layout));
  const DeviceInfo device = backend->info();

  Metrics metrics(device, layout);
  QueueBudget queue(flags.queue_bytes);
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<Mapping> pool_memory,
                       Mapping::Create(*backend, /*file=*/-1, BufferPool::kBytes));
  BufferPool buffers(std::move(pool_memory));
  Engine engine(
      *backend, layout,
      {.on_step = [&](const StepReport& step) { metrics.RecordStep(step); }, .on_fault = OnFault});
  const absl::StatusOr<std::unique_ptr<MetricsEndpoint>> endpoint =
      MetricsEndpoint::Start(flags.metrics_listen, [&] { return metrics.Render(engine, queue); });
  MLA_RETURN_IF_ERROR(AboutFlag("--metrics-listen", endpoint.status()));
  MLA_RETURN_IF_ERROR(AboutFlag("--listen", CheckCanListen(flags.listen)));  // Time has passed.
  v1::GetInfoResponse info = DescribeServer(device, layout);
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<RegionSocket> region_socket,
                       StartRegionSocket(flags, *backend, metrics, info));
  const Clock::duration spin_time = SpinTime(flags, device);
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<RpcServer> rpc,
                       RpcServer::Start({flags.listen, RpcThreads(flags), spin_time},
                                        {info, layout, engine, queue, metrics, buffers,
                                         region_socket ? &region_socket->regions() : nullptr}));
  LogReady(*rpc, **endpoint, device, layout, info.instance_id());

  RunUntilStopped(*rpc, engine, spin_time);
  rpc.reset();
  region_socket.reset();
  Log(LogLevel::kInfo, "stopped");
  // The rest is left to the system: civetweb takes two seconds to stop, and a failed device may
  // never give its memory back.
  std::exit(ExitCode());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> StartBackend(const Flags& flags,
                                                      const BackendOptions& layout) {
  DeviceOptions options = flags.device;
  options.on_skip = [](const std::string& backend, const absl::Status& reason) {
    Log(LogLevel::kInfo, "skipped a backend",
        {{"backend", backend}, {"reason", std::string(reason.message())}});
  };
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenDevice(options));
  MLA_RETURN_IF_ERROR(TestDevice(*device, flags));
  absl::StatusOr<std::unique_ptr<Backend>> backend = CreateBackend(std::move(device), layout);
  if (absl::IsResourceExhausted(backend.status())) {
    return absl::ResourceExhaustedError(
        absl::StrCat("--cache-bytes is ", flags.cache_bytes, ": ", backend.status().message()));
  }
  return backend;
}

int ServerMain(int argc, const char* const* argv, const BackendFactory& start_backend) {
  const absl::StatusOr<Flags> flags = ParseFlags(argc, argv);
  if (!flags.ok()) return CannotStart(flags.status());
  if (!flags->output.empty()) {
    std::fputs(flags->output.c_str(), stdout);
    return EXIT_SUCCESS;
  }
  SetLogLevel(flags->log_level);
  ConfigureProcess();
  absl::Status status;
  try {
    status = Serve(*flags, start_backend);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the host has too little memory");
  }
  return CannotStart(status);
}

}  // namespace mla
