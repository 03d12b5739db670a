#include "kernels/plan/plan.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numeric>
#include <random>

namespace mla {
namespace {

constexpr KernelModel kGpu = {.workers = 132,
                              .tile_rows = 64,
                              .group_queries = 16,
                              .tile_ns = 900,
                              .memory_tile_ns = 12,
                              .split_ns = 1000,
                              .merge_ns = 2000,
                              .partial_ns = 12};

std::vector<PlanItem> ItemsOf(const std::vector<int32_t>& lengths, int32_t queries = 16) {
  std::vector<PlanItem> items;
  items.reserve(lengths.size());
  for (const int32_t rows : lengths) {
    items.push_back({{static_cast<int32_t>(items.size()), 7}, rows, queries});
  }
  return items;
}

Plan PlanFor(const std::vector<PlanItem>& items, const KernelModel& model = kGpu) {
  Plan plan;
  PlanSplits(items, model, plan);
  return plan;
}

std::vector<int64_t> RowsByWorker(const Plan& plan) {
  std::vector<int64_t> rows(plan.worker_count);
  for (int32_t worker = 0; worker < plan.worker_count; ++worker) {
    for (int32_t at = worker; at != kNoSplit; at = plan.splits[at].next) {
      rows[worker] += plan.splits[at].row_end - plan.splits[at].row_begin;
    }
  }
  return rows;
}

// Every row of every group is covered once, and every partial is written once and merged once.
void ExpectSound(const Plan& plan, std::span<const PlanItem> items, const KernelModel& model,
                 int32_t query = 0, PlanMode mode = PlanMode::kFastest) {
  ASSERT_GE(plan.worker_count, 1);
  ASSERT_LE(plan.worker_count, model.workers);
  std::map<int32_t, std::vector<Split>> groups;
  std::vector<int> visits(plan.splits.size());
  for (int32_t worker = 0; worker < plan.worker_count; ++worker) {
    for (int32_t at = worker; at != kNoSplit; at = plan.splits[at].next) {
      ASSERT_EQ(visits.at(at)++, 0);
      groups[plan.splits[at].query_begin].push_back(plan.splits[at]);
    }
  }
  ASSERT_EQ(std::ranges::count(visits, 0), 0);

  size_t merges = 0;
  int32_t partials = 0;
  int32_t most_splits = 0;
  for (const PlanItem& item : items) {
    for (const int32_t end = query + item.queries; query < end;) {
      std::vector<Split> splits = std::move(groups[query]);
      groups.erase(query);
      ASSERT_FALSE(splits.empty());
      std::ranges::sort(splits, {}, &Split::partial);
      const int32_t count = std::min(model.group_queries, end - query);
      const bool cut = splits.size() > 1;
      if (cut) {
        const Merge& merge = plan.merges.at(merges++);
        ASSERT_EQ(std::tuple(merge.query_begin, merge.query_count, merge.partial_begin,
                             merge.split_count),
                  std::tuple(query, count, partials, static_cast<int32_t>(splits.size())));
        most_splits = std::max(most_splits, merge.split_count);
      }
      int32_t row = 0;
      for (const Split& split : splits) {
        ASSERT_TRUE(split.map == item.map);
        ASSERT_EQ(split.query_count, count);
        ASSERT_EQ(split.row_begin, row);
        ASSERT_GE(split.row_end, row);
        ASSERT_TRUE(row % model.tile_rows == 0 || split.row_end == row);
        ASSERT_EQ(split.partial, cut ? partials : kUnsplit);
        partials += cut ? count : 0;
        row = split.row_end;
      }
      ASSERT_EQ(row, item.rows);
      query += count;
    }
  }
  EXPECT_TRUE(groups.empty());
  EXPECT_EQ(merges, plan.merges.size());
  EXPECT_EQ(partials, plan.partial_count);
  EXPECT_EQ(plan.max_split_count, mode == PlanMode::kFastest ? most_splits : kInvariantSplitHint);
}

TEST(Planner, RandomBatchesOnRandomDevicesAreSound) {
  Plan plan;  // Reused, as the backend does.
  for (uint32_t seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](double limit) {  // Log-uniform from 1.
      return static_cast<int32_t>(std::pow(limit + 1, std::ldexp(random(), -32)));
    };
    const KernelModel model = {up_to(304),        16 << random() % 4,        16 << random() % 3,
                               up_to(50000),      0.1f * (up_to(10000) - 1), up_to(20000) - 1,
                               up_to(100000) - 1, 0.1f * (up_to(10000) - 1)};
    const int32_t heads = up_to(128);
    const int32_t longest = up_to(1 << 20);
    const bool same_tokens = random() % 2 == 0;
    std::vector<PlanItem> items = ItemsOf(std::vector<int32_t>(up_to(300)));
    for (PlanItem& item : items) {
      item.rows = seed % 3 == 0 ? longest : up_to(longest) - 1;
      item.queries = heads * (same_tokens ? seed % 8 + 1 : up_to(8));
    }
    PlanSplits(items, model, plan);
    ASSERT_NO_FATAL_FAILURE(ExpectSound(plan, items, model));
    ASSERT_LE(plan.partial_count, MaxPartials(model));
    PlanFixedSplits(items, model, up_to(5), plan);
    ASSERT_NO_FATAL_FAILURE(ExpectSound(plan, items, model));
  }
}

TEST(Planner, DoesNotSplitWhereThatDoesNotPay) {
  EXPECT_TRUE(PlanFor(ItemsOf(std::vector<int32_t>(256, 1024))).merges.empty());
  EXPECT_TRUE(PlanFor(ItemsOf(std::vector<int32_t>(128, 8192))).merges.empty());
  EXPECT_TRUE(PlanFor(ItemsOf({128, 100})).merges.empty());
}

TEST(Planner, SpreadsOneLongSequenceOverTheDevice) {
  const Plan plan = PlanFor(ItemsOf({131072}));
  EXPECT_GE(plan.worker_count, 128);
  EXPECT_EQ(std::ranges::max(RowsByWorker(plan)), 1024);
}

TEST(Planner, EvensOutRaggedAndOddBatches) {
  std::mt19937 random(1);
  std::vector<int32_t> ragged(64);
  for (int32_t& rows : ragged) rows = 100 * std::pow(327.68, std::ldexp(random(), -32));
  for (const auto& lengths : {ragged, std::vector(133, 8192), std::vector(50, 8192)}) {
    const std::vector<int64_t> rows = RowsByWorker(PlanFor(ItemsOf(lengths)));
    int64_t total = 0;
    for (const int64_t some : rows) total += some;
    EXPECT_LE(std::ranges::max(rows), 1.06 * total / kGpu.workers);
  }
}

TEST(Planner, GivesAnItemsGroupsTheSameRowsAtTheSameTime) {
  const Plan plan = PlanFor(ItemsOf({5000, 300, 70000}, 32));
  ASSERT_EQ(plan.worker_count % 2, 0);
  for (int32_t worker = 0; worker < plan.worker_count; worker += 2) {
    const Split& first = plan.splits[worker];
    const Split& second = plan.splits[worker + 1];
    EXPECT_EQ(std::tuple(first.row_begin, first.row_end, first.query_begin + 16),
              std::tuple(second.row_begin, second.row_end, second.query_begin));
  }
}

std::vector<PlanItem> CausalItems(int32_t history, int32_t tokens, int32_t heads, PlanMode mode) {
  std::vector<int32_t> visible(tokens);
  std::iota(visible.begin(), visible.end(), history + 1);
  std::vector<PlanItem> items;
  AppendItems({}, visible, heads, mode, items);
  return items;
}

TEST(Planner, KeepsUpToSixtyFourTokensTogether) {
  EXPECT_EQ(CausalItems(100, 64, 16, PlanMode::kFastest), (std::vector<PlanItem>{{{}, 164, 1024}}));
}

TEST(Planner, ALongCausalItemCostsHalf) {
  KernelModel model = kGpu;
  model.group_queries = 64;
  for (const int32_t heads : {5, 16, 128}) {
    const std::vector<PlanItem> items = CausalItems(0, 8192, heads, PlanMode::kFastest);
    const Plan plan = PlanFor(items, model);
    ASSERT_NO_FATAL_FAILURE(ExpectSound(plan, items, model));
    EXPECT_LE(plan.partial_count, MaxPartials(model));
    const int64_t unmasked =
        std::ranges::max(RowsByWorker(PlanFor({{{}, 8192, 8192 * heads}}, model)));
    EXPECT_LE(std::ranges::max(RowsByWorker(plan)), 0.53 * unmasked) << heads << " heads";
  }
}

// Where a token's first group is cut.
std::vector<int32_t> CutsOf(const Plan& plan, int32_t query) {
  std::vector<int32_t> ends;
  for (const Split& split : plan.splits) {
    if (split.query_begin == query) ends.push_back(split.row_end);
  }
  std::ranges::sort(ends);
  return ends;
}

// Apart, each token would read the rows from memory again, which cost an H100 a third more.
TEST(Planner, AnInvariantPlanStartsTokensSideBySideAndKeepsEachOnOneWorker) {
  KernelModel model = kGpu;
  model.workers = 132;
  model.invariant_rows = 2048;
  std::vector<PlanItem> items(256);
  for (int32_t token = 0; PlanItem& item : items) item = {{token++ / 2, 0}, 4096, 16};
  std::vector<Plan> launches;
  PlanInvariantSplits(items, model, launches);
  const std::vector<Split>& splits = launches.at(0).splits;
  for (int32_t worker = 0; worker < model.workers; ++worker) {
    const Split& first = splits[worker];
    EXPECT_EQ(first.map, splits[worker ^ 1].map) << worker;
    EXPECT_EQ(first.row_begin, splits[worker ^ 1].row_begin) << worker;
    EXPECT_EQ(splits.at(first.next).query_begin, first.query_begin) << worker;
  }
}

TEST(Planner, InvariantSplitsGrowToTwiceTheirSizeAndThenStayAtTheMost) {
  KernelModel model = kGpu;
  model.invariant_rows = 256;
  for (const auto& [rows, splits] :
       {std::pair{0, 1}, {257, 2}, {2048, 8}, {4096, 8}, {8192, 16}, {1 << 20, 64}}) {
    EXPECT_EQ(InvariantSplitCount(rows, model), splits) << rows << " rows";
  }
}

TEST(Planner, AnInvariantPlanCutsATokenAsIfItWereAloneOnAnotherDevice) {
  std::vector<Plan> launches;
  std::vector<Plan> alone;
  for (uint32_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    KernelModel model = kGpu;
    model.group_queries = 16 << random() % 3;
    KernelModel other = model;
    other.workers = 1 + random() % 300;
    other.tile_ns = random() % 3000;
    other.split_ns = random() % 2 * 9000;
    const int32_t heads = 1 + random() % kMaxHeads;
    std::vector<int32_t> lengths(1 + random() % 40);
    for (int32_t& rows : lengths) rows = random() >> (1 + random() % 31);
    const std::vector<PlanItem> items = ItemsOf(lengths, heads);
    const int32_t max_partials = kMaxInvariantSplits * heads << random() % 4;
    PlanInvariantSplits(items, other, launches, max_partials);

    size_t first = 0;
    for (const Plan& plan : launches) {
      const size_t end =
          std::ranges::max(plan.splits, {}, &Split::query_begin).query_begin / heads + 1;
      ASSERT_NO_FATAL_FAILURE(ExpectSound(plan, std::span(items).subspan(first, end - first), other,
                                          first * heads, PlanMode::kBatchInvariant));
      ASSERT_LE(plan.partial_count, max_partials);
      for (; first < end; ++first) {
        PlanInvariantSplits({&items[first], 1}, model, alone);
        ASSERT_EQ(CutsOf(plan, first * heads), CutsOf(alone.at(0), 0));
      }
    }
    ASSERT_EQ(first, items.size());
  }
}

}  // namespace
}  // namespace mla
