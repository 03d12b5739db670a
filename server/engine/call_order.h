// Keeps the calls on each sequence in the order of their arrival.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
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

  // The longest of the lines that `operation` would enter.
  LineLength Ahead(const Operation& operation);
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
  };
  using Lines = absl::node_hash_map<std::string, Line>;

  struct Place {
    std::vector<Lines::value_type*> lines;
    std::vector<Request*> followers;  // The next in each of those lines.
    int32_t lines_not_led = 0;
    int64_t work = 0;  // As it was on entering.
  };

  bool JoinLines(Request& request);
  void PlaceLone();

  Lines lines_;
  absl::flat_hash_map<Request*, Place> places_;
  // A request that is alone needs no lines, so it joins them only when another comes.
  Request* lone_ = nullptr;
};

}  // namespace mla
