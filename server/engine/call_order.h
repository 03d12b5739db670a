// Keeps the calls on each sequence in the order of their arrival.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "server/engine/request.h"

namespace mla {

// Each sequence has a line of the requests that name it. A request is *ready* when it is first in
// all its lines. Entering and leaving cost the same however long the lines are. Engine thread only.
class CallOrder {
 public:
  struct LineLength {
    int64_t calls = 0;
    int64_t work = 0;
  };

  // The longest of the lines that `request` would enter.
  LineLength Ahead(Request& request);
  // Returns whether it is ready.
  bool Enter(Request& request);
  // For a ready request. Calls `on_ready` with each that this makes ready, the oldest first.
  void Leave(Request& request, absl::FunctionRef<void(Request&)> on_ready);
  // Forgets all the lines, and returns the requests that were not ready.
  std::vector<Request*> Dissolve();

  void ForEachNamedSequence(absl::FunctionRef<void(SequenceId)> visit) const;

 private:
  struct Line {
    LineLength length;
    Request* last = nullptr;
    SequenceId id;  // Borrowed from `last`, which leaves after the others.
  };

  bool JoinLines(Request& request);
  void PlaceLone();

  // By a 64-bit hash of the id, so that no id is copied or hashed again. If two ids had the same,
  // their calls would only wait for one another.
  absl::flat_hash_map<uint64_t, Line, std::identity> lines_;
  absl::flat_hash_set<Request*> behind_;  // Those that are not ready.
  // A request that is alone needs no lines, so it joins them only when another comes.
  Request* lone_ = nullptr;
};

}  // namespace mla
