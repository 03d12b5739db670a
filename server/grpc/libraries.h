// Sets up gRPC, protobuf and Abseil for a server process.
#pragma once

namespace mla {

// Sends their messages to our log. Call it once, before any other use of them.
void RedirectLibraryLogs();

// That, and all else that serving needs.
void ConfigureRpcLibraries();

}  // namespace mla
