// Settings of a connection and of a call.
#pragma once

#include <chrono>
#include <optional>
#include <stop_token>
#include <string>

namespace mla {

enum class Transport { kUnary, kStream, kShared };  // The last is a stream with shared memory.

// The files are PEM, and are read when the client connects.
struct TlsOptions {
  std::string ca_file;           // The CAs to trust. Empty: the system's.
  std::string client_cert_file;  // For mutual TLS, with the next.
  std::string client_key_file;
  std::string server_name;  // What the server's certificate must name. Empty: the target's host.
};

struct ClientOptions {
  // How long Connect waits for a server that neither answers nor refuses. A connection whose calls
  // have gone unanswered for this long is replaced.
  std::chrono::milliseconds connect_timeout{3'000};
  // The deadline of a call that sets none of its own.
  std::chrono::milliseconds call_timeout{60'000};
  // How long a thread that waits for a reply polls before it sleeps. One thread of a process does,
  // or up to four under load. Unset: 5 ms with at least four cores, or else none.
  std::optional<std::chrono::microseconds> spin_time;
  // Unset: nothing is encrypted, not even the token.
  std::optional<TlsOptions> tls;
  // Its first line is the bearer token. A change to it is noticed within a second.
  std::string token_file;
};

// A call that times out (DEADLINE_EXCEEDED) or is stopped (CANCELLED) may still take effect, and
// may return a quarter of a second late. Signals do not disturb a call.
struct CallOptions {
  std::optional<std::chrono::milliseconds> timeout;
  std::stop_token stop;
  // For DecodeStream::Send, whose `timeout` covers only the sending: a later reply is of no use.
  // It is delivered all the same, but Send then refuses requests that would be late too.
  std::optional<std::chrono::milliseconds> reply_within = std::nullopt;
};

}  // namespace mla
