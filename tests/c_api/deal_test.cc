// The device's planner, run on the host: its plans are sound, and as cheap as the host planner's.
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "kernels/portable/deal_model.h"
#include "kernels/portable/host.h"

namespace mla::portable {
namespace {

Plan DealOnHost(DealArgs args, const std::vector<int32_t>& lengths) {
  Plan plan = {{.worker_count = args.workers}};
  plan.splits.resize(args.workers + args.jobs * args.gang_size);
  plan.merges.resize(args.merge_count());
  std::vector<DealtJob> dealt(args.jobs);
  args.lengths = lengths.data();
  args.splits = plan.splits.data();
  args.merges = plan.merges.data();
  args.dealt = dealt.data();
  args.row_entries = 1;
  DealNotes notes;
  Dealer(args, notes).Run(HostBlock{0});
  return plan;
}

// Each worker's splits, without the idle workers.
std::vector<std::vector<Split>> WorkOf(const Plan& plan, const KernelModel& model) {
  std::vector<std::vector<Split>> work;
  for (int32_t worker = 0; worker < plan.worker_count; ++worker) {
    if (plan.splits[worker].partial == MaxPartials(model) + worker) continue;
    work.emplace_back();
    for (int32_t at = worker; at != kNoSplit; at = plan.splits.at(at).next) {
      work.back().push_back(plan.splits.at(at));
    }
  }
  return work;
}

void ExpectCovered(const Plan& plan, const KernelModel& model, const std::vector<int32_t>& lengths,
                   int32_t queries) {
  std::map<int32_t, std::vector<Split>> groups;
  for (const auto& splits : WorkOf(plan, model)) {
    for (const Split& split : splits) groups[split.query_begin].push_back(split);
  }
  std::map<int32_t, Merge> merges;
  for (const Merge& merge : plan.merges) {
    ASSERT_TRUE(merge.query_count == 0 || merges.emplace(merge.query_begin, merge).second);
  }
  int32_t query = 0;
  int32_t free_partial = 0;
  for (const auto& [begin, splits] : groups) {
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
      ASSERT_LE(free_partial = partial + count * merge.split_count, MaxPartials(model));
    }
    int32_t row = 0;
    for (const Split& split : splits) {
      ASSERT_EQ(
          std::tuple(split.map.table_begin, split.row_begin, split.query_count, split.partial),
          std::tuple(item, row, count, partial));
      ASSERT_TRUE(row % model.tile_rows == 0 && split.row_end >= row);
      row = split.row_end;
      partial += count;
    }
    ASSERT_EQ(row, lengths.at(item));
  }
  EXPECT_EQ(query, std::ssize(lengths) * queries);
  EXPECT_TRUE(merges.empty());
}

double Uniform(std::mt19937& random) { return std::ldexp(random(), -32); }

TEST(DevicePlanner, RandomBatchesOnRandomDevicesAreSound) {
  for (uint32_t seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto spread = [&](double limit) { return int(std::pow(limit + 1, Uniform(random))); };
    const KernelModel model = {.workers = spread(1216),
                               .tile_rows = 16 << seed % 4,
                               .group_queries = 16 * spread(4),
                               .tile_ns = spread(50000),
                               .memory_tile_ns = 0.1f * (spread(10000) - 1),
                               .split_ns = spread(20000) - 1,
                               .merge_ns = spread(100000) - 1};
    const int32_t queries = spread(1024);
    const int32_t longest = spread(1 << 30) - 1;
    std::vector<int32_t> lengths(spread(seed % 50 == 0 ? 5000 : 300));
    for (int32_t& rows : lengths) rows = seed % 3 == 0 ? longest : spread(longest) - 1;
    DealArgs args = DealFor(model, std::ssize(lengths), queries, longest);
    args.never_cut = seed % 7 == 0;
    ASSERT_NO_FATAL_FAILURE(ExpectCovered(DealOnHost(args, lengths), model, lengths, queries));
  }
}

// The time of a plan's busiest worker and of its reduce, as KernelModel defines them.
double ModelNs(const Plan& plan, const KernelModel& model, int32_t gang_size) {
  const auto work = WorkOf(plan, model);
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

// An H100's narrow kernels for bf16 and fp8, and its wide one, each with an item's queries.
constexpr std::pair<KernelModel, int32_t> kH100Kernels[] = {
    {{132, 64, 16, 2700, 23.4f, 640, 1500, 6.4f}, 16},
    {{132, 64, 16, 1400, 11.8f, 640, 1500, 6.4f}, 16},
    {{132, 64, 64, 1900, 11.8f, 2560, 3000, 25.6f}, 128},
    {{132, 64, 64, 2400, 23.4f, 2560, 3000, 25.6f}, 256}};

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

}  // namespace
}  // namespace mla::portable
