#include "server/engine/cache.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"
#include "server/engine/cache_layout.h"

namespace mla {
namespace {

constexpr absl::StatusCode kOutOfRange = absl::StatusCode::kOutOfRange;

absl::Status CheckItem(const Sequence& sequence, int32_t layer, const DecodeOp::Item& item,
                       FieldPrefix prefix) {
  int64_t length = sequence.lengths[layer];
  if (item.write.count > 0) {
    MLA_RETURN_IF_ERROR(sequence.CheckWrite(item.id, layer, item.write, prefix));
    length = item.write.position + item.write.count;
  }
  for (size_t token = 0; token < item.visible_rows.size(); ++token) {
    if (item.visible_rows[token] > length) {
      return PastLengthError(kOutOfRange, prefix + absl::StrCat("visible_rows[", token, "]"),
                             item.visible_rows[token], item.id, layer, length);
    }
  }
  return absl::OkStatus();
}

std::array<int32_t, kMaxQueryTokens> VisibleRows(const DecodeOp::Item& item, int32_t length) {
  std::array<int32_t, kMaxQueryTokens> visible = {};
  for (int32_t token = 0; token < item.query_tokens; ++token) {
    visible[token] = item.visible_rows.empty()
                         ? std::max(0, length - (item.query_tokens - 1 - token))
                         : static_cast<int32_t>(item.visible_rows[token]);
  }
  return visible;
}

}  // namespace

Cache::Cache(const BackendOptions& layout)
    : layout_(layout),
      page_shift_(std::countr_zero(static_cast<uint32_t>(layout.page_tokens))),
      table_(layout.pages, layout.table_entries) {}

bool Cache::CanJoin(const Operation& operation) const {
  if (!step_has_operations_) return true;  // Spares a lone call the look-ups.
  if (const auto* op = std::get_if<DecodeOp>(&operation)) {
    const bool same_kernel =
        step_.items.empty() || (op->heads == step_.heads && op->precision == step_.precision &&
                                op->softmax_scale == step_.softmax_scale);
    return same_kernel && std::ranges::all_of(op->items, [&](const DecodeOp::Item& item) {
             return item.write.count == 0 ||
                    CanChange(item.id, item.write.position + item.write.count);
           });
  }
  if (const auto* op = std::get_if<WriteOp>(&operation)) {
    return CanChange(op->id, op->write.position + op->write.count);
  }
  if (const auto* op = std::get_if<TruncateOp>(&operation)) return CanChange(op->id, op->length);
  if (const auto* op = std::get_if<ReleaseOp>(&operation)) return CanChange(op->id, 0);
  return true;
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

absl::Status Cache::Apply(const Operation& operation, int64_t max_rows) {
  MLA_RETURN_IF_ERROR(std::visit([this](const auto& op) { return Run(op); }, operation));
  Continue(operation, 0, max_rows);
  return absl::OkStatus();
}

void Cache::Continue(const Operation& operation, int64_t first, int64_t max_rows) {
  step_has_operations_ = true;
  if (const auto* write = std::get_if<WriteOp>(&operation)) {
    AddRows(sequences_.at(write->id), write->layer, write->write, first, max_rows);
  } else if (const auto* read = std::get_if<ReadOp>(&operation); read && read->count > first) {
    step_.reads.push_back({.where = Name(sequences_.at(read->id), read->layer),
                           .position = static_cast<int32_t>(read->position + first),
                           .count = static_cast<int32_t>(std::min(read->count - first, max_rows)),
                           .data = read->data + first * DataBytes(layout_.format),
                           .scales = read->scales + first * ScaleBytes(layout_.format),
                           .pinned = read->pinned});
  }
}

void Cache::BeginStep() {
  step_.table_updates.clear();
  step_.page_copies.clear();
  step_.writes.clear();
  step_.reads.clear();
  step_.items.clear();
  copy_sources_.clear();
  step_has_operations_ = false;
  ++step_number_;
}

CacheStats Cache::stats() const {
  return {.total_pages = table_.total_pages(),
          .free_pages = table_.free_pages(),
          .shared_pages = table_.shared_pages(),
          .free_table_entries = table_.free_entries(),
          .sequences = static_cast<int32_t>(sequences_.size())};
}

absl::Status Cache::Run(const CreateOp& op) {
  MLA_RETURN_IF_ERROR(CheckNewSequence(op.id));
  sequences_.try_emplace(op.id, layout_.layers);
  return absl::OkStatus();
}

absl::Status Cache::Run(const GetOp& op) {
  MLA_ASSIGN_OR_RETURN(const Sequence* sequence, Find(op.id));
  std::ranges::copy(sequence->lengths, op.lengths);
  return absl::OkStatus();
}

absl::Status Cache::Run(const ForkOp& op) {
  MLA_ASSIGN_OR_RETURN(const Sequence* parent, Find(op.parent_id, {}, "parent_id"));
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
  sequences_.try_emplace(op.id, std::move(child));
  return absl::OkStatus();
}

absl::Status Cache::Run(const TruncateOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, Find(op.id));
  for (int32_t layer = 0; layer < layout_.layers; ++layer) {
    MLA_RETURN_IF_ERROR(sequence->CheckRevision(op.id, layer, op.revision));
  }
  std::ranges::fill(sequence->revisions, op.revision);
  for (int32_t& length : sequence->lengths) {
    length = static_cast<int32_t>(std::min<int64_t>(length, op.length));
  }
  table_.Shrink(sequence->list, PagesFor(sequence->LongestLayer()));
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReleaseOp& op) {
  if (const auto found = sequences_.find(op.id); found != sequences_.end()) {
    table_.Shrink(found->second.list, 0);
    sequences_.erase(found);
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const WriteOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, Find(op.id));
  MLA_RETURN_IF_ERROR(sequence->CheckWrite(op.id, op.layer, op.write));
  const PageEdit edit = EditFor(*sequence, op.layer, op.write);
  MLA_RETURN_IF_ERROR(EditPages({&edit, 1}));
  sequence->Accept(op.layer, op.write);
  return absl::OkStatus();
}

absl::Status Cache::Run(const ReadOp& op) {
  MLA_ASSIGN_OR_RETURN(Sequence* const sequence, Find(op.id));
  if (const int32_t length = sequence->lengths[op.layer]; op.position + op.count > length) {
    return PastLengthError(kOutOfRange, "position + count", op.position + op.count, op.id, op.layer,
                           length);
  }
  if (op.count > MaxReadRows(layout_.format)) {
    return absl::InvalidArgumentError(
        absl::StrCat("count is ", op.count, ", above the ", MaxReadRows(layout_.format),
                     " rows that fit in max_message_bytes, ", kMaxMessageBytes));
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const DecodeOp& op) {
  // Another core has just written the ids. One miss after another would cost more than all else.
  for (const DecodeOp::Item& item : op.items) __builtin_prefetch(item.id.data());
  std::vector<Sequence*> sequences(op.items.size());
  std::vector<PageEdit> edits;
  for (int32_t i = 0; i < std::ssize(op.items); ++i) {
    const DecodeOp::Item& item = op.items[i];
    MLA_ASSIGN_OR_RETURN(sequences[i], Find(item.id, {i}));
    MLA_RETURN_IF_ERROR(CheckItem(*sequences[i], op.layer, item, {i}));
    if (item.write.count > 0 && !KeepsPages(*sequences[i], op.layer, item.write)) {
      edits.push_back(EditFor(*sequences[i], op.layer, item.write));
    }
  }
  MLA_RETURN_IF_ERROR(EditPages(edits));

  step_.heads = op.heads;
  step_.softmax_scale = op.softmax_scale;
  step_.precision = op.precision;
  int64_t query = 0;
  for (size_t i = 0; i < op.items.size(); ++i) {
    const DecodeOp::Item& item = op.items[i];
    Sequence& sequence = *sequences[i];
    if (item.write.count > 0) {
      sequence.Accept(op.layer, item.write);
      AddRows(sequence, op.layer, item.write, 0, kAllRows);
    }
    step_.items.push_back({.where = Name(sequence, op.layer),
                           .query_tokens = item.query_tokens,
                           .visible = VisibleRows(item, sequence.lengths[op.layer]),
                           .query = op.query.From(query),
                           .output = op.output + query * kLatentValues * sizeof(uint16_t),
                           .lse = op.lse == nullptr ? nullptr : op.lse + query * sizeof(float),
                           .output_pinned = op.output_pinned});
    query += item.query_tokens * op.heads;
  }
  return absl::OkStatus();
}

absl::StatusOr<Sequence*> Cache::Find(SequenceId id, FieldPrefix prefix, absl::string_view field) {
  if (const auto found = sequences_.find(id); found != sequences_.end()) return &found->second;
  return absl::NotFoundError(absl::StrCat(prefix + field, " ", Quoted(id), " names no sequence"));
}

absl::Status Cache::CheckNewSequence(SequenceId id) const {
  if (sequences_.contains(id)) {
    return absl::AlreadyExistsError(absl::StrCat("sequence_id ", Quoted(id), " is in use"));
  }
  if (sequences_.size() >= kMaxSequences) {
    return absl::ResourceExhaustedError(absl::StrCat("sequence_id ", Quoted(id),
                                                     " would be number ", sequences_.size() + 1,
                                                     ", above max_sequences, ", kMaxSequences));
  }
  return absl::OkStatus();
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
          .size = PagesFor(std::max(others, end)),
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
                    int64_t max_rows) {
  if (write.count == first) return;
  step_.writes.push_back({Name(sequence, layer), static_cast<int32_t>(write.position + first),
                          static_cast<int32_t>(std::min(write.count - first, max_rows)),
                          write.rows.From(first)});
}

SequenceLayer Cache::Name(Sequence& sequence, int32_t layer) const {
  sequence.last_step = step_number_;
  return {sequence.list.extent.begin, layer};
}

}  // namespace mla
