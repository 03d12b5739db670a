// The server's life, from its command line to its exit.
#pragma once

#include "server/start_backend.h"

namespace mla {

// Serves until SIGTERM, SIGINT or a device fault, and then exits. Returns only after --help or
// --version. Call it from main, before any other thread exists.
int ServerMain(int argc, const char* const* argv, const DeviceWrapper& wrap = nullptr);

}  // namespace mla
