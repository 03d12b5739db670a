#include "server/cache/cache.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"

namespace mla {
namespace {

constexpr absl::StatusCode kOutOfRange = absl::StatusCode::kOutOfRange;

}  // namespace

Cache::Cache(const BackendOptions& layout, CostModel& costs)
    : layout_(layout), costs_(costs), pool_(layout), builder_(layout.rows(), costs) {}

void Cache::BeginStep() {
  builder_.Begin();
  step_has_operations_ = false;
}

bool Cache::CanJoin(const Operation& operation) const {
  if (!step_has_operations_) return true;  // Spares a lone call the look-ups.
  if (const auto* op = std::get_if<DecodeOp>(&operation)) {
    return builder_.SuitsKernel(*op) &&
           std::ranges::all_of(op->items, [&](const DecodeOp::Item& item) {
             return item.write.count == 0 ||
                    CanChange(item.id, item.write.position + item.write.count);
           });
  }
  if (const auto* op = std::get_if<WriteOp>(&operation)) {
    return CanChange(op->id, op->write.position + op->write.count);
  }
  if (const auto* op = std::get_if<TruncateOp>(&operation)) return CanChange(op->id, op->length);
  if (const auto* op = std::get_if<ReleaseOp>(&operation)) return CanChange(op->id, 0);
  if (const auto* op = std::get_if<ReserveOp>(&operation)) return CanChange(op->id, 0);
  return true;
}

bool Cache::CanChange(SequenceId id, int64_t length) const {
  const Sequence* const sequence = directory_.Peek(id);
  const int32_t kept_pages = pool_.PagesFor(std::min<int64_t>(length, kMaxSequenceTokens));
  return sequence == nullptr || builder_.CanChange(*sequence, kept_pages);
}

absl::Status Cache::Apply(const Operation& operation, Progress& progress, int64_t room) {
  MLA_RETURN_IF_ERROR(std::visit([this](const auto& op) { return Run(op); }, operation));
  builder_.NoteCopies();
  Continue(operation, progress, room);
  return absl::OkStatus();
}

void Cache::Continue(const Operation& operation, Progress& progress, int64_t room) {
  step_has_operations_ = true;
  const int64_t first = progress.rows;
  const auto take_rows = [&](int64_t all) {
    progress.rows = std::min(all, first + room);
    progress.done = progress.rows == all;
    return static_cast<int32_t>(progress.rows - first);
  };
  if (const auto* decode = std::get_if<DecodeOp>(&operation)) {
    AddItems(*decode, progress, room);
  } else if (const auto* write = std::get_if<WriteOp>(&operation)) {
    builder_.AddWrite(*directory_.Peek(write->id), write->layer, write->write, first,
                      take_rows(write->write.count));
  } else if (const auto* read = std::get_if<ReadOp>(&operation)) {
    builder_.AddRead(*directory_.Peek(read->id), *read, first, take_rows(read->count));
  } else {
    progress.done = true;
  }
  progress.begun = true;
}

void Cache::AddItems(const DecodeOp& op, Progress& progress, int64_t room) {
  int64_t spent = 0;
  for (bool fits = true; fits && progress.item < std::ssize(op.items);) {
    Sequence* const sequence =
        progress.begun ? directory_.Peek(op.items[progress.item].id) : opened_[progress.item];
    fits = builder_.AddAttention(*sequence, op, room, spent, progress);
  }
  progress.done = progress.item == std::ssize(op.items);
}

int64_t Cache::EstimateWork(const DecodeOp& op) const {
  int64_t work = 0;
  for (const DecodeOp::Item& item : op.items) {
    // One that does not exist, or is too short, will be refused, unless other calls come first.
    const Sequence* const sequence = directory_.Peek(item.id);
    const int64_t length = sequence == nullptr ? 0 : sequence->lengths[op.layer];
    work += costs_.Work(op, item, length + item.write.count);
  }
  return work;
}

std::vector<std::string> Cache::ReleaseIdle(Clock::duration lease) {
  std::vector<std::string> idle = directory_.IdleFor(lease);
  for (const std::string& id : idle) Run(ReleaseOp{id}).IgnoreError();
  return idle;
}

CacheStats Cache::stats() const {
  const PageTable& table = pool_.table();
  return {.total_pages = table.total_pages(),
          .free_pages = table.free_pages(),
          .shared_pages = table.shared_pages(),
          .free_table_entries = table.free_entries(),
          .sequences = directory_.size(),
          .draining = directory_.draining()};
}

absl::Status Cache::Run(const CreateOp& op) {
  MLA_RETURN_IF_ERROR(directory_.CheckNew(op.id));
  directory_.Add(op.id, Sequence(layout_.layers, op.owner));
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

absl::Status Cache::Run(const ForkOp& op) {
  constexpr NamingFields kParent = {.id = "parent_id", .owner = "parent_owner"};
  MLA_ASSIGN_OR_RETURN(const Sequence* parent,
                       directory_.Open(op.parent_id, op.parent_owner, kParent));
  MLA_RETURN_IF_ERROR(directory_.CheckNew(op.id));
  Sequence child(layout_.layers, op.owner);
  for (int32_t layer = 0; layer < layout_.layers; ++layer) {
    const int64_t held = parent->lengths[layer];
    const int64_t length = op.length.value_or(held);
    if (length > held) {
      return PastLengthError(kOutOfRange, "length", length, op.parent_id, layer, held);
    }
    child.lengths[layer] = static_cast<int32_t>(length);
  }
  MLA_RETURN_IF_ERROR(pool_.Share(*parent, child, builder_.edits()));
  builder_.Use(child);
  directory_.Add(op.id, std::move(child));
  return absl::OkStatus();
}

absl::Status Cache::Run(const TruncateOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, directory_.Open(op.id, op.owner));
  for (int32_t layer = 0; layer < layout_.layers; ++layer) {
    MLA_RETURN_IF_ERROR(sequence->CheckRevision(op.id, layer, op.revision));
  }
  for (int32_t layer = 0; layer < layout_.layers; ++layer) {
    const int64_t length = std::min<int64_t>(sequence->lengths[layer], op.length);
    sequence->Accept(layer, {.position = length, .revision = op.revision}, op.owner);
  }
  pool_.Trim(*sequence);
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReleaseOp& op) {
  if (directory_.Peek(op.id) == nullptr) return absl::OkStatus();
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, directory_.Open(op.id, op.owner));
  pool_.Release(*sequence);
  directory_.Remove(op.id);
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReserveOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, directory_.Open(op.id, op.owner));
  MLA_RETURN_IF_ERROR(pool_.Reserve(*sequence, op.tokens, builder_.edits()));
  builder_.Use(*sequence);
  return absl::OkStatus();
}

absl::Status Cache::Run(const ListOp& op) {
  directory_.List(op);
  return absl::OkStatus();
}

absl::Status Cache::Run(const DrainOp& op) {
  directory_.set_draining(op.draining);
  if (op.on_sequences) op.on_sequences(directory_.size());
  return absl::OkStatus();
}

absl::Status Cache::Run(const WriteOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, directory_.Open(op.id, op.owner));
  MLA_RETURN_IF_ERROR(sequence->CheckWrite(op.id, op.layer, op.write));
  const PageEdit edit = pool_.EditFor(*sequence, op.layer, op.write);
  MLA_RETURN_IF_ERROR(pool_.Edit({&edit, 1}, builder_.edits()));
  sequence->Accept(op.layer, op.write, op.owner);
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReadOp& op) {
  MLA_ASSIGN_OR_RETURN(const Sequence* sequence, directory_.Open(op.id, op.owner));
  if (const int32_t length = sequence->lengths[op.layer]; op.position + op.count > length) {
    return PastLengthError(kOutOfRange, "position + count", op.position + op.count, op.id, op.layer,
                           length);
  }
  if (op.count > MaxReadRows(layout_.rows())) {
    return InvalidRequest("count is ", op.count, ", above the ", MaxReadRows(layout_.rows()),
                          " rows that fit in max_message_bytes, ", kMaxMessageBytes);
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const DecodeOp& op) {
  // Another core has just written the ids, and missing the cache for each in turn would be slow.
  for (const DecodeOp::Item& item : op.items) __builtin_prefetch(item.id.data());
  opened_.resize(op.items.size());
  std::vector<PageEdit> edits;
  for (int32_t i = 0; i < std::ssize(op.items); ++i) {
    const DecodeOp::Item& item = op.items[i];
    MLA_ASSIGN_OR_RETURN(opened_[i], directory_.Open(item.id, item.owner, {.prefix = {i}}));
    MLA_RETURN_IF_ERROR(opened_[i]->CheckItem(op.layer, item, {i}));
    if (item.write.count > 0 && !pool_.KeepsPages(*opened_[i], op.layer, item.write)) {
      edits.push_back(pool_.EditFor(*opened_[i], op.layer, item.write));
    }
  }
  MLA_RETURN_IF_ERROR(pool_.Edit(edits, builder_.edits()));

  for (size_t i = 0; i < op.items.size(); ++i) {
    const DecodeOp::Item& item = op.items[i];
    if (item.write.count == 0) continue;
    opened_[i]->Accept(op.layer, item.write, item.owner);
    builder_.AddWrite(*opened_[i], op.layer, item.write, 0, static_cast<int32_t>(item.write.count));
  }
  return absl::OkStatus();
}

}  // namespace mla
