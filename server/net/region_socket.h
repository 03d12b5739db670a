// The Unix socket on which callers hand over regions and open direct streams: see
// RegisterRegionRequest in decode.proto. The server opens nothing on a caller's behalf, so it
// reaches only what it was handed.
#pragma once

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

// Must outlive the calls that use its regions.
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

  // Takes a connection that is to be a direct stream, or says why not.
  using StreamTaker = std::function<absl::Status(File socket)>;

  static absl::StatusOr<std::unique_ptr<RegionSocket>> Open(Backend& backend, Options options);
  ~RegionSocket();

  // Callers are served for as long as this thread is kept. It sleeps until one comes or goes.
  std::jthread Serve(StreamTaker take_stream);

  const Regions& regions() const { return regions_; }
  uint64_t direct_stream_key() const { return direct_stream_key_; }

 private:
  struct Connection {
    explicit Connection(int descriptor) : socket(descriptor) {}

    File socket;
    std::chrono::steady_clock::time_point accepted = std::chrono::steady_clock::now();
    std::optional<uint64_t> region;
  };

  RegionSocket(Backend& backend, Options options);

  absl::Status Listen();
  void Run(const std::stop_token& stop);
  // Returns whether the connection stays open.
  bool OnReadable(Connection& connection);
  // Returns the reply's region_id.
  absl::StatusOr<uint64_t> ReceiveRequest(Connection& connection);
  absl::Status OpenStream(int socket, uint64_t key);
  void FreeUnused();

  const Options options_;
  const uint64_t direct_stream_key_;
  StreamTaker take_stream_;
  std::vector<ListeningSockets> listeners_;
  const File wake_;  // An eventfd.
  Regions regions_;
  std::list<Connection> connections_;
};

}  // namespace mla
