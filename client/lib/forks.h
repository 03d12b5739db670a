// Keeps a forked child away from what it shares with its parent.
//
// gRPC's threads do not survive fork(), and its sockets and its epoll set are then the parent's
// too. So in the child every call fails before it takes a lock, and nothing is torn down.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"

namespace mla {

// Call it before gRPC is first used. A child that was forked earlier is free to connect.
void WatchForForks();

bool InForkedChild();

// FAILED_PRECONDITION in a forked child.
absl::Status CheckNotForked();

// std::make_shared, except that a forked child never runs the destructor.
template <typename Object, typename... Arguments>
std::shared_ptr<Object> MakeForThisProcess(Arguments&&... arguments) {
  return {new Object(std::forward<Arguments>(arguments)...), [](Object* object) {
            if (!InForkedChild()) delete object;
          }};
}

// Maps `file` as shared memory. In a forked child the mapping becomes copy-on-write, so that the
// child's writes reach neither its parent nor the server. Null, with errno set, if it fails.
std::shared_ptr<uint8_t> MapForThisProcess(int file, size_t bytes);

}  // namespace mla
