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

// Two lanes look after each of their warp's lines, and have a *part* each.
__device__ inline int OwnLine(Lane lane) { return lane.index / 2; }
__device__ inline int OwnPart(Lane lane) { return lane.index % 2; }

struct Source {
  Content content;
  int32_t index;  // The query or the slot of the lane's own line.

  __device__ bool has_rows() const { return content >= Content::kRows; }
  // That of any of the warp's lines. The whole warp must call this.
  __device__ int32_t IndexOf(int line) const { return __shfl_sync(kAllLanes, index, 2 * line); }
  // In a run, that of the warp's first line.
  __device__ int32_t FirstSlot(Lane lane) const { return index - OwnLine(lane); }
};

// Spare lines repeat the last query or row. A weight of zero would not cancel a stale NaN, and the
// last row is as finite as the answer has to be.
class Walk {
 public:
  // Whether the other block of this one's cluster has had the same rows in every turn so far. The
  // planner gives neighbours the same rows where it can, but a launch must suit any plan.
  __device__ bool paired() const { return paired_; }

  // Before the first Step, in both blocks of a cluster.
  __device__ void Pair(const AttendArgs& args) {
    const int other = blockIdx.x ^ 1;
    paired_ = other < args.plan.worker_count;
    other_next_ = other;
  }

  // Goes on to the next turn. Nothing waits for its page number until Found.
  __device__ void Step(const AttendArgs& args, Lane lane) {
    row_ += kTileRows;
    if (Seldom(row_ >= row_end_)) return StartSplit(args, lane);
    const CacheView& cache = args.cache;
    const bool long_pages = cache.page_table == nullptr || cache.layout.page_tokens() >= kTileRows;
    content_ = long_pages && row_end_ - row_ >= kTileRows ? Content::kRun : Content::kRows;
    const auto entry = [&](int later) {
      return cache.page_table + (map_.table_begin + PageIndexOf(cache.layout, Row(lane, later)));
    };
    if (cache.page_table != nullptr) found_ = *entry(0);
    if (!long_pages) PrefetchLineToL2(entry(2 * kTileRows));
  }

  __device__ Source Found(const CacheView& cache, Lane lane) const {
    const int row = Row(lane, 0);
    const int32_t slot = cache.page_table == nullptr ? row : SlotInPage(cache.layout, found_, row);
    return {content_, content_ == Content::kQueries ? found_ : map_.slot_base + slot};
  }

 private:
  __device__ static int Line(Lane lane) { return lane.warp * kWarpLines + OwnLine(lane); }
  __device__ int Row(Lane lane, int later) const {
    return min(row_ + Line(lane) + later, row_end_ - 1);
  }

  __device__ void StartSplit(const AttendArgs& args, Lane lane) {
    content_ = next_split_ == kNoSplit ? Content::kNothing : Content::kQueries;
    if (next_split_ == kNoSplit) return;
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
    row_ = Uniform(split.row_begin) - kTileRows;
    row_end_ = Uniform(split.row_end);
    next_split_ = Uniform(split.next);
    found_ = split.query_begin + min(Line(lane), split.query_count - 1);
  }

  int32_t next_split_ = blockIdx.x;
  bool paired_ = false;
  int32_t other_next_ = kNoSplit;
  RowMap map_ = {};
  int32_t row_ = 0;  // This turn's first. The queries count as a tile before the split's rows.
  int32_t row_end_ = 0;
  Content content_ = Content::kNothing;
  int32_t found_ = 0;  // The query or the page of the lane's own line.
};

}  // namespace mla::sm90::wide
