// DecodeStream's messages on Unix sockets of their own: see RegisterRegionRequest in decode.proto.
// With the tensors in shared memory, HTTP/2 and gRPC's threads would be much of a call's cost.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "server/grpc/exchange.h"
#include "server/grpc/socket_queue.h"

namespace mla {

// Has a loop of its own, since a thread that sleeps in gRPC cannot watch these sockets.
class DirectStreams {
 public:
  DirectStreams(CallEnvironment& environment, const Method& method, Clock::duration spin_time)
      : environment_(environment), method_(method), loop_(queue_, spin_time) {}
  // Only once CallEnvironment::calls has come to 0.
  ~DirectStreams() { loop_.Stop(); }

  absl::Status Start(int threads);

  // Any thread may call these, but Add not after HangUp.
  absl::Status Add(File socket);
  void HangUp();

 private:
  class Stream;

  CallEnvironment& environment_;
  const Method& method_;
  SocketQueue queue_;
  CompletionLoop loop_;

  Mutex mutex_;
  absl::flat_hash_set<int> sockets_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
