// Measuring the planner's costs, on a device whose true costs are known.
#include "kernels/measure_costs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>

#include "kernels/open_device.h"
#include "tests/support/faulty_device.h"

namespace mla {
namespace {

constexpr int64_t kTestCacheBytes = 320 << 20;

constexpr KernelModel kTruth = {.workers = 132,
                                .tile_rows = 64,
                                .group_queries = 16,
                                .tile_ns = 1400,
                                .memory_tile_ns = 12,
                                .split_ns = 640,
                                .merge_ns = 1500,
                                .partial_ns = 6.4f,
                                .invariant_rows = 256};

// Attends to nothing. It checks where a launch would reach, and moves its own clock on by what
// `truth` says that the launch takes.
class ClockworkDevice final : public FaultyDevice {
 public:
  explicit ClockworkDevice(const KernelModel& truth)
      : FaultyDevice(OpenDevice({.backend = "cpu", .cpu_threads = 1}).value(), {}), truth_(truth) {}

  DeviceInfo own_info = {.capabilities = {.guesses_costs = true}};
  std::function<double(double ns)> disturb = [](double ns) { return ns; };  // Of each launch.
  absl::Status fault;
  std::vector<std::pair<Precision, KernelModel>> adopted;
  double now_ns = 0;

  const DeviceInfo& info() const override { return own_info; }

  // It has a second kernel, for four times the queries. Its guesses are far off.
  KernelModel Model(const RowLayout& /*layout*/, Precision /*precision*/,
                    int32_t max_queries) const override {
    const int32_t queries = truth_.group_queries * (max_queries > truth_.group_queries ? 4 : 1);
    return {truth_.workers, truth_.tile_rows, queries, 1, 1, 1, 1, 1, truth_.invariant_rows};
  }
  void SetModel(const RowLayout& /*layout*/, Precision precision,
                const KernelModel& model) override {
    adopted.emplace_back(precision, model);
  }

  absl::StatusOr<Buffer> Allocate(Memory memory, size_t bytes) override {
    MLA_ASSIGN_OR_RETURN(Buffer buffer, FaultyDevice::Allocate(memory, bytes));
    const uint8_t* end = buffer.get() + bytes;
    ends_.erase(ends_.lower_bound(buffer.get()), ends_.lower_bound(end));  // Those were freed.
    ends_[buffer.get()] = end;
    return buffer;
  }

  absl::Status Fill(Stream /*stream*/, void* /*to*/, uint8_t /*value*/, size_t /*bytes*/) override {
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<Stamp>(now_ns);
  }

  absl::Status Attend(Stream /*stream*/, const AttendArgs& args) override {
    constexpr double kLaunchNs = 2500;
    const PlanView& plan = args.plan;
    const double tile_ns =
        std::max(1.0 * truth_.tile_ns, 1.0 * truth_.memory_tile_ns * plan.worker_count);
    double busiest = 0;
    for (int32_t worker = 0; worker < plan.worker_count; ++worker) {
      double ns = 0;
      for (int32_t at = worker; at != kNoSplit; at = plan.splits[at].next) {
        if (!Fits(args, plan.splits[at])) return absl::InternalError("out of range");
        ns += truth_.split_ns +
              tile_ns * (plan.splits[at].row_end - plan.splits[at].row_begin) / truth_.tile_rows;
      }
      busiest = std::max(busiest, ns);
    }
    const double reduce_ns =
        truth_.merge_ns + 1.0 * truth_.partial_ns * plan.partial_count / plan.group_queries;
    now_ns += disturb(kLaunchNs + busiest + (plan.merge_count > 0 ? reduce_ns : 0));
    return fault;
  }

 private:
  class Stamp final : public Event {
   public:
    explicit Stamp(const double& clock) : clock_(clock) {}

    absl::Status Record(Stream /*stream*/) override {
      ns_ = clock_;
      return absl::OkStatus();
    }
    absl::StatusOr<bool> Done() override { return true; }
    absl::Status Wait() override { return absl::OkStatus(); }
    absl::StatusOr<double> SecondsSince(const Event& earlier) override {
      return 1e-9 * (ns_ - static_cast<const Stamp&>(earlier).ns_);
    }

   private:
    const double& clock_;
    double ns_ = 0;
  };

  bool Holds(const void* first, int64_t bytes) const {
    const auto* begin = static_cast<const uint8_t*>(first);
    return begin + bytes <= std::prev(ends_.upper_bound(begin))->second;
  }

  bool Fits(const AttendArgs& args, const Split& split) const {
    const RowLayout& rows = args.cache.layout;
    const int64_t queries = split.query_begin + split.query_count;
    const int64_t slots = SlotOf(args.cache, split.map, split.row_end - 1) + 1;
    return Holds(args.cache.page_table,
                 sizeof(int32_t) *
                     (split.map.table_begin + PageIndexOf(rows, split.row_end - 1) + 1)) &&
           Holds(args.cache.rows, slots * rows.row_stride) &&
           Holds(args.cache.scales, slots * rows.scale_stride) &&
           Holds(args.query, queries * rows.query_bytes()) &&
           Holds(args.output, queries * rows.output_bytes(args.output_type)) &&
           Holds(args.lse, queries * sizeof(float)) &&
           args.visible[(queries - 1) / args.heads] >= split.row_end;
  }

  const KernelModel truth_;
  std::map<const uint8_t*, const uint8_t*> ends_;  // Of the allocations, by their beginnings.
};

absl::StatusOr<KernelModel> MeasureNarrow(Device& device, int64_t cache_bytes = kTestCacheBytes) {
  MLA_ASSIGN_OR_RETURN(CostMeter meter, CostMeter::Create(device, kFp8Rows, cache_bytes));
  return meter.Measure(Precision::kDefault, 16);
}

// `small` is the tolerance of the costs that are small differences between large times.
void ExpectCosts(const KernelModel& measured, const KernelModel& truth, double large,
                 double small) {
  EXPECT_NEAR(measured.tile_ns, truth.tile_ns, large * truth.tile_ns);
  EXPECT_NEAR(measured.memory_tile_ns, truth.memory_tile_ns, large * truth.memory_tile_ns);
  EXPECT_NEAR(measured.split_ns, truth.split_ns, small * truth.split_ns);
  EXPECT_NEAR(measured.merge_ns, truth.merge_ns, small * truth.merge_ns);
  EXPECT_NEAR(measured.partial_ns, truth.partial_ns, 2 * small * truth.partial_ns);
  EXPECT_EQ(std::tuple(measured.workers, measured.tile_rows, measured.group_queries,
                       measured.invariant_rows),
            std::tuple(truth.workers, truth.tile_rows, truth.group_queries, truth.invariant_rows));
}

TEST(CostMeter, FindsEveryCostOfACardAndOfAnEighthOfOne) {
  for (const KernelModel& truth : {kTruth, KernelModel{256, 32, 16, 500, 5.3f, 3000, 3000, 9.4f},
                                   KernelModel{32, 128, 16, 900, 45, 3000, 2000, 70}}) {
    ClockworkDevice device(truth);
    ExpectCosts(MeasureNarrow(device).value(), truth, 0.002, 0.002);
  }
}

TEST(CostMeter, WhereMemoryIsNeverTheLimitItGivesThePaceOfAllWorkers) {
  KernelModel truth = kTruth;
  truth.memory_tile_ns = 2;
  ClockworkDevice device(truth);
  EXPECT_NEAR(MeasureNarrow(device)->memory_tile_ns, 1400.0 / 132, 0.01);
}

// Every launch jitters by 1%, the first forty run on a slow clock, and one in a hundred meets a
// stall as long as a migration's.
TEST(CostMeter, SeesThroughJitterAColdStartAndStalls) {
  int refused = 0;
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    ClockworkDevice device(kTruth);
    device.disturb = [random = std::mt19937(seed), launches = 0](double ns) mutable {
      const double jitter = std::normal_distribution(1.0, 0.01)(random);
      return ns * jitter * (++launches <= 40 ? 2 : 1) + (random() % 100 == 0 ? 17e6 : 0);
    };
    const absl::StatusOr<KernelModel> measured = MeasureNarrow(device);
    refused += measured.ok() ? 0 : 1;
    if (measured.ok()) ExpectCosts(*measured, kTruth, 0.02, 0.2);
  }
  EXPECT_LE(refused, 4);
}

TEST(CostMeter, RefusesADeviceThatIsBusyOrWhoseClockStands) {
  ClockworkDevice device(kTruth);
  device.disturb = [random = std::mt19937(1)](double ns) mutable {
    return ns + (random() % 4 == 0 ? 1e6 : 0);
  };
  EXPECT_TRUE(absl::IsUnavailable(AdoptMeasuredCosts(device, kFp8Rows, kTestCacheBytes)));
  device.disturb = [](double /*ns*/) { return 0; };
  EXPECT_EQ(AdoptMeasuredCosts(device, kFp8Rows, kTestCacheBytes),
            absl::UnavailableError("more rows took no more time"));
  EXPECT_TRUE(device.adopted.empty());
}

TEST(CostMeter, ADeviceAdoptsEachKernelsCostsWithinAFractionOfASecond) {
  ClockworkDevice device(kTruth);
  ASSERT_EQ(AdoptMeasuredCosts(device, kFp8Rows), absl::OkStatus());
  std::set<std::pair<Precision, int32_t>> kernels;
  for (const auto& [precision, model] : device.adopted)
    kernels.emplace(precision, model.group_queries);
  EXPECT_EQ(kernels.size(), 2 * std::size(kPrecisions));
  EXPECT_EQ(device.adopted.size(), kernels.size());
  EXPECT_LT(device.now_ns, 0.2e9);
}

TEST(CostMeter, LeavesKnownCostsAloneAndTellsAFaultFromLackOfRoom) {
  ClockworkDevice device(kTruth);
  EXPECT_TRUE(absl::IsResourceExhausted(AdoptMeasuredCosts(device, kFp8Rows, int64_t{1} << 50)));
  EXPECT_TRUE(absl::IsFailedPrecondition(AdoptMeasuredCosts(device, kFp8Rows, 1 << 20)));
  device.fault = absl::InternalError("the card fell off the bus");
  EXPECT_EQ(AdoptMeasuredCosts(device, kFp8Rows, kTestCacheBytes), device.fault);
  device.own_info.capabilities.guesses_costs = false;
  EXPECT_EQ(AdoptMeasuredCosts(device, kFp8Rows), absl::OkStatus());
  EXPECT_TRUE(device.adopted.empty());
}

}  // namespace
}  // namespace mla
