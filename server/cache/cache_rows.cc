// The cache's operations on rows. Run checks every item, and then takes the pages and sets the
// lengths for all of them. The rows follow, in as many steps as they need.
#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/cache/cache.h"
#include "server/cache/cache_layout.h"

namespace mla {
namespace {

// Rows [first, first + count) of one item, in one layer.
template <typename Item>
struct Piece {
  const Item& item;
  int32_t layer_index;  // In the transfer's list.
  int32_t layer;
  int32_t first;
  int32_t count;
};

// Calls `add` with the pieces that make up the transfer's next `room` rows. During each call,
// `progress.rows` is the number of the piece's first row.
template <typename Item, typename Add>
void TakePieces(const Transfer<Item>& op, Progress& progress, int64_t room, Add add) {
  const int64_t end = std::min(op.row_count(), progress.rows + room);
  const auto items = static_cast<int32_t>(op.items.size());
  while (progress.rows < end) {
    const Item& item = op.items[progress.item % items];
    const int32_t index = progress.item / items;
    const auto count =
        static_cast<int32_t>(std::min(item.row_count() - progress.token, end - progress.rows));
    if (count > 0) add(Piece<Item>{item, index, op.layers[index], progress.token, count});
    progress.rows += count;
    progress.token += count;
    if (progress.token == item.row_count()) {
      ++progress.item;
      progress.token = 0;
    }
  }
  progress.done = progress.rows == op.row_count();
}

}  // namespace

absl::Status Cache::Run(const WriteOp& op) {
  opened_.resize(op.items.size());
  std::vector<PageEdit> edits;
  edits.reserve(op.items.size());
  for (size_t i = 0; i < op.items.size(); ++i) {
    const WriteItem& item = op.items[i];
    MLA_ASSIGN_OR_RETURN(opened_[i], directory_.Open(item.id, item.owner, {op.PrefixOf(i)}));
    for (const int32_t layer : op.layers) {
      MLA_RETURN_IF_ERROR(opened_[i]->CheckWrite(item.id, layer, item.write, op.PrefixOf(i)));
    }
    edits.push_back(pool_.EditFor(*opened_[i], op.layers, item.write));
  }
  MLA_RETURN_IF_ERROR(pool_.Edit(edits, builder_.edits()));
  for (size_t i = 0; i < op.items.size(); ++i) {
    const WriteItem& item = op.items[i];
    for (const int32_t layer : op.layers) opened_[i]->Accept(layer, item.write, item.owner);
  }
  return absl::OkStatus();
}

void Cache::AddRows(const WriteOp& op, Progress& progress, int64_t room) {
  TakePieces(op, progress, room, [&](const Piece<WriteItem>& piece) {
    const NewRows& write = piece.item.write;
    builder_.AddWrite(*directory_.Peek(piece.item.id), piece.layer, write.position + piece.first,
                      piece.count,
                      write.rows.From(piece.layer_index * op.layer_rows + piece.first));
    builder_.AddKeys(op.keys, progress.keys);
  });
}

absl::Status Cache::Run(const ReadOp& op) {
  for (size_t i = 0; i < op.items.size(); ++i) {
    const ReadItem& item = op.items[i];
    MLA_ASSIGN_OR_RETURN(const Sequence* sequence,
                         directory_.Open(item.id, item.owner, {op.PrefixOf(i)}));
    for (const int32_t layer : op.layers) {
      if (item.position + item.count <= sequence->lengths[layer]) continue;
      return PastLengthError(absl::StatusCode::kOutOfRange, op.PrefixOf(i) + "position + count",
                             item.position + item.count, item.id, layer, sequence->lengths[layer]);
    }
  }
  if (op.row_count() > MaxReadRows(layout_.rows())) {
    return InvalidRequest(op.numbered ? "layers times the sum of count" : "count", " is ",
                          op.row_count(), ", above the ", MaxReadRows(layout_.rows()),
                          " rows that fit in max_message_bytes, ", kMaxMessageBytes);
  }
  return absl::OkStatus();
}

void Cache::AddRows(const ReadOp& op, Progress& progress, int64_t room) {
  TakePieces(op, progress, room, [&](const Piece<ReadItem>& piece) {
    builder_.AddRead(*directory_.Peek(piece.item.id), piece.layer,
                     piece.item.position + piece.first, piece.count, op, progress);
  });
}

absl::Status Cache::Run(const KeepOp& op) {
  opened_.assign(op.items.size(), nullptr);  // A retry's stays null.
  std::vector<PageEdit> edits;
  for (size_t i = 0; i < op.items.size(); ++i) {
    const KeptPath& item = op.items[i];
    MLA_ASSIGN_OR_RETURN(Sequence* const sequence,
                         directory_.Open(item.id, item.owner, {op.PrefixOf(i)}));
    if (sequence->HasKept(op.layers, item)) continue;
    MLA_RETURN_IF_ERROR(sequence->CheckPath(op.layers, item, op.PrefixOf(i)));
    opened_[i] = sequence;
    if (const int32_t in_place = RowsInPlace(item); in_place < item.row_count()) {
      edits.push_back(pool_.EditForMoves(*sequence, item.position + in_place,
                                         item.position + item.row_count()));
    }
  }
  MLA_RETURN_IF_ERROR(pool_.Edit(edits, builder_.edits()));
  for (size_t i = 0; i < op.items.size(); ++i) {
    if (opened_[i] == nullptr) continue;
    for (const int32_t layer : op.layers) opened_[i]->AcceptPath(layer, op.items[i]);
    opened_[i]->moving_rows = true;
  }
  return absl::OkStatus();
}

void Cache::AddRows(const KeepOp& op, Progress& progress, int64_t room) {
  TakePieces(op, progress, room, [&](const Piece<KeptPath>& piece) {
    if (Sequence& sequence = *directory_.Peek(piece.item.id); sequence.moving_rows) {
      builder_.AddMoves(sequence, piece.layer, piece.item, piece.first, piece.count);
    }
  });
  if (!progress.done) return;
  for (const KeptPath& item : op.items) {
    Sequence& sequence = *directory_.Peek(item.id);
    if (!std::exchange(sequence.moving_rows, false)) continue;
    builder_.Use(sequence);  // So that nothing changes it before the step ends.
    to_trim_.push_back(item.id);
  }
}

absl::Status Cache::Run(const DecodeOp& op) {
  // Another core has just written the ids, and missing the cache for each in turn would be slow.
  for (const DecodeOp::Item& item : op.items) __builtin_prefetch(item.id.data());
  opened_.resize(op.items.size());
  std::vector<PageEdit> edits;
  for (int32_t i = 0; i < std::ssize(op.items); ++i) {
    const DecodeOp::Item& item = op.items[i];
    MLA_ASSIGN_OR_RETURN(opened_[i], directory_.Open(item.id, item.owner, {.prefix = {i}}));
    if (!opened_[i]->Appends(op.layer, item)) {
      MLA_RETURN_IF_ERROR(opened_[i]->CheckItem(op.layer, item, {i}));
    }
    if (item.write.count > 0 && !pool_.KeepsPages(*opened_[i], op.layer, item.write)) {
      edits.push_back(pool_.EditFor(*opened_[i], {&op.layer, 1}, item.write));
    }
  }
  if (const std::optional<int32_t> i = op.max_wait ? FirstWaiting(op, 0) : std::nullopt) {
    return opened_[*i]->NotWrittenError(op.layer, op.items[*i], {*i});
  }
  if (!edits.empty()) MLA_RETURN_IF_ERROR(pool_.Edit(edits, builder_.edits()));

  int64_t keys = 0;
  for (size_t i = 0; i < op.items.size(); ++i) {
    const auto& write = op.items[i].write;
    if (write.count == 0) continue;
    opened_[i]->Accept(op.layer, write, op.items[i].owner);
    builder_.AddWrite(*opened_[i], op.layer, write.position, static_cast<int32_t>(write.count),
                      write.rows);
    builder_.AddKeys(op.new_keys, keys);
  }
  return absl::OkStatus();
}

void Cache::AddItems(const DecodeOp& op, Progress& progress, int64_t room) {
  builder_.AddAttention(op, progress, room, [&](int32_t item) -> Sequence& {
    return progress.begun ? *directory_.Peek(op.items[item].id) : *opened_[item];
  });
}

std::optional<int32_t> Cache::FirstWaiting(const DecodeOp& op, int32_t first) const {
  for (int32_t i = first; i < std::ssize(op.items); ++i) {
    const DecodeOp::Item& item = op.items[i];
    const Sequence* const sequence = directory_.Peek(item.id);
    if (sequence == nullptr) return std::nullopt;
    if (item.awaited && sequence->Lacks(op.layer, *item.awaited)) return i;
  }
  return std::nullopt;
}

}  // namespace mla
