#include "kernels/plan/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <queue>

// Workers are taken in *gangs*. The members of a gang get the same rows for different groups of one
// item's queries, so they read them at the same time and memory delivers them once. With one group
// an item, a gang is a single worker. A *job* is the work of one gang on one item.
//
// Jobs are dealt in order, filling one gang to a capacity before starting the next. The planner
// tries a few capacities under each of two rules for cutting, and keeps the cheapest deal.

namespace mla {
namespace {

// Loads are counted in ticks, so that turning one into tiles is a shift.
constexpr int64_t kTileTicks = 256;

enum class Cuts {
  kAnywhere,  // Fills every gang to the brim: the most even load.
  kSparing,   // Cuts only jobs that exceed the capacity, in equal parts: the fewest partials.
};

struct Deal {
  Cuts cuts;
  int64_t capacity;
  int32_t gangs = 0;       // How many got work.
  int32_t cut_pieces = 0;  // Pieces that are less than a whole job.
  int64_t busiest = 0;
};

struct Job {
  int32_t item;
  int32_t query_begin;  // Of the item.
  int32_t first_group;
  int32_t tiles;
};

// Tiles [tile_begin, tile_end) of a job, as part `index` of `count`.
struct Piece {
  int32_t gang;
  int32_t tile_begin;
  int32_t tile_end;
  int32_t index;
  int32_t count;
};

// A job in `count` pieces for neighbouring gangs: `head` tiles, then `each` at a time.
struct Cut {
  int32_t first_gang;
  int32_t count;
  int32_t head;
  int32_t each;
};

template <typename Integer>
Integer CeilDivide(Integer a, Integer b) {
  return a > 0 && a <= b ? 1 : (a + b - 1) / b;
}

int32_t TilesOf(int32_t rows, int32_t tile_rows) {
  const int tile_shift = std::countr_zero(static_cast<uint32_t>(tile_rows));
  return static_cast<int32_t>((rows + (tile_rows - 1L)) >> tile_shift);
}

std::vector<Job> ListJobs(std::span<const PlanItem> items, const KernelModel& model,
                          int32_t gang_size, int32_t query_begin = 0) {
  const int32_t tile_rows = model.tile_rows;
  std::vector<Job> jobs;
  jobs.reserve(items.size());
  for (int32_t i = 0; i < std::ssize(items); ++i) {
    const int32_t tiles = TilesOf(items[i].rows, tile_rows);
    for (int32_t group = 0; group * model.group_queries < items[i].queries; group += gang_size) {
      jobs.emplace_back() = {i, query_begin, group, tiles};
    }
    query_begin += items[i].queries;
  }
  return jobs;
}

// The largest size that divides every item's groups and leaves few workers out of the gangs.
int32_t GangSize(std::span<const PlanItem> items, const KernelModel& model) {
  int32_t common = 0;
  for (size_t i = 0; i < items.size() && common != 1; ++i) {
    common = std::gcd(common, CeilDivide(items[i].queries, model.group_queries));
  }
  int32_t size = std::clamp(model.workers / 8, 1, common);
  while (common % size != 0 || model.workers % size > model.workers / 16) --size;
  return size;
}

// Turns pieces into a Plan's linked splits and merges.
class PlanWriter {
 public:
  PlanWriter(std::span<const PlanItem> items, const KernelModel& model, int32_t gangs,
             int32_t gang_size, Plan& plan)
      : items_(items),
        model_(model),
        gang_size_(gang_size),
        plan_(plan),
        last_(static_cast<size_t>(gangs) * gang_size, kNoSplit) {
    static_cast<PlanCounts&>(plan) = {.worker_count = gangs * gang_size,
                                      .group_queries = model.group_queries,
                                      .max_queries = MaxQueries(items)};
    plan.splits.resize(plan.worker_count);
    plan.merges.clear();
  }

  void Add(const Job& job, const Cut& cut) {
    int32_t begin = 0;
    for (int32_t i = 0; i < cut.count; ++i) {
      const int32_t end = std::min(job.tiles, cut.head + i * cut.each);
      Add(job, Piece{cut.first_gang + i, begin, end, i, cut.count});
      begin = end;
    }
  }

  // A job's pieces must come in order, one after another.
  void Add(const Job& job, const Piece& piece) {
    const PlanItem& item = items_[job.item];
    const auto row_at = [&](int64_t tile) {
      return static_cast<int32_t>(std::min<int64_t>(tile * model_.tile_rows, item.rows));
    };
    if (piece.index == 0) first_partial_ = plan_.partial_count;
    for (int32_t member = 0; member < gang_size_; ++member) {
      const int32_t first_query = (job.first_group + member) * model_.group_queries;
      const int32_t begin = job.query_begin + first_query;
      const int32_t count = std::min(model_.group_queries, item.queries - first_query);
      // Only an item's last group can be short.
      const int32_t partials = first_partial_ + member * model_.group_queries * piece.count;
      NextSplit(piece.gang * gang_size_ + member) = {
          .map = item.map,
          .row_begin = row_at(piece.tile_begin),
          .row_end = row_at(piece.tile_end),
          .query_begin = begin,
          .query_count = count,
          .partial = piece.count == 1 ? kUnsplit : partials + piece.index * count,
          .next = kNoSplit};
      if (piece.index == 0 && piece.count > 1) {
        plan_.merges.emplace_back() = {begin, count, partials, piece.count};
        ++plan_.merge_count;
        plan_.partial_count += count * piece.count;
        plan_.max_split_count = std::max(plan_.max_split_count, piece.count);
      }
    }
  }

 private:
  Split& NextSplit(int32_t worker) {
    int32_t& last = last_[worker];
    if (last == kNoSplit) return plan_.splits[last = worker];
    plan_.splits[last].next = static_cast<int32_t>(plan_.splits.size());
    last = plan_.splits[last].next;
    return plan_.splits.emplace_back();
  }

  const std::span<const PlanItem> items_;
  const KernelModel model_;
  const int32_t gang_size_;
  Plan& plan_;
  std::vector<int32_t> last_;  // Each worker's latest split.
  int32_t first_partial_ = 0;  // The current job's.
};

struct DryRun {
  void Add(const Job& /*job*/, const Cut& /*cut*/) {}
};

class Dealer {
 public:
  Dealer(std::span<const PlanItem> items, const KernelModel& model)
      : model_(model),
        gang_size_(GangSize(items, model)),
        gangs_(model.workers / gang_size_),
        jobs_(ListJobs(items, model, gang_size_)),
        split_(std::max<int64_t>(1, Ticks(model.split_ns))) {}

  int32_t gang_size() const { return gang_size_; }

  Deal Cheapest() const {
    int64_t total_tiles = 0;
    int32_t most_tiles = 0;
    for (const Job& job : jobs_) {
      total_tiles += job.tiles;
      most_tiles = std::max(most_tiles, job.tiles);
    }
    const int64_t total = total_tiles * kTileTicks + split_ * std::ssize(jobs_);
    const int64_t mean = std::max(CeilDivide<int64_t>(total, gangs_), Load(1));

    // A gang loses less than a tile and a split to rounding and cutting, so this capacity fits.
    Deal best = Tightest(Cuts::kAnywhere, mean, mean + Load(1));
    const auto consider = [&](const Deal& deal) {
      const bool better = deal.gangs > 0 && Cost(deal) <= Cost(best);
      if (better) best = deal;
      return better;
    };
    // Fewer gangs get a larger share of memory each, so a somewhat higher load can still win.
    const int64_t limit = Cost(best) + Cost(best) / 8;
    Deal sparing = Tightest(Cuts::kSparing, mean, limit);
    while (consider(sparing) && sparing.cut_pieces > 0) {
      sparing = Try(Cuts::kSparing, 2 * sparing.busiest - split_);
    }
    // No deal without cuts is cheaper than its longest job alone.
    const int64_t longest = Load(most_tiles);
    if (sparing.cut_pieces > 0 && Cost({.gangs = 1, .busiest = longest}) <= Cost(best)) {
      consider(Tightest(Cuts::kSparing, longest, std::max(longest, limit)));
    }
    return best;
  }

  // Deals every job to `sink`. The result has no gangs if they run out.
  template <typename Sink>
  Deal Run(Cuts cuts, int64_t capacity, Sink& sink) const {
    const int32_t full = TilesIn(capacity);
    int32_t gang = 0;
    int32_t cut_pieces = 0;
    int64_t load = 0;
    int64_t busiest = 0;
    for (const Job& job : jobs_) {
      Cut cut = {gang, 1, job.tiles, 0};
      if (load + Load(job.tiles) > capacity) {
        if (load > 0 && (cuts == Cuts::kSparing || load + Load(1) > capacity)) {
          cut.first_gang = ++gang;
          load = 0;
        }
        if (load + Load(job.tiles) > capacity) {
          const bool even = cuts == Cuts::kSparing;
          cut.each = even ? CeilDivide(job.tiles, CeilDivide(job.tiles, full)) : full;
          cut.head = even ? cut.each : TilesIn(capacity - load);
          cut.count += CeilDivide(job.tiles - cut.head, cut.each);
          cut_pieces += cut.count;
          gang += cut.count - 1;
          busiest = std::max({busiest, load + Load(cut.head), cut.count > 2 ? Load(cut.each) : 0});
          // The last gang gets what the others leave of the job.
          load = -(cut.head + int64_t{cut.count - 2} * cut.each) * kTileTicks;
        }
        if (gang >= gangs_) return {cuts, capacity};
      }
      sink.Add(job, cut);
      load += Load(job.tiles);
      busiest = std::max(busiest, load);
    }
    return {cuts, capacity, gang + 1, cut_pieces, busiest};
  }

 private:
  // A tile's time while `gangs` gangs share the memory.
  float TileNs(int32_t gangs) const {
    return std::max({1.0f, static_cast<float>(model_.tile_ns),
                     model_.memory_tile_ns * static_cast<float>(gangs)});
  }

  int64_t Ticks(double ns) const { return static_cast<int64_t>(ns * kTileTicks / TileNs(gangs_)); }
  int64_t Load(int64_t tiles) const { return split_ + tiles * kTileTicks; }

  int32_t TilesIn(int64_t load) const {
    constexpr int64_t kMoreThanAnyJob = 1 << 30;
    return static_cast<int32_t>(std::min((load - split_) / kTileTicks, kMoreThanAnyJob));
  }

  int64_t Cost(const Deal& deal) const {
    const double tiles = static_cast<double>(deal.busiest - split_) / kTileTicks;
    const double reduce_ns =
        model_.merge_ns + 1.0 * model_.partial_ns * deal.cut_pieces * gang_size_;
    return split_ + Ticks(tiles * TileNs(deal.gangs) + (deal.cut_pieces > 0 ? reduce_ns : 0));
  }

  Deal Try(Cuts cuts, int64_t capacity) const {
    DryRun dry_run;
    return Run(cuts, std::max(capacity, Load(1)), dry_run);
  }

  // Bisects for the lowest capacity that fits, as closely as is worth the planner's own time.
  Deal Tightest(Cuts cuts, int64_t low, int64_t high) const {
    const int64_t tolerance = std::max(kTileTicks / 2, low / 64);
    Deal best = Try(cuts, high);
    // Even items often fit whole in only one way, which a first try just below it shows.
    for (bool probe = best.cut_pieces == 0; best.gangs > 0 && best.busiest - low > tolerance;
         probe = false) {
      const int64_t middle = probe ? best.busiest - tolerance : std::midpoint(low, best.busiest);
      const Deal deal = Try(cuts, middle);
      if (deal.gangs > 0) {
        best = deal;
      } else {
        low = middle;
      }
    }
    return best;
  }

  const KernelModel model_;
  const int32_t gang_size_;
  const int32_t gangs_;
  const std::vector<Job> jobs_;
  const int64_t split_;  // The ticks to start and finish one.
};

// The pieces are given, so all that is left to choose is who gets each. A job goes to the gang with
// the least work so far, so neighbouring tokens run side by side and share their rows. It stays
// there, where its queries already are, until the gang has its share of the work.
void PlanInvariantLaunch(std::span<const PlanItem> items, int32_t query_begin,
                         const KernelModel& model, Plan& plan) {
  const int32_t gang_size = GangSize(items, model);
  const std::vector<Job> jobs = ListJobs(items, model, gang_size, query_begin);
  const InvariantCut cut = InvariantCutOf(model);
  // No piece is free, or a gang might get none.
  const auto ns_of = [&](int64_t pieces, int64_t tiles) {
    return pieces * std::max(model.split_ns, 1) + tiles * model.tile_ns;
  };
  int64_t pieces_left = 0;
  int64_t total_ns = 0;
  for (const Job& job : jobs) {
    pieces_left += cut.Splits(job.tiles);
    total_ns += ns_of(cut.Splits(job.tiles), job.tiles);
  }
  const auto gangs =
      static_cast<int32_t>(std::min<int64_t>(pieces_left, model.workers / gang_size));

  using Gang = std::pair<int64_t, int32_t>;  // Its load in nanoseconds, and its index.
  std::priority_queue<Gang, std::vector<Gang>, std::greater<>> idlest;
  for (int32_t gang = 0; gang < gangs; ++gang) idlest.emplace(0, gang);
  int32_t unused = gangs;
  PlanWriter writer(items, model, gangs, gang_size, plan);
  for (const Job& job : jobs) {
    const int32_t each = cut.FirstTile(job.tiles, 1);
    const int32_t count = cut.Splits(job.tiles);
    for (int32_t i = 0; i < count;) {
      auto [load, gang] = idlest.top();
      idlest.pop();
      if (load == 0) --unused;
      do {
        const Piece piece = {gang, cut.FirstTile(job.tiles, i), cut.FirstTile(job.tiles, i + 1), i,
                             count};
        writer.Add(job, piece);
        load += ns_of(1, piece.tile_end - piece.tile_begin);
        --pieces_left;
      } while (++i < count && pieces_left > unused && load + ns_of(1, each) / 2 < total_ns / gangs);
      idlest.emplace(load, gang);
    }
  }
  plan.max_split_count = kInvariantSplitHint;
}

}  // namespace

void AppendItems(RowMap map, std::span<const int32_t> visible, int32_t heads, PlanMode mode,
                 std::vector<PlanItem>& items) {
  // A full run has a multiple of 128 queries, so that it leaves no kernel's group half empty.
  const size_t run = mode == PlanMode::kBatchInvariant ? 1 : heads % 2 == 0 ? 64 : 128;
  while (!visible.empty()) {
    const std::span<const int32_t> tokens = visible.first(std::min(run, visible.size()));
    items.push_back({map, std::ranges::max(tokens), static_cast<int32_t>(tokens.size()) * heads});
    visible = visible.subspan(tokens.size());
  }
}

int32_t MaxQueries(std::span<const PlanItem> items) {
  int32_t most = 0;
  for (const PlanItem& item : items) most = std::max(most, item.queries);
  return most;
}

void PlanSplits(std::span<const PlanItem> items, const KernelModel& model, Plan& plan) {
  if (items.empty()) {
    plan = {};
    return;
  }
  const Dealer dealer(items, model);
  const Deal deal = dealer.Cheapest();
  PlanWriter writer(items, model, deal.gangs, dealer.gang_size(), plan);
  dealer.Run(deal.cuts, deal.capacity, writer);
}

int32_t InvariantSplitCount(int32_t rows, const KernelModel& model) {
  return InvariantCutOf(model).Splits(TilesOf(rows, model.tile_rows));
}

void PlanInvariantSplits(std::span<const PlanItem> items, const KernelModel& model,
                         std::vector<Plan>& launches, int32_t max_partials) {
  size_t count = 0;
  for (int32_t query_begin = 0; !items.empty(); ++count) {
    size_t taken = 0;
    int32_t queries = 0;
    for (int64_t partials = 0; taken < items.size(); queries += items[taken++].queries) {
      const int32_t splits = InvariantSplitCount(items[taken].rows, model);
      if (splits > 1) partials += int64_t{splits} * items[taken].queries;
      if (taken > 0 && partials > max_partials) break;
    }
    if (count == launches.size()) launches.emplace_back();
    PlanInvariantLaunch(items.first(taken), query_begin, model, launches[count]);
    items = items.subspan(taken);
    query_begin += queries;
  }
  launches.resize(count);
}

void PlanFixedSplits(std::span<const PlanItem> items, const KernelModel& model, int32_t split_count,
                     Plan& plan) {
  const std::vector<Job> jobs = ListJobs(items, model, 1);
  const auto workers =
      static_cast<int32_t>(std::min<int64_t>(std::ssize(jobs) * split_count, model.workers));
  PlanWriter writer(items, model, workers, 1, plan);
  int32_t dealt = 0;
  for (const Job& job : jobs) {
    const auto tile_at = [&](int64_t index) {
      return static_cast<int32_t>(job.tiles * index / split_count);
    };
    for (int32_t i = 0; i < split_count; ++i) {
      writer.Add(job, Piece{dealt++ % workers, tile_at(i), tile_at(i + 1), i, split_count});
    }
  }
}

}  // namespace mla
