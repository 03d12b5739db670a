#include "server/cache/step_builder.h"

#include <algorithm>
#include <utility>

namespace mla {

void StepBuilder::Begin() {
  step_.pages_out.clear();
  step_.pages_in.clear();
  step_.table_updates.clear();
  step_.page_copies.clear();
  step_.moves.clear();
  step_.writes.clear();
  step_.reads.clear();
  step_.items.clear();
  step_.sparse_items.clear();
  step_.visible.clear();
  work_ = 0;
  ++number_;
}

bool StepBuilder::SuitsKernel(const DecodeOp& op) const {
  return !step_.attends() ||
         (op.heads == step_.heads && op.precision == step_.precision &&
          op.softmax_scale == step_.softmax_scale && op.output_type == step_.output_type &&
          (op.sinks != nullptr) == step_.has_sinks);
}

void StepBuilder::AddRead(Sequence& sequence, int32_t layer, int64_t position, int32_t count,
                          const ReadOp& op, int64_t first) {
  step_.reads.push_back({.where = Locate(sequence, layer),
                         .position = static_cast<int32_t>(position),
                         .count = count,
                         .data = op.data.subspan(first * rows_.data_bytes()),
                         .scales = op.scales + first * rows_.scale_bytes()});
}

// A path rises, so no row is overwritten before it has been moved itself.
void StepBuilder::AddMoves(Sequence& sequence, int32_t layer, const KeptPath& item, int32_t first,
                           int32_t count) {
  const auto position = static_cast<int32_t>(item.position);
  const int32_t end = std::min(first + count, sequence.lengths[layer] - position);
  for (int32_t i = first; i < end; ++i) {
    if (const auto from = static_cast<int32_t>(item.path[i]); from != i) {
      step_.moves.push_back({Locate(sequence, layer), position + from, position + i});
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

void StepBuilder::AddAttention(const DecodeOp& op, Progress& progress, int64_t room,
                               absl::FunctionRef<Sequence&(int32_t)> sequence_of) {
  step_.heads = op.heads;
  step_.softmax_scale = op.softmax_scale;
  step_.precision = op.precision;
  step_.output_type = op.output_type;
  step_.has_sinks = op.sinks != nullptr;
  const RowShape shape = rows_.shape();
  const int64_t output_bytes = shape.output_bytes(op.output_type);
  const int64_t earlier_work = work_;
  for (; progress.item < std::ssize(op.items); ++progress.item, progress.token = 0) {
    const DecodeOp::Item& item = op.items[progress.item];
    Sequence& sequence = sequence_of(progress.item);
    const int32_t length = item.awaited ? item.awaited->length : sequence.lengths[op.layer];
    const bool sparse = !item.listed_rows.empty();
    for (int32_t token = progress.token; token < item.query_tokens; progress.token = token) {
      const auto [tokens, work] =
          item.query_tokens == 1
              ? Pass{1, costs_.Work(op.precision, item.VisibleRows(0, length), op.heads)}
              : NextPass(op, item, token, length, room);
      if (work_ > earlier_work && work_ - earlier_work + work > room) return;
      work_ += work;
      const int64_t query = std::exchange(progress.query, progress.query + tokens * op.heads);
      AttendItem& added = (sparse ? step_.sparse_items : step_.items).emplace_back();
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
    }
  }
  progress.done = true;
}

}  // namespace mla
