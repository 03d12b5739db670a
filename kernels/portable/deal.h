// The planner for lengths that only the device knows. One block writes a padded plan.
//
// Gangs, jobs and the rules for cutting are those of plan/plan.cc: jobs are dealt in order, and
// fill one gang to a capacity before the next. The host tries one capacity after another. Here each
// *trial* has threads of its own, one for each *segment* of the jobs. Two neighbouring segments are
// dealt from their far ends towards each other, which packs as tightly as one pass does. The
// cheapest trial is then repeated from the marks that it left, to note each job's gangs.
//
// On an H100 a segment takes 45 cycles for each job, which is a third of the time at 256 jobs.
#pragma once

#include "kernels/args.h"
#include "kernels/portable/block.h"
#include "kernels/rows/codec.h"

namespace mla::portable {

inline constexpr int kTickShift = 8;
inline constexpr int32_t kTileTicks = 1 << kTickShift;

// Its first gang gets `head` tiles, and each later one as many as fit in an empty gang.
// An odd number of words keeps the jobs of different runs in different banks.
struct DealtJob {
  int32_t rows;
  int32_t tiles;
  int32_t head;
  int32_t first_gang;
  int32_t last_gang;
};

// Items with the same number of queries, and the KernelModel that they are planned for.
struct DealArgs {
  const int32_t* lengths;  // [items]
  Split* splits;           // [workers + jobs * gang_size]
  Merge* merges;           // [merge_count()]
  DealtJob* dealt;         // [jobs], used if the notes are too small for them.
  int32_t jobs;
  int32_t item_queries;
  int32_t item_jobs;
  int32_t row_entries;  // Of a row of the page table.
  int32_t row_items;    // How many neighbouring items share such a row.
  int32_t max_rows;
  int32_t workers;
  int32_t gangs;
  int32_t gang_size;
  int32_t gang_jobs;     // The jobs over the gangs, rounded up.
  int32_t segment_jobs;  // A multiple of that.
  int32_t run_shift;     // log2 of the jobs in a run.
  int32_t group_queries;
  int32_t tile_shift;
  int32_t split_ticks;    // At least 1.
  int32_t reduce_ticks;   // The most that cuts can cost.
  int32_t spare_partial;  // The first of one for each worker, after all that cuts can need.
  float gang_share;       // 1 / gangs.
  float tick_ns;
  float memory_tick_ns;
  float merge_ns;
  float piece_ns;

  // A merge needs a job, and a cut between two gangs.
  constexpr int32_t merge_count() const { return Min(jobs, gangs - 1) * gang_size; }
  constexpr bool HasRightLength(int32_t item) const { return IsBelow(lengths[item], max_rows + 1); }
  // An item with a wrong length gets one row, for its NaN scale to act on.
  constexpr int32_t RowsOf(int32_t item) const { return HasRightLength(item) ? lengths[item] : 1; }
  constexpr RowMap MapOf(int32_t item) const {
    return {(row_items == 1 ? item : item / row_items) * row_entries, 0};
  }
  // Gives `split` the group of queries that one member of a gang has in a job of `item`.
  constexpr void SetQueries(Split& split, int32_t item, int32_t job, int32_t member) const {
    const int32_t query = ((job - item * item_jobs) * gang_size + member) * group_queries;
    split.query_begin = item * item_queries + query;
    split.query_count = Min(group_queries, item_queries - query);
  }
};

// The split of a worker that has nothing to do. It leaves its empty result in a spare partial.
constexpr Split IdleSplit(int32_t partial) {
  return {.map = kIdleMap, .query_count = 1, .partial = partial, .next = kNoSplit};
}

struct DealNotes {
  static constexpr int kJobs = 1024;
  static constexpr int kTrials = 32;
  static constexpr int kSegments = 4;
  static constexpr int kRuns = 16;  // The most of a segment. A trial leaves a mark before each.
  static constexpr int kBatch = 4;  // Jobs that a trial loads at once.

  struct alignas(16) Trial {
    int32_t room;       // That of an empty gang.
    int32_t full;       // The ticks of the tiles that fit in that.
    uint32_t per_full;  // Just under 2^32, over the number of those tiles.
    int32_t head_mask;  // From the open gang's room to what a job that does not fit leaves there.
  };

  struct alignas(8) Mark {
    int32_t gangs;  // That the segment has opened.
    int32_t room;   // The ticks that the last of those has left for the tiles of one more split.
  };

  struct alignas(16) Tally {
    Mark end;
    int32_t cut_pieces;
  };

  DealtJob dealt[kJobs];
  Tally tallies[kSegments][kTrials];
  Mark marks[kSegments][kRuns + 1][kTrials];
  Trial trials[kTrials];
  Vector<int32_t, 2> pair_gangs[kTrials];  // Of the first two segments, and of all.
  int32_t tiles;
  int32_t longest;
  int32_t best;  // The higher the cheaper, with its trial in the lowest bits.
};

class Dealer {
 public:
  // Two copies of the code, because a GPU is faster where it knows which memory a pointer is to.
  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const DealArgs& args, DealNotes& notes) {
    if (args.jobs <= DealNotes::kJobs) return Dealer(args, notes, notes.dealt).Run(block);
    Dealer(args, notes, args.dealt).Run(block);
  }

 private:
  MLA_PORTABLE Dealer(const DealArgs& args, DealNotes& notes, DealtJob* dealt)
      : args_(args), notes_(notes), dealt_(dealt) {}

  template <typename Block>
  MLA_PORTABLE void Run(const Block& block) const {
    ForFew(block, Max(args_.merge_count(), 1), [&](int32_t i) {
      if (i == 0) notes_.tiles = notes_.longest = notes_.best = 0;
      if (i < args_.merge_count()) args_.merges[i] = {};
    });
    ForFew(block, args_.jobs, [&](int32_t job) {
      const int32_t rows = args_.RowsOf(ItemOf(job));
      const int32_t tiles = (rows + (1 << args_.tile_shift) - 1) >> args_.tile_shift;
      dealt_[job].rows = rows;
      dealt_[job].tiles = tiles;
      Increment(notes_.tiles, tiles);
      Raise(notes_.longest, tiles);
    });
    ForFew(block, kTrials, [&](int trial) { notes_.trials[trial] = TrialNumber(trial); });
    ForFew(block, kSegments * kTrials, [&](uint32_t i) { Try(i % kTrials, i / kTrials); });
    ForFew(block, kTrials, [&](int trial) { Raise(notes_.best, RankOf(trial)); });
    const int best = notes_.best % kTrials;
    ForFew(block, kSegments * kRuns, [&](int run) { Repeat(best, run / kRuns, run % kRuns); });
    const int32_t full = notes_.trials[best].room >> kTickShift;
    ForFew(block, args_.workers + args_.jobs * args_.gang_size,
           [&](int32_t at) { Write(at, full); });
  }

  static constexpr int kTrials = DealNotes::kTrials;
  static constexpr int kSegments = DealNotes::kSegments;
  static constexpr int kRuns = DealNotes::kRuns;
  static constexpr int kBatch = DealNotes::kBatch;
  // The first trials cut anywhere, and the others only jobs that exceed the capacity. Of equally
  // cheap ones, the last wins.
  static constexpr int kAnywhereTrials = 10;
  using Trial = DealNotes::Trial;
  using Mark = DealNotes::Mark;
  using Tally = DealNotes::Tally;

  struct Segment {
    int32_t first;
    int32_t step;
    int32_t jobs;

    constexpr int32_t JobAt(int32_t i) const { return first + i * step; }
  };

  struct Cut {
    int32_t pieces;
    int32_t head;  // The most tiles of the first piece.
    int32_t tail;  // The tiles of the last.
  };

  MLA_PORTABLE int32_t ItemOf(int32_t job) const {
    return args_.item_jobs == 1 ? job : job / args_.item_jobs;
  }

  // An empty gang's room, which is for at least one tile.
  MLA_PORTABLE int32_t RoomOf(int trial) const {
    const auto split = static_cast<float>(args_.split_ticks);
    const int32_t longest = Max(notes_.longest, 1) * kTileTicks;
    // Each gang then takes its share of the jobs whole, so one trial always fits.
    const int32_t ample = args_.gang_jobs * (longest + args_.split_ticks) - args_.split_ticks;
    if (trial == kTrials - 1) return ample;
    const float total = static_cast<float>(notes_.tiles) * kTileTicks + split * args_.jobs;
    const float low = Max<float>(total * args_.gang_share - split, kTileTicks);
    // A gang loses less than a tile and a split to rounding and cutting, and a second pair of
    // segments up to a gang.
    float range =
        kTileTicks + split + (args_.jobs > 2 * args_.segment_jobs ? low * args_.gang_share : 0);
    float place = (trial + 1) * (1.0f / kAnywhereTrials);
    if (trial >= kAnywhereTrials) {
      // Sparing cuts can win by what the reduce costs, and by leaving memory to fewer gangs.
      range += args_.reduce_ticks + low / 8;
      place = (trial - kAnywhereTrials) * (1.0f / (kTrials - 2 - kAnywhereTrials));
    }
    return Min(static_cast<int32_t>(low + range * place), ample);
  }

  MLA_PORTABLE Trial TrialNumber(int trial) const {
    const int32_t room = RoomOf(trial);
    return {room, room & -kTileTicks, ~0u / (room >> kTickShift),
            trial < kAnywhereTrials ? -kTileTicks : 0};
  }

  // Deals one more job. The block's time is mostly the path from one job's room to the next's, so
  // the division is kept off it.
  MLA_PORTABLE Cut Deal(int32_t tiles, const Trial& trial, Tally& tally) const {
    Mark& mark = tally.end;
    const int32_t ticks = tiles * kTileTicks;
    // Without a head, the job would fill these gangs, and leave one tile and `rest` for the next.
    // For a huge job the quotient can be one less, and its tail then exceeds a full gang.
    const auto filled =
        static_cast<int32_t>(uint64_t{trial.per_full} * static_cast<uint32_t>(tiles) >> 32);
    const int32_t rest = Max(ticks - filled * trial.full - kTileTicks, 0);

    const bool fits = ticks <= mark.room;
    const int32_t head = mark.room & trial.head_mask;  // There is none unless this is positive.
    // If the head takes more than the rest, the tail comes out of the last full gang.
    const int32_t left = Min(rest - head, rest);
    const auto tail = static_cast<int32_t>(Min<uint32_t>(left, left + trial.full));
    const int32_t opened = fits ? 0 : filled + 1 - (left < 0);
    const int32_t pieces = opened + (head > 0);
    if (pieces > 1) tally.cut_pieces += pieces;
    mark = {mark.gangs + opened,
            (fits ? mark.room - ticks : trial.room - kTileTicks - tail) - args_.split_ticks};
    return {Max(pieces, 1), (head > 0 ? head : trial.full) >> kTickShift, (tail >> kTickShift) + 1};
  }

  MLA_PORTABLE Segment SegmentNumber(int number) const {
    const int32_t begin = Min(number * args_.segment_jobs, args_.jobs);
    const int32_t end = Min(begin + args_.segment_jobs, args_.jobs);
    return number % 2 == 0 ? Segment{begin, 1, end - begin} : Segment{end - 1, -1, end - begin};
  }

  MLA_PORTABLE Vector<int32_t, kBatch> BatchAt(const Segment& segment, int32_t first) const {
    const DealtJob* const jobs = dealt_ + segment.JobAt(first);
    Vector<int32_t, kBatch> tiles;
    MLA_PORTABLE_UNROLL
    for (int i = 0; i < kBatch; ++i) tiles.values[i] = jobs[i * segment.step].tiles;
    return tiles;
  }

  MLA_PORTABLE void Try(int trial, int number) const {
    const Trial rule = notes_.trials[trial];
    const Segment segment = SegmentNumber(number);
    Tally tally = {{0, -1}, 0};
    notes_.marks[number][0][trial] = tally.end;
    if (segment.jobs >= kBatch) {
      auto ahead = BatchAt(segment, 0);
      MLA_PORTABLE_ROLLED
      for (int32_t end = kBatch; end <= segment.jobs; end += kBatch) {
        const auto batch = ahead;
        ahead = BatchAt(segment, Min(end, segment.jobs - kBatch));
        MLA_PORTABLE_UNROLL
        for (const int32_t tiles : batch.values) Deal(tiles, rule, tally);
        // The last batch of a run has the last word.
        notes_.marks[number][((end - 1) >> args_.run_shift) + 1][trial] = tally.end;
      }
    }
    MLA_PORTABLE_ROLLED
    for (int32_t i = segment.jobs & -kBatch; i < segment.jobs; ++i) {
      Deal(dealt_[segment.JobAt(i)].tiles, rule, tally);
    }
    notes_.tallies[number][trial] = tally;
  }

  // Of two segments that end side by side. Their last gangs are one if that has room.
  MLA_PORTABLE int32_t GangsOfPair(int trial, int first) const {
    const Mark a = notes_.tallies[first][trial].end;
    const Mark b = notes_.tallies[first + 1][trial].end;
    const int32_t room = a.room + b.room - notes_.trials[trial].room;
    return a.gangs + b.gangs - (b.gangs > 0 && room + args_.split_ticks >= 0);
  }

  // The cost is in nanoseconds, less the one split that every deal has. It takes some gang to be
  // full, since a trial with less room would otherwise make the same deal.
  MLA_PORTABLE int32_t RankOf(int trial) const {
    const int32_t first_gangs = GangsOfPair(trial, 0);
    const int32_t gangs = first_gangs + GangsOfPair(trial, 2);
    notes_.pair_gangs[trial] = {first_gangs, gangs};
    if (gangs > args_.gangs) return 0;
    int32_t cut_pieces = 0;
    MLA_PORTABLE_UNROLL
    for (const auto& tallies : notes_.tallies) cut_pieces += tallies[trial].cut_pieces;
    const float tick_ns = Max(args_.tick_ns, args_.memory_tick_ns * static_cast<float>(gangs));
    const float reduce_ns = args_.merge_ns + args_.piece_ns * static_cast<float>(cut_pieces);
    const float ns =
        static_cast<float>(notes_.trials[trial].room) * tick_ns + (cut_pieces > 0 ? reduce_ns : 0);
    return static_cast<int32_t>((~BitsOf(ns) & 0x7fffffff) / kTrials * kTrials + trial);
  }

  MLA_PORTABLE void Repeat(int trial, int number, int run) const {
    const Segment segment = SegmentNumber(number);
    const Trial rule = notes_.trials[trial];
    // The segment's gangs count up from here, or down.
    const int32_t origin = number == 0 ? 0 : notes_.pair_gangs[trial].values[number == 3];
    Tally tally = {notes_.marks[number][run][trial]};
    MLA_PORTABLE_ROLLED
    for (int32_t i = run << args_.run_shift; i < Min((run + 1) << args_.run_shift, segment.jobs);
         ++i) {
      DealtJob& job = dealt_[segment.JobAt(i)];
      const Cut cut = Deal(job.tiles, rule, tally);
      const bool forwards = segment.step > 0;
      const int32_t first = origin + (forwards ? tally.end.gangs - cut.pieces : -tally.end.gangs);
      job = {job.rows, job.tiles, forwards ? cut.head : cut.tail, first, first + cut.pieces - 1};
    }
  }

  // The first job that reaches `gang`, or else the last job.
  MLA_PORTABLE int32_t FirstJobOf(int32_t gang) const {
    int32_t job = 0;
    for (int32_t end = args_.jobs - 1; job < end;) {
      const int32_t middle = (job + end) >> 1;
      if (dealt_[middle].last_gang < gang) {
        job = middle + 1;
      } else {
        end = middle;
      }
    }
    return job;
  }

  // Writes one split. After the workers' first splits comes each job's first, which is all that can
  // follow another. A job that is cut has the merges of its own number, or if there are more jobs
  // than merges, those of its first gang.
  MLA_PORTABLE void Write(int32_t at, int32_t full) const {
    const int32_t size = args_.gang_size;
    const bool is_gang = at < args_.workers;
    const uint32_t place = is_gang ? at : at - args_.workers;
    const auto entry = static_cast<int32_t>(size == 1 ? place : place / size);
    const int32_t member = place - entry * size;
    const int32_t index = is_gang ? FirstJobOf(entry) : entry;
    const DealtJob job = dealt_[index];
    const int32_t gang = is_gang ? entry : job.first_gang;
    const bool follows = !is_gang && index > 0 && dealt_[index - 1].last_gang == gang;
    const int32_t piece = gang - job.first_gang;
    const int32_t pieces = job.last_gang - job.first_gang + 1;
    const bool more = index + 1 < args_.jobs && dealt_[index + 1].first_gang == gang;

    const int32_t item = ItemOf(index);
    const int32_t tile_end = piece + 1 < pieces ? job.head + piece * full : job.tiles;
    const int32_t tile_begin = piece == 0 || piece >= pieces ? 0 : job.head + (piece - 1) * full;
    Split split = {.map = args_.MapOf(item),
                   .row_begin = tile_begin << args_.tile_shift,
                   .row_end = Min(tile_end << args_.tile_shift, job.rows)};
    args_.SetQueries(split, item, index, member);
    // A job that is cut from gang g on takes the partials of gangs from place 2g + 1 on, which end
    // before those of the next such job.
    const int32_t partials =
        ((2 * job.first_gang + 1) * size + member * pieces) * args_.group_queries;
    split.partial = pieces == 1 ? kUnsplit : partials + piece * split.query_count;
    split.next = more ? args_.workers + (index + 1) * size + member : kNoSplit;
    if (is_gang || follows) {
      args_.splits[at] = piece < pieces ? split : IdleSplit(args_.spare_partial + at);
    }
    if (!is_gang && pieces > 1) {
      args_.merges[(args_.jobs < args_.gangs ? index : gang) * size + member] = {
          split.query_begin, split.query_count, partials, pieces};
    }
  }

  const DealArgs& args_;
  DealNotes& notes_;
  DealtJob* const dealt_;
};

}  // namespace mla::portable
