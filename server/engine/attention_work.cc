#include "server/engine/attention_work.h"

#include <algorithm>

namespace mla {
namespace {

// What loading queries and storing their outputs costs, in rows. A guess.
constexpr int64_t kOverheadRows = 64;

int64_t PassWork(int64_t rows, int32_t queries) {
  return (rows + kOverheadRows) * ((queries + 15) / 16);
}

int32_t VisibleRows(const DecodeOp::Item& item, int32_t token, int64_t length) {
  if (!item.listed_rows.empty()) return item.listed_rows[token].count;
  if (!item.visible_rows.empty()) return static_cast<int32_t>(item.visible_rows[token]);
  return static_cast<int32_t>(std::max<int64_t>(0, length - (item.query_tokens - 1 - token)));
}

}  // namespace

int64_t WorkOf(const DecodeOp::Item& item, int32_t heads, int64_t length) {
  int64_t work = 0;
  for (const ListedRows& listed : item.listed_rows) work += PassWork(listed.count, heads);
  if (work > 0) return work;
  if (!item.visible_rows.empty()) {
    length = std::min<int64_t>(length, std::ranges::max(item.visible_rows));
  }
  return PassWork(length, item.query_tokens * heads);
}

bool AddAttention(const DecodeOp& op, SequenceLayer where, int32_t length, int64_t room,
                  int64_t& work, Progress& progress, Step& step) {
  const DecodeOp::Item& item = op.items[progress.item];
  const bool sparse = !item.listed_rows.empty();
  const int64_t whole = WorkOf(item, op.heads, length);
  // Tokens share one pass over the rows, unless that alone would overfill a step.
  const int32_t tokens = sparse || progress.token > 0 || whole > room ? 1 : item.query_tokens;
  for (; progress.token < item.query_tokens; progress.token += tokens) {
    const int64_t more = tokens == item.query_tokens ? whole : whole / item.query_tokens;
    if (work > 0 && work + more > room) return false;
    work += more;
    const int64_t query = progress.query;
    std::array<int32_t, kMaxQueryTokens> visible = {};
    for (int32_t i = 0; i < tokens; ++i) visible[i] = VisibleRows(item, progress.token + i, length);
    (sparse ? step.sparse_items : step.items)
        .push_back({.where = where,
                    .query_tokens = tokens,
                    .visible = visible,
                    .query = op.query.From(query),
                    .output = op.output + query * kLatentValues * sizeof(uint16_t),
                    .lse = op.lse == nullptr ? nullptr : op.lse + query * sizeof(float),
                    .output_pinned = op.output_pinned,
                    .listed_pinned = op.listed_pinned,
                    .listed = sparse ? item.listed_rows[progress.token].positions : nullptr});
    progress.query += tokens * op.heads;
  }
  progress.token = 0;
  ++progress.item;
  return true;
}

}  // namespace mla
