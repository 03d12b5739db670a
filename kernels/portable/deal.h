// The planner for lengths that only the device knows. One block writes a padded plan.
//
// Gangs and jobs are those of plan/plan.cc, whose dealer goes through the jobs one by one: too slow
// for a GPU. Here the jobs' tiles lie on a *line*, at positions that one running sum gives, and
// gang g takes the stretch from g * capacity on. A binary search then finds any gang's work. The
// block prices a few lines at once, and writes the cheapest with a thread for each split.
#pragma once

#include "kernels/args.h"
#include "kernels/portable/block.h"

namespace mla::portable {

inline constexpr int32_t kTileTicks = 256;

// Items with the same number of queries, and the KernelModel that they are planned for.
struct DealArgs {
  const int32_t* lengths;  // [items]
  Split* splits;           // [workers + jobs() * gang_size]
  Merge* merges;           // [merge_count()]
  int64_t* tile_sums;      // [jobs() + 1], used if the notes are too small for them.
  int32_t items;
  int32_t item_queries;
  int32_t item_jobs;
  int32_t row_entries;  // Of a row of the page table.
  int32_t row_items;    // How many neighbouring items share such a row.
  int32_t max_rows;
  int32_t workers;
  int32_t gang_size;
  int32_t group_queries;
  int32_t tile_shift;
  int32_t split_ticks;  // At least 1.
  int32_t never_cut;
  int32_t spare_partial;  // The first of one for each worker, after all that cuts can need.
  float tile_ns;
  float memory_tile_ns;
  float merge_ns;
  float partial_ns;

  constexpr int32_t jobs() const { return items * item_jobs; }
  constexpr int32_t gangs() const { return workers / gang_size; }
  // A merge needs a job, and a cut between two gangs.
  constexpr int32_t merge_count() const {
    return never_cut ? 0 : Min(jobs(), gangs() - 1) * gang_size;
  }
  constexpr bool HasRightLength(int32_t item) const { return IsBelow(lengths[item], max_rows + 1); }
  // An item with a wrong length gets one row, for its NaN scale to act on.
  constexpr int32_t RowsOf(int32_t item) const { return HasRightLength(item) ? lengths[item] : 1; }
};

// The split of a worker that has nothing to do. It leaves its empty result in a spare partial.
constexpr Split IdleSplit(int32_t partial) {
  return {.query_count = 1, .partial = partial, .next = kNoSplit};
}

// Job j starts at `tile_ticks * (tiles before it) + job_ticks * j`.
struct Line {
  int64_t job_ticks;
  int64_t capacity;
  int32_t tile_ticks;  // kTileTicks, or 0 to give every job the same room.
  int32_t whole;       // A job is not cut, but goes to the gang that has its start.
};

struct DealNotes {
  static constexpr int kJobs = 2048;
  static constexpr int kLines = 10;
  static constexpr int kRuns = 48;  // Threads that share a sum, or a line's price.

  struct Tally {
    int64_t busiest;
    int32_t gangs;  // That have work.
    int32_t cut_pieces;
  };

  int64_t tile_sums[kJobs + 1];
  int64_t run_tiles[kRuns];
  int32_t run_longest[kRuns];
  Line lines[kLines];
  Tally tallies[kRuns][kLines];
  float costs[kLines];
};

class Dealer {
 public:
  MLA_PORTABLE Dealer(const DealArgs& args, DealNotes& notes)
      : args_(args),
        notes_(notes),
        jobs_(args.jobs()),
        gangs_(args.gangs()),
        sums_(jobs_ <= DealNotes::kJobs ? notes.tile_sums : args.tile_sums) {}

  template <typename Block>
  MLA_PORTABLE void Run(const Block& block) const {
    SumTiles(block);
    ForEach(block, kLines, [&](int i) { notes_.lines[i] = LineNumber(i); });
    ForEach(block, kLines * kRuns, [&](int i) {
      notes_.tallies[i % kRuns][i / kRuns] = TallyOf(notes_.lines[i / kRuns], i % kRuns);
    });
    ForEach(block, kLines, [&](int i) { notes_.costs[i] = CostOf(i); });
    int best = 0;
    for (int i = 1; i < kLines; ++i) best = notes_.costs[i] < notes_.costs[best] ? i : best;
    Write(block, notes_.lines[best]);
  }

 private:
  static constexpr int kLines = DealNotes::kLines;
  static constexpr int kRuns = DealNotes::kRuns;
  using Tally = DealNotes::Tally;

  struct Place {
    int32_t job;
    int32_t tile;
  };

  // Leaves in sums_[j] the tiles of the jobs before j.
  template <typename Block>
  MLA_PORTABLE void SumTiles(const Block& block) const {
    ForEach(block, jobs_, [&](int32_t job) {
      const int32_t rows = args_.RowsOf(job / args_.item_jobs);
      sums_[job + 1] = (rows + (1 << args_.tile_shift) - 1) >> args_.tile_shift;
    });
    const int32_t each = DivideUp(jobs_, kRuns);
    ForEach(block, kRuns, [&](int run) {
      int64_t tiles = 0;
      int32_t longest = 0;
      for (int32_t job = run * each; job < Min(jobs_, (run + 1) * each); ++job) {
        tiles += sums_[job + 1];
        longest = Max(longest, static_cast<int32_t>(sums_[job + 1]));
      }
      notes_.run_tiles[run] = tiles;
      notes_.run_longest[run] = longest;
    });
    ForEach(block, kRuns, [&](int run) {
      int64_t tiles = 0;
      for (int before = 0; before < run; ++before) tiles += notes_.run_tiles[before];
      if (run == 0) sums_[0] = 0;
      for (int32_t job = run * each; job < Min(jobs_, (run + 1) * each); ++job) {
        sums_[job + 1] = tiles += sums_[job + 1];
      }
    });
  }

  // Every line ends within the last gang's stretch.
  MLA_PORTABLE Line LineNumber(int number) const {
    constexpr int kEvenLines = 5;
    int32_t longest = 1;
    for (const int32_t tiles : notes_.run_longest) longest = Max(longest, tiles);
    // The same number of whole jobs for each gang.
    if (number == 0) return {1, DivideUp(jobs_, gangs_), 0, true};
    const int64_t split = args_.split_ticks;
    if (number == 1 || args_.never_cut) return Packed(split, /*whole=*/true, 1);
    // The same number of gangs for each job: all that there are, then half as many, and so on.
    if (number < kEvenLines && jobs_ <= gangs_) {
      const int32_t pieces = Max(gangs_ / jobs_ >> (number - 2), 1);
      const int64_t capacity = int64_t{DivideUp(longest, pieces)} * kTileTicks;
      return {pieces * capacity, capacity, 0, false};
    }
    // Cuts anywhere. Rounding to whole tiles keeps a gang from getting a tile more than its share.
    const int64_t rounded_up = DivideUp<int64_t>(split, kTileTicks) * kTileTicks;
    if (number == kEvenLines) return Packed(rounded_up, false, kTileTicks);
    if (number == kEvenLines + 1) return Packed(rounded_up - kTileTicks, false, kTileTicks);
    if (number == kEvenLines + 2) return Packed(split, false, kTileTicks);
    // The rest differ a little in where their cuts fall.
    return Packed(Max<int64_t>(split + (number - kEvenLines - 3) * kTileTicks / 8, 0), false, 1);
  }

  // The line without gaps, and the least capacity that is a multiple of `step`.
  MLA_PORTABLE Line Packed(int64_t job_ticks, bool whole, int64_t step) const {
    const int64_t end = sums_[jobs_] * kTileTicks + job_ticks * jobs_;
    const int32_t last_tiles = whole ? TilesOf(jobs_ - 1) : Min(TilesOf(jobs_ - 1), 1);
    const int64_t last = end - job_ticks - int64_t{last_tiles} * kTileTicks;
    const int64_t capacity = (last / (gangs_ * step) + 1) * step;
    return {job_ticks, Max<int64_t>(capacity, kTileTicks), kTileTicks, whole};
  }

  MLA_PORTABLE int32_t TilesOf(int32_t job) const {
    return static_cast<int32_t>(sums_[job + 1] - sums_[job]);
  }

  MLA_PORTABLE int64_t PositionOf(const Line& line, int32_t job) const {
    return line.tile_ticks * sums_[job] + line.job_ticks * job;
  }

  // How many of a job's tiles belong to the gangs before `gang`.
  MLA_PORTABLE int32_t TilesBefore(const Line& line, int32_t job, int32_t gang) const {
    const int64_t ticks = gang * line.capacity - PositionOf(line, job);
    if (ticks <= 0) return 0;
    if (line.whole) return TilesOf(job);
    return static_cast<int32_t>(Min<int64_t>(DivideUp<int64_t>(ticks, kTileTicks), TilesOf(job)));
  }

  // The first tile, or job without tiles, that does not belong to the gangs before `gang`.
  MLA_PORTABLE Place StartOf(const Line& line, int32_t gang) const {
    int32_t begun = 0;
    for (int32_t end = jobs_; begun < end;) {
      const int32_t middle = (begun + end) / 2;
      if (PositionOf(line, middle) < gang * line.capacity) {
        begun = middle + 1;
      } else {
        end = middle;
      }
    }
    if (begun == 0) return {0, 0};
    const int32_t tile = TilesBefore(line, begun - 1, gang);
    return tile < TilesOf(begun - 1) ? Place{begun - 1, tile} : Place{begun, 0};
  }

  MLA_PORTABLE Tally TallyOf(const Line& line, int run) const {
    const int32_t each = DivideUp(gangs_, kRuns);
    Tally tally = {};
    Place begin = StartOf(line, run * each);
    for (int32_t gang = run * each; gang < Min(gangs_, (run + 1) * each); ++gang) {
      const Place end = StartOf(line, gang + 1);
      const int64_t tiles = sums_[end.job] + end.tile - sums_[begin.job] - begin.tile;
      const int32_t pieces = end.job - begin.job + (end.tile > 0);
      tally.busiest = Max(tally.busiest, tiles * kTileTicks + int64_t{pieces} * args_.split_ticks);
      tally.gangs += pieces > 0;
      tally.cut_pieces += Min((begin.tile > 0) + (end.tile > 0), pieces);
      begin = end;
    }
    return tally;
  }

  // In nanoseconds, less the one split that every line has.
  MLA_PORTABLE float CostOf(int number) const {
    Tally all = {};
    for (const auto& run : notes_.tallies) {
      all = {Max(all.busiest, run[number].busiest), all.gangs + run[number].gangs,
             all.cut_pieces + run[number].cut_pieces};
    }
    const float tile_ns = Max(args_.tile_ns, args_.memory_tile_ns * static_cast<float>(all.gangs));
    const float reduce_ns =
        args_.merge_ns + args_.partial_ns * static_cast<float>(all.cut_pieces * args_.gang_size);
    return static_cast<float>(all.busiest - args_.split_ticks) / kTileTicks * tile_ns +
           (all.cut_pieces > 0 ? reduce_ns : 0);
  }

  MLA_PORTABLE int32_t GangOf(const Line& line, int32_t job, int32_t tile) const {
    const int64_t ticks = PositionOf(line, job) + (line.whole ? 0 : int64_t{tile} * kTileTicks);
    return static_cast<int32_t>(static_cast<uint64_t>(ticks) / line.capacity);
  }

  // One group of a job's queries, whether or not its rows are cut. A job that is cut from gang g on
  // takes the partials of gangs from place 2g + 1 on, which end before those of the next such job.
  MLA_PORTABLE Merge GroupOf(const Line& line, int32_t job, int32_t member,
                             int32_t first_gang) const {
    const int32_t pieces = GangOf(line, job, Max(TilesOf(job) - 1, 0)) - first_gang + 1;
    const int32_t query = (job % args_.item_jobs * args_.gang_size + member) * args_.group_queries;
    return {job / args_.item_jobs * args_.item_queries + query,
            Min(args_.group_queries, args_.item_queries - query),
            ((2 * first_gang + 1) * args_.gang_size + member * pieces) * args_.group_queries,
            pieces};
  }

  MLA_PORTABLE Split SplitOf(const Line& line, int32_t job, int32_t gang, int32_t member,
                             int32_t first_gang, const Merge& group) const {
    const int32_t item = job / args_.item_jobs;
    const bool more = job + 1 < jobs_ && PositionOf(line, job + 1) < (gang + 1) * line.capacity;
    return {
        .map = {item / args_.row_items * args_.row_entries, 0},
        .row_begin = TilesBefore(line, job, gang) << args_.tile_shift,
        .row_end = Min(TilesBefore(line, job, gang + 1) << args_.tile_shift, args_.RowsOf(item)),
        .query_begin = group.query_begin,
        .query_count = group.query_count,
        .partial = group.split_count == 1
                       ? kUnsplit
                       : group.partial_begin + (gang - first_gang) * group.query_count,
        .next = more ? args_.workers + (job + 1) * args_.gang_size + member : kNoSplit};
  }

  // After the workers' first splits comes each job's first, which is all that can follow another.
  // There is a merge for each job, or else for each gang and the job that it ends in.
  template <typename Block>
  MLA_PORTABLE void Write(const Block& block, const Line line) const {
    const int32_t splits = args_.workers + jobs_ * args_.gang_size;
    ForEach(block, splits + args_.merge_count(), [&](int32_t i) {
      const bool is_merge = i >= splits;
      const int32_t index = is_merge ? i - splits : i < args_.workers ? i : i - args_.workers;
      const int32_t number = index / args_.gang_size;
      const int32_t member = index % args_.gang_size;
      const bool by_gang = is_merge ? jobs_ >= gangs_ : i < args_.workers;
      const Place place = by_gang ? StartOf(line, number + is_merge) : Place{number, 0};
      const int32_t job = Min(place.job, jobs_ - 1);
      const int32_t first_gang = GangOf(line, job, 0);
      const Merge group = GroupOf(line, job, member, first_gang);
      if (is_merge) {
        const bool cut = by_gang ? place.tile > 0 && first_gang == number : group.split_count > 1;
        args_.merges[index] = cut ? group : Merge{};
      } else if (by_gang && (place.job == jobs_ || first_gang > number)) {
        args_.splits[i] = IdleSplit(args_.spare_partial + i);
      } else {
        args_.splits[i] =
            SplitOf(line, job, by_gang ? number : first_gang, member, first_gang, group);
      }
    });
  }

  const DealArgs& args_;
  DealNotes& notes_;
  const int32_t jobs_;
  const int32_t gangs_;
  int64_t* const sums_;
};

}  // namespace mla::portable
