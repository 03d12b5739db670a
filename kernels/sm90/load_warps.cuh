// The load warps take turns to fetch whole tiles: rows by bulk copy, scales through registers.
#pragma once

#include "kernels/sm90/widen.cuh"

namespace mla::sm90 {

// Each lane looks after two neighbouring positions of its warp's tile.
template <KvFormat kFormat, int kQueries>
class LoadWarp {
 public:
  using Shared = SharedState<kFormat, kQueries>;
  // With more warps than stages, one could be two phases ahead of a barrier and misread its parity.
  static constexpr int kWarps = Shared::kStages < kLoadWarps ? Shared::kStages : kLoadWarps;

  __device__ LoadWarp(const AttendArgs& args, Shared& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane) {}

  __device__ void Run(Split split) {
    if (lane_.warp >= kWarps) return;
    for (int turn = 0;; split = args_.splits[split.next]) {
      for (int row = split.row_begin; row < split.row_end; row += kTileRows) {
        if (turn == lane_.warp) LoadTile(split.map, row, min(split.row_end - row, kTileRows));
        turn = turn + 1 == kWarps ? 0 : turn + 1;
        stage_.Advance();
      }
      if (split.next == kNoSplit) break;
      if (lane_.warp == 0 && lane_.index == 0) PrefetchQuery(args_.splits[split.next]);
    }
    AwaitFirstTurn();
    EndFirstTurn();
  }

 private:
  using Layout = Tile<kFormat>;
  static constexpr int kDataBytes = DataBytes(kFormat);
  static constexpr int kScaleWords = kFormat == KvFormat::kMxfp4 ? kMxGroups / 2 : 1;

  __device__ int RowOf(int which) const { return Layout::RowAt(2 * lane_.index + which); }

  __device__ void PrefetchQuery(const Split& split) const {
    PrefetchToL2(args_.query + int64_t{split.query_begin} * kRowValues,
                 split.query_count * DataBytes(DType::kBf16));
  }

  // The first tiles are requested in order, so that work on one can start while the rest arrive.
  __device__ void AwaitFirstTurn() const {
    if (first_turn_ && lane_.warp > 0) {
      BarrierSync(kFirstLoadBarrier + lane_.warp, 2 * kWarpThreads);
    }
  }

  __device__ void EndFirstTurn() {
    if (first_turn_ && lane_.warp + 1 < kWarps) {
      BarrierArrive(kFirstLoadBarrier + lane_.warp + 1, 2 * kWarpThreads);
    }
    first_turn_ = false;
  }

  __device__ void LoadTile(RowMap map, int first_row, int rows) {
    const CacheView& cache = args_.cache;
    int32_t slots[2];
    uint32_t scales[2][kScaleWords];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // A missing row borrows the last one's scales: they are as finite as the answer has to be.
      slots[i] = SlotOf(cache, map, first_row + min(RowOf(i), rows - 1));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      FetchScales(scales[i], cache.scales + int64_t{slots[i]} * cache.scale_stride);
    }

    // Until then the value warps are still reading the stage's last tile.
    shared_.tile_ring.WaitDrained(stage_);
    AwaitFirstTurn();
    CopyRows(slots, rows);
    EndFirstTurn();
    StoreScales(scales);
    if (kFormat == KvFormat::kBf16 && rows < kTileRows) ClearRowsFrom(rows);
    shared_.tile_ring.MarkFilled(stage_);
  }

  __device__ void CopyRows(const int32_t (&slots)[2], int rows) {
    const CacheView& cache = args_.cache;
    Mbarrier& filled = shared_.tile_ring.filled(stage_);
    if (lane_.index == 0) filled.ExpectBytes(rows * kDataBytes);
    __syncwarp();
    const int run = cache.page_table == nullptr ? Layout::kBandRows
                                                : min(1 << cache.page_shift, Layout::kBandRows);
    const uint64_t policy = CachePolicy(args_.max_queries <= kQueries);
    const uint32_t tile = SharedAddress(shared_.tiles[stage_.slot].rows);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = RowOf(i);
      if ((row & (run - 1)) == 0 && row < rows) {
        BulkCopy(tile + Layout::RowOffset(row), cache.rows + int64_t{slots[i]} * kDataBytes,
                 min(run, rows - row) * kDataBytes, filled, policy);
      }
    }
    __syncwarp();
  }

  __device__ static void FetchScales(uint32_t (&words)[kScaleWords], const uint8_t* scales) {
    if constexpr (kFormat == KvFormat::kFp8) {
      words[0] = __ldg(reinterpret_cast<const uint32_t*>(scales));
    } else if constexpr (kFormat == KvFormat::kMxfp4) {
      if (reinterpret_cast<uintptr_t>(scales) % 2 == 0) {
#pragma unroll
        for (int i = 0; i < kScaleWords; ++i) {
          words[i] = __ldg(reinterpret_cast<const uint16_t*>(scales) + i);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kScaleWords; ++i) {
          words[i] = __ldg(scales + 2 * i) | __ldg(scales + 2 * i + 1) << 8;
        }
      }
    }
  }

  __device__ void StoreScales(uint32_t (&words)[2][kScaleWords]) {
    TileScales<kFormat>& to = shared_.scales[stage_.slot];
    if constexpr (kFormat == KvFormat::kFp8) {
#pragma unroll
      for (int i = 0; i < 2; ++i) to.by_row[RowOf(i)] = __uint_as_float(words[i][0]);
    } else if constexpr (kFormat == KvFormat::kMxfp4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t (&row)[kScaleWords] = words[i];
#pragma unroll
        for (uint32_t& word : row) word = Widen<kFormat>::Scales(word);
        uint4* keys = to.keys[2 * lane_.index + i];
        keys[0] = {row[0], row[1], row[2], row[3]};
        keys[1] = {row[4], row[5], row[6], row[7]};
        keys[2].x = row[8];
      }
#pragma unroll
      for (int warp = 0; warp < kValueWarps; ++warp) {
        uint4& step = to.values[warp][lane_.g() / 2][lane_.c()];
        reinterpret_cast<uint2*>(&step)[lane_.g() % 2] = {
            Permute(words[0][warp], words[1][warp], 0x5410),
            Permute(words[0][warp], words[1][warp], 0x7632)};
      }
    }
  }

  // A weight of zero does not cancel a stale NaN. The other formats' values are always finite.
  __device__ void ClearRowsFrom(int row) {
    for (; row < kTileRows; ++row) {
      auto* values =
          reinterpret_cast<uint4*>(shared_.tiles[stage_.slot].rows + Layout::RowOffset(row));
      values[lane_.index] = {};
      values[lane_.index + kWarpThreads] = {};
    }
    FenceAsyncProxy();  // The stage's next bulk copy must land after these stores.
  }

  const AttendArgs& args_;
  Shared& shared_;
  const Lane lane_;
  RingCursor<Shared::kStages> stage_;
  bool first_turn_ = true;
};

}  // namespace mla::sm90
