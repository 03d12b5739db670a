// The device's planner, run on the host: its plans are sound, and as cheap as the host planner's.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "kernels/cuda/sm90/cost_model.h"
#include "kernels/portable/deal_model.h"
#include "kernels/portable/host.h"

namespace mla::portable {
namespace {

Plan DealOnHost(DealArgs args, const std::vector<int32_t>& lengths) {
  Plan plan = {{.worker_count = args.workers, .partial_count = args.spare_partial}};
  plan.splits.resize(args.workers + args.jobs * args.gang_size);
  plan.merges.resize(args.merge_count());
  std::vector<DealtJob> dealt(args.jobs);
  args.lengths = lengths.data();
  args.splits = plan.splits.data();
  args.merges = plan.merges.data();
  args.dealt = dealt.data();
  args.row_entries = 1;
  DealNotes notes;
  Dealer::Run(HostBlock{0}, args, notes);
  return plan;
}

// `lengths` are the tokens', and each sequence has `row_items` of them. Returns the launches.
std::vector<Plan> DealInvariantOnHost(const KernelModel& model, const std::vector<int32_t>& lengths,
                                      int32_t heads, int32_t max_rows, int32_t row_items = 1) {
  DealArgs deal = DealFor(model, std::ssize(lengths), heads, max_rows);
  deal.row_items = row_items;
  deal.row_entries = 1;
  deal.lengths = lengths.data();
  DealInvariant::Args args = InvariantDealFor(model, deal);
  std::vector<Split> splits(int64_t{args.launches()} * args.split_count());
  std::vector<Merge> merges(int64_t{args.launches()} * args.merge_count(), {1, 1, 1, 1});
  args.deal.splits = splits.data();
  args.deal.merges = merges.data();
  std::vector<Plan> launches;
  for (int32_t launch = 0; launch < args.launches(); ++launch) {
    DealInvariant::Notes notes;
    DealInvariant::Run(HostBlock{launch}, args, notes);
    Plan& plan = launches.emplace_back();
    plan.worker_count = model.workers;
    plan.partial_count = args.deal.spare_partial;
    std::copy_n(splits.begin() + int64_t{launch} * args.split_count(), args.split_count(),
                std::back_inserter(plan.splits));
    std::copy_n(merges.begin() + int64_t{launch} * args.merge_count(), args.merge_count(),
                std::back_inserter(plan.merges));
  }
  return launches;
}

// Each worker's splits, without the idle workers.
std::vector<std::vector<Split>> WorkOf(const Plan& plan) {
  std::vector<std::vector<Split>> work;
  for (int32_t worker = 0; worker < plan.worker_count; ++worker) {
    if (plan.splits[worker].partial == plan.partial_count + worker) continue;
    work.emplace_back();
    for (int32_t at = worker; at != kNoSplit; at = plan.splits.at(at).next) {
      work.back().push_back(plan.splits.at(at));
    }
  }
  return work;
}

// By their first query, in the order of their workers.
std::map<int32_t, std::vector<Split>> GroupsOf(const Plan& plan) {
  std::map<int32_t, std::vector<Split>> groups;
  for (const auto& splits : WorkOf(plan)) {
    for (const Split& split : splits) groups[split.query_begin].push_back(split);
  }
  return groups;
}

// The plan serves the queries from `query` on, and moves that past them.
void ExpectCovered(const Plan& plan, const KernelModel& model, const std::vector<int32_t>& lengths,
                   int32_t queries, int32_t& query, int32_t row_items = 1) {
  std::map<int32_t, Merge> merges;
  for (const Merge& merge : plan.merges) {
    ASSERT_TRUE(merge.query_count == 0 || merges.emplace(merge.query_begin, merge).second);
  }
  int32_t free_partial = 0;
  for (const auto& [begin, splits] : GroupsOf(plan)) {
    const int32_t item = begin / queries;
    const int32_t count = std::min(model.group_queries, queries - begin % queries);
    ASSERT_EQ(begin, query);
    query += count;
    int32_t partial = kUnsplit;
    if (splits.size() > 1) {
      const Merge merge = merges.at(begin);
      merges.erase(begin);
      ASSERT_EQ(std::pair(merge.query_count, merge.split_count),
                std::pair(count, int(splits.size())));
      ASSERT_GE(partial = merge.partial_begin, free_partial);
      ASSERT_LE(free_partial = partial + count * merge.split_count, plan.partial_count);
    }
    int32_t row = 0;
    for (const Split& split : splits) {
      ASSERT_EQ(
          std::tuple(split.map.table_begin, split.row_begin, split.query_count, split.partial),
          std::tuple(item / row_items, row, count, partial));
      ASSERT_TRUE(split.row_end == row || (row % model.tile_rows == 0 && split.row_end > row));
      row = split.row_end;
      partial += count;
    }
    ASSERT_EQ(row, lengths.at(item));
  }
  EXPECT_TRUE(merges.empty());
}

double Uniform(std::mt19937& random) { return std::ldexp(random(), -32); }

// From 1 to `limit`, evenly in its logarithm.
int Spread(std::mt19937& random, double limit) { return int(std::pow(limit + 1, Uniform(random))); }

KernelModel RandomModel(std::mt19937& random, int32_t tile_rows) {
  return {.workers = Spread(random, 1216),
          .tile_rows = tile_rows,
          .group_queries = 16 * Spread(random, 4),
          .tile_ns = Spread(random, 50000),
          .memory_tile_ns = 0.1f * (Spread(random, 10000) - 1),
          .split_ns = Spread(random, 20000) - 1,
          .merge_ns = Spread(random, 100000) - 1};
}

TEST(DevicePlanner, RandomBatchesOnRandomDevicesAreSound) {
  for (uint32_t seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto spread = [&](double limit) { return Spread(random, limit); };
    const KernelModel model = RandomModel(random, 16 << seed % 4);
    const int32_t queries = spread(1024);
    const int32_t longest = spread(1 << 30) - 1;
    std::vector<int32_t> lengths(spread(seed % 50 == 0 ? 5000 : 300));
    for (int32_t& rows : lengths) rows = seed % 3 == 0 ? longest : spread(longest) - 1;
    const DealArgs args = DealFor(model, std::ssize(lengths), queries, longest);
    int32_t query = 0;
    ASSERT_NO_FATAL_FAILURE(
        ExpectCovered(DealOnHost(args, lengths), model, lengths, queries, query));
    ASSERT_EQ(query, std::ssize(lengths) * queries);
  }
}

std::vector<int32_t> RowEndsOf(const std::vector<Split>& splits) {
  std::vector<int32_t> ends;
  std::ranges::transform(splits, std::back_inserter(ends), &Split::row_end);
  return ends;
}

TEST(DevicePlanner, AnInvariantStepIsSoundAndCutsATokenAsIfItWereAloneOnAnotherDevice) {
  for (uint32_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const KernelModel model = RandomModel(random, 16 << seed % 4);
    const KernelModel other = RandomModel(random, model.tile_rows);
    const int32_t heads = Spread(random, kMaxHeads);
    const int32_t longest = Spread(random, 1 << 30) - 1;
    const int32_t tokens = Spread(random, seed % 20 == 0 ? 2000 : 4);
    std::vector<int32_t> lengths(size_t{1} * tokens * Spread(random, std::max(400 / tokens, 2)));
    for (int32_t& rows : lengths) rows = seed % 3 == 0 ? longest : Spread(random, longest) - 1;
    int32_t query = 0;
    for (const Plan& plan : DealInvariantOnHost(model, lengths, heads, longest, tokens)) {
      const int32_t rows = lengths.at(query / heads);
      const Plan alone = DealInvariantOnHost(other, {rows}, heads, rows).at(0);
      ASSERT_EQ(RowEndsOf(GroupsOf(plan).at(query)), RowEndsOf(GroupsOf(alone).at(0)));
      ASSERT_NO_FATAL_FAILURE(ExpectCovered(plan, model, lengths, heads, query, tokens));
      ASSERT_LE(plan.partial_count, 1 << 17);
    }
    ASSERT_EQ(query, std::ssize(lengths) * heads);
  }
}

// The time of a plan's busiest worker and of its reduce, as KernelModel defines them.
double ModelNs(const Plan& plan, const KernelModel& model, int32_t gang_size) {
  const auto work = WorkOf(plan);
  const double gangs = 1.0 * work.size() / gang_size;
  const double tile_ns = std::max<double>(model.tile_ns, model.memory_tile_ns * gangs);
  double busiest = 0;
  int partials = 0;
  for (const auto& splits : work) {
    double ns = 0;
    for (const Split& split : splits) {
      ns += model.split_ns + tile_ns * DivideUp(split.row_end - split.row_begin, model.tile_rows);
      partials += split.partial != kUnsplit;
    }
    busiest = std::max(busiest, ns);
  }
  return busiest + (partials > 0 ? model.merge_ns + 1.0 * model.partial_ns * partials : 0);
}

double TimeOverTheHosts(const KernelModel& model, const std::vector<int32_t>& lengths,
                        int32_t queries) {
  std::vector<PlanItem> items;
  items.reserve(lengths.size());
  for (const int32_t rows : lengths) items.push_back({{}, rows, queries});
  Plan host;
  PlanSplits(items, model, host);
  const DealArgs args = DealFor(model, std::ssize(lengths), queries, 1 << 17);
  return ModelNs(DealOnHost(args, lengths), model, args.gang_size) /
         ModelNs(host, model, args.gang_size);
}

std::pair<KernelModel, int32_t> OnH100(KvFormat format, int32_t queries) {
  const RowLayout rows = PackedLayout(format, kDefaultShape);
  return {sm90::CostModel(rows, Precision::kDefault, queries, 132, 3150), queries};
}

// Narrow kernels and wide ones, each with an item's queries.
const std::array kH100Kernels = {OnH100(KvFormat::kBf16, 16), OnH100(KvFormat::kFp8, 16),
                                 OnH100(KvFormat::kFp8, 128), OnH100(KvFormat::kBf16, 256)};

TEST(DevicePlanner, EachStandardShapeIsWithinThreePercentOfTheHosts) {
  for (const auto& [model, queries] : kH100Kernels) {
    for (const int items : {1, 4, 32, 64, 128, 256}) {
      for (const int32_t rows : {1024, 2048, 4096, 8192, 131072}) {
        EXPECT_LE(TimeOverTheHosts(model, std::vector(items, rows), queries), 1.03)
            << items << " x " << rows << " x " << queries;
      }
    }
  }
}

TEST(DevicePlanner, NearlyAllRaggedBatchesAreWithinThreePercentOfTheHosts) {
  constexpr int kBatches = 1000;
  std::mt19937 random(1);
  for (const auto& [model, queries] : kH100Kernels) {
    std::vector<double> ratios;
    for (int batch = 0; batch < kBatches; ++batch) {
      std::vector<int32_t> lengths(int(std::pow(512, Uniform(random))));
      const double longest = 512 * std::pow(128, Uniform(random));
      for (int32_t& rows : lengths) rows = int(longest * std::pow(100, -Uniform(random)));
      ratios.push_back(TimeOverTheHosts(model, lengths, queries));
    }
    const double mean = std::accumulate(ratios.begin(), ratios.end(), 0.0) / kBatches;
    const auto above = std::ranges::count_if(ratios, [](double ratio) { return ratio > 1.03; });
    EXPECT_LE(mean, 1.005);
    EXPECT_LE(above, kBatches / 200);
    std::printf("%d queries: mean %.3f, worst %.3f, %td of %d above 1.03\n", queries, mean,
                std::ranges::max(ratios), above, kBatches);
  }
}

// Even though the table has room for far longer sequences, which may take more launches.
TEST(DevicePlanner, EachInvariantStandardShapeIsWithinThreePercentOfTheHosts) {
  for (const auto& [model, queries] : kH100Kernels) {
    const int32_t heads = std::min(queries, kMaxHeads);
    const auto ns_of = [gang_size = heads / model.group_queries,
                        model = model](const std::vector<Plan>& launches) {
      double ns = 0;
      for (const Plan& plan : launches) ns += ModelNs(plan, model, gang_size);
      return ns;
    };
    for (const int32_t items : {1, 4, 32, 64, 128, 256}) {
      for (const int32_t rows : {1024, 4096, 8192}) {
        std::vector<Plan> host;
        PlanInvariantSplits(std::vector<PlanItem>(items, {{}, rows, heads}), model, host, 1 << 17);
        const std::vector<int32_t> lengths(items, rows);
        EXPECT_LE(ns_of(DealInvariantOnHost(model, lengths, heads, 1 << 17)), 1.03 * ns_of(host))
            << items << " x " << rows << " x " << heads;
      }
    }
  }
}

TEST(DevicePlanner, AnInvariantStepNeverHasMorePartialsThanALargerOne) {
  const KernelModel model = kH100Kernels[2].first;
  const auto partials = [&](int32_t tokens, int32_t max_rows) {
    return InvariantDealFor(model, DealFor(model, tokens, 128, max_rows)).deal.spare_partial;
  };
  for (int32_t tokens = 1; tokens < 600; ++tokens) {
    for (int32_t rows = 512; rows < 8192; rows += 512) {
      ASSERT_LE(partials(tokens, rows), partials(tokens + 1, rows));
      ASSERT_LE(partials(tokens, rows), partials(tokens, rows + 512));
    }
  }
}

TEST(DevicePlanner, AnInvariantStepStartsASequencesTokensOnTheSameRows) {
  const KernelModel model = kH100Kernels[0].first;
  const Plan plan = DealInvariantOnHost(model, std::vector(128, 4096), 16, 4096, 2).at(0);
  for (int32_t worker = 0; worker < model.workers / 2; ++worker) {
    const Split& first = plan.splits[worker];
    const Split& second = plan.splits[worker + model.workers / 2];
    EXPECT_EQ(std::tuple(first.map, first.row_begin, first.query_begin + 16),
              std::tuple(second.map, second.row_begin, second.query_begin));
  }
}

}  // namespace
}  // namespace mla::portable
