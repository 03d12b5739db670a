#include "kernels/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

// Workers are taken in *gangs*. The members of a gang get the same rows for different groups of one
// item's queries, so they read them at the same time and memory delivers them once. With one group
// an item, a gang is a single worker. A *job* is the work of one gang on one item.
//
// Jobs are dealt in order, filling one gang to a capacity before starting the next. The planner
// tries a few capacities under each of two rules for cutting, and keeps the cheapest deal.

namespace mla {
namespace {

enum class Cuts {
  kAnywhere,  // Fills every gang to the brim: the most even load.
  kSparing,   // Cuts only jobs that exceed the capacity, in equal parts: the fewest partials.
};

struct Deal {
  Cuts cuts;
  int64_t capacity_ns;
  int32_t gangs = 0;       // How many got work.
  int32_t cut_pieces = 0;  // Pieces that are less than a whole job.
  int64_t busiest_ns = 0;
};

// Tiles [tile_begin, tile_end) of a job, as part `index` of it.
struct Piece {
  int32_t gang;
  int32_t tile_begin;
  int32_t tile_end;
  int32_t index;
  bool whole;
};

struct Job {
  const PlanItem* item;
  int32_t query_begin;  // Of the item.
  int32_t first_group;
  int32_t tiles;
};

int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

int32_t GroupsOf(const PlanItem& item, const KernelModel& model) {
  return item.queries <= model.group_queries ? 1 : CeilDivide(item.queries, model.group_queries);
}

// Calls `visit` with each job until it returns false.
template <typename Visit>
bool ForEachJob(std::span<const PlanItem> items, const KernelModel& model, int32_t gang_size,
                Visit visit) {
  const int tile_shift = std::countr_zero(static_cast<uint32_t>(model.tile_rows));
  int32_t query_begin = 0;
  for (const PlanItem& item : items) {
    const auto tiles = static_cast<int32_t>((item.rows + (model.tile_rows - 1L)) >> tile_shift);
    for (int32_t group = 0; group * model.group_queries < item.queries; group += gang_size) {
      if (!visit(Job{&item, query_begin, group, tiles})) return false;
    }
    query_begin += item.queries;
  }
  return true;
}

// Turns pieces into a Plan's linked splits and merges.
class PlanWriter {
 public:
  PlanWriter(const KernelModel& model, int32_t gangs, int32_t gang_size, Plan& plan)
      : model_(model), gang_size_(gang_size), plan_(plan), last_(gangs * gang_size, kNoSplit) {
    plan.worker_count = gangs * gang_size;
    plan.splits.resize(plan.worker_count);
    plan.merges.clear();
    plan.partial_count = 0;
    plan.max_split_count = 0;
  }

  // A job's pieces must come one after another.
  void Add(const Job& job, const Piece& piece) {
    for (int32_t member = 0; member < gang_size_; ++member) {
      const int32_t first_query = (job.first_group + member) * model_.group_queries;
      Split split{.map = job.item->map,
                  .row_begin = RowAt(job, piece.tile_begin),
                  .row_end = RowAt(job, piece.tile_end),
                  .query_begin = job.query_begin + first_query,
                  .query_count = std::min(model_.group_queries, job.item->queries - first_query),
                  .partial = kUnsplit,
                  .next = kNoSplit};
      if (!piece.whole && piece.index == 0) {
        plan_.merges.push_back({split.query_begin, split.query_count, 0, 0});
      }
      const int32_t at = Link(piece.gang * gang_size_ + member, split);
      if (!piece.whole) cut_splits_.push_back(at);
    }
  }

  // Numbers the partials, which needs to know how many pieces the job has.
  void EndJob() {
    if (cut_splits_.empty()) return;
    const auto pieces = static_cast<int32_t>(cut_splits_.size()) / gang_size_;
    for (int32_t member = 0; member < gang_size_; ++member) {
      Merge& merge = plan_.merges[plan_.merges.size() - gang_size_ + member];
      merge.partial_begin = plan_.partial_count;
      merge.split_count = pieces;
      for (int32_t piece = 0; piece < pieces; ++piece) {
        plan_.splits[cut_splits_[piece * gang_size_ + member]].partial = plan_.partial_count;
        plan_.partial_count += merge.query_count;
      }
    }
    plan_.max_split_count = std::max(plan_.max_split_count, pieces);
    cut_splits_.clear();
  }

 private:
  int32_t RowAt(const Job& job, int64_t tile) const {
    return static_cast<int32_t>(std::min<int64_t>(tile * model_.tile_rows, job.item->rows));
  }

  int32_t Link(int32_t worker, const Split& split) {
    int32_t& last = last_[worker];
    if (last == kNoSplit) {
      plan_.splits[worker] = split;
      return last = worker;
    }
    const auto at = static_cast<int32_t>(plan_.splits.size());
    plan_.splits.push_back(split);
    plan_.splits[last].next = at;
    return last = at;
  }

  const KernelModel& model_;
  const int32_t gang_size_;
  Plan& plan_;
  std::vector<int32_t> last_;        // Each worker's latest split.
  std::vector<int32_t> cut_splits_;  // The current job's, piece by piece.
};

struct DryRun {
  void Add(const Job& /*job*/, const Piece& /*piece*/) {}
  void EndJob() {}
};

class Dealer {
 public:
  Dealer(std::span<const PlanItem> items, const KernelModel& model)
      : items_(items),
        model_(model),
        gang_size_(GangSize(items, model)),
        gangs_(model.workers / gang_size_),
        tile_ns_(TileTime(gangs_)),
        split_ns_(std::max(model.split_ns, 1)) {}

  int32_t gang_size() const { return gang_size_; }

  Deal Cheapest() const {
    int64_t total_ns = 0;
    int64_t largest_ns = 0;
    ForEachJob(items_, model_, gang_size_, [&](const Job& job) {
      total_ns += Time(job.tiles);
      largest_ns = std::max(largest_ns, Time(job.tiles));
      return true;
    });
    const int64_t mean_ns = std::max(CeilDivide(total_ns, gangs_), Time(1));

    // A gang loses less than a tile and a split to rounding and cutting, so this capacity fits.
    Deal best = Tightest(Cuts::kAnywhere, mean_ns, mean_ns + Time(1));
    const auto consider = [&](const Deal& deal) {
      const bool better = deal.gangs > 0 && Cost(deal) <= Cost(best);
      if (better) best = deal;
      return better;
    };
    // Fewer gangs get a larger share of memory each, so a somewhat higher load can still win.
    const int64_t limit_ns = Cost(best) + Cost(best) / 8;
    Deal sparing = Tightest(Cuts::kSparing, mean_ns, limit_ns);
    while (consider(sparing) && sparing.cut_pieces > 0) {
      sparing = Try(Cuts::kSparing, 2 * sparing.busiest_ns - split_ns_);
    }
    const int64_t uncut_ns = split_ns_ + (largest_ns - split_ns_) * TileTime(1) / tile_ns_;
    if (best.cut_pieces > 0 && uncut_ns <= Cost(best)) {
      consider(Tightest(Cuts::kSparing, largest_ns, std::max(largest_ns, limit_ns)));
    }
    return best;
  }

  // Deals every job to `sink` and completes `deal`, or returns false if the gangs run out.
  template <typename Sink>
  bool Run(Deal& deal, Sink& sink) const {
    const int64_t full_tiles = (deal.capacity_ns - split_ns_) / tile_ns_;
    int32_t gang = 0;
    int64_t load_ns = 0;
    int64_t busiest_ns = 0;
    int32_t cut_pieces = 0;
    const bool fits = ForEachJob(items_, model_, gang_size_, [&](const Job& job) {
      int32_t done = 0;
      int32_t index = 0;
      do {
        int32_t take = job.tiles - done;
        if (load_ns + Time(take) > deal.capacity_ns) {
          if (deal.cuts == Cuts::kAnywhere && load_ns + Time(1) <= deal.capacity_ns) {
            take = load_ns == 0 ? full_tiles : (deal.capacity_ns - load_ns - split_ns_) / tile_ns_;
          } else if (deal.cuts == Cuts::kSparing && load_ns == 0) {
            take = CeilDivide(take, CeilDivide(take, full_tiles));
          } else {
            if (++gang == gangs_) return false;
            load_ns = 0;
            continue;
          }
        }
        const bool whole = take == job.tiles;
        sink.Add(job, Piece{gang, done, done + take, index++, whole});
        cut_pieces += whole ? 0 : 1;
        done += take;
        load_ns += Time(take);
        busiest_ns = std::max(busiest_ns, load_ns);
      } while (index == 0 || done < job.tiles);
      sink.EndJob();
      return true;
    });
    if (fits) deal = {deal.cuts, deal.capacity_ns, gang + 1, cut_pieces, busiest_ns};
    return fits;
  }

 private:
  // The largest size that divides every item's groups and leaves few workers out of the gangs.
  static int32_t GangSize(std::span<const PlanItem> items, const KernelModel& model) {
    int32_t common = 0;
    for (size_t i = 0; i < items.size() && common != 1; ++i) {
      common = std::gcd(common, GroupsOf(items[i], model));
    }
    int32_t size = std::clamp(model.workers / 8, 1, common);
    while (common % size != 0 || model.workers % size > model.workers / 16) --size;
    return size;
  }

  // A tile's time while `gangs` gangs share the memory.
  int64_t TileTime(int32_t gangs) const {
    return std::max<int64_t>(
        {1, model_.tile_ns, static_cast<int64_t>(model_.memory_tile_ns * gangs)});
  }

  int64_t Time(int64_t tiles) const { return split_ns_ + tiles * tile_ns_; }

  int64_t Cost(const Deal& deal) const {
    const int64_t work_ns = (deal.busiest_ns - split_ns_) * TileTime(deal.gangs) / tile_ns_;
    const auto partials_ns = static_cast<int64_t>(model_.partial_ns * deal.cut_pieces * gang_size_);
    return split_ns_ + work_ns + (deal.cut_pieces > 0 ? model_.merge_ns + partials_ns : 0);
  }

  // A deal with no gangs if the jobs do not fit.
  Deal Try(Cuts cuts, int64_t capacity_ns) const {
    Deal deal{cuts, std::max(capacity_ns, Time(1))};
    DryRun dry_run;
    Run(deal, dry_run);
    return deal;
  }

  // Bisects for the lowest capacity that fits, as closely as is worth the planner's own time.
  Deal Tightest(Cuts cuts, int64_t low_ns, int64_t high_ns) const {
    const int64_t tolerance_ns = std::max({int64_t{1}, tile_ns_ / 2, low_ns / 64});
    Deal best = Try(cuts, high_ns);
    while (best.gangs > 0 && best.busiest_ns - low_ns > tolerance_ns) {
      const int64_t middle_ns = std::midpoint(low_ns, best.busiest_ns);
      const Deal deal = Try(cuts, middle_ns);
      if (deal.gangs > 0) {
        best = deal;
      } else {
        low_ns = middle_ns;
      }
    }
    return best;
  }

  const std::span<const PlanItem> items_;
  const KernelModel& model_;
  const int32_t gang_size_;
  const int32_t gangs_;
  const int64_t tile_ns_;
  const int64_t split_ns_;
};

}  // namespace

void PlanSplits(std::span<const PlanItem> items, const KernelModel& model, Plan& plan) {
  if (items.empty()) {
    plan = {};
    return;
  }
  const Dealer dealer(items, model);
  Deal deal = dealer.Cheapest();
  PlanWriter writer(model, deal.gangs, dealer.gang_size(), plan);
  dealer.Run(deal, writer);
}

void PlanFixedSplits(std::span<const PlanItem> items, const KernelModel& model, int32_t split_count,
                     Plan& plan) {
  int64_t pieces = 0;
  for (const PlanItem& item : items) pieces += int64_t{GroupsOf(item, model)} * split_count;
  const auto workers = static_cast<int32_t>(std::min<int64_t>(pieces, model.workers));
  PlanWriter writer(model, workers, 1, plan);
  int32_t dealt = 0;
  ForEachJob(items, model, 1, [&](const Job& job) {
    const auto tile_at = [&](int64_t index) {
      return static_cast<int32_t>(job.tiles * index / split_count);
    };
    for (int32_t i = 0; i < split_count; ++i) {
      writer.Add(job, Piece{dealt++ % workers, tile_at(i), tile_at(i + 1), i, split_count == 1});
    }
    writer.EndJob();
    return true;
  });
}

}  // namespace mla
