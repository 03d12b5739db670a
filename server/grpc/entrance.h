// How connections reach a gRPC server, and what they may send. For the files that use gRPC only.
#pragma once

#include <grpcpp/server_builder.h>

#include <memory>

#include "server/grpc/acceptor.h"
#include "server/grpc/rpc_server.h"
#include "server/net/access.h"

namespace mla {

// The settings that all our gRPC servers share.
void ConfigureBuilder(grpc::ServerBuilder& builder, bool reflection);

// One address.
class Entrance {
 public:
  // Before the server is built.
  Entrance(grpc::ServerBuilder& builder, ListeningSockets sockets, const TlsFiles& tls);

  // Once it has started. It must outlive this.
  absl::Status Open(int max_connections, const ServiceParts& parts);
  Acceptor& acceptor() { return *acceptor_; }

 private:
  ListeningSockets sockets_;  // Until Open.
  const bool plaintext_;
  const std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> grpc_;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace mla
