// The load warps copy tiles from memory into the ring.
#pragma once

#include "kernels/sm90/widen.cuh"

namespace mla::sm90 {

// An MXFP4 row's 18 scales on their way from any address. Nothing waits for them until Pair.
class MxScales {
 public:
  __device__ void Fetch(const uint8_t* from) {
    const uint32_t misalignment = reinterpret_cast<uintptr_t>(from) % 4;
    pair_first_ = misalignment == 2;
    if (misalignment % 2 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words_[i] = __ldg(reinterpret_cast<const uint32_t*>(from + misalignment) + i);
      }
      pair_ = __ldg(reinterpret_cast<const uint16_t*>(pair_first_ ? from : from + 16));
    } else {
      const auto pair = [&](int i) { return __ldg(from + i) | __ldg(from + i + 1) << 8; };
#pragma unroll
      for (int i = 0; i < 4; ++i) words_[i] = pair(4 * i) | pair(4 * i + 2) << 16;
      pair_ = pair(16);
    }
  }

  // Scales 2i and 2i + 1, each in half of the result.
  __device__ uint32_t Pair(int i) const { return pair_first_ ? Fetched(i + 8) : Fetched(i); }

 private:
  __device__ uint32_t Fetched(int i) const {
    i %= kMxGroups / 2;
    return Permute(i == 8 ? pair_ : words_[i / 2], 0, i % 2 == 0 ? 0x4140 : 0x4342);
  }

  uint32_t words_[4];
  uint32_t pair_;
  bool pair_first_;
};

// A warp copies 16 bundles at a time, so a tile takes a *team* of four, two or one. The teams take
// turns, which hides their waits for page numbers and scales.
template <typename V>
class LoadWarp {
  using Layout = Tile<V::kFormat>;
  static constexpr bool kMxfp4 = V::kFormat == KvFormat::kMxfp4;
  static constexpr int kWarpBundles = 16;
  static constexpr int kTeamWarps = Layout::kBundles / kWarpBundles;
  static constexpr int kTeams = kGroupWarps / kTeamWarps;
  static_assert(kTeams <= V::kStages, "A team two phases ahead would misread a barrier's parity");

 public:
  // One for each thread's copies, and one for scales that pass through registers.
  static constexpr int kFillArrivals = kTeamWarps * kWarpThreads + (kMxfp4 ? 1 : 0);

  __device__ LoadWarp(const AttendArgs& args, SharedState<V>& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane) {}

  __device__ void Run(Split split) {
    for (int turn = 0;; split = args_.splits[split.next]) {
      for (int row = split.row_begin; row < split.row_end; row += kTileRows) {
        if (turn == team()) LoadTile(split.map, row, split.row_end - 1 - row);
        turn = (turn + 1) % kTeams;
        stage_.Advance();
      }
      if (split.next == kNoSplit) break;
      if (lane_.thread() == 0) PrefetchQuery(args_.splits[split.next]);
    }
    AwaitFirstTurn();
    EndFirstTurn();
    WaitForCopies();
  }

 private:
  static constexpr int kDataBytes = DataBytes(V::kFormat);
  // A lane looks up the slots, and fetches the scales, of this many neighbouring positions.
  static constexpr int kOwnRows = kMxfp4 ? 2 : 1;

  __device__ int team() const { return lane_.warp / kTeamWarps; }
  __device__ uint32_t first_bundle() const { return lane_.warp % kTeamWarps * kWarpBundles; }

  __device__ uint32_t OwnPosition(int own) const {
    const uint32_t in_warp = lane_.index * kOwnRows + own;
    return in_warp / kWarpBundles % Layout::kBundleRows * Layout::kBundles + first_bundle() +
           in_warp % kWarpBundles;
  }

  __device__ void PrefetchQuery(const Split& split) const {
    PrefetchToL2(args_.query + int64_t{split.query_begin} * kRowValues,
                 split.query_count * DataBytes(DType::kBf16));
  }

  // The first tiles are requested in order, so that work on one can start while the rest arrive.
  __device__ void AwaitFirstTurn() const {
    if (first_turn_ && team() > 0) {
      BarrierSync(kFirstLoadBarrier + team(), 2 * kTeamWarps * kWarpThreads);
    }
  }

  __device__ void EndFirstTurn() {
    if (first_turn_ && team() + 1 < kTeams) {
      BarrierArrive(kFirstLoadBarrier + team() + 1, 2 * kTeamWarps * kWarpThreads);
    }
    first_turn_ = false;
  }

  // Rows past `last` repeat it: a weight of zero would not cancel a stale NaN, and the last row is
  // as finite as the answer has to be.
  __device__ void LoadTile(RowMap map, int first_row, int last) {
    lane_.Forget();
    const CacheView& cache = args_.cache;
    int32_t slots[kOwnRows];
    const uint8_t* scales[kOwnRows];
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      slots[own] = SlotOf(cache, map, first_row + min(Layout::RowAt(OwnPosition(own)), last));
      scales[own] = cache.scales + int64_t{slots[own]} * cache.scale_stride;
    }
    MxScales mx_scales[2];
    if constexpr (kMxfp4) {
      mx_scales[0].Fetch(scales[0]);
      mx_scales[1].Fetch(scales[1]);
    }

    // Until then the value warps are still reading the stage's last tile.
    shared_.tile_ring.WaitDrained(stage_);
    AwaitFirstTurn();
    CopyRows(slots);
    if constexpr (V::kFormat == KvFormat::kFp8) {
      CopyWord(SharedAddress(&shared_.scales[stage_.slot].by_position[OwnPosition(0)]), scales[0]);
    }
    shared_.tile_ring.filled(stage_).ArriveAfterCopies();
    EndFirstTurn();
    if constexpr (kMxfp4) {
      StoreScales(mx_scales);
      shared_.tile_ring.MarkFilled(stage_);
    }
  }

  // Eight lanes copy a line.
  __device__ void CopyRows(const int32_t (&slots)[kOwnRows]) {
    const uint64_t policy = CachePolicy(args_.max_queries <= V::kQueries);
    const uint32_t tile = SharedAddress(shared_.tiles[stage_.slot].slabs);
    const uint32_t chunk = lane_.index % kLineChunks;
    const uint8_t* rows = args_.cache.rows + chunk * kChunkBytes;
#pragma unroll 1
    for (int pass = 0; pass < 4; ++pass) {
      const uint32_t bundle = lane_.index / kLineChunks * 4 + pass;
      const int32_t offered = pass % kOwnRows == 0 ? slots[0] : slots[kOwnRows - 1];
      // The bundle would start at this slot if all its rows lay around row `i`.
      int32_t starts[Layout::kBundleRows];
#pragma unroll
      for (int i = 0; i < Layout::kBundleRows; ++i) {
        starts[i] = __shfl_sync(kAllLanes, offered, (i * kWarpBundles + bundle) / kOwnRows) - i;
      }
      const uint32_t to = tile + SlabOffset(first_bundle() + bundle, chunk);
#pragma unroll
      for (int line = 0; line < kBundleLines; ++line) {
        const int first = line * kLineChunks / Layout::kRowChunks;
        const int last = (line * kLineChunks + kLineChunks - 1) / Layout::kRowChunks;
        const bool in_last = line * kLineChunks + chunk >= last * Layout::kRowChunks;
        const int64_t start = in_last ? starts[last] : starts[first];
        CopyChunk(to + line * Layout::kSlabBytes, rows + start * kDataBytes + line * kSlabLineBytes,
                  policy);
      }
    }
  }

  __device__ void StoreScales(const MxScales (&rows)[2]) {
    TileScales<V::kFormat>& to = shared_.scales[stage_.slot];
    const auto factors = [&](int own, int pair) {
      return Widen<V::kFormat>::Scales(rows[own].Pair(pair));
    };
#pragma unroll
    for (int first = 0; first < kValueWarps; first += 4) {
#pragma unroll
      for (int own = 0; own < 2; ++own) {
        to.keys[OwnPosition(own)][first / 4] = {factors(own, first), factors(own, first + 1),
                                                factors(own, first + 2), factors(own, first + 3)};
      }
#pragma unroll
      for (int warp = first; warp < first + 4; ++warp) {
        uint4& step = to.values[warp][lane_.g() / 2][lane_.c()];
        reinterpret_cast<uint2*>(&step)[lane_.g() % 2] = {
            Permute(factors(0, warp), factors(1, warp), 0x5410),
            Permute(factors(0, warp), factors(1, warp), 0x7632)};
      }
    }
#pragma unroll
    for (int own = 0; own < 2; ++own) to.keys[OwnPosition(own)][2].x = factors(own, 8);
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  Lane lane_;
  RingCursor<V::kStages> stage_;
  bool first_turn_ = true;
};

}  // namespace mla::sm90
