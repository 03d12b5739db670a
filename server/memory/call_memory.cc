#include "server/memory/call_memory.h"

#include <algorithm>
#include <utility>

#include "kernels/base/host_limits.h"
#include "server/log.h"
#include "server/memory/buffer_pool.h"

namespace mla {
namespace {

// Connections, streams and bookkeeping, at the default limits.
constexpr int64_t kBookkeepingBytes = int64_t{256} << 20;
// With less than this the server is assumed to have it, since lower bounds would serve nobody.
constexpr int64_t kLeastRoomBytes = int64_t{64} << 20;
// A queue of this size keeps its tensors in the buffer pool, which is already allocated.
constexpr int64_t kFreeQueueBytes = BufferPool::kBytes / 4;

}  // namespace

CallBounds FitCallBounds(const CallBounds& wanted, int parsers, int64_t room_bytes) {
  // A parser holds an inflated request and a copy of its tensors. Small calls may take the queue an
  // eighth past its bound.
  const int64_t most_parsing = 2 * wanted.inflate_bytes * parsers;
  if (wanted.queue_bytes / 8 * 9 + wanted.receive_bytes + most_parsing + kBookkeepingBytes <=
      room_bytes) {
    return wanted;
  }
  // Receiving comes first, up to what the largest message needs. What is received is copied once,
  // so parsing gets as much again, and the queue has the rest.
  const int64_t room = std::max(room_bytes, kLeastRoomBytes);
  const int64_t receive =
      std::min(wanted.receive_bytes, std::clamp(2 * wanted.inflate_bytes, room / 4, room / 16 * 7));
  const int64_t parsing = std::min(most_parsing, receive);
  const int64_t rest = room - receive - parsing - std::min(kBookkeepingBytes, room / 16);
  return {.queue_bytes = std::min(wanted.queue_bytes, std::max(rest / 9 * 8, kFreeQueueBytes)),
          .receive_bytes = receive,
          .inflate_bytes = parsing / 2 / parsers};
}

CallMemory::CallMemory(Options options) : options_(std::move(options)), bounds_(options_.wanted) {
  Refit();
}

void CallMemory::Refit() {
  const int64_t committed = idle_.resident_bytes + options_.untouched_bytes;
  room_bytes_ = std::min(ProcessLimits().memory_bytes - committed, idle_.MappableBytes());
  const CallBounds bounds = FitCallBounds(options_.wanted, options_.parsers, room_bytes_);
  if (std::exchange(bounds_, bounds) == bounds) return;
  options_.apply(bounds);
  Log(LogLevel::kWarning, "fitted the bounds on calls to the memory limit",
      {{"room_bytes", room_bytes_},
       {"queue_bytes", bounds.queue_bytes},
       {"receive_bytes", bounds.receive_bytes},
       {"inflate_bytes", bounds.inflate_bytes}});
}

}  // namespace mla
