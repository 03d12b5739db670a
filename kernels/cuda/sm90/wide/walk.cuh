// Runs ahead through a worker's turns, and finds where each one's lines come from.
#pragma once

#include "kernels/args.h"
#include "kernels/cuda/sm90/wide/variant.cuh"

namespace mla::sm90::wide {

enum class Content : int32_t {
  kNothing,  // The worker has no more turns.
  kQueries,
  kRows,
  kRun,  // A whole tile of rows in neighbouring slots.
};

struct Source {
  Content content;
  int32_t index[2];    // The query or the slot of the warp's lines g and g + 8.
  int32_t first_slot;  // In a run, that of the warp's first line.

  __device__ bool has_rows() const { return content >= Content::kRows; }
};

// Spare lines repeat the last query or row. A weight of zero would not cancel a stale NaN, and the
// last row is as finite as the answer has to be.
class Walk {
 public:
  // Whether the other block of this one's cluster has had the same rows in every turn so far. The
  // planner gives neighbours the same rows where it can, but a launch must suit any plan.
  __device__ bool paired() const { return paired_; }

  // Before the first Next, in both blocks of a cluster.
  __device__ void Pair(const AttendArgs& args) {
    const int other = blockIdx.x ^ 1;
    paired_ = other < args.plan.worker_count;
    other_next_ = other;
  }

  __device__ Source Next(const AttendArgs& args, Lane lane) {
    const int line = lane.warp * kWarpLines + lane.g();
    if (row_ < row_end_) return NextRows(args.cache, line);
    if (next_split_ == kNoSplit) return {Content::kNothing};
    const Split split = args.plan.splits[next_split_];
    paired_ = paired_ && other_next_ != kNoSplit;
    if (paired_) {
      const Split other = args.plan.splits[other_next_];
      paired_ =
          __all_sync(kAllLanes, other.map == split.map && other.row_begin == split.row_begin &&
                                    other.row_end == split.row_end);
      other_next_ = Uniform(other.next);
    }
    map_ = {Uniform(split.map.table_begin), Uniform(split.map.slot_base)};
    row_ = Uniform(split.row_begin);
    row_end_ = Uniform(split.row_end);
    next_split_ = Uniform(split.next);
    const int last = split.query_begin + split.query_count - 1;
    return {Content::kQueries,
            {min(split.query_begin + line, last), min(split.query_begin + line + 8, last)}};
  }

 private:
  __device__ Source NextRows(const CacheView& cache, int line) {
    const bool long_pages = cache.page_table == nullptr || cache.layout.page_tokens() >= kTileRows;
    const auto slot = [&](int row) { return static_cast<int32_t>(SlotOf(cache, map_, row)); };
    const int row = row_ + line;
    const bool whole = row_end_ - row_ >= kTileRows;
    row_ += kTileRows;
    if (long_pages && whole) {
      const int32_t first = slot(row);
      return {Content::kRun, {first, first + 8}, Uniform(first)};
    }
    if (!long_pages) {
      const int later = min(row + 2 * kTileRows, row_end_ - 1);
      PrefetchLineToL2(cache.page_table + map_.table_begin + PageIndexOf(cache.layout, later));
    }
    return {Content::kRows, {slot(min(row, row_end_ - 1)), slot(min(row + 8, row_end_ - 1))}};
  }

  int32_t next_split_ = blockIdx.x;
  bool paired_ = false;
  int32_t other_next_ = kNoSplit;
  RowMap map_ = {};
  int32_t row_ = 0;
  int32_t row_end_ = 0;
};

}  // namespace mla::sm90::wide
