// A connection to the Unix socket on which a server takes regions and direct streams: see
// RegisterRegionRequest in decode.proto.
#pragma once

#include <chrono>
#include <cstdint>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "mla/v1/decode.pb.h"

namespace mla {

// One thread at a time.
class LocalSocket {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr size_t kMaxRequestBytes = 64 << 10;

  // How long a call may wait in all, and for how much of that it may poll before it sleeps.
  struct Patience {
    Clock::time_point deadline;
    std::stop_token stop;
    Clock::duration spin_time{};
  };

  // Whether a proxy may stand at the gRPC `target`. No direct stream should pass it by.
  static bool MayBeProxied(const std::string& target);

  LocalSocket();
  LocalSocket(const LocalSocket&) = delete;
  LocalSocket& operator=(const LocalSocket&) = delete;
  ~LocalSocket();

  // Connects to the server at the gRPC `target`. With a `file`, returns the id of its region.
  absl::StatusOr<uint64_t> Open(const std::string& target, const v1::RegisterRegionRequest& request,
                                int file, const Patience& patience);

  // Sends a packet and awaits one. After an error, the socket is of no more use.
  absl::Status Exchange(const std::string& request, google::protobuf::Message& reply,
                        const Patience& patience, int file = -1);

  // Returns once the server has closed its end too.
  absl::Status HangUp(const Patience& patience);

 private:
  absl::Status Connect(const std::string& name, const Patience& patience);
  void Spin(const Patience& patience) const;

  const int socket_;
};

}  // namespace mla
