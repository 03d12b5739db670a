// Settings of a connection and of a call.
#pragma once

#include <chrono>
#include <optional>
#include <stop_token>

namespace mla {

struct ClientOptions {
  // How long Connect waits for a server that neither answers nor refuses.
  std::chrono::milliseconds connect_timeout{3'000};
  // The deadline of a call that sets none of its own.
  std::chrono::milliseconds call_timeout{60'000};
  // How long a thread that waits for a reply polls before it sleeps. Only one thread of a process
  // polls at a time. Unset: 5 ms with at least four cores, or else none.
  std::optional<std::chrono::microseconds> spin_time;
};

// A call that times out (DEADLINE_EXCEEDED) or is stopped (CANCELLED) may still take effect.
struct CallOptions {
  std::optional<std::chrono::milliseconds> timeout;
  std::stop_token stop;
};

}  // namespace mla
