// The gRPC settings that the server and the C++ client both use to move large tensors.
#pragma once

#include <grpcpp/support/channel_arguments.h>

namespace mla {

inline void TuneTransport(grpc::ChannelArguments& arguments) {
  // The windows are left to gRPC's probing. Without it a connection's stays at 64 KiB, whatever its
  // streams' are.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1);  // The most that HTTP/2 allows.
}

}  // namespace mla
