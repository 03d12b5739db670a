// The gRPC settings that the server and the C++ client both use to move large tensors.
#pragma once

#include <grpc/support/sync.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/channel_arguments.h>
#include <sys/socket.h>

namespace mla {

// A Unix socket's buffer does not grow by itself, and each time that it fills, gRPC hands the rest
// of the write to a sleeping thread. The kernel caps the size at net.core.wmem_max, and
// doubles it.
inline void EnlargeUnixSocket(int socket) {
  constexpr int kSendBytes = 1 << 20;
  int family = 0;
  socklen_t size = sizeof family;
  if (getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 && family == AF_UNIX) {
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &kSendBytes, sizeof kSendBytes);
  }
}

// SetSocketMutator is public, but gRPC installs no definition of its argument. This is its layout
// in gRPC 1.51. With any other version, sockets keep their default size.
struct SocketMutator {
  struct Socket {
    int descriptor;
    int usage;
  };
  struct Methods {
    bool (*mutate_descriptor)(int descriptor, SocketMutator* self);
    int (*compare)(SocketMutator* a, SocketMutator* b);
    void (*destroy)(SocketMutator* self);
    bool (*mutate_socket)(const Socket* socket, SocketMutator* self);  // Preferred to the first.
  };

  const Methods* methods;
  gpr_refcount references;
};

inline void TuneTransport(grpc::ChannelArguments& arguments) {
  // The windows are left to gRPC's probing. Without it a connection's stays at 64 KiB, whatever its
  // streams' are.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1);  // The most that HTTP/2 allows.
  if (!grpc::Version().starts_with("1.51.")) return;

  static constexpr SocketMutator::Methods kMethods = {
      .mutate_descriptor = [](int /*descriptor*/, SocketMutator* /*self*/) { return true; },
      .compare = [](SocketMutator* /*a*/, SocketMutator* /*b*/) { return 0; },
      .destroy = [](SocketMutator* self) { delete self; },
      .mutate_socket =
          [](const SocketMutator::Socket* socket, SocketMutator* /*self*/) {
            EnlargeUnixSocket(socket->descriptor);
            return true;
          }};
  arguments.SetSocketMutator(
      reinterpret_cast<grpc_socket_mutator*>(new SocketMutator{&kMethods, {1}}));
}

}  // namespace mla
