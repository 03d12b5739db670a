// Sets up gRPC, protobuf and Abseil for a server process.
#pragma once

namespace mla {

// Also sends their messages to our log. Call it once, before any other use of them.
void ConfigureRpcLibraries();

}  // namespace mla
