// The Unix socket on which callers hand over regions: see RegisterRegionRequest in decode.proto.
// The server opens nothing on a caller's behalf, so it reaches only what it was handed.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "server/memory/regions.h"
#include "server/net/access.h"
#include "server/net/socket.h"

namespace mla {

// Has one thread, which sleeps until a caller comes or goes. Must outlive the calls that it serves.
class RegionSocket {
 public:
  // Those beyond max_regions are there to be told so. Any more wait to be accepted.
  static constexpr size_t kMaxConnections = Regions::kMaxRegions + 64;

  struct Options {
    std::vector<Address> listen;  // Of the gRPC service.
    std::string instance_id;
    const Tokens* tokens = nullptr;  // Null if none is needed.
    int64_t limit_bytes = 0;
    std::function<void(Regions::Usage)> on_usage;  // Before the caller concerned is answered.
  };

  static absl::StatusOr<std::unique_ptr<RegionSocket>> Start(Backend& backend, Options options);
  ~RegionSocket();

  const Regions& regions() const { return regions_; }

 private:
  struct Connection {
    explicit Connection(int descriptor) : socket(descriptor) {}

    File socket;
    std::chrono::steady_clock::time_point accepted = std::chrono::steady_clock::now();
    std::optional<uint64_t> region;
  };

  RegionSocket(Backend& backend, Options options);

  absl::Status Listen();
  void Run();
  // Returns whether the connection stays open.
  bool OnReadable(Connection& connection);
  absl::StatusOr<uint64_t> ReceiveRegion(int socket);
  void FreeUnused();

  const Options options_;
  std::vector<ListeningSockets> listeners_;
  const File wake_;  // An eventfd.
  Regions regions_;
  std::list<Connection> connections_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace mla
