// DecodeService, health and reflection on a socket. gRPC's headers stop behind this one.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "mla/v1/decode.pb.h"
#include "server/engine/engine.h"
#include "server/engine/queue_budget.h"
#include "server/executor/backend.h"
#include "server/memory/buffer_pool.h"
#include "server/memory/call_memory.h"
#include "server/memory/regions.h"
#include "server/metrics/metrics.h"
#include "server/net/access.h"
#include "server/net/socket.h"
#include "server/store/saver.h"

namespace mla {

inline constexpr int kMaxDirectStreams = 128;

// What calls are served from. All of it outlives the server.
struct ServiceParts {
  const v1::GetInfoResponse& info;  // All that never changes.
  const BackendOptions& layout;
  Engine& engine;
  QueueBudget& queue;
  Metrics& metrics;
  BufferPool& buffers;
  const Regions* regions;  // Null unless shared memory is allowed.
  const Tokens* tokens;    // Null unless calls need one.
  Saver* saver;            // Null unless there is a store.
};

struct RpcOptions {
  ListeningSockets listen;
  TlsFiles tls;                           // Of `listen` alone.
  std::optional<ListeningSockets> local;  // A second way in.
  std::optional<ListeningSockets> health;
  int64_t receive_bytes = 0;
  int threads = 1;
  Clock::duration spin_time{};  // How long a thread goes on polling after the last event.
};

// A few threads share one completion queue. They parse, validate and submit, and later send the
// answer; none of them waits for the engine.
class RpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(RpcOptions options,
                                                          const ServiceParts& parts);

  // Closes all connections. The engine must have answered every request.
  virtual ~RpcServer() = default;

  // Makes a direct stream of a connection. Only with ServiceParts::regions. Any thread may call.
  virtual absl::Status ServeDirectly(File socket) = 0;

  // How many threads may be parsing huge requests at once.
  virtual int parsers() const = 0;
  virtual void SetBounds(const CallBounds& bounds) = 0;
  // Tells those who watch its health that the engine has stopped serving.
  virtual void RefreshHealth() = 0;
  // If the queue has overflowed since the last time, ends the calls whose callers have stopped
  // reading their replies.
  virtual void EvictStalledReaders() = 0;
  // Waits until the answers to all that reached the engine have been sent, or for `deadline`.
  // Returns whether they have.
  virtual bool WaitForReplies(TimePoint deadline) const = 0;
};

}  // namespace mla
