// Stages a step's attention: queries, lists of rows, and plans.
#include <algorithm>
#include <cstring>

#include "kernels/rows/codec.h"
#include "server/executor/staging.h"

namespace mla {
namespace {

// The most that one split adds to a plan.
constexpr size_t kPlanBytes = sizeof(Split) + sizeof(Merge);
// The most that one sparse item's list takes.
constexpr size_t kListBytes = kMaxListedRows * sizeof(int32_t) + sizeof(RowList);

float* CopyFactors(const QueryView& query, int32_t count, float* to) {
  for (int32_t i = 0; i < count; ++i) {
    *to++ = query.factors == nullptr ? 1.0f : LoadF32(query.factors + i * query.factor_stride);
  }
  return to;
}

}  // namespace

// How a step is cut. Every piece costs a launch and a merge, and a small one pays only if its
// kernel is long enough to hide the host's work on the next.
struct Stager::Cut {
  size_t PieceQueries(size_t queries, size_t piece) const {
    const bool is_last = piece + 1 >= shares.size() || shares[piece + 1] == 0;
    return is_last ? queries : queries * shares[piece] / 64;
  }

  Load load;
  size_t least_queries;
  int64_t least_work;
  std::array<size_t, kMaxPieces> shares;  // Of its queries, in 64ths.
  // While copies fill the bus, a stream takes about 10 us to go on from one piece to the next. On
  // two streams the next is already waiting. With two pieces that pays only if steps overlap.
  bool takes_turns = false;
};

// The first that suits it. Tuned on an H100, with 1,024 to 8,192 queries over 1,024 and 8,192 rows.
const Stager::Cut& Stager::CutFor(size_t queries, Load load) const {
  static constexpr Cut kCuts[] = {
      {Load::kBusyApart, 8192, 0, {32, 32}, true},
      {Load::kBusy, 4096, 0, {32, 32}},
      // Nothing hides the last copy out, so it is short.
      {Load::kIdle, 8192, 0, {16, 22, 16, 10}, true},
      {Load::kIdle, 4096, 100'000, {16, 32, 16}},
      {Load::kIdle, 2048, 0, {32, 32}},
      {Load::kIdle, 1024, 60'000, {32, 32}},
  };
  static constexpr Cut kUncut = {};
  if (!device_.copy_streams()) return kUncut;
  for (const Cut& cut : kCuts) {
    if (queries < cut.least_queries || work_ < cut.least_work) continue;
    if (cut.load == Load::kBusyApart && !device_.attention_streams()) continue;
    if (cut.load == load || (cut.load == Load::kBusy && load == Load::kBusyApart)) return cut;
  }
  return kUncut;
}

bool Stager::overlaps() const { return cut_->load == Load::kBusyApart; }

size_t Stager::PrefetchBytes(size_t query_bytes, Load load) const {
  const size_t each = options_.rows().query_bytes();
  const size_t queries = query_bytes / each;
  const Cut& cut = CutFor(queries, load);
  // The rest of the chunk would otherwise follow on the same stream, and hold up the next.
  if (load != Load::kIdle && cut.load != Load::kBusyApart) return 0;
  return std::min(cut.PieceQueries(queries, 0), options_.staging_bytes / 4 / each) * each;
}

// Of `items`, as many as are the start of what was prefetched.
size_t Stager::PrefetchedQueries(std::span<const AttendItem> items) const {
  const size_t query_bytes = pools_[chunk_->pool].rows.query_bytes();
  size_t bytes = 0;
  for (const AttendItem& item : items) {
    const size_t end = bytes + item.query_tokens * step_->heads * query_bytes;
    if (end > prefetched_.size() || item.query.data.data() != prefetched_.data() + bytes) {
      break;
    }
    bytes = end;
  }
  return bytes / query_bytes;
}

// The room beside its output that a query needs for its sink. A float32 output changes in place.
size_t Stager::UnroundedBytes(const RowLayout& rows) const {
  const bool apart = step_->has_sinks && step_->output_type != OutputType::kF32;
  return apart ? rows.output_bytes(OutputType::kF32) : 0;
}

size_t Stager::QueriesThatFit(const RowLayout& rows, Rows seen) const {
  const size_t heads = step_->heads;
  // What a token needs beside its queries. Its plan has at most a split for each of them, and then
  // each worker may cut one more.
  size_t token_bytes =
      sizeof(int32_t) + sizeof(uint64_t) + (seen == Rows::kListed ? kListBytes : 0);
  size_t list_bytes = 0;  // In the output buffer.
  if (seen == Rows::kChosen) {
    token_bytes += step_->index_heads * (kIndexKeyRows.query_bytes() + 2 * sizeof(float)) +
                   sizeof(RowMap) + sizeof(int32_t);
    list_bytes = 2 * ListStride() * sizeof(int32_t);
  }
  if (step_->has_sinks) token_bytes += heads * sizeof(float);
  if (options_.plan_mode == PlanMode::kFastest) {
    token_bytes += heads * kPlanBytes;
  } else {
    const size_t group = device_.Model(rows, step_->precision, step_->heads).group_queries;
    token_bytes += (heads + group - 1) / group * kMaxInvariantSplits * kPlanBytes;
  }
  const KernelModel widest = device_.Model(rows, step_->precision, kMaxItemQueries);
  const size_t query_bytes = rows.query_bytes() + sizeof(float) + token_bytes / heads + 1;
  const size_t result_bytes = rows.output_bytes(step_->output_type) + sizeof(float) +
                              UnroundedBytes(rows) + (list_bytes + heads - 1) / heads;
  return std::min(InputRoom(MaxPartials(widest) / 2 * kPlanBytes) / query_bytes,
                  OutputRoom() / result_bytes);
}

bool Stager::StageItems(const std::vector<AttendItem>& all, size_t& next, Rows seen) {
  if (next == all.size()) return true;
  // A chunk attends over one pool and one page table.
  if (!chunk_->launches.empty()) return false;
  chunk_->pool = all[next].where.pool;
  const size_t room = QueriesThatFit(pools_[chunk_->pool].rows, seen);
  const size_t prefetched = PrefetchedQueries(std::span(all).subspan(next));
  const size_t most = prefetched > 0 ? prefetched : cut_->PieceQueries(queries_, cursor_.piece);
  const size_t begin = next;
  size_t queries = 0;
  for (; next < all.size() && all[next].where.pool == chunk_->pool; ++next) {
    const size_t more = static_cast<size_t>(all[next].query_tokens) * step_->heads;
    if (queries + more > room || queries >= most) break;
    queries += more;
  }
  if (queries > 0) {
    const auto items = std::span(all).subspan(begin, next - begin);
    const auto choices = seen == Rows::kChosen
                             ? std::span(step_->choices).subspan(begin, items.size())
                             : std::span<const RowChoice>();
    // The host takes the output buffer from its start, so what it wants comes first.
    if (std::ranges::any_of(choices, &RowChoice::positions)) StagePositions(choices);
    StageQueries(items, static_cast<int32_t>(queries), prefetched > 0);
    lists_.clear();
    if (seen == Rows::kListed) StageLists(items);
    if (seen == Rows::kChosen) StageChoices(choices);
    StagePlan(items);
  }
  return next == all.size();
}

void Stager::StageLists(std::span<const AttendItem> items) {
  const size_t begin = chunk_->listed_rows_offset = chunk_->input_bytes;
  for (const AttendItem& item : items) {
    const int32_t count = step_->visible[item.first_token];
    const size_t bytes = Aligned(count * sizeof(int32_t));
    const size_t offset = Take(chunk_->input_bytes, bytes);
    PutInput(item.listed.As<const uint8_t>().subspan(0, bytes), offset);
    lists_.push_back(
        {item.where.table_begin, static_cast<int32_t>((offset - begin) / sizeof(int32_t)), count});
  }
  chunk_->row_lists = Append<RowList>(lists_);
}

void Stager::StagePositions(std::span<const RowChoice> choices) {
  const size_t stride = ListStride() * sizeof(int32_t);
  size_t offset = Take(chunk_->output_bytes, choices.size() * stride);
  chunk_->choices.positions_offset = offset;
  for (const RowChoice& choice : choices) {
    if (choice.positions != nullptr) {
      GetOutput(std::span(choice.positions, step_->top_k * sizeof(int32_t)), offset);
    }
    offset += stride;
  }
}

void Stager::StageChoices(std::span<const RowChoice> choices) {
  Choices& staged = chunk_->choices;
  const auto tokens = static_cast<int32_t>(choices.size());
  const int32_t heads = step_->index_heads;
  const size_t query_bytes = heads * kIndexKeyRows.query_bytes();
  staged.list_stride = ListStride();
  staged.slots_offset = Take(chunk_->output_bytes, choices.size() * ListStride() * sizeof(int32_t));
  staged.query = {Take(chunk_->input_bytes, tokens * query_bytes), tokens};
  auto* const maps = Room<RowMap>(staged.maps, tokens);
  auto* const visible = Room<int32_t>(staged.visible, tokens);
  auto* const hidden = Room<uint64_t>(staged.hidden, tokens);
  auto* const factors = Room<float>(staged.query_scales, tokens * heads);
  auto* const weights = Room<float>(staged.weights, tokens * heads);
  for (int32_t i = 0; i < tokens; ++i) {
    const RowChoice& choice = choices[i];
    maps[i] = MapOf(choice.keys);
    visible[i] = choice.visible;
    hidden[i] = choice.hidden;
    PutInput(choice.query.data.subspan(0, query_bytes), staged.query.offset + i * query_bytes);
    CopyFactors(choice.query, heads, factors + i * heads);
    std::memcpy(weights + i * heads, choice.weights, heads * sizeof(float));
    staged.max_visible = std::max(staged.max_visible, choice.visible);
    lists_.push_back({.first = i * staged.list_stride});
  }
}

void Stager::StageQueries(std::span<const AttendItem> items, int32_t queries, bool prefetched) {
  Chunk& chunk = *chunk_;
  const size_t query_bytes = pools_[chunk.pool].rows.query_bytes();
  const size_t output_bytes = pools_[chunk.pool].rows.output_bytes(step_->output_type);
  const int32_t tokens = queries / step_->heads;
  chunk.query = {prefetched ? 0 : Take(chunk.input_bytes, queries * query_bytes), queries};
  auto* visible = Room<int32_t>(chunk.visible, tokens);
  if (std::ranges::any_of(items, [](const auto& item) { return item.query.factors != nullptr; })) {
    StageFactors(items, queries);
  }
  if (std::ranges::any_of(items, &AttendItem::hidden)) StageHidden(items, tokens);
  chunk.output_offset = Take(chunk.output_bytes, queries * output_bytes);
  chunk.lse_offset = Take(chunk.output_bytes, queries * sizeof(float));
  if (step_->has_sinks) StageSinks(items, queries);

  size_t first = 0;
  for (const AttendItem& item : items) {
    const size_t count = static_cast<size_t>(item.query_tokens) * step_->heads;
    if (!prefetched) {
      PutInput(item.query.data.subspan(0, count * query_bytes),
               chunk.query.offset + first * query_bytes);
    }
    for (const int32_t rows : step_->VisibleTo(item)) *visible++ = rows;
    GetOutput(item.output.subspan(0, count * output_bytes),
              chunk.output_offset + first * output_bytes);
    if (item.lse != nullptr) {
      GetOutput(std::span(item.lse, count * sizeof(float)),
                chunk.lse_offset + first * sizeof(float));
    }
    first += count;
  }
}

void Stager::StageFactors(std::span<const AttendItem> items, int32_t queries) {
  auto* to = Room<float>(chunk_->query_scales, queries);
  for (const AttendItem& item : items)
    to = CopyFactors(item.query, item.query_tokens * step_->heads, to);
}

void Stager::StageHidden(std::span<const AttendItem> items, int32_t tokens) {
  auto* to = Room<uint64_t>(chunk_->hidden, tokens);
  for (const AttendItem& item : items) {
    to = item.hidden == nullptr ? std::fill_n(to, item.query_tokens, 0)
                                : std::copy_n(item.hidden, item.query_tokens, to);
  }
}

void Stager::StageSinks(std::span<const AttendItem> items, int32_t queries) {
  Chunk& chunk = *chunk_;
  auto* to = Room<float>(chunk.sinks, queries);
  for (const AttendItem& item : items) {
    for (int32_t i = 0; i < item.query_tokens; ++i) to = std::copy_n(item.sinks, step_->heads, to);
  }
  const size_t bytes = queries * UnroundedBytes(pools_[chunk.pool].rows);
  chunk.unrounded_offset = bytes > 0 ? Take(chunk.output_bytes, bytes) : chunk.output_offset;
}

void Stager::StagePlan(std::span<const AttendItem> items) {
  Chunk& chunk = *chunk_;
  chunk.base_layer = items.front().where.layer;
  for (const AttendItem& item : items) {
    chunk.base_layer = std::min(chunk.base_layer, item.where.layer);
  }
  plan_items_.clear();
  for (size_t i = 0; i < items.size(); ++i) {
    RowMap map = MapOf(items[i].where, chunk.base_layer);
    if (!lists_.empty()) map.table_begin = lists_[i].first;
    AppendItems(map, step_->VisibleTo(items[i]), step_->heads, options_.plan_mode, plan_items_);
  }
  const KernelModel model =
      device_.Model(pools_[chunk.pool].rows, step_->precision, MaxQueries(plan_items_));
  if (const auto streams = device_.attention_streams(); streams && cut_->takes_turns) {
    chunk.turn = cursor_.piece % streams->size();
    chunk.overlaps = overlaps();
  }
  KeptPlan& kept = plans_[cursor_.piece++ % kMaxPieces];
  if (model != kept.model || plan_items_ != kept.items) {
    if (options_.plan_mode == PlanMode::kFastest) {
      kept.launches.resize(1);
      PlanSplits(plan_items_, model, kept.launches.front());
    } else {
      PlanInvariantSplits(plan_items_, model, kept.launches);
    }
    kept.model = model;
    kept.items.swap(plan_items_);
  }
  for (const Plan& plan : kept.launches) {
    chunk.launches.push_back({plan, Append<Split>(plan.splits), Append<Merge>(plan.merges)});
  }
}

}  // namespace mla
