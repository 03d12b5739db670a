#include "server/serve.h"

#include <malloc.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "absl/strings/str_cat.h"
#include "kernels/base/host_limits.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/names.h"
#include "server/cache/cache_layout.h"
#include "server/grpc/acceptor.h"
#include "server/grpc/libraries.h"
#include "server/grpc/rpc_server.h"
#include "server/log.h"
#include "server/metrics/endpoint.h"
#include "server/metrics/metrics.h"
#include "server/net/region_socket.h"
#include "server/service/convert.h"
#include "server/start_store.h"
#include "server/supervisor.h"

namespace mla {
namespace {

constexpr int kExitBadFlags = 2;

// Before any other thread exists, and so before the first use of the log.
void ConfigureProcess() {
  BlockStopSignals();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // A library that aborts has just logged why. The log's thread needs a moment to write that.
  std::signal(SIGABRT, [](int) {
    poll(nullptr, 0, /*timeout=*/200);
    std::signal(SIGABRT, SIG_DFL);
    std::raise(SIGABRT);
  });
  // By default glibc maps and unmaps each large message, and every call pays for its page faults.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
  // Each further arena would take 64 MiB of a limited address space, used or not.
  if (rlimit space = {}; getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY) {
    mallopt(M_ARENA_MAX, 1);
  }
}

// Under a CPU quota, those that it pays for.
int Cores() { return static_cast<int>(ProcessLimits().cores); }

int RpcThreads(const Flags& flags) {
  return flags.rpc_threads > 0 ? flags.rpc_threads : std::clamp(Cores() / 2, 2, 8);
}

// By default, long enough to bridge the rest of a model's layer, unless others need the cores.
Clock::duration SpinTime(const Flags& flags, const DeviceInfo& device) {
  return std::chrono::microseconds(
      flags.spin_us.value_or(device.capabilities.asynchronous && Cores() >= 4 ? 5000 : 0));
}

// The longest step is one token of 128 heads over the longest sequence: milliseconds on a GPU,
// seconds on a CPU, and far more on the simulator.
Clock::duration StepTimeout(const Flags& flags, const DeviceInfo& device) {
  const Capabilities& can = device.capabilities;
  const int seconds = can.simulated ? 0 : can.asynchronous ? 10 : 120;
  return flags.step_timeout.value_or(std::chrono::seconds(seconds));
}

// Takes all the descriptors that the process may have, and returns the connections that they allow.
int MaxConnections(const Flags& flags) {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  getrlimit(RLIMIT_NOFILE, &files);
  // The rest are for probes, metrics, the driver and gRPC itself.
  const int64_t others =
      384 + (flags.allow_shared_memory ? RegionSocket::kMaxConnections + kMaxDirectStreams : 0);
  const auto fit = [&](int connections) {
    return std::cmp_less_equal(
        Acceptor::MostDescriptors(connections) * (flags.local_listen ? 2 : 1) + others,
        files.rlim_cur);
  };
  int connections = flags.max_connections;
  while (connections > 16 && !fit(connections)) --connections;
  if (connections < flags.max_connections) {
    Log(LogLevel::kWarning, "too few descriptors for --max-connections",
        {{"descriptors", static_cast<int64_t>(files.rlim_cur)}, {"max_connections", connections}});
  }
  return connections;
}

absl::Status AboutFlag(const char* flag, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(flag, ": ", status.message()));
}

[[noreturn]] void CannotStart(const absl::Status& error) {
  Log(LogLevel::kError, "cannot start", {{"error", std::string(error.message())}});
  Exit(absl::IsInvalidArgument(error) ? kExitBadFlags : kExitFailure);
}

absl::StatusOr<std::optional<ListeningSockets>> OpenAddress(const char* flag,
                                                            const std::optional<Address>& address) {
  if (!address) return std::nullopt;
  absl::StatusOr<ListeningSockets> sockets = ListeningSockets::Open(*address, SOCK_STREAM);
  MLA_RETURN_IF_ERROR(AboutFlag(flag, sockets.status()));
  return *std::move(sockets);
}

absl::StatusOr<RpcOptions> OpenSockets(const Flags& flags) {
  MLA_ASSIGN_OR_RETURN(auto listen, OpenAddress("--listen", flags.listen));
  MLA_ASSIGN_OR_RETURN(auto local, OpenAddress("--local-listen", flags.local_listen));
  MLA_ASSIGN_OR_RETURN(auto health, OpenAddress("--health-listen", flags.health_listen));
  return RpcOptions{.listen = *std::move(listen),
                    .tls = flags.tls,
                    .local = std::move(local),
                    .health = std::move(health),
                    .receive_bytes = flags.receive_bytes,
                    .threads = RpcThreads(flags)};
}

// What can be found wrong before the device is opened, which is slow and takes memory that another
// server may be using. The sockets are closed again, so that probes are refused until it is ready.
absl::Status CheckStart(const Flags& flags) {
  MLA_RETURN_IF_ERROR(CheckTlsFiles(flags.tls));
  const absl::StatusOr<RpcOptions> sockets = OpenSockets(flags);
  MLA_RETURN_IF_ERROR(sockets.status());
  return OpenAddress("--metrics-listen", flags.metrics_listen).status();
}

void WarnOfOpenAccess(const Flags& flags, const ListeningSockets& listen) {
  if (listen.is_local()) return;
  const LogField address = {"listen", listen.address().ToString()};
  if (flags.token_file.empty() && flags.tls.client_ca.empty()) {
    Log(LogLevel::kWarning, "listening without protection",
        {address,
         {"advice",
          "anyone who can connect can read the cache: set --token-file or --tls-client-ca"}});
  } else if (!flags.tls.enabled()) {
    Log(LogLevel::kWarning, "listening without encryption",
        {address,
         {"advice", "the token and the cache cross the network in the clear: set --tls-cert"}});
  }
}

// Nothing, unless the flags allow shared memory. Adds its limits and its key to `info`.
absl::StatusOr<std::unique_ptr<RegionSocket>> OpenRegionSocket(const Flags& flags, Backend& backend,
                                                               Metrics& metrics,
                                                               const Tokens* tokens,
                                                               v1::GetInfoResponse& info) {
  if (!flags.allow_shared_memory) return nullptr;
  info.mutable_limits()->set_max_shared_bytes(flags.shared_memory_bytes);
  info.mutable_limits()->set_max_regions(Regions::kMaxRegions);
  std::vector<Address> listen = {flags.listen};
  if (flags.local_listen) listen.push_back(*flags.local_listen);
  const auto on_usage = [&metrics](Regions::Usage usage) {
    metrics.SetSharedMemory(usage.regions, usage.bytes);
  };
  absl::StatusOr<std::unique_ptr<RegionSocket>> socket = RegionSocket::Open(
      backend, {listen, info.instance_id(), tokens, flags.shared_memory_bytes, on_usage});
  MLA_RETURN_IF_ERROR(AboutFlag("--allow-shared-memory", socket.status()));
  info.set_direct_stream_key((*socket)->direct_stream_key());
  return socket;
}

EngineObserver Observe(Metrics& metrics) {
  return {.on_step = [&metrics](const StepReport& step) { metrics.RecordStep(step); },
          .on_fault = OnDeviceFault,
          .on_expired =
              [&metrics](const std::vector<std::string>& ids) {
                metrics.CountExpired(std::ssize(ids));
                Log(LogLevel::kWarning, "released idle sequences",
                    {{"sequences", std::ssize(ids)}, {"first_id", ids.front()}});
              }};
}

CallMemory FitCallsToMemory(const Flags& flags, const DeviceInfo& device,
                            const BackendOptions& layout, RpcServer& rpc) {
  // On a GPU the cache is not in host memory, and the buffers are pinned, so already resident.
  const int64_t cache_bytes =
      (int64_t{layout.pages} + layout.host_pages + layout.docks) * layout.page_bytes();
  return CallMemory(
      {.wanted = {flags.queue_bytes, flags.receive_bytes, kMaxMessageBytes},
       .parsers = rpc.parsers(),
       .untouched_bytes = device.capabilities.host_memory ? cache_bytes + kBufferBytes : 0,
       .apply = [&rpc](const CallBounds& bounds) { rpc.SetBounds(bounds); }});
}

// Returns only if the server could not start.
absl::Status Serve(const Flags& flags, const DeviceWrapper& wrap) {
  std::unique_ptr<Tokens> tokens;
  if (!flags.token_file.empty()) {
    MLA_ASSIGN_OR_RETURN(tokens, Tokens::Load(flags.token_file));
  }
  MLA_RETURN_IF_ERROR(CheckStart(flags));
  MLA_ASSIGN_OR_RETURN(std::optional<OpenedStore> opened, OpenStore(flags));
  MLA_ASSIGN_OR_RETURN(const StartedBackend started, StartBackend(flags, wrap));
  Backend& backend = *started.backend;
  const BackendOptions& layout = started.layout;
  const DeviceInfo device = backend.info();

  Metrics metrics(device, layout);
  QueueBudget queue(flags.queue_bytes);
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<Mapping> pool_memory,
                       Mapping::Create(backend, /*file=*/-1, BufferPool::kBytes));
  BufferPool buffers(std::move(pool_memory));
  const std::unique_ptr<Store> store = MakeStore(std::move(opened), flags, layout, OnStoreFault);
  Saver* saver = nullptr;
  Engine engine(backend, layout, Observe(metrics),
                {.idle_lease = flags.idle_lease,
                 .max_queue_wait = flags.max_queue_wait,
                 .park_after = layout.host_pages + layout.docks > 0 ? flags.park_after
                                                                    : Clock::duration::zero(),
                 .prefix_cache = flags.prefix_cache,
                 .store = store.get()});
  if (store != nullptr) {
    MLA_RETURN_IF_ERROR(AboutFlag("--store-dir", store->Start(engine, backend, layout)));
    saver = &store->saver();
  }
  MLA_ASSIGN_OR_RETURN(auto scrapes, OpenAddress("--metrics-listen", flags.metrics_listen));
  const absl::StatusOr<std::unique_ptr<MetricsEndpoint>> endpoint = MetricsEndpoint::Start(
      *std::move(scrapes), [&] { return metrics.Render(engine, queue, store.get()); });
  MLA_RETURN_IF_ERROR(AboutFlag("--metrics-listen", endpoint.status()));

  v1::GetInfoResponse info = DescribeServer(device, layout);
  info.add_features(v1::FEATURE_KEEPALIVE);
  if (flags.prefix_cache) info.add_features(v1::FEATURE_PREFIX_CACHE);
  if (store != nullptr) info.add_features(v1::FEATURE_STORE);
  info.set_idle_lease_seconds(Seconds(flags.idle_lease));
  info.mutable_limits()->set_max_streams(flags.max_streams);
  info.mutable_limits()->set_max_connections(MaxConnections(flags));
  MLA_ASSIGN_OR_RETURN(RpcOptions options, OpenSockets(flags));
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<RegionSocket> region_socket,
                       OpenRegionSocket(flags, backend, metrics, tokens.get(), info));
  WarnOfOpenAccess(flags, options.listen);
  const std::string listen = options.listen.address().ToString();
  const std::string health_listen = options.health ? options.health->address().ToString() : "";
  const Clock::duration spin_time = options.spin_time = SpinTime(flags, device);
  MLA_ASSIGN_OR_RETURN(
      std::unique_ptr<RpcServer> rpc,
      RpcServer::Start(std::move(options),
                       {info, layout, engine, queue, metrics, buffers,
                        region_socket ? &region_socket->regions() : nullptr, tokens.get(), saver}));
  std::jthread region_thread;
  if (region_socket != nullptr) {
    region_thread = region_socket->Serve(std::bind_front(&RpcServer::ServeDirectly, rpc.get()));
  }
  CallMemory memory = FitCallsToMemory(flags, device, layout, *rpc);
  Log(LogLevel::kInfo, "ready",
      {{"listen", listen},
       {"metrics_listen", (*endpoint)->address().ToString()},
       {"health_listen", health_listen},
       {"version", MLA_VERSION},
       {"instance_id", info.instance_id()},
       {"backend", device.backend},
       {"device", device.device_name},
       {"kernels", device.kernels},
       {"kv_format", NameOf(layout.format)},
       {"row_width", layout.shape.key_width},
       {"layers", layout.layers},
       {"page_tokens", layout.page_tokens},
       {"pages", layout.pages},
       {"host_pages", layout.host_pages},
       {"sequences", engine.stats().sequences},
       {"tokens", int64_t{layout.pages} * layout.page_tokens},
       {"room_bytes", memory.room_bytes()},
       {"queue_bytes", memory.bounds().queue_bytes},
       {"receive_bytes", memory.bounds().receive_bytes},
       {"rpc_threads", RpcThreads(flags)},
       {"spin_us", spin_time / std::chrono::microseconds(1)}});

  const int exit_code = RunUntilStopped({*rpc, engine, memory, tokens.get(), spin_time,
                                         StepTimeout(flags, device), saver, flags.stop_save_time});
  region_thread = {};
  rpc.reset();
  region_socket.reset();
  Log(LogLevel::kInfo, "stopped");
  // The rest is left to the system, since a failed device may never give its memory back.
  Exit(exit_code);
}

}  // namespace

int ServerMain(int argc, const char* const* argv, const DeviceWrapper& wrap) {
  ConfigureProcess();
  const absl::StatusOr<Flags> flags = ParseFlags(argc, argv);
  if (!flags.ok()) CannotStart(flags.status());
  if (!flags->output.empty()) {
    std::fputs(flags->output.c_str(), stdout);
    return EXIT_SUCCESS;
  }
  SetLogLevel(flags->log_level);
  ConfigureRpcLibraries();
  absl::Status status;
  try {
    status = Serve(*flags, wrap);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the host has too little memory");
  }
  CannotStart(status);
}

}  // namespace mla
