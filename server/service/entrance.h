// How connections reach a gRPC server, and what they may send. For the files that use gRPC only.
#pragma once

#include <grpcpp/server_builder.h>

#include <memory>

#include "server/metrics/metrics.h"
#include "server/net/acceptor.h"
#include "server/net/access.h"

namespace mla {

struct BuilderLimits {
  int message_bytes;
  int64_t memory_bytes;  // Past this, gRPC cancels calls until it is below again.
  bool reflection = false;
};

void ConfigureBuilder(grpc::ServerBuilder& builder, BuilderLimits limits);

// One address.
class Entrance {
 public:
  // Before the server is built.
  Entrance(grpc::ServerBuilder& builder, ListeningSockets sockets, const TlsFiles& tls);

  // Once it has started. It must outlive this.
  absl::Status Open(int max_connections, Metrics& metrics);
  Acceptor& acceptor() { return *acceptor_; }

 private:
  ListeningSockets sockets_;  // Until Open.
  const bool plaintext_;
  const std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> grpc_;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace mla
