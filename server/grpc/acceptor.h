// Accepts connections for gRPC. Its own listener has no limit on them, and stops for good once the
// process has run out of descriptors.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "server/grpc/refusal.h"
#include "server/net/socket.h"

namespace mla {

// Has one thread, which sleeps until a caller comes or goes.
class Acceptor {
 public:
  // A connection takes two descriptors, and one that is being refused takes one.
  static int64_t MostDescriptors(int max_connections);

  struct Options {
    int max_connections = 0;
    bool plaintext = true;  // Whether a refused caller can be told why.
    grpc::Status refusal;   // What it is told.
    // Takes over `socket`, and shuts it down before it closes it.
    std::function<void(int listener, int socket)> on_connection;
    std::function<void(int change)> on_count;
    std::function<void()> on_refusal;
  };

  static absl::StatusOr<std::unique_ptr<Acceptor>> Start(ListeningSockets sockets, Options options);
  ~Acceptor();

  // Ends the connections that take no more bytes now, nor within `patience`.
  void DropUnwritable(std::chrono::milliseconds patience);

 private:
  Acceptor(ListeningSockets sockets, Options options);

  bool Watch(int descriptor, uint32_t events) const;
  void Run();
  bool HasRoom();
  void Accept(int listener);
  void Refuse(File socket);

  const ListeningSockets sockets_;
  const Options options_;
  const File poller_;  // An epoll set.
  const File stop_;    // An eventfd.
  Mutex mutex_;
  // gRPC does not say when a connection ends, so a second descriptor of each is watched here.
  std::unordered_map<int, std::shared_ptr<File>> connections_ ABSL_GUARDED_BY(mutex_);
  std::deque<Refusal> refused_;
  std::thread thread_;
};

}  // namespace mla
