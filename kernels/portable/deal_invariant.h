// The planner of a batch-invariant step whose lengths only the device knows. Each token is an item.
//
// A token's splits follow from its own length, so all that is left to choose is who gets each. They
// are laid end to end by their costs, and a gang takes those whose middles lie in its equal share.
// Every sequence's first token comes before any second one. So a sequence's tokens reach the same
// rows at about the same time, in different gangs, and memory delivers them once.
//
// The partials of a large step do not fit in any scratch, so it runs as several launches, which
// take its tokens in order. One block plans each.
#pragma once

#include "kernels/plan/invariant_cut.h"
#include "kernels/portable/deal.h"

namespace mla::portable {

struct DealInvariant {
  static constexpr int kThreads = 512;
  static constexpr int kRunJobs = 32;  // One thread adds up their costs.
  static constexpr int kRuns = 32;
  static constexpr int kMaxLaunchJobs = kRuns * kRunJobs;

  struct Args {
    // Its splits and merges are the first launch's, and the others' follow. `dealt` is unused.
    DealArgs deal;
    InvariantCut cut;
    int32_t job_splits;   // The most that a job can have.
    int32_t launch_jobs;  // Of whole tokens.
    int32_t sequence_jobs;
    int32_t tile_rows;
    int32_t tile_ns;
    int32_t split_ns;  // At least 1.

    constexpr int32_t launches() const { return DivideUp(deal.jobs, launch_jobs); }
    // Of each launch.
    constexpr int32_t split_count() const {
      return deal.workers + launch_jobs * job_splits * deal.gang_size;
    }
    constexpr int32_t merge_count() const {
      return job_splits > 1 ? launch_jobs * deal.gang_size : 0;
    }
  };

  // By the launch's own numbers for its jobs.
  struct Notes {
    int64_t start_in_run[kMaxLaunchJobs];
    int64_t run_ns[kRuns];
    int64_t run_starts[kRuns + 1];
    int32_t tiles[kMaxLaunchJobs];
  };

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& notes) {
    const Launch launch(args, notes, block.index());
    ForFew(block, Max(args.deal.workers, args.merge_count()), [&](int32_t i) { launch.Pad(i); });
    ForFew(block, launch.jobs(), [&](int32_t job) {
      notes.tiles[job] = DivideUp(args.deal.RowsOf(launch.ItemOf(job)), args.tile_rows);
    });
    ForFew(block, kRuns, [&](int run) { launch.AddUp(run); });
    ForFew(block, kRuns + 1, [&](int run) {
      int64_t start = 0;
      for (int i = 0; i < run; ++i) start += notes.run_ns[i];
      notes.run_starts[run] = start;
    });
    ForFew(block, launch.jobs() * args.job_splits,
           [&](int32_t i) { launch.Write(i / args.job_splits, i % args.job_splits); });
  }

 private:
  class Launch {
   public:
    MLA_PORTABLE Launch(const Args& args, Notes& notes, int32_t index)
        : args_(args),
          notes_(notes),
          first_job_(index * args.launch_jobs),
          splits_(args.deal.splits + int64_t{index} * args.split_count()),
          merges_(args.deal.merges + int64_t{index} * args.merge_count()) {}

    MLA_PORTABLE int32_t jobs() const {
      return Min(args_.launch_jobs, args_.deal.jobs - first_job_);
    }
    // The step's number for a job.
    MLA_PORTABLE int32_t InStep(int32_t job) const {
      const int32_t stride = jobs() % args_.sequence_jobs == 0 ? args_.sequence_jobs : 1;
      const int32_t sequences = jobs() / stride;
      return first_job_ + job % sequences * stride + job / sequences;
    }
    MLA_PORTABLE int32_t ItemOf(int32_t job) const { return InStep(job) / args_.deal.item_jobs; }

    MLA_PORTABLE void Pad(int32_t i) const {
      if (i < args_.deal.workers) splits_[i] = IdleSplit(args_.deal.spare_partial + i);
      if (i < args_.merge_count()) merges_[i] = {};
    }

    MLA_PORTABLE void AddUp(int run) const {
      int64_t ns = 0;
      MLA_PORTABLE_ROLLED
      for (int32_t job = run * kRunJobs; job < Min((run + 1) * kRunJobs, jobs()); ++job) {
        notes_.start_in_run[job] = ns;
        ns += NsBefore(job, SplitsOf(job));
      }
      notes_.run_ns[run] = ns;
    }

    // Writes one split of a job for each member of its gang.
    MLA_PORTABLE void Write(int32_t job, int32_t index) const {
      const DealArgs& deal = args_.deal;
      const int32_t count = SplitsOf(job);
      if (index >= count) return;
      const int32_t gang = GangOf(job, index);
      const bool follows = index > 0 ? GangOf(job, index - 1) == gang
                                     : job > 0 && GangOf(job - 1, SplitsOf(job - 1) - 1) == gang;
      const int32_t next_job = index + 1 < count ? job : job + 1;
      const int32_t next_index = index + 1 < count ? index + 1 : 0;
      const bool more = next_job < jobs() && GangOf(next_job, next_index) == gang;

      const int32_t item = ItemOf(job);
      Split split = {.map = deal.MapOf(item),
                     .row_begin = FirstRow(job, index),
                     .row_end = FirstRow(job, index + 1)};
      MLA_PORTABLE_ROLLED
      for (int32_t member = 0; member < deal.gang_size; ++member) {
        deal.SetQueries(split, item, InStep(job), member);
        const int32_t partials =
            (split.query_begin - ItemOf(0) * deal.item_queries) * args_.job_splits;
        split.partial = count == 1 ? kUnsplit : partials + index * split.query_count;
        split.next = more ? EntryOf(next_job, next_index) + member : kNoSplit;
        splits_[(follows ? EntryOf(job, index) : gang * deal.gang_size) + member] = split;
        if (index == 1) {
          merges_[job * deal.gang_size + member] = {split.query_begin, split.query_count, partials,
                                                    count};
        }
      }
    }

   private:
    MLA_PORTABLE int32_t SplitsOf(int32_t job) const { return args_.cut.Splits(notes_.tiles[job]); }

    MLA_PORTABLE int32_t FirstRow(int32_t job, int32_t index) const {
      const int32_t tile = args_.cut.FirstTile(notes_.tiles[job], index);
      return Min(tile * args_.tile_rows, args_.deal.RowsOf(ItemOf(job)));
    }

    // The cost of the job's splits before that one.
    MLA_PORTABLE int64_t NsBefore(int32_t job, int32_t index) const {
      return int64_t{index} * args_.split_ns +
             int64_t{args_.cut.FirstTile(notes_.tiles[job], index)} * args_.tile_ns;
    }

    // It never falls from one split to the next, since no rounding here changes an order.
    MLA_PORTABLE int32_t GangOf(int32_t job, int32_t index) const {
      const int64_t middle = notes_.run_starts[job / kRunJobs] + notes_.start_in_run[job] +
                             (NsBefore(job, index) + NsBefore(job, index + 1)) / 2;
      const int32_t gangs = args_.deal.gangs;
      const float per_ns = static_cast<float>(gangs) / static_cast<float>(notes_.run_starts[kRuns]);
      return Min(static_cast<int32_t>(static_cast<float>(middle) * per_ns), gangs - 1);
    }

    // Where a split lies that follows another.
    MLA_PORTABLE int32_t EntryOf(int32_t job, int32_t index) const {
      return args_.deal.workers + (job * args_.job_splits + index) * args_.deal.gang_size;
    }

    const Args& args_;
    Notes& notes_;
    const int32_t first_job_;
    Split* const splits_;
    Merge* const merges_;
  };
};

}  // namespace mla::portable
