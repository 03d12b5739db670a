// The queue of finished operations that CompletionLoop serves. In the server it is gRPC's. Tests
// use one that ThreadSanitizer can see into.
#pragma once

#include <functional>
#include <optional>

namespace mla {

// What a finished operation calls. It may destroy its owner.
using Completion = std::function<void(bool ok)>;

// Any thread may call.
class EventQueue {
 public:
  struct Event {
    const Completion* completion = nullptr;
    bool ok = true;
  };

  virtual ~EventQueue() = default;

  // The next event, or an empty one if there is none yet. Nothing once it is shut down and empty.
  virtual std::optional<Event> Next(bool wait) = 0;
  // Adds an event. The last one that was pushed must have come out first.
  virtual void Push(const Completion& completion) = 0;
  virtual void Shutdown() = 0;
};

}  // namespace mla
