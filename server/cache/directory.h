// The sequences by their ids: which exist, whether more may be made, and how long each has been
// idle.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/cache/operation.h"
#include "server/cache/sequence.h"

namespace mla {

// A pointer to a sequence is valid until the next Add. Engine thread only.
class Directory {
 public:
  // Null if there is none. This does not renew its lease.
  Sequence* Peek(SequenceId id) { return Find(id); }
  const Sequence* Peek(SequenceId id) const { return Find(id); }
  // For a call that names the sequence and gives `caller` as its owner: NOT_FOUND or ABORTED, or
  // else the sequence. Renews its lease.
  absl::StatusOr<Sequence*> Open(SequenceId id, Owner caller, const NamingFields& fields = {}) {
    Sequence* const sequence = Peek(id);
    if (sequence != nullptr) {
      sequence->last_named = sequence->last_used = clock_;
      if (sequence->Admits(caller) && !sequence->hidden) return sequence;
    }
    return Refusal(id, caller, fields);
  }

  // For the call's item `prefix`, whose earlier ones will each add a sequence too. A hidden
  // one with that id is no obstacle, but must be removed before Add.
  absl::Status CheckNew(SequenceId id, FieldPrefix prefix) const;
  void Add(SequenceId id, Sequence sequence);  // Once CheckNew has passed.
  void Remove(SequenceId id);                  // It must hold no pages.
  void List(const ListOp& op, absl::FunctionRef<int32_t(const Sequence&)> own_pages) const;

  void ForEach(absl::FunctionRef<void(SequenceId, Sequence&)> visit);

  int32_t size() const { return static_cast<int32_t>(sequences_.size()); }
  bool draining() const { return draining_; }
  void set_draining(bool draining) { draining_ = draining; }

  // Sequences grow idle only by the time that is passed in here.
  void PassTime(Clock::duration time) { clock_ += time; }
  void Renew(SequenceId id);
  void Renew(const Operation& operation);
  // For a sequence that a waiting or running call names: renews it, and counts it as used.
  void Use(SequenceId id);
  void Use(const Operation& operation);
  // Renews every lease, but leaves the idle times that List reports.
  void RenewAll() { all_renewed_ = clock_; }
  std::vector<std::string> IdleFor(Clock::duration lease) const;
  // Those that are not parked and that no call has used for `time`, the longest unused first.
  void ForEachUnused(Clock::duration time, absl::FunctionRef<void(Sequence&)> visit);

 private:
  struct Entry;
  using Named = std::pair<const std::string, Entry>;
  struct Entry {
    Sequence sequence;
    // The entry that was last looked for after this one. Valid while `changes_` stays the same.
    Named* next = nullptr;
    uint64_t next_changes = 0;
  };

  // The layers of a token name the same sequences in the same order, so following `next` nearly
  // always spares the hash and the probe.
  Sequence* Find(SequenceId id) const {
    const Entry* const last = last_found_;
    if (last == nullptr || last->next_changes != changes_ || last->next->first != id) {
      return Search(id);
    }
    last_found_ = &last->next->second;
    return &last_found_->sequence;
  }
  Sequence* Search(SequenceId id) const;
  void ForgetOrder();
  absl::Status Refusal(SequenceId id, Owner caller, const NamingFields& fields) const;

  // A look-up notes the order in these, and changes nothing else.
  mutable absl::flat_hash_map<std::string, Entry> sequences_;
  mutable Entry* last_found_ = nullptr;
  uint64_t changes_ = 1;
  absl::btree_set<std::string> ordered_ids_;
  bool draining_ = false;
  Clock::duration clock_{};
  Clock::duration all_renewed_{};
};

}  // namespace mla
