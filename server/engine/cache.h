// The sequences, as they will be once every step so far has run, and the step being gathered.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/engine/operation.h"
#include "server/engine/page_table.h"
#include "server/engine/sequence.h"
#include "server/executor/backend.h"

namespace mla {

struct CacheStats {
  int32_t total_pages = 0;
  int32_t free_pages = 0;
  int32_t shared_pages = 0;  // Held by more than one sequence.
  int32_t free_table_entries = 0;
  int32_t sequences = 0;
  bool draining = false;

  bool operator==(const CacheStats&) const = default;
};

// A step runs its table updates, then its copies, its writes and its reads, whatever order they
// were asked for in. Two rules make that the same as running the operations one by one:
//
// 1. A sequence that the step already names cannot be changed in it. So its pages and entries stay
//    held until the step ends, nothing writes what is read or written earlier in it, and a page
//    that it writes, or copies into, cannot be copied: only a fork could share that page, and both
//    sides of that fork are named.
// 2. The one page that a step names for a sequence that no longer holds it is the source of a copy.
//    That cannot be given up by its other holders in the step, lest it become a destination.
//
// Engine thread only.
class Cache {
 public:
  explicit Cache(const BackendOptions& layout);

  // Whether `operation` can join the step. Any can join a step that was just begun.
  bool CanJoin(const Operation& operation) const;
  // Adds an operation that can join, or refuses it and changes nothing.
  // Only `room` of it joins the step: rows of a write or a read, or work of a decode. The rest is
  // left to Continue, and until it is done no other operation may name its sequences.
  absl::Status Apply(const Operation& operation, Progress& progress, int64_t room);
  // Adds up to `room` more. A decode must suit the step's kernel.
  void Continue(const Operation& operation, Progress& progress, int64_t room);
  bool SuitsKernel(const DecodeOp& op) const;

  // What `op` would be if it ran now.
  int64_t EstimateWork(const DecodeOp& op) const;

  // The cache's clock, by which sequences are idle, moves only here.
  void PassTime(Clock::duration time) { clock_ += time; }
  // Counts as naming the operation's sequences.
  void Renew(const Operation& operation);
  void Renew(SequenceId id);
  void RenewAll() { all_renewed_ = clock_; }
  // Releases the sequences that have been idle for `lease`. The step must be empty.
  std::vector<std::string> ReleaseIdle(Clock::duration lease);

  const Step& step() const { return step_; }
  int64_t step_work() const { return step_work_; }
  // Begins an empty step. The last one must have been submitted.
  void BeginStep();

  CacheStats stats() const;

 private:
  absl::Status Run(const CreateOp& op);
  absl::Status Run(const GetOp& op);
  absl::Status Run(const AttachOp& op);
  absl::Status Run(const ForkOp& op);
  absl::Status Run(const TruncateOp& op);
  absl::Status Run(const ReleaseOp& op);
  absl::Status Run(const ReserveOp& op);
  absl::Status Run(const ListOp& op);
  absl::Status Run(const DrainOp& op);
  absl::Status Run(const WriteOp& op);
  absl::Status Run(const ReadOp& op);
  absl::Status Run(const DecodeOp& op);

  // Whether `id` may be changed in this step, by something that leaves it `length` rows or more.
  bool CanChange(SequenceId id, int64_t length) const;
  absl::StatusOr<Sequence*> Find(SequenceId id, FieldPrefix prefix = {},
                                 absl::string_view field = "sequence_id");
  absl::Status CheckNewSequence(SequenceId id) const;
  void Add(SequenceId id, Owner owner, Sequence sequence);
  int32_t PagesFor(int64_t tokens) const;
  // With what it has reserved, if its longest layer had `tokens`.
  int32_t PagesHeld(const Sequence& sequence, int64_t tokens) const;
  // Whether a write of at least one row takes no page and gives none up.
  bool KeepsPages(const Sequence& sequence, int32_t layer, const NewRows& write) const;
  PageEdit EditFor(Sequence& sequence, int32_t layer, const NewRows& write) const;
  absl::Status EditPages(std::span<const PageEdit> edits);
  // These add to the step, once nothing can fail.
  void AddRows(Sequence& sequence, int32_t layer, const NewRows& write, int64_t first,
               int64_t count);
  void AddItems(const DecodeOp& op, Progress& progress, int64_t room);
  SequenceLayer Name(Sequence& sequence, int32_t layer) const;

  const BackendOptions layout_;
  const int page_shift_;
  PageTable table_;
  absl::flat_hash_map<std::string, Sequence> sequences_;
  absl::btree_set<std::string> ordered_ids_;
  bool draining_ = false;
  Clock::duration clock_{};
  Clock::duration all_renewed_{};
  std::vector<Sequence*> found_;  // By item, for the decode that is being applied.
  Step step_;
  int64_t step_work_ = 0;
  uint64_t step_number_ = 1;
  bool step_has_operations_ = false;
  absl::flat_hash_set<int32_t> copy_sources_;  // Of the step.
};

}  // namespace mla
