// Applies operations to the directory and the page pool, and adds their device work to the step.
// It shows the cache as it will be once every step so far has run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/cost_model.h"
#include "server/cache/directory.h"
#include "server/cache/operation.h"
#include "server/cache/page_pool.h"
#include "server/cache/step_builder.h"

namespace mla {

// Counts since the start.
struct CacheTotals {
  int64_t prefix_pages_asked = 0;
  int64_t prefix_pages_found = 0;
  int64_t refused_wakes = 0;

  bool operator==(const CacheTotals&) const = default;
};

struct CacheStats {
  int32_t total_pages = 0;
  int32_t free_pages = 0;    // With those that would give way.
  int32_t shared_pages = 0;  // Held by more than one sequence.
  int32_t free_table_entries = 0;
  int32_t sequences = 0;
  bool draining = false;
  TierStats tiers;
  CacheTotals totals;

  bool operator==(const CacheStats&) const = default;
};

// Engine thread only.
class Cache {
 public:
  Cache(const BackendOptions& layout, CostModel& costs, bool keep_published = false,
        StoreLink* store = nullptr);

  // Begins an empty step. The last one must have been submitted.
  void BeginStep();
  // Call once nothing more will join the step.
  void EndStep();
  const StepBuilder& builder() const { return builder_; }

  // Whether `operation` can join the step. Any can join a step that was just begun.
  bool CanJoin(const Operation& operation) const;
  // For one that can join: whether its sequences are on the device, as Apply needs, and few pages
  // must leave for its own. If not, this has added to the step what it can towards that; ask again
  // in the next. An error refuses it.
  absl::StatusOr<bool> Wake(const Operation& operation);
  // Adds an operation that can join, or refuses it and changes nothing.
  // Only `room` of it joins the step: rows of a transfer, or work of a decode. The rest is
  // left to Continue, and until it is done no other operation may name its sequences.
  absl::Status Apply(const Operation& operation, Progress& progress, int64_t room);
  // Adds up to `room` more. A decode must suit the step's kernel.
  void Continue(const Operation& operation, Progress& progress, int64_t room);

  // The first item, from `first` on, that is a reader and must wait for its rows. Apply refuses
  // such a decode as Reason::kRowsNotWritten. Nothing if a sequence before that item does not
  // exist.
  std::optional<int32_t> FirstWaiting(const DecodeOp& op, int32_t first) const;

  // What `op` would be if it ran now.
  int64_t EstimateWork(const DecodeOp& op) const;

  Directory& directory() { return directory_; }
  // Releases the sequences that have been idle for `lease`. The step must be empty.
  std::vector<std::string> ReleaseIdle(Clock::duration lease);
  // Lets the pages of those that no call has used for `idle` move to the host. Likewise.
  void ParkIdle(Clock::duration idle);

  CacheStats stats() const;

  // In cache_store.cc. This one comes before all else, and the rest are for a StoreOp.
  absl::Status Restore(const StoreContents& contents);
  // Adds those of its pages that have no shelf to `out`, and returns how many found no place there.
  // If none, it counts as saved from now on, and `on_saved` gets its record.
  int32_t ExportSequence(SequenceId id, Outgoing& out,
                         absl::FunctionRef<void(StoredSequence)> on_saved);
  void ExportPublished(std::span<const PublishedPage> pages, Outgoing& out);
  void Import(std::span<const Incoming> pages);
  Pages& pages() { return pool_.table().pages(); }

 private:
  // In cache_sequences.cc.
  void Add(SequenceId id, Sequence sequence);
  void Remove(SequenceId id, Sequence& sequence);
  absl::Status Run(const Batched<CreateOp>& op);
  absl::Status Run(const GetOp& op);
  absl::Status Run(const AttachOp& op);
  absl::Status Run(const Batched<ForkOp>& op);
  absl::Status Run(const Batched<TruncateOp>& op);
  absl::Status Run(const Batched<ReleaseOp>& op);
  absl::Status Run(const ReserveOp& op);
  absl::Status Run(const ListOp& op);
  absl::Status Run(const DrainOp& op);
  // In cache_keys.cc.
  absl::Status Run(const PublishOp& op);
  absl::Status Run(const FindOp& op);
  absl::Status Run(const KeyPagesOp& op);
  void StartFrom(std::span<const PageKey> keys, Sequence& sequence);
  // In cache_tiers.cc.
  absl::Status Run(const Batched<FetchOp>& op);
  std::vector<Sequence*> Sleepers(const Operation& operation);
  absl::StatusOr<bool> WakeSleepers(const Operation& operation);
  int64_t NewPages(const Operation& operation);
  // In cache_store.cc.
  absl::Status Run(const Batched<ResumeOp>& op);
  absl::Status Run(const StoreOp& op);
  uint64_t TellStore(SequenceId id);  // Returns its Sequence::notes.
  void CutBefore(const absl::flat_hash_set<int32_t>& lost_pages);
  // In cache_rows.cc.
  absl::Status Run(const WriteOp& op);
  absl::Status Run(const ReadOp& op);
  absl::Status Run(const KeepOp& op);
  absl::Status Run(const DecodeOp& op);
  void AddRows(const WriteOp& op, Progress& progress, int64_t room);
  void AddRows(const ReadOp& op, Progress& progress, int64_t room);
  void AddRows(const KeepOp& op, Progress& progress, int64_t room);
  void AddItems(const DecodeOp& op, Progress& progress, int64_t room);

  // Whether `id` may be changed in this step, by something that leaves it `length` rows or more.
  bool CanChange(SequenceId id, int64_t length) const;

  const BackendOptions layout_;
  CostModel& costs_;
  StoreLink* const store_;  // Null if there is none.
  Directory directory_;
  PagePool pool_;
  StepBuilder builder_;
  CacheTotals totals_;
  bool step_has_operations_ = false;
  std::vector<Sequence*> opened_;  // By item, for the operation that is being applied.
  // Rows move out of these sequences' last pages in this step, so those are given up after it.
  std::vector<SequenceId> to_trim_;
};

}  // namespace mla
