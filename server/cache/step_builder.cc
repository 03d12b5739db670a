#include "server/cache/step_builder.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace mla {

StepBuilder::StepBuilder(const BackendOptions& layout, CostModel& costs)
    : rows_(layout.rows()),
      key_pool_(layout.key_pool()),
      key_layers_(layout.layers, -1),
      costs_(costs) {
  int32_t next = 0;
  for (const int32_t layer : layout.index_layers) key_layers_[layer] = next++;
}

void StepBuilder::Begin() {
  step_.berth_copies.clear();
  step_.pages_out.clear();
  step_.pages_in.clear();
  step_.table_updates.clear();
  step_.page_copies.clear();
  step_.moves.clear();
  step_.writes.clear();
  step_.reads.clear();
  step_.items.clear();
  step_.sparse_items.clear();
  step_.indexed_items.clear();
  step_.choices.clear();
  step_.visible.clear();
  step_.work = 0;
  writes_attended_ = false;
  ++number_;
}

// A write goes only to pages that its sequence alone holds. By rule 1, the sequences that attended
// held all that they read when their step ended, and they still do unless a page has been let go.
void StepBuilder::End(int64_t releases) {
  const bool only_writes = !step_.moves_pages() && step_.table_updates.empty() &&
                           step_.page_copies.empty() && step_.moves.empty();
  step_.spares_last_attention =
      only_writes && !writes_attended_ && releases == last_attention_.releases;
  if (step_.attends()) last_attention_ = {number_, releases};
}

bool StepBuilder::SuitsKernel(const DecodeOp& op) const {
  if (op.indexer && !step_.choices.empty() &&
      (op.indexer->heads != step_.index_heads || op.indexer->top_k != step_.top_k)) {
    return false;
  }
  return !step_.attends() ||
         (op.heads == step_.heads && op.precision == step_.precision &&
          op.softmax_scale == step_.softmax_scale && op.output_type == step_.output_type &&
          (op.sinks != nullptr) == step_.has_sinks);
}

void StepBuilder::AddRead(Sequence& sequence, int32_t layer, int64_t position, int32_t count,
                          const ReadOp& op, Progress& progress) {
  const auto add = [&](SequenceLayer where, const RowLayout& rows, HostSpan<uint8_t> data,
                       uint8_t* scales, int64_t first) {
    step_.reads.push_back({where, static_cast<int32_t>(position), count,
                           data.subspan(first * rows.data_bytes()),
                           scales + first * rows.scale_bytes()});
  };
  const SequenceLayer where = Locate(sequence, layer);
  add(where, rows_, op.data, op.scales, progress.rows);
  if (op.keys.empty() || !HasKeys(where)) return;
  add(KeysOf(where), kIndexKeyRows, op.keys, op.key_scales, progress.keys);
  progress.keys += count;
}

// A path rises, so no row is overwritten before it has been moved itself.
void StepBuilder::AddMoves(Sequence& sequence, int32_t layer, const KeptPath& item, int32_t first,
                           int32_t count) {
  const auto position = static_cast<int32_t>(item.position);
  const int32_t end = std::min(first + count, sequence.lengths[layer] - position);
  for (int32_t i = first; i < end; ++i) {
    if (const auto from = static_cast<int32_t>(item.path[i]); from != i) {
      const SequenceLayer where = Locate(sequence, layer);
      step_.moves.push_back({where, position + from, position + i});
      if (HasKeys(where)) step_.moves.push_back({KeysOf(where), position + from, position + i});
    }
  }
}

// Every pass reads the rows again, so it takes as many tokens as fit in a step. If even one does
// not fit, it takes as many as cost no more than one.
StepBuilder::Pass StepBuilder::NextPass(const DecodeOp& op, const DecodeOp::Item& item,
                                        int32_t first, int32_t length, int64_t room) {
  const int32_t left = std::min(costs_.PassTokens(op, item), item.query_tokens - first);
  const int32_t rows = MostVisible(item, first, left, length);
  const auto pass_of = [&](int32_t tokens) {
    return Pass{tokens, costs_.Work(op.precision, rows, tokens * op.heads)};
  };
  Pass pass = pass_of(left);
  if (pass.work <= room) return pass;
  const int64_t most = std::max(room, pass_of(1).work);
  while (pass.work > most) pass = pass_of(pass.tokens - 1);
  return pass;
}

// The indexer takes over what the last item would see, and the item sees what that chooses.
void StepBuilder::AddChoice(const Indexer& indexer, int64_t token, AttendItem& item) {
  step_.index_heads = indexer.heads;
  step_.top_k = indexer.top_k;
  int32_t& visible = step_.visible.back();
  const uint64_t hidden = item.hidden == nullptr ? 0 : *std::exchange(item.hidden, nullptr);
  RowChoice& choice = step_.choices.emplace_back(
      RowChoice{.keys = KeysOf(item.where),
                .visible = visible,
                .hidden = hidden,
                .query = indexer.query.From(token * indexer.heads, kIndexKeyRows),
                .weights = indexer.weights + token * indexer.heads * sizeof(float)});
  if (indexer.positions != nullptr) {
    choice.positions = indexer.positions + token * indexer.top_k * sizeof(int32_t);
  }
  visible = std::min(visible - std::popcount(hidden), indexer.top_k);
}

void StepBuilder::AddAttention(const DecodeOp& op, Progress& progress, int64_t room,
                               absl::FunctionRef<Sequence&(int32_t)> sequence_of) {
  step_.heads = op.heads;
  step_.softmax_scale = op.softmax_scale;
  step_.precision = op.precision;
  step_.output_type = op.output_type;
  step_.has_sinks = op.sinks != nullptr;
  const RowShape shape = rows_.shape();
  const int64_t output_bytes = shape.output_bytes(op.output_type);
  const int64_t earlier_work = step_.work;
  for (; progress.item < std::ssize(op.items); ++progress.item, progress.token = 0) {
    const DecodeOp::Item& item = op.items[progress.item];
    Sequence& sequence = sequence_of(progress.item);
    const int32_t length = item.awaited ? item.awaited->length : sequence.lengths[op.layer];
    const bool sparse = !item.listed_rows.empty();
    std::vector<AttendItem>& list = op.indexer ? step_.indexed_items
                                    : sparse   ? step_.sparse_items
                                               : step_.items;
    for (int32_t token = progress.token; token < item.query_tokens; progress.token = token) {
      const auto [tokens, work] =
          op.indexer ? Pass{1, costs_.IndexedWork(op, item.VisibleRows(token, length))}
          : item.query_tokens == 1
              ? Pass{1, costs_.Work(op.precision, item.VisibleRows(0, length), op.heads)}
              : NextPass(op, item, token, length, room);
      if (step_.work > earlier_work && step_.work - earlier_work + work > room) return;
      step_.work += work;
      const int64_t query = std::exchange(progress.query, progress.query + tokens * op.heads);
      AttendItem& added = list.emplace_back();
      added.where = Locate(sequence, op.layer);
      added.query_tokens = tokens;
      added.first_token = static_cast<int32_t>(step_.visible.size());
      added.query = op.query.From(query, shape);
      added.output = op.output.subspan(query * output_bytes);
      added.sinks = op.sinks;
      if (op.lse != nullptr) added.lse = op.lse + query * sizeof(float);
      if (sparse) added.listed = item.listed_rows[token].positions;
      if (item.tree != nullptr && !item.tree->hidden.empty()) {
        added.hidden = &item.tree->hidden[token];
      }
      for (const int32_t end = token + tokens; token < end; ++token) {
        step_.visible.push_back(item.VisibleRows(token, length));
      }
      if (op.indexer) AddChoice(*op.indexer, query / op.heads, added);
    }
  }
  progress.done = true;
}

}  // namespace mla
