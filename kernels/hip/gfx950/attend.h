// Split-KV attention on the matrix cores: one persistent workgroup of four waves on each CU.
//
// Rows go from memory straight into a ring of tiles that fills most of the LDS. Each wave is then a
// whole attention of its own, for 16 or 32 queries: it scores a step, weighs it, and adds all its
// value columns. The weights never leave their lanes, so the waves meet only to share rows and to
// end a split. A wide wave has up to 144 registers of queries and 256 of sums.
//
// With 16 queries the waves take different rows, and memory is the limit. With 128 they take the
// same rows for different queries, and with 64 they do some of each.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/finish.h"
#include "kernels/hip/gfx950/loader.h"
#include "kernels/hip/gfx950/steps.h"

namespace mla::gfx950 {

// One wave's share of one lap, which is given as a split of its own.
template <Shape kShape>
class SplitWave {
 public:
  // Every ordinary load is on its way before the first is waited for.
  MLA_DEVICE SplitWave(const AttendArgs& args, const Split& split, uint32_t wave)
      : args_(args),
        split_(split),
        role_{wave},
        loader_(args, split, wave),
        first_entries_(FetchFirstEntries()),
        attender_(args, split, role_) {}

  MLA_DEVICE void Run(bool carried) {
    KeepOrder();
    loader_.Prepare();
    SettleOrdinaryLoads();
    MLA_UNROLL
    for (int tile = 0; tile < kAhead; ++tile) {
      const int row = split_.row_begin + tile * kShape.tile_rows();
      loader_.Start(tile * kShape.stage_bytes(), loader_.AimAt(row, first_entries_[tile]));
    }
    aim_ = loader_.AimAt(split_.row_begin + kAhead * kShape.tile_rows(), first_entries_[kAhead]);
    attender_.Prepare(args_);

    const Place place;
    const Reader reader = MakeValueReader<kShape>(role_.wave);
    for (int row = split_.row_begin; row < split_.row_end; row += kShape.tile_rows()) {
      AttendTile(row, place, reader);
      stage_ = NextStage(stage_);
      free_stage_ = NextStage(free_stage_);
    }
    Finisher<kShape>(args_, split_, role_, carried).Run(attender_.sums(), attender_.Normalisers());
  }

 private:
  using Reader = typename Attender<kShape>::Reader;
  using Entries = typename Loader<kShape>::Entries;
  static constexpr int kAhead = kShape.tiles_ahead();
  static_assert(kShape.lds_bytes() <= kLdsBytes, "rows this wide need fewer steps or stages");
  static_assert(kShape.rows.value_width % (4 * kLanes) == 0,
                "the reduce takes 256 value columns at a time, and has no code for a remainder");

  static MLA_DEVICE int NextStage(int stage) {
    return stage == (kShape.stages() - 1) * kShape.stage_bytes() ? 0 : stage + kShape.stage_bytes();
  }

  MLA_DEVICE Array<Entries, kAhead + 1> FetchFirstEntries() const {
    Array<Entries, kAhead + 1> entries = {};
    if (split_.row_begin == split_.row_end) return entries;
    MLA_UNROLL
    for (int tile = 0; tile <= kAhead; ++tile) {
      entries[tile] = loader_.FetchEntries(split_.row_begin + tile * kShape.tile_rows());
    }
    return entries;
  }

  // Also fills the free stage. That goes where it hides the latency of reads from LDS, unless it
  // must go first.
  MLA_DEVICE void AttendTile(int row, Place place, Reader reader) {
    constexpr bool kRefillsFirst = kShape.refills_first();
    const auto refill = [&]() MLA_INLINE_LAMBDA { loader_.Start(free_stage_, aim_); };
    if constexpr (kRefillsFirst) {
      // Either frees the last tile's stage.
      if constexpr (kShape.shares_rows()) {
        Barrier();
      } else {
        WaitForReads();
      }
      refill();
    }
    // The wave's strips of this tile have landed. Near the end, fewer tiles are behind them.
    WaitForLoads<(kRefillsFirst ? kAhead : kAhead - 1) * kShape.wave_loads()>();
    if (Seldom(row + kAhead * kShape.tile_rows() >= split_.row_end)) WaitForLoads<0>();

    if constexpr (kShape.shares_room()) {
      const auto strip = reader.Fetch(stage_, place, refill);
      AttendSteps(row, place, reader, [&](auto keys) MLA_INLINE_LAMBDA {
        // A wait can leave only 15 accesses to LDS in flight, so the keys' comes among the stores.
        reader.Widen(strip,
                     [&]() MLA_INLINE_LAMBDA { Touch(keys[sizeof(keys) / sizeof(keys[0]) - 1]); });
      });
    } else {
      AttendSteps(row, place, reader, [&](auto /*keys*/) MLA_INLINE_LAMBDA {
        if constexpr (!kRefillsFirst) refill();
      });
    }
  }

  // The wave's steps of the tile. Calls `meanwhile` while the first keys are on their way.
  MLA_DEVICE void AttendSteps(int row, Place place, Reader reader, auto meanwhile) {
    // Publishes the tile. Every wave has then also finished the last one.
    if constexpr (kShape.shares_rows()) Barrier();
    const Entries entries = loader_.EntriesIn(stage_);
    const auto aim = [&]() MLA_INLINE_LAMBDA {
      aim_ = loader_.AimAt(row + (kAhead + 1) * kShape.tile_rows(), entries);
    };
    const auto await_values = []() MLA_INLINE_LAMBDA {
      if constexpr (kShape.shares_room()) Barrier();  // Publishes the room.
    };
    Step<kShape> step(stage_, role_.member(), place);
    auto keys = attender_.Begin(step, reader);
    meanwhile(keys);
    if (!role_.computes()) return aim();
    // Short rows leave registers to start the reads of a wave's second step during its first.
    if constexpr (kShape.short_rows() && kShape.fp8() && kShape.members() < kShape.steps()) {
      const Step<kShape> second(stage_, 1, place);
      const auto read_ahead = [&]() MLA_INLINE_LAMBDA { keys = attender_.Begin(second, reader); };
      attender_.Attend(step, row, keys, reader, read_ahead, aim);
      if (row + kStepRows >= split_.row_end) return;
      return attender_.Attend(second, row + kStepRows, keys, reader, await_values,
                              []() MLA_INLINE_LAMBDA {});
    }
    MLA_ROLLED
    for (;;) {
      attender_.Attend(step, row + step.index() * kStepRows, keys, reader, await_values, aim);
      const int next = step.index() + kShape.members();
      if (kShape.members() == kShape.steps() || next == kShape.steps()) return;
      if (row + next * kStepRows >= split_.row_end) return;
      step = Step<kShape>(stage_, next, place);
      keys = attender_.Begin(step, reader);
    }
  }

  const AttendArgs& args_;
  const Split& split_;
  const Role<kShape> role_;
  Loader<kShape> loader_;
  const Array<Entries, kAhead + 1> first_entries_;
  Attender<kShape> attender_;
  typename Loader<kShape>::Aim aim_;  // For the tile that the free stage gets.
  int stage_ = 0;                     // The LDS address of the current tile.
  int free_stage_ = kAhead * kShape.stage_bytes();
};

// Workgroup i runs on XCD i % 8, and each XCD has its own L2. Neighbouring workers often read the
// same rows, so each XCD gets a run of them.
MLA_DEVICE int WorkerIndex(int workers) {
  constexpr int kXcds = 8;
  const int xcd = WorkgroupIndex() % kXcds;
  return xcd * (workers / kXcds) + portable::Min(xcd, workers % kXcds) + WorkgroupIndex() / kXcds;
}

template <Shape kShape>
MLA_DEVICE void Attend(const AttendArgs& args) {
  int rows_done = 0;  // Of the current split.
  for (int next = WorkerIndex(args.plan.worker_count); next != kNoSplit;) {
    const int wave = Uniform(Opaque(ThreadIndex()) >> 6 & (kWaves - 1));
    Split lap = LoadUniform(args.plan.splits + next);
    lap.row_begin += rows_done;
    const bool carried = rows_done > 0;
    if (lap.row_end - lap.row_begin > kLapRows) {
      lap.row_end = lap.row_begin + kLapRows;
      lap.partial = FirstCarry(args.plan, WorkgroupIndex());
      rows_done += kLapRows;
    } else {
      rows_done = 0;
      next = lap.next;
    }
    SplitWave<kShape>(args, lap, wave).Run(carried);
  }
}

}  // namespace mla::gfx950
