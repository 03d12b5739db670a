// The server's life, from its command line to its exit.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/flags.h"

namespace mla {

using BackendFactory = std::function<absl::StatusOr<std::unique_ptr<Backend>>(
    const Flags& flags, const BackendOptions& layout)>;

// The backend that the flags ask for.
absl::StatusOr<std::unique_ptr<Backend>> StartBackend(const Flags& flags,
                                                      const BackendOptions& layout);

// Serves until SIGTERM, SIGINT or a device fault, and then exits. Returns an exit code if there is
// nothing to serve. Call it from main, before any other thread exists.
int ServerMain(int argc, const char* const* argv, const BackendFactory& start_backend);

}  // namespace mla
