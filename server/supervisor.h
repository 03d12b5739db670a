// The main thread's work while the server runs: signals, the watchdog, and stopping in time.
#pragma once

#include "absl/status/status.h"
#include "server/engine/engine.h"
#include "server/grpc/rpc_server.h"
#include "server/memory/call_memory.h"
#include "server/net/access.h"

namespace mla {

inline constexpr int kExitFailure = 1;

// Before any other thread exists, so that only RunUntilStopped takes them.
void BlockStopSignals();

// Ends the process once the log is written, or soon if stderr does not take it.
[[noreturn]] void Exit(int code);

// Logs the fault and stops the server. Any thread may call.
void OnDeviceFault(const absl::Status& error);

// Exits at once, before the change that the store has missed is acknowledged.
[[noreturn]] void OnStoreFault(const absl::Status& error);

struct Supervised {
  RpcServer& rpc;
  Engine& engine;
  CallMemory& memory;
  Tokens* tokens;  // May be null.
  Clock::duration spin_time;
  Clock::duration step_timeout;  // 0 for none.
  Saver* saver;                  // May be null.
  Clock::duration stop_save_time;
};

// Runs the engine until a signal or a fault, then answers what is owed, and returns the exit code.
// If the process is still there a few seconds later, whatever holds it up, it exits with that code.
int RunUntilStopped(const Supervised& server);

}  // namespace mla
