// The server's command line, and the MLA_ variables that stand for its flags.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/open_device.h"
#include "kernels/rows/format.h"
#include "server/base/clock.h"
#include "server/log.h"
#include "server/net/access.h"
#include "server/net/address.h"

namespace mla {

struct Flags {
  DeviceOptions device;
  bool self_test_fallback = true;  // Whether kernels that fail the self-test may be replaced.
  bool allow_core_dumps = false;   // Even where that makes a device fault abort the process.
  KvFormat kv_format = KvFormat::kFp8;
  RowShape row_shape = kDefaultShape;
  bool batch_invariant = false;
  int32_t layers = 1;
  // Rising. While the flags are being parsed, -1 stands for all layers.
  std::vector<int32_t> index_layers;
  int32_t page_tokens = 64;
  std::optional<int64_t> cache_bytes = int64_t{1} << 30;  // Unset: a share of the free memory.
  bool prefix_cache = false;
  int64_t host_cache_bytes = 0;
  Clock::duration park_after = std::chrono::seconds(1);
  std::string store_dir;
  int64_t store_bytes = 0;  // 0: twice the pool and the host tier.
  Clock::duration stop_save_time = std::chrono::seconds(5);
  int64_t queue_bytes = int64_t{1} << 30;
  int64_t receive_bytes = int64_t{1} << 30;
  Clock::duration idle_lease{};
  Clock::duration max_queue_wait{};
  std::optional<Clock::duration> step_timeout;  // Unset: chosen from the backend.
  int32_t max_streams = 1024;
  int32_t max_connections = 1024;
  TlsFiles tls;
  std::string token_file;
  std::optional<Address> local_listen;
  std::optional<Address> health_listen;
  Address listen = {"127.0.0.1", 50051};
  Address metrics_listen = {"127.0.0.1", 9464};
  int32_t rpc_threads = 0;         // 0: chosen from the number of cores.
  std::optional<int32_t> spin_us;  // Unset: chosen from the backend and the number of cores.
  bool allow_shared_memory = false;
  int64_t shared_memory_bytes = int64_t{4} << 30;
  LogLevel log_level = LogLevel::kInfo;

  // What --help or --version asks for. If there is any, the server prints it and exits.
  std::string output;
};

// The command line wins over the environment. An error is one line that names the flag, its value
// and what was expected.
absl::StatusOr<Flags> ParseFlags(int argc, const char* const* argv);

}  // namespace mla
