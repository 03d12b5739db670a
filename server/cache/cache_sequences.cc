// The cache's operations on whole sequences.
#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/cache/cache.h"

namespace mla {

void Cache::Add(SequenceId id, Sequence sequence) {
  if (Sequence* const hidden = directory_.Peek(id)) Remove(id, *hidden);
  if (store_ != nullptr) sequence.notes = store_->notes();  // One may release an earlier `id`.
  directory_.Add(id, std::move(sequence));
}

void Cache::Remove(SequenceId id, Sequence& sequence) {
  if (sequence.saved) store_->Note(id, nullptr);
  pool_.Release(sequence);
  directory_.Remove(id);
}

absl::Status Cache::Run(const Batched<CreateOp>& op) {
  for (size_t i = 0; i < op.items.size(); ++i) {
    MLA_RETURN_IF_ERROR(directory_.CheckNew(op.items[i].id, op.PrefixOf(i)));
  }
  for (const CreateOp& item : op.items) {
    Sequence sequence(layout_.layers, item.owner);
    if (!item.keys.empty()) {
      StartFrom(item.keys, sequence);
      item.on_state(sequence.State());
    }
    Add(item.id, std::move(sequence));
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const GetOp& op) {
  MLA_ASSIGN_OR_RETURN(const Sequence* sequence, directory_.Open(op.id, Owner::kNone));
  op.on_state(sequence->State());
  return absl::OkStatus();
}

absl::Status Cache::Run(const AttachOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, directory_.Open(op.id, Owner::kNone));
  if (sequence->owner != op.previous_owner && sequence->owner != op.owner) {
    return NotOwnerError("previous_owner", op.previous_owner, op.id, sequence->owner);
  }
  sequence->owner = op.owner;
  op.on_state(sequence->State());
  return absl::OkStatus();
}

absl::Status Cache::Run(const Batched<ForkOp>& op) {
  opened_.resize(op.items.size());
  std::vector<Sequence> children;
  children.reserve(op.items.size());
  for (size_t i = 0; i < op.items.size(); ++i) {
    const ForkOp& item = op.items[i];
    const NamingFields parent_fields = {op.PrefixOf(i), "parent_id", "parent_owner"};
    MLA_ASSIGN_OR_RETURN(opened_[i],
                         directory_.Open(item.parent_id, item.parent_owner, parent_fields));
    MLA_RETURN_IF_ERROR(directory_.CheckNew(item.id, op.PrefixOf(i)));
    Sequence& child = children.emplace_back(layout_.layers, item.owner);
    for (int32_t layer = 0; layer < layout_.layers; ++layer) {
      const int64_t held = opened_[i]->lengths[layer];
      const int64_t length = item.length.value_or(held);
      if (length > held) {
        return PastLengthError(absl::StatusCode::kOutOfRange, op.PrefixOf(i) + "length", length,
                               item.parent_id, layer, held);
      }
      child.lengths[layer] = static_cast<int32_t>(length);
    }
  }
  Step& step = builder_.edits();
  const size_t earlier_updates = step.table_updates.size();
  for (size_t i = 0; i < children.size(); ++i) {
    if (absl::Status shared = pool_.Share(*opened_[i], children[i], step); !shared.ok()) {
      for (Sequence& child : children) pool_.Release(child);
      step.table_updates.resize(earlier_updates);
      return shared;
    }
  }
  for (size_t i = 0; i < children.size(); ++i) {
    builder_.Use(children[i]);
    Add(op.items[i].id, std::move(children[i]));
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const Batched<TruncateOp>& op) {
  opened_.resize(op.items.size());
  for (size_t i = 0; i < op.items.size(); ++i) {
    const TruncateOp& item = op.items[i];
    MLA_ASSIGN_OR_RETURN(opened_[i], directory_.Open(item.id, item.owner, {op.PrefixOf(i)}));
    for (int32_t layer = 0; layer < layout_.layers; ++layer) {
      MLA_RETURN_IF_ERROR(opened_[i]->CheckRevision(item.id, layer, item.revision, op.PrefixOf(i)));
    }
  }
  for (size_t i = 0; i < op.items.size(); ++i) {
    const TruncateOp& item = op.items[i];
    Sequence& sequence = *opened_[i];
    for (int32_t layer = 0; layer < layout_.layers; ++layer) {
      const int64_t length = std::min<int64_t>(sequence.lengths[layer], item.LengthOf(layer));
      sequence.Accept(layer, {.position = length, .revision = item.revision, .epoch = item.epoch},
                      item.owner);
    }
    sequence.behind = false;
    pool_.Trim(sequence);
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const Batched<ReleaseOp>& op) {
  for (const ReleaseOp& item : op.items) {
    Sequence* const sequence = directory_.Peek(item.id);
    if (sequence == nullptr) continue;
    if (sequence->Admits(item.owner)) {
      Remove(item.id, *sequence);
      continue;
    }
    absl::Status refusal = directory_.Open(item.id, item.owner).status();
    if (!item.on_not_owner) return refusal;
    item.on_not_owner();
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReserveOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, directory_.Open(op.id, op.owner));
  MLA_RETURN_IF_ERROR(pool_.Reserve(*sequence, op.tokens, builder_.edits()));
  builder_.Use(*sequence);
  return absl::OkStatus();
}

absl::Status Cache::Run(const ListOp& op) {
  directory_.List(op, [&](const Sequence& sequence) { return pool_.OwnPages(sequence); });
  return absl::OkStatus();
}

absl::Status Cache::Run(const DrainOp& op) {
  directory_.set_draining(op.draining);
  if (op.on_sequences) op.on_sequences(directory_.size());
  return absl::OkStatus();
}

}  // namespace mla
