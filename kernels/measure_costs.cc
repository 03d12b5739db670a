// Each cost is the difference between two launches that differ in it alone, so whatever a launch
// itself takes cancels.
#include "kernels/measure_costs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/device_memory.h"

namespace mla {
namespace {

constexpr int32_t kPageTokens = 64;
constexpr int32_t kShortTiles = 4;
constexpr int32_t kLongTiles = 24;
constexpr int32_t kMergedSplits = 4;
constexpr int32_t kLaunches = 8;  // Between two events, whose own jitter they divide.
constexpr int32_t kRounds = 7;

// The launches that are timed. With few workers memory keeps up; with all, it may be the limit.
enum Probe {
  kFewShort,
  kFewLong,
  kFewInPieces,  // The tiles of kFewLong, as splits of kShortTiles.
  kFewMerged,    // As kFewShort, but each split leaves partials.
  kAllShort,
  kAllMerged,
  kAllLong,
  kProbes
};

// Each of `workers` workers gets `splits` splits of `tiles` tiles.
struct Dose {
  int32_t workers;
  int32_t tiles;
  int32_t splits = 1;
  int32_t splits_in_item = 1;

  int32_t items() const { return workers * splits / splits_in_item; }
};

// A probe that is ready to run, with what its launches point at.
struct ReadyProbe {
  UploadedPlan plan;
  Buffer visible;
  Device::Work replay;
};

// Hands out a part of the cache in a circle, so that no launch finds rows that another left behind.
struct Circle {
  int64_t begin;
  int64_t end;
  int64_t next = begin;

  int64_t Take(int64_t slots) {
    if (next + slots > end) next = begin;
    return std::exchange(next, next + slots);
  }
};

absl::StatusOr<Buffer> Filled(Device& device, size_t bytes, uint8_t value) {
  bytes = std::max<size_t>(bytes, 1);
  MLA_ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(Memory::kDevice, bytes));
  MLA_RETURN_IF_ERROR(device.Fill(device.stream(), buffer.get(), value, bytes));
  return buffer;
}

// A byte that makes an ordinary number in every format but E8M0, however often it is repeated.
constexpr uint8_t kOrdinaryByte = 0x3c;
constexpr uint8_t kE8m0One = 127;

// `args` lacks the plan and the visible rows.
absl::StatusOr<ReadyProbe> Prepare(Device& device, KernelModel model, Dose dose, AttendArgs args,
                                   Circle& circle) {
  const int32_t rows = dose.tiles * dose.splits_in_item * model.tile_rows;
  const int32_t pages = (rows + kPageTokens - 1) / kPageTokens;
  const int64_t slots = int64_t{dose.items()} * pages * kPageTokens;
  if (slots > circle.end - circle.begin) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "measuring costs takes %d rows at once, and has %d", slots, circle.end - circle.begin));
  }
  std::vector<PlanItem> items(dose.items());
  for (int32_t i = 0; i < dose.items(); ++i) items[i] = {{i * pages, 0}, rows, args.heads};
  model.workers = dose.workers;
  Plan plan;
  PlanFixedSplits(items, model, dose.splits_in_item, plan);

  ReadyProbe probe;
  MLA_ASSIGN_OR_RETURN(probe.plan, UploadPlan(device, plan, args.cache.layout));
  MLA_ASSIGN_OR_RETURN(probe.visible, Upload(device, std::vector<int32_t>(items.size(), rows)));
  args.plan = probe.plan.view;
  args.visible = As<int32_t>(probe.visible);
  std::vector<AttendArgs> launches(kLaunches, args);
  for (AttendArgs& launch : launches) launch.cache = CacheFrom(args.cache, circle.Take(slots));
  MLA_ASSIGN_OR_RETURN(probe.replay, device.Capture(device.stream(), [&device, launches] {
    for (const AttendArgs& launch : launches) {
      MLA_RETURN_IF_ERROR(device.Attend(device.stream(), launch));
    }
    return absl::OkStatus();
  }));
  return probe;
}

// The nanoseconds of one launch of each. The probes take turns, so that a drifting clock touches
// all alike. All are queued before any is waited for, so that the device seldom waits for the host.
absl::StatusOr<std::array<double, kProbes>> TimeProbes(Device& device,
                                                       std::span<const ReadyProbe> probes) {
  std::array<std::unique_ptr<Event>, kRounds * kProbes + 1> marks;
  for (std::unique_ptr<Event>& mark : marks) {
    MLA_ASSIGN_OR_RETURN(mark, device.CreateEvent());
  }
  MLA_RETURN_IF_ERROR(marks[0]->Record(device.stream()));
  for (size_t i = 1; i < marks.size(); ++i) {
    MLA_RETURN_IF_ERROR(probes[(i - 1) % kProbes].replay());
    MLA_RETURN_IF_ERROR(marks[i]->Record(device.stream()));
  }
  MLA_RETURN_IF_ERROR(marks.back()->Wait());

  std::array<double, kProbes> ns;
  for (int probe = 0; probe < kProbes; ++probe) {
    std::array<double, kRounds> seconds;
    for (int round = 0; round < kRounds; ++round) {
      const int i = round * kProbes + probe;
      MLA_ASSIGN_OR_RETURN(seconds[round], marks[i + 1]->SecondsSince(*marks[i]));
    }
    // A disturbance adds time, so a low reading is the true one. The very lowest may be the mirror
    // of a late event before it. Most rounds must agree.
    std::ranges::sort(seconds);
    constexpr double kAgreement = 1.1;
    if (seconds[kRounds / 2] > kAgreement * seconds[1]) {
      return absl::UnavailableError(absl::StrFormat(
          "the same launches took %.1f and %.1f microseconds; does the device have other work?",
          seconds[1] * 1e6, seconds[kRounds / 2] * 1e6));
    }
    ns[probe] = seconds[1] * 1e9 / kLaunches;
  }
  return ns;
}

absl::StatusOr<KernelModel> Fit(KernelModel model, const std::array<Dose, kProbes>& doses,
                                const std::array<double, kProbes>& ns) {
  const auto slope = [&](Probe from, Probe to, int32_t Dose::* count) {
    return (ns[to] - ns[from]) / (doses[to].*count - doses[from].*count);
  };
  const double tile_ns = slope(kFewShort, kFewLong, &Dose::tiles);
  const double busy_tile_ns = slope(kAllShort, kAllLong, &Dose::tiles);
  if (tile_ns < 1 || busy_tile_ns < 1) {
    return absl::UnavailableError("more rows took no more time");
  }
  const int32_t few = doses[kFewShort].workers;
  const int32_t all = doses[kAllShort].workers;
  // What noise makes negative is too small to matter.
  const double few_reduce_ns = ns[kFewMerged] - ns[kFewShort];
  const double all_reduce_ns = ns[kAllMerged] - ns[kAllShort];
  const double partial_ns = std::max(0.0, (all_reduce_ns - few_reduce_ns) / (all - few));
  model.tile_ns = static_cast<int32_t>(std::lround(tile_ns));
  model.memory_tile_ns = static_cast<float>(busy_tile_ns / all);
  model.split_ns =
      static_cast<int32_t>(std::max(0.0, slope(kFewLong, kFewInPieces, &Dose::splits)));
  model.merge_ns = static_cast<int32_t>(std::max(0.0, few_reduce_ns - partial_ns * few));
  model.partial_ns = static_cast<float>(partial_ns);
  return model;
}

}  // namespace

absl::StatusOr<CostMeter> CostMeter::Create(Device& device, const RowLayout& layout,
                                            int64_t cache_bytes) {
  const int64_t pages = cache_bytes / layout.row_bytes() / kPageTokens / 2 * 2;
  CostMeter meter(device, layout.Paged(kPageTokens), pages * kPageTokens);
  MLA_ASSIGN_OR_RETURN(meter.rows_,
                       Filled(device, meter.slots_ * layout.data_bytes(), kOrdinaryByte));
  MLA_ASSIGN_OR_RETURN(meter.scales_,
                       Filled(device, meter.slots_ * layout.scale_bytes(),
                              layout.format == KvFormat::kMxfp4 ? kE8m0One : kOrdinaryByte));
  std::vector<int32_t> page_table(pages / 2);
  std::iota(page_table.begin(), page_table.end(), 0);
  MLA_ASSIGN_OR_RETURN(meter.page_table_, Upload(device, page_table));
  return meter;
}

absl::StatusOr<KernelModel> CostMeter::Measure(Precision precision, int32_t max_queries) {
  const KernelModel model = device_.Model(layout_, precision, max_queries);
  const int32_t all = model.workers / kMergedSplits * kMergedSplits;
  const int32_t few = std::max(all / 8 / kMergedSplits, 1) * kMergedSplits;
  if (all <= few) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "measuring costs takes %d workers, and the device has %d", 2 * few, model.workers));
  }
  // The long probe of all workers has half of the cache to itself, and a launch half of that.
  const auto most_tiles = static_cast<int32_t>(
      std::clamp<int64_t>(slots_ / 4 / all / model.tile_rows, int64_t{2} * kShortTiles, 64));
  std::array<Dose, kProbes> doses;
  doses[kFewShort] = {few, kShortTiles};
  doses[kFewLong] = {few, kLongTiles};
  doses[kFewInPieces] = {few, kShortTiles, kLongTiles / kShortTiles};
  doses[kFewMerged] = {few, kShortTiles, 1, kMergedSplits};
  doses[kAllShort] = {all, kShortTiles};
  doses[kAllMerged] = {all, kShortTiles, 1, kMergedSplits};
  doses[kAllLong] = {all, most_tiles};

  const size_t queries =
      static_cast<size_t>(std::max(all, doses[kFewInPieces].items())) * model.group_queries;
  MLA_ASSIGN_OR_RETURN(const Buffer query,
                       Filled(device_, queries * layout_.query_bytes(), kOrdinaryByte));
  MLA_ASSIGN_OR_RETURN(
      const Buffer output,
      device_.Allocate(Memory::kDevice, queries * layout_.output_bytes(OutputType::kBf16)));
  MLA_ASSIGN_OR_RETURN(const Buffer lse,
                       device_.Allocate(Memory::kDevice, queries * sizeof(float)));
  const AttendArgs args = {.cache = {rows_.get(), scales_.get(), As<int32_t>(page_table_), layout_},
                           .query = As<uint16_t>(query),
                           .output = output.get(),
                           .lse = As<float>(lse),
                           .output_type = OutputType::kBf16,
                           .heads = model.group_queries,
                           .softmax_scale = 1.0f / 24,
                           .precision = precision};
  std::array<Circle, 2> halves = {Circle{0, slots_ / 2}, Circle{slots_ / 2, slots_}};
  std::vector<ReadyProbe> probes;
  for (int probe = 0; probe < kProbes; ++probe) {
    MLA_ASSIGN_OR_RETURN(probes.emplace_back(), Prepare(device_, model, doses[probe], args,
                                                        halves[probe == kAllLong ? 1 : 0]));
  }
  MLA_ASSIGN_OR_RETURN(const auto ns, TimeProbes(device_, probes));
  return Fit(model, doses, ns);
}

absl::Status AdoptMeasuredCosts(Device& device, const RowLayout& layout, int64_t cache_bytes) {
  if (!device.info().capabilities.guesses_costs) return absl::OkStatus();
  MLA_ASSIGN_OR_RETURN(CostMeter meter, CostMeter::Create(device, layout, cache_bytes));
  absl::Status first_error;
  for (const Precision precision : kPrecisions) {
    for (int32_t queries = 1;;) {
      const int32_t served = device.Model(layout, precision, queries).group_queries;
      if (served < queries) break;  // There is no wider kernel.
      const absl::StatusOr<KernelModel> measured = meter.Measure(precision, queries);
      if (absl::IsInternal(measured.status())) return measured.status();
      if (measured.ok()) device.SetModel(layout, precision, *measured);
      first_error.Update(measured.status());
      queries = served + 1;
    }
  }
  return first_error;
}

}  // namespace mla
