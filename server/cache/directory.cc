#include "server/cache/directory.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"

namespace mla {

Sequence* Directory::Search(SequenceId id) const {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return nullptr;
  if (last_found_ != nullptr) {
    last_found_->next = &*found;
    last_found_->next_changes = changes_;
  }
  last_found_ = &found->second;
  return &last_found_->sequence;
}

void Directory::ForgetOrder() {
  last_found_ = nullptr;
  ++changes_;
}

absl::Status Directory::Refusal(SequenceId id, Owner caller, const NamingFields& fields) const {
  const Sequence* const sequence = Peek(id);
  if (sequence != nullptr && !sequence->Admits(caller)) {
    return NotOwnerError(fields.prefix + fields.owner, caller, id, sequence->owner);
  }
  return WithReason(
      Reason::kSequenceNotFound,
      absl::NotFoundError(absl::StrCat(
          fields.prefix + fields.id, " ", Quoted(id),
          sequence == nullptr
              ? " names no sequence"
              : " may have lost rows in a restart or to a damaged store: call ResumeSequences")));
}

absl::Status Directory::CheckNew(SequenceId id, FieldPrefix prefix) const {
  const Sequence* const old = Peek(id);
  if (old != nullptr && !old->hidden) {
    return WithReason(
        Reason::kSequenceExists,
        absl::AlreadyExistsError(absl::StrCat(prefix + "sequence_id ", Quoted(id), " is in use")));
  }
  if (draining_) {
    return WithReason(Reason::kDraining,
                      absl::FailedPreconditionError(
                          absl::StrCat("the server is draining, and takes no new sequence such as ",
                                       prefix + "sequence_id ", Quoted(id))));
  }
  if (const int32_t number = size() + std::max(prefix.item, 0) + 1; number > kMaxSequences) {
    return CacheFull(prefix + "sequence_id ", Quoted(id), " would be number ", number,
                     ", above max_sequences, ", kMaxSequences);
  }
  return absl::OkStatus();
}

void Directory::Add(SequenceId id, Sequence sequence) {
  sequence.last_named = sequence.last_used = clock_;
  ForgetOrder();
  sequences_.try_emplace(id, Entry{std::move(sequence)});
  ordered_ids_.emplace(id);
}

void Directory::Remove(SequenceId id) {
  ForgetOrder();
  ordered_ids_.erase(id);
  sequences_.erase(id);
}

void Directory::List(const ListOp& op,
                     absl::FunctionRef<int32_t(const Sequence&)> own_pages) const {
  auto id = op.after < op.prefix ? ordered_ids_.lower_bound(op.prefix)
                                 : ordered_ids_.upper_bound(op.after);
  const auto listed = [&] { return id != ordered_ids_.end() && absl::StartsWith(*id, op.prefix); };
  for (int32_t left = op.most; left > 0 && listed();) {
    const Sequence& sequence = sequences_.at(*id).sequence;
    const SequenceSummary summary = {*id++, sequence.LongestLayer(),
                                     static_cast<int32_t>(sequence.list.pages.size()),
                                     clock_ - sequence.last_named, own_pages(sequence)};
    op.on_sequence(summary, --left == 0 && listed());
  }
}

void Directory::Renew(SequenceId id) {
  if (Sequence* const sequence = Peek(id)) sequence->last_named = clock_;
}

void Directory::Renew(const Operation& operation) {
  ForEachSequence(operation, [&](SequenceId id) { Renew(id); });
}

void Directory::Use(SequenceId id) {
  if (Sequence* const sequence = Peek(id)) sequence->last_named = sequence->last_used = clock_;
}

void Directory::Use(const Operation& operation) {
  ForEachSequence(operation, [&](SequenceId id) { Use(id); });
}

void Directory::ForEach(absl::FunctionRef<void(SequenceId, Sequence&)> visit) {
  for (auto& [id, entry] : sequences_) visit(id, entry.sequence);
}

void Directory::ForEachUnused(Clock::duration time, absl::FunctionRef<void(Sequence&)> visit) {
  std::vector<Sequence*> unused;
  for (auto& [id, entry] : sequences_) {
    Sequence& sequence = entry.sequence;
    const bool parked = sequence.list.state == PageList::State::kParked;
    if (!parked && clock_ - sequence.last_used >= time) unused.push_back(&sequence);
  }
  std::ranges::sort(unused, {}, &Sequence::last_used);
  for (Sequence* const sequence : unused) visit(*sequence);
}

std::vector<std::string> Directory::IdleFor(Clock::duration lease) const {
  std::vector<std::string> idle;
  for (const auto& [id, entry] : sequences_) {
    if (clock_ - std::max(entry.sequence.last_named, all_renewed_) >= lease) idle.push_back(id);
  }
  return idle;
}

}  // namespace mla
