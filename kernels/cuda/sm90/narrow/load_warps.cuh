// The load warps copy tiles from memory into the ring.
#pragma once

#include "kernels/cuda/sm90/narrow/widen.cuh"

namespace mla::sm90::narrow {

// An MXFP4 row's scales on their way from any address. Nothing waits for them until Spread.
template <int kGroups>
class MxScales {
 public:
  __device__ void Fetch(const uint8_t* from) {
    const uint32_t misalignment = reinterpret_cast<uintptr_t>(from) % 4;
    pair_first_ = kHasPair && misalignment == 2;
    if (misalignment % (kHasPair ? 2 : 4) == 0) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        words_[i] = __ldg(reinterpret_cast<const uint32_t*>(from + misalignment) + i);
      }
      const uint8_t* pair = pair_first_ ? from : from + 4 * kWords;
      if constexpr (kHasPair) pair_ = __ldg(reinterpret_cast<const uint16_t*>(pair));
    } else {
      const auto pair = [&](int i) { return __ldg(from + i) | __ldg(from + i + 1) << 8; };
#pragma unroll
      for (int i = 0; i < kWords; ++i) words_[i] = pair(4 * i) | pair(4 * i + 2) << 16;
      if constexpr (kHasPair) pair_ = pair(4 * kWords);
    }
  }

  // pairs[i] gets scales 2i and 2i + 1, one in each half.
  __device__ void Spread(uint32_t (&pairs)[kGroups / 2]) const {
    const uint32_t order = pair_first_ ? 0x1076 : 0x3210;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t four = Permute(words_[i], i == 0 ? pair_ << 16 : words_[i - 1], order);
      pairs[2 * i] = Permute(four, 0, 0x4140);
      pairs[2 * i + 1] = Permute(four, 0, 0x4342);
    }
    if constexpr (kHasPair) {
      pairs[2 * kWords] = Permute(pair_first_ ? words_[kWords - 1] >> 16 : pair_, 0, 0x4140);
    }
  }

 private:
  // The scales are whole words, and perhaps two more: before the words, if that aligns them.
  static constexpr int kWords = kGroups / 4;
  static constexpr bool kHasPair = kGroups % 4 != 0;

  uint32_t words_[kWords];
  uint32_t pair_ = 0;
  bool pair_first_;
};

// A warp copies 16 bundles at a time, so a tile takes a *team* of four, two or one. The teams take
// turns, which hides their waits for page numbers and scales.
template <typename V>
class LoadWarp {
  using Layout = Tile<V::kRows>;
  static constexpr bool kMxfp4 = V::kFormat == KvFormat::kMxfp4;
  static constexpr int kWarpBundles = 16;
  static constexpr int kTeamWarps = Layout::kBundles / kWarpBundles;
  static constexpr int kTeamThreads = kTeamWarps * kWarpThreads;
  static constexpr int kTeams = kGroupWarps / kTeamWarps;
  static_assert(kTeams <= V::kStages, "A team two phases ahead would misread a barrier's parity");

 public:
  // A thread arrives for its copies, and again for scales that pass through registers.
  static constexpr int kFillArrivals = kTeamThreads * (kMxfp4 ? 2 : 1);

  __device__ LoadWarp(const AttendArgs& args, SharedState<V>& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane) {}

  // Starts memory on the first tile while the block is still being set up. For a whole warp.
  __device__ static void Prefetch(const AttendArgs& args, const Split& split, uint32_t lane) {
    const CacheView& cache = args.cache;
    const int rows = min(split.row_end - split.row_begin, kTileRows);
    if (rows == 0 || !TilesAreRuns(cache)) return;
    const int64_t slot = SlotOf(cache, split.map, split.row_begin);
    if (lane == 0) PrefetchToL2(cache.rows + slot * kDataBytes, rows * kDataBytes, Policy(args));
    if (!V::kBf16 && 2 * lane < rows) {
      PrefetchLineToL2(cache.ScalesOf(slot + 2 * lane));
    }
  }

  __device__ void Run(Split split) {
    for (int turn = 0;; split = args_.plan.splits[split.next]) {
      for (int row = split.row_begin; row < split.row_end; row += kTileRows) {
        if (turn == team()) LoadTile(split.map, row, split.row_end - 1 - row);
        turn = (turn + 1) % kTeams;
        stage_.Advance();
      }
      if (split.next == kNoSplit) break;
      if (lane_.thread() == 0) PrefetchQuery(args_.plan.splits[split.next]);
    }
    if (first_turn_) {
      AwaitTurn();
      EndTurn();
    }
    WaitForCopies();
  }

 private:
  static constexpr int kDataBytes = Layout::kRowChunks * kChunkBytes;
  static constexpr int kBundleLines = Layout::kBundleLines;
  static constexpr int kGroups = V::kKeyWidth / kMxGroupValues;
  // A lane looks up the slots, and fetches the scales, of this many neighbouring positions.
  static constexpr int kOwnRows = kMxfp4 ? 2 : 1;

  __device__ static bool TilesAreRuns(const CacheView& cache) {
    return cache.layout.row_stride == kDataBytes &&
           (cache.page_table == nullptr || cache.layout.page_tokens() >= kTileRows);
  }

  __device__ static uint64_t Policy(const AttendArgs& args) {
    return CachePolicy(/*read_once=*/args.plan.max_queries <= V::kQueries);
  }

  __device__ int team() const { return lane_.warp / kTeamWarps; }
  __device__ uint32_t first_bundle() const { return lane_.warp % kTeamWarps * kWarpBundles; }

  __device__ uint32_t OwnPosition(int own) const {
    const uint32_t in_warp = lane_.index * kOwnRows + own;
    return in_warp / kWarpBundles % Layout::kBundleRows * Layout::kBundles + first_bundle() +
           in_warp % kWarpBundles;
  }

  __device__ void PrefetchQuery(const Split& split) const {
    PrefetchToL2(args_.query + int64_t{split.query_begin} * V::kKeyWidth,
                 split.query_count * DataBytes(DType::kBf16, V::kKeyWidth), CachePolicy(false));
  }

  // The first tiles are requested in order, so that work on one can start while the rest arrive.
  // After that a paced warp takes turns with the one two along.
  __device__ void AwaitTurn() const {
    if (first_turn_) {
      if (team() > 0) BarrierSync(kFirstLoadBarrier + team(), 2 * kTeamThreads);
    } else if constexpr (V::kPaced) {
      BarrierSync(kPaceBarrier + lane_.warp, 2 * kWarpThreads);
    }
  }

  __device__ void EndTurn() {
    if (first_turn_ && team() + 1 < kTeams) {
      BarrierArrive(kFirstLoadBarrier + team() + 1, 2 * kTeamThreads);
    }
    if (V::kPaced && (!first_turn_ || lane_.warp >= 2)) {
      WaitForCopyGroup();
      BarrierArrive(kPaceBarrier + (lane_.warp ^ 2), 2 * kWarpThreads);
    }
    first_turn_ = false;
  }

  // Rows past `last` repeat it: a weight of zero would not cancel a stale NaN, and the last row is
  // as finite as the answer has to be.
  __device__ void LoadTile(RowMap map, int first_row, int last) {
    lane_.Forget();
    const CacheView& cache = args_.cache;
    int32_t slots[kOwnRows] = {};
    const auto scales = [&](int own) { return cache.ScalesOf(slots[own]); };
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      slots[own] = SlotOf(cache, map, first_row + min(Layout::RowAt(OwnPosition(own)), last));
    }
    const bool run = last >= kTileRows - 1 && TilesAreRuns(cache);
    AwaitTurn();
    AwaitStage();
    if (run) {
      CopyRun(slots[0] - Layout::RowAt(OwnPosition(0)));
    } else {
      CopyRows(slots);
    }
    if constexpr (V::kFormat == KvFormat::kFp8) {
      CopyWord(SharedAddress(&shared_.scales[stage_.buffer].by_position[OwnPosition(0)]),
               scales(0));
    }
    shared_.tile_ring.filled(stage_).ArriveAfterCopies();
    MxScales<kGroups> mx_scales[2];
    if constexpr (kMxfp4) {
      mx_scales[0].Fetch(scales(0));
      mx_scales[1].Fetch(scales(1));
    }
    EndTurn();
    if constexpr (kMxfp4) {
      StoreScales(mx_scales);
      shared_.tile_ring.MarkFilled(stage_);
    }
  }

  // Until then the value warps are still reading the stage's last tile.
  __device__ void AwaitStage() {
    if constexpr (kMxfp4) {
      shared_.tile_ring.DozeUntilDrained(stage_);
    } else {
      shared_.tile_ring.WaitDrained(stage_);
    }
  }

  // Copies bundles that follow one another. Eight lanes copy a line.
  __device__ void CopyRun(int64_t first_slot) {
    const uint64_t policy = Policy(args_);
    const uint32_t tile = SharedAddress(shared_.tiles[stage_.buffer].slabs);
    const uint32_t chunk = lane_.index % kLineChunks;
    const uint32_t bundle = first_bundle() + lane_.index / kLineChunks;
    const uint8_t* from = args_.cache.rows + first_slot * kDataBytes +
                          (bundle * kBundleLines * kLineChunks + chunk) * kChunkBytes;
#pragma unroll
    for (int i = 0; i < kWarpBundles; i += 4) {
      const uint32_t to = tile + SlabOffset(bundle + i % 8, chunk) + i / 8 * 8 * kSlabLineBytes;
#pragma unroll
      for (int line = 0; line < kBundleLines; ++line) {
        CopyChunk(to + line * Layout::kSlabBytes, from + (i * kBundleLines + line) * kSlabLineBytes,
                  policy);
      }
      if (V::kPaced && i + 4 == 4 * V::kPaceQuarters) EndCopyGroup();
    }
  }

  // The same for rows that lie anywhere.
  __device__ void CopyRows(const int32_t (&slots)[kOwnRows]) {
    const uint64_t policy = Policy(args_);
    const uint32_t tile = SharedAddress(shared_.tiles[stage_.buffer].slabs);
    const uint32_t chunk = lane_.index % kLineChunks;
    const uint8_t* rows = args_.cache.rows + chunk * kChunkBytes;
#pragma unroll 1
    for (int pass = 0; pass < 4; ++pass) {
      const uint32_t bundle = lane_.index / kLineChunks * 4 + pass;
      const int32_t offered = pass % kOwnRows == 0 ? slots[0] : slots[kOwnRows - 1];
      // The bundle would start here if all its rows lay around row `i`, with no gaps.
      const uint8_t* starts[Layout::kBundleRows];
#pragma unroll
      for (int i = 0; i < Layout::kBundleRows; ++i) {
        const int64_t slot =
            __shfl_sync(kAllLanes, offered, (i * kWarpBundles + bundle) / kOwnRows);
        starts[i] = rows + slot * args_.cache.layout.row_stride - i * kDataBytes;
      }
      const uint32_t to = tile + SlabOffset(first_bundle() + bundle, chunk);
#pragma unroll
      for (int line = 0; line < kBundleLines; ++line) {
        const int first = line * kLineChunks / Layout::kRowChunks;
        const int last = (line * kLineChunks + kLineChunks - 1) / Layout::kRowChunks;
        const bool in_last = line * kLineChunks + chunk >= last * Layout::kRowChunks;
        const uint8_t* start = in_last ? starts[last] : starts[first];
        CopyChunk(to + line * Layout::kSlabBytes, start + line * kSlabLineBytes, policy);
      }
      if (V::kPaced && pass + 1 == V::kPaceQuarters) EndCopyGroup();
    }
  }

  __device__ void StoreScales(const MxScales<kGroups> (&rows)[2]) {
    auto& to = shared_.scales[stage_.buffer];
    uint32_t factors[2][kGroups / 2];
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      uint32_t (&row)[kGroups / 2] = factors[own];
      rows[own].Spread(row);
#pragma unroll
      for (uint32_t& pair : row) pair = Widen<V::kFormat>::Scales(pair);
      uint4* keys = to.keys[OwnPosition(own)];
#pragma unroll
      for (int i = 0; i < kGroups / 8; ++i) {
        keys[i] = {row[4 * i], row[4 * i + 1], row[4 * i + 2], row[4 * i + 3]};
      }
#pragma unroll
      for (int i = kGroups / 8 * 4; i < kGroups / 2; ++i)
        reinterpret_cast<uint32_t*>(keys)[i] = row[i];
    }
#pragma unroll
    for (int warp = 0; warp < V::kValueWarps; ++warp) {
      uint4& step = to.values[warp][lane_.g() / 2][lane_.c()];
      reinterpret_cast<uint2*>(&step)[lane_.g() % 2] = {
          Permute(factors[0][warp], factors[1][warp], 0x5410),
          Permute(factors[0][warp], factors[1][warp], 0x7632)};
    }
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  Lane lane_;
  RingCursor<V::kStages> stage_;
  bool first_turn_ = true;
};

}  // namespace mla::sm90::narrow
