// The requests that wait, and the choice of those that make the next step.
#pragma once

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/cache/cache.h"
#include "server/engine/backlog.h"
#include "server/engine/call_order.h"
#include "server/engine/pace.h"
#include "server/engine/request.h"
#include "server/engine/waiting_readers.h"

namespace mla {

using Answers = std::vector<std::pair<Request*, absl::Status>>;

// The requests of one step.
struct Batch {
  Answers answers;                   // Due once it, and every step before it, has run.
  std::vector<Request*> unfinished;  // Those that later steps go on with.
  int32_t decode_calls = 0;
};

// Requests on one sequence join steps in the order of Add, and sequences take turns: a request goes
// to the back of the ready queue once the earlier calls on its sequences have gone. The one at the
// front always joins, or does in the step after, so none starves. Later ones overtake those that
// cannot join or cannot finish.
//
// A large transfer or decode is spread over several steps, so that other calls pass it. Such
// decodes take turns, and every other step is theirs to choose the kernel of.
//
// A call whose sequences are on the host stays in its place while steps bring their pages back.
// So does one that needs many others' pages to leave.
//
// A reader whose turn comes before its rows do leaves the queue, and is added anew when they have.
//
// Engine thread only.
class Batcher {
 public:
  // What writes and reads may move in one step. PCIe 5 takes about as long for it as the host does
  // to launch the next, so a smaller one would cost throughput.
  static constexpr int64_t kStepTransferBytes = int64_t{2} << 20;

  Batcher(Cache& cache, const RowLayout& rows, const Pace& pace, Clock::duration max_wait)
      : cache_(cache), rows_(rows), pace_(pace), backlog_(pace, max_wait), readers_(cache) {}

  // RESOURCE_EXHAUSTED under overload. `alone` spares the estimate for one that will not wait.
  absl::Status Add(Request& request, TimePoint now, bool alone);

  // Fills a new step of the cache. Requests that are no longer wanted go to `dropped`, to be
  // answered at once, unless `keep_all`.
  Batch Gather(TimePoint now, bool keep_all, Answers& dropped);

  // Adds again the readers that have waited long enough. Any that overload refuses go to `dropped`.
  void WakeReaders(TimePoint now, Answers& dropped);
  void DropReaders(const absl::Status& status, Answers& dropped);

  // Takes out those that have not begun. The next steps finish the transfers that have, and
  // end the decodes with `status`.
  void Close(const absl::Status& status, TimePoint now, Answers& dropped);
  // Takes out all.
  void Abandon(const absl::Status& status, TimePoint now, Answers& dropped);

  // Keeps all the sequences that they name from being released or parked as idle.
  void MarkUsed();

  size_t size() const { return size_; }  // Without the readers that wait.
  size_t waiting_readers() const { return readers_.size(); }
  int64_t bytes() const { return bytes_; }
  // The only request, if there is just one and it has not begun.
  const Request* lone() const;

 private:
  void GatherReady(TimePoint now, bool keep_all, Batch& batch, Answers& dropped);
  void ContinueDecode(TimePoint now, Batch& batch);
  // Adds part or all of `request` to the step. Returns whether any is left.
  bool Run(Request& request, int64_t room, TimePoint now, Batch& batch);
  void Leave(Request& request, absl::Status status, TimePoint now, Answers& answers);
  void Dequeue(Request& request, TimePoint now);
  void MakeReady(Request& request);

  Cache& cache_;
  const RowLayout rows_;
  const Pace& pace_;
  Backlog backlog_;
  CallOrder order_;
  WaitingReaders readers_;
  std::deque<Request*> ready_;  // With the transfers that have begun.
  std::deque<Request*> begun_decodes_;
  size_t size_ = 0;  // Those two, and the requests that wait behind them.
  int64_t bytes_ = 0;
  bool begun_decodes_first_ = false;
  absl::Status closed_;
};

}  // namespace mla
