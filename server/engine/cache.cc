#include "server/engine/cache.h"

#include <algorithm>
#include <bit>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/engine/attention_work.h"
#include "server/engine/cache_layout.h"

namespace mla {
namespace {

constexpr absl::StatusCode kOutOfRange = absl::StatusCode::kOutOfRange;

}  // namespace

Cache::Cache(const BackendOptions& layout)
    : layout_(layout),
      page_shift_(std::countr_zero(static_cast<uint32_t>(layout.page_tokens))),
      table_(layout.pages, layout.table_entries) {}

bool Cache::CanJoin(const Operation& operation) const {
  if (!step_has_operations_) return true;  // Spares a lone call the look-ups.
  if (const auto* op = std::get_if<DecodeOp>(&operation)) {
    return SuitsKernel(*op) && std::ranges::all_of(op->items, [&](const DecodeOp::Item& item) {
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

bool Cache::SuitsKernel(const DecodeOp& op) const {
  return !step_.attends() || (op.heads == step_.heads && op.precision == step_.precision &&
                              op.softmax_scale == step_.softmax_scale);
}

bool Cache::CanChange(SequenceId id, int64_t length) const {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return true;
  const Sequence& sequence = found->second;
  if (sequence.last_step == step_number_) return false;
  if (copy_sources_.empty() || length > kMaxSequenceTokens) return true;
  const std::vector<int32_t>& pages = sequence.list.pages;
  for (size_t i = PagesFor(length); i < pages.size(); ++i) {
    if (copy_sources_.contains(pages[i])) return false;
  }
  return true;
}

absl::Status Cache::Apply(const Operation& operation, Progress& progress, int64_t room) {
  MLA_RETURN_IF_ERROR(std::visit([this](const auto& op) { return Run(op); }, operation));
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
    AddRows(sequences_.at(write->id), write->layer, write->write, first,
            take_rows(write->write.count));
  } else if (const auto* read = std::get_if<ReadOp>(&operation); read && read->count > 0) {
    step_.reads.push_back({.where = Name(sequences_.at(read->id), read->layer),
                           .position = static_cast<int32_t>(read->position + first),
                           .count = take_rows(read->count),
                           .data = read->data + first * DataBytes(layout_.format),
                           .scales = read->scales + first * ScaleBytes(layout_.format),
                           .pinned = read->pinned});
  } else {
    progress.done = true;
  }
  progress.begun = true;
}

int64_t Cache::EstimateWork(const DecodeOp& op) const {
  int64_t work = 0;
  for (const DecodeOp::Item& item : op.items) {
    // One that does not exist, or is too short, will be refused, unless other calls come first.
    const auto found = sequences_.find(item.id);
    const int64_t length = found == sequences_.end() ? 0 : found->second.lengths[op.layer];
    work += WorkOf(item, op.heads, length + item.write.count);
  }
  return work;
}

void Cache::Renew(SequenceId id) {
  const auto found = sequences_.find(id);
  if (found != sequences_.end()) found->second.last_named = clock_;
}

void Cache::Renew(const Operation& operation) {
  ForEachSequence(operation, [&](SequenceId id) { Renew(id); });
}

std::vector<std::string> Cache::ReleaseIdle(Clock::duration lease) {
  std::vector<std::string> idle;
  for (const auto& [id, sequence] : sequences_) {
    if (clock_ - std::max(sequence.last_named, all_renewed_) >= lease) idle.push_back(id);
  }
  for (const std::string& id : idle) Run(ReleaseOp{id}).IgnoreError();
  return idle;
}

void Cache::BeginStep() {
  step_.table_updates.clear();
  step_.page_copies.clear();
  step_.writes.clear();
  step_.reads.clear();
  step_.items.clear();
  step_.sparse_items.clear();
  step_work_ = 0;
  copy_sources_.clear();
  step_has_operations_ = false;
  ++step_number_;
}

CacheStats Cache::stats() const {
  return {.total_pages = table_.total_pages(),
          .free_pages = table_.free_pages(),
          .shared_pages = table_.shared_pages(),
          .free_table_entries = table_.free_entries(),
          .sequences = static_cast<int32_t>(sequences_.size()),
          .draining = draining_};
}

absl::Status Cache::Run(const CreateOp& op) {
  MLA_RETURN_IF_ERROR(CheckNewSequence(op.id));
  Add(op.id, op.owner, Sequence(layout_.layers));
  return absl::OkStatus();
}

absl::Status Cache::Run(const GetOp& op) {
  MLA_ASSIGN_OR_RETURN(const Sequence* sequence, Find(op.id));
  op.on_state(sequence->State());
  return absl::OkStatus();
}

absl::Status Cache::Run(const AttachOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, Find(op.id));
  if (sequence->owner != op.previous_owner && sequence->owner != op.owner) {
    return NotOwnerError("previous_owner", op.previous_owner, op.id, sequence->owner);
  }
  sequence->owner = op.owner;
  op.on_state(sequence->State());
  return absl::OkStatus();
}

absl::Status Cache::Run(const ForkOp& op) {
  MLA_ASSIGN_OR_RETURN(const Sequence* parent, Find(op.parent_id, {}, "parent_id"));
  MLA_RETURN_IF_ERROR(parent->CheckOwner(op.parent_id, op.parent_owner, {}, "parent_owner"));
  MLA_RETURN_IF_ERROR(CheckNewSequence(op.id));
  Sequence child(layout_.layers);
  for (int32_t layer = 0; layer < layout_.layers; ++layer) {
    const int64_t held = parent->lengths[layer];
    const int64_t length = op.length.value_or(held);
    if (length > held) {
      return PastLengthError(kOutOfRange, "length", length, op.parent_id, layer, held);
    }
    child.lengths[layer] = static_cast<int32_t>(length);
  }
  MLA_ASSIGN_OR_RETURN(child.list,
                       table_.Share(parent->list, PagesFor(child.LongestLayer()), step_));
  child.last_step = step_number_;
  Add(op.id, op.owner, std::move(child));
  return absl::OkStatus();
}

absl::Status Cache::Run(const TruncateOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, Find(op.id));
  MLA_RETURN_IF_ERROR(sequence->CheckOwner(op.id, op.owner));
  for (int32_t layer = 0; layer < layout_.layers; ++layer) {
    MLA_RETURN_IF_ERROR(sequence->CheckRevision(op.id, layer, op.revision));
  }
  for (int32_t layer = 0; layer < layout_.layers; ++layer) {
    sequence->AcceptRevision(layer, op.revision, op.owner);
    int32_t& length = sequence->lengths[layer];
    length = static_cast<int32_t>(std::min<int64_t>(length, op.length));
  }
  table_.Shrink(sequence->list, PagesHeld(*sequence, sequence->LongestLayer()));
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReleaseOp& op) {
  if (const auto found = sequences_.find(op.id); found != sequences_.end()) {
    MLA_RETURN_IF_ERROR(found->second.CheckOwner(op.id, op.owner));
    table_.Shrink(found->second.list, 0);
    ordered_ids_.erase(found->first);
    sequences_.erase(found);
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReserveOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, Find(op.id));
  MLA_RETURN_IF_ERROR(sequence->CheckOwner(op.id, op.owner));
  // Shared pages that some layer has still to fill are copied now.
  const int32_t shortest = std::ranges::min(sequence->lengths);
  const int32_t used = PagesFor(sequence->LongestLayer());
  const int32_t write_begin = shortest >> page_shift_;
  const PageEdit edit = {.list = &sequence->list,
                         .size = std::max(used, PagesFor(op.tokens)),
                         .write_begin = write_begin,
                         .write_end = op.tokens > shortest ? PagesFor(op.tokens) : write_begin,
                         .keep_end = used};
  MLA_RETURN_IF_ERROR(EditPages({&edit, 1}));
  sequence->reserved_tokens = static_cast<int32_t>(op.tokens);
  sequence->last_step = step_number_;
  return absl::OkStatus();
}

absl::Status Cache::Run(const ListOp& op) {
  auto id = op.after < op.prefix ? ordered_ids_.lower_bound(op.prefix)
                                 : ordered_ids_.upper_bound(op.after);
  const auto listed = [&] { return id != ordered_ids_.end() && absl::StartsWith(*id, op.prefix); };
  for (int32_t left = op.most; left > 0 && listed();) {
    const Sequence& sequence = sequences_.at(*id);
    const SequenceSummary summary = {*id++, sequence.LongestLayer(),
                                     static_cast<int32_t>(sequence.list.pages.size()),
                                     clock_ - sequence.last_named};
    op.on_sequence(summary, --left == 0 && listed());
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const DrainOp& op) {
  draining_ = op.draining;
  if (op.on_sequences) op.on_sequences(stats().sequences);
  return absl::OkStatus();
}

absl::Status Cache::Run(const WriteOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, Find(op.id));
  MLA_RETURN_IF_ERROR(sequence->CheckOwner(op.id, op.owner));
  MLA_RETURN_IF_ERROR(sequence->CheckWrite(op.id, op.layer, op.write));
  const PageEdit edit = EditFor(*sequence, op.layer, op.write);
  MLA_RETURN_IF_ERROR(EditPages({&edit, 1}));
  sequence->Accept(op.layer, op.write, op.owner);
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReadOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, Find(op.id));
  MLA_RETURN_IF_ERROR(sequence->CheckOwner(op.id, op.owner));
  if (const int32_t length = sequence->lengths[op.layer]; op.position + op.count > length) {
    return PastLengthError(kOutOfRange, "position + count", op.position + op.count, op.id, op.layer,
                           length);
  }
  if (op.count > MaxReadRows(layout_.format)) {
    return InvalidRequest("count is ", op.count, ", above the ", MaxReadRows(layout_.format),
                          " rows that fit in max_message_bytes, ", kMaxMessageBytes);
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const DecodeOp& op) {
  // Another core has just written the ids. One miss after another would cost more than all else.
  for (const DecodeOp::Item& item : op.items) __builtin_prefetch(item.id.data());
  found_.resize(op.items.size());
  std::vector<PageEdit> edits;
  for (int32_t i = 0; i < std::ssize(op.items); ++i) {
    const DecodeOp::Item& item = op.items[i];
    MLA_ASSIGN_OR_RETURN(found_[i], Find(item.id, {i}));
    MLA_RETURN_IF_ERROR(found_[i]->CheckItem(op.layer, item, {i}));
    if (item.write.count > 0 && !KeepsPages(*found_[i], op.layer, item.write)) {
      edits.push_back(EditFor(*found_[i], op.layer, item.write));
    }
  }
  MLA_RETURN_IF_ERROR(EditPages(edits));

  for (size_t i = 0; i < op.items.size(); ++i) {
    const NewRows& write = op.items[i].write;
    if (write.count == 0) continue;
    found_[i]->Accept(op.layer, write, op.items[i].owner);
    AddRows(*found_[i], op.layer, write, 0, write.count);
  }
  return absl::OkStatus();
}

absl::StatusOr<Sequence*> Cache::Find(SequenceId id, FieldPrefix prefix, absl::string_view field) {
  if (const auto found = sequences_.find(id); found != sequences_.end()) {
    found->second.last_named = clock_;
    return &found->second;
  }
  return WithReason(
      Reason::kSequenceNotFound,
      absl::NotFoundError(absl::StrCat(prefix + field, " ", Quoted(id), " names no sequence")));
}

absl::Status Cache::CheckNewSequence(SequenceId id) const {
  if (sequences_.contains(id)) {
    return WithReason(Reason::kSequenceExists, absl::AlreadyExistsError(absl::StrCat(
                                                   "sequence_id ", Quoted(id), " is in use")));
  }
  if (draining_) {
    return WithReason(
        Reason::kDraining,
        absl::FailedPreconditionError(absl::StrCat(
            "the server is draining, and takes no new sequence such as sequence_id ", Quoted(id))));
  }
  if (sequences_.size() >= kMaxSequences) {
    return WithReason(Reason::kCacheFull,
                      absl::ResourceExhaustedError(absl::StrCat(
                          "sequence_id ", Quoted(id), " would be number ", sequences_.size() + 1,
                          ", above max_sequences, ", kMaxSequences)));
  }
  return absl::OkStatus();
}

void Cache::Add(SequenceId id, Owner owner, Sequence sequence) {
  sequence.owner = owner;
  sequence.last_named = clock_;
  sequences_.try_emplace(id, std::move(sequence));
  ordered_ids_.emplace(id);
}

int32_t Cache::PagesHeld(const Sequence& sequence, int64_t tokens) const {
  return PagesFor(std::max<int64_t>(tokens, sequence.reserved_tokens));
}

int32_t Cache::PagesFor(int64_t tokens) const {
  return static_cast<int32_t>((tokens + layout_.page_tokens - 1) >> page_shift_);
}

// Nearly every row that a decode appends does. Sharers that let go in the same call only make this
// too cautious, and none can appear.
bool Cache::KeepsPages(const Sequence& sequence, int32_t layer, const NewRows& write) const {
  const int64_t end = write.position + write.count;
  const std::vector<int32_t>& pages = sequence.list.pages;
  if (end < sequence.lengths[layer] || PagesFor(end) > std::ssize(pages)) return false;
  return std::none_of(pages.begin() + (write.position >> page_shift_),
                      pages.begin() + PagesFor(end),
                      [&](int32_t page) { return table_.IsShared(page); });
}

PageEdit Cache::EditFor(Sequence& sequence, int32_t layer, const NewRows& write) const {
  // A page holds every layer, so the other layers' rows keep it alive and must survive a copy.
  const int64_t others = sequence.LongestLayerBut(layer);
  const int64_t end = write.position + write.count;
  const auto write_begin = static_cast<int32_t>(write.position / layout_.page_tokens);
  return {.list = &sequence.list,
          .size = PagesHeld(sequence, std::max(others, end)),
          .write_begin = write_begin,
          .write_end = write.count == 0 ? write_begin : PagesFor(end),
          .keep_end = PagesFor(std::max(others, write.position))};
}

absl::Status Cache::EditPages(std::span<const PageEdit> edits) {
  const size_t earlier_copies = step_.page_copies.size();
  MLA_RETURN_IF_ERROR(table_.Edit(edits, step_));
  for (const PageCopy& copy : std::span(step_.page_copies).subspan(earlier_copies)) {
    copy_sources_.insert(copy.from);
  }
  return absl::OkStatus();
}

void Cache::AddRows(Sequence& sequence, int32_t layer, const NewRows& write, int64_t first,
                    int64_t count) {
  if (count == 0) return;
  step_.writes.push_back({Name(sequence, layer), static_cast<int32_t>(write.position + first),
                          static_cast<int32_t>(count), write.rows.From(first)});
}

void Cache::AddItems(const DecodeOp& op, Progress& progress, int64_t room) {
  step_.heads = op.heads;
  step_.softmax_scale = op.softmax_scale;
  step_.precision = op.precision;
  int64_t work = 0;
  for (bool fits = true; fits && progress.item < std::ssize(op.items);) {
    Sequence& sequence =
        progress.begun ? sequences_.at(op.items[progress.item].id) : *found_[progress.item];
    fits = AddAttention(op, Name(sequence, op.layer), sequence.lengths[op.layer], room, work,
                        progress, step_);
  }
  step_work_ += work;
  progress.done = progress.item == std::ssize(op.items);
}

SequenceLayer Cache::Name(Sequence& sequence, int32_t layer) const {
  sequence.last_step = step_number_;
  return {sequence.list.extent.begin, layer};
}

}  // namespace mla
