// The score warps compute a tile's scores as K * Q^T and turn them into bf16 weights.
//
// Weights are relative to a *reference* score for each query, which trails the true maximum by at
// most kHeadroom. So nearly every tile skips the search for the maximum and the rescaling.
#pragma once

#include "kernels/sm90/output.cuh"
#include "kernels/sm90/widen.cuh"

namespace mla::sm90 {

// A thread holds two neighbouring rows of a tile for a quarter of the queries.
template <KvFormat kFormat, int kQueries>
class ScoreWarp {
 public:
  using Shared = SharedState<kFormat, kQueries>;

  __device__ ScoreWarp(const AttendArgs& args, Shared& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane) {}

  __device__ void Run(Split split) {
    for (;; split = args_.splits[split.next]) {
#pragma unroll
      for (int i = 0; i < kOwnQueries; ++i) {
        reference_[i] = kLowestScore;
        total_[i] = 0;
      }
      if (split.row_begin < split.row_end) LoadQueries(split);
      for (int row = split.row_begin; row < split.row_end; row += kTileRows) {
        WeighTile(row, row == split.row_begin);
      }
      SendTotals();
      if (split.next == kNoSplit) return;
    }
  }

 private:
  using Codec = Widen<kFormat>;
  static constexpr int kOwnQueries = kQueries / 4;
  static constexpr float kHeadroom = 8;
  using Scores = float[2 * kOwnQueries];

  // Score i of the matrix instruction's result is of own query OwnQuery(i) and own row OwnRow(i).
  static constexpr int OwnQuery(int i) { return i / 4 * 2 + i % 2; }
  static constexpr int OwnRow(int i) { return i / 2 % 2; }
  __device__ int QueryOf(int own) const { return own / 2 * 8 + 2 * lane_.c() + own % 2; }
  __device__ int first_own_row() const { return Tile<kFormat>::RowAt(16 * lane_.warp + lane_.g()); }

  // Every warp has left the last split's final barrier, so none still reads its queries.
  __device__ void LoadQueries(const Split& split) {
#pragma unroll 1
    for (int line = 4 * lane_.warp + lane_.index / 8; line < kQueries; line += 4 * kScoreWarps) {
      // Spare lines repeat the last query. Their results are never stored.
      LoadQuery(line, split.query_begin + min(line, split.query_count - 1), split.row_end);
    }
    FenceAsyncProxy();
    BarrierSync(kScoreBarrier, kWarpgroupThreads);
    unmasked_end_ = split.row_end;
#pragma unroll
    for (int i = 0; i < kOwnQueries; ++i) {
      unmasked_end_ = min(unmasked_end_, shared_.row_limit[QueryOf(i)]);
    }
  }

  // Eight lanes share a query.
  __device__ void LoadQuery(int line, int query, int row_end) {
    const int piece = lane_.index % 8;
    const auto* from = reinterpret_cast<const uint4*>(args_.query + int64_t{query} * kRowValues);
    uint4 pairs[kKeySlabs];
#pragma unroll
    for (int slab = 0; slab < kKeySlabs; ++slab) pairs[slab] = __ldg(from + 8 * slab + piece);
    const int visible = __ldg(args_.visible + query / args_.heads);
    float factor = args_.softmax_scale * kLog2E * Codec::kScoreFactor;
    if (args_.query_scales != nullptr) factor *= __ldg(args_.query_scales + query);
    if constexpr (Codec::kKeyOperand == Operand::kF16) factor *= NarrowToF16(pairs);
#pragma unroll
    for (int slab = 0; slab < kKeySlabs; ++slab) {
      Codec::StoreQuery(shared_.query[slab], line, piece, pairs[slab]);
    }
    if (piece == 0) {
      shared_.score_factor[line] = factor;
      shared_.row_limit[line] = min(visible, row_end);
    }
  }

  // Scales a query by the power of two that puts its largest value just under 2^15, and returns the
  // inverse. Values down to 2^-31 of the largest keep all their bits.
  __device__ static float NarrowToF16(uint4 (&pairs)[kKeySlabs]) {
    uint32_t largest = 0;
#pragma unroll
    for (const uint4& four : pairs) {
      largest = __vimax3_u16x2(largest, four.x & 0x7fff7fff, four.y & 0x7fff7fff);
      largest = __vimax3_u16x2(largest, four.z & 0x7fff7fff, four.w & 0x7fff7fff);
    }
    uint32_t exponent = max(max(largest >> 23, (largest & 0xffff) >> 7), 15u);
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
      exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, step));
    }
    const float factor = __uint_as_float((268 - exponent) << 23);
    const auto narrow = [&](uint32_t pair) {
      return PackF16(LowBf16(pair) * factor, HighBf16(pair) * factor);
    };
#pragma unroll
    for (uint4& four : pairs)
      four = {narrow(four.x), narrow(four.y), narrow(four.z), narrow(four.w)};
    return __uint_as_float((exponent - 14) << 23);
  }

  __device__ void WeighTile(int first_row, bool first_tile) {
    shared_.tile_ring.WaitFilled(stage_);
    float row_scale[2] = {1, 1};
    if constexpr (kFormat == KvFormat::kFp8) {
      row_scale[0] = shared_.scales[stage_.slot].by_row[first_own_row()];
      row_scale[1] = shared_.scales[stage_.slot].by_row[first_own_row() + 1];
    }
    Scores scores;
    MultiplyKeys(scores);
    stage_.Advance();
    ScaleAndMask(scores, row_scale, first_row);

    bool above = false;
#pragma unroll
    for (int i = 0; i < 2 * kOwnQueries; ++i) {
      above |= scores[i] - reference_[OwnQuery(i)] > kHeadroom;
    }
    const bool raise = first_tile || BarrierAny(kScoreBarrier, kWarpgroupThreads, above);
    // Until then the value warps are still reading this slot's last weights.
    shared_.note_ring.WaitDrained(note_);
    if (raise) RaiseReferences(scores);
    if (lane_.warp == 0 && lane_.index == 0) {
      shared_.notes[note_.slot].rescaled = raise && !first_tile;
    }
    StoreWeights(scores, row_scale);
    FenceAsyncProxy();
    shared_.note_ring.MarkFilled(note_);
    note_.Advance();
  }

  // Widens one slab of 64 columns while the tensor cores multiply the one before.
  __device__ void MultiplyKeys(Scores& scores) {
    const uint32_t keys = SharedAddress(shared_.tiles[stage_.slot].rows) +
                          Tile<kFormat>::MatrixOffset(16 * lane_.warp, lane_.index);
    const uint32_t query = SharedAddress(shared_.query);
    constexpr int kAhead = kFormat == KvFormat::kBf16 ? 0 : 1;  // Slabs loaded before their turn.
    uint32_t raw[kKeySlabs][Codec::kLoads][4];
    uint2 scales[kKeySlabs + 3] = {};
#pragma unroll
    for (int slab = -kAhead; slab < kKeySlabs; ++slab) {
      if (const int next = slab + kAhead; next < kKeySlabs) {
#pragma unroll
        for (int i = 0; i < Codec::kLoads; ++i) {
          LoadMatrices(raw[next][i], keys + (next * Codec::kLoads + i) * 32);
        }
        if (next % 4 == 0) LoadKeyScales(&scales[next], next / 4);
      }
      if (slab < 0) continue;
      Operands a;
      Codec::Keys(a, raw[slab], scales[slab]);
      Pin(a);
      MmaFence();
#pragma unroll
      for (int step = 0; step < kSlabSteps; ++step) {
        Mma<Codec::kKeyOperand>(scores, a[step],
                                SlabDescriptor(query + slab * Shared::kSlabBytes, step),
                                slab + step > 0);
      }
      MmaCommit();
      MmaWait<1>();
    }
    MmaWait<0>();
    Pin(scores);
  }

  // Those of four slabs.
  __device__ void LoadKeyScales(uint2* scales, int quad) const {
    if constexpr (kFormat == KvFormat::kMxfp4) {
      const int position = 16 * lane_.warp + lane_.g();
      const uint4 first = shared_.scales[stage_.slot].keys[position][quad];
      const uint4 second = shared_.scales[stage_.slot].keys[position + 8][quad];
      scales[0] = {first.x, second.x};
      scales[1] = {first.y, second.y};
      scales[2] = {first.z, second.z};
      scales[3] = {first.w, second.w};
    }
  }

  __device__ void ScaleAndMask(Scores& scores, const float (&row_scale)[2], int first_row) const {
#pragma unroll
    for (int i = 0; i < 2 * kOwnQueries; ++i) {
      // Never fused with the later subtraction: the largest score must cancel exactly, however
      // large.
      scores[i] =
          __fmul_rn(scores[i] * row_scale[OwnRow(i)], shared_.score_factor[QueryOf(OwnQuery(i))]);
    }
    if (unmasked_end_ - first_row >= kTileRows) return;
#pragma unroll
    for (int i = 0; i < 2 * kOwnQueries; ++i) {
      const int row = first_row + first_own_row() + OwnRow(i);
      if (row >= shared_.row_limit[QueryOf(OwnQuery(i))]) scores[i] = -INFINITY;
    }
  }

  // Moves every reference up to its query's true maximum.
  __device__ void RaiseReferences(const Scores& scores) {
    Note<kQueries>& note = shared_.notes[note_.slot];
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) {
      const int i = own / 2 * 4 + own % 2;
      float largest = fmaxf(scores[i], scores[i + 2]);
#pragma unroll
      for (int step = 4; step < kWarpThreads; step *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
      }
      if (lane_.g() == 0) note.tile_max[lane_.warp][QueryOf(own)] = largest;
    }
    BarrierSync(kScoreBarrier, kWarpgroupThreads);
    float rescale[kOwnQueries];
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) {
      float largest = reference_[own];
#pragma unroll
      for (int warp = 0; warp < kScoreWarps; ++warp) {
        largest = fmaxf(largest, note.tile_max[warp][QueryOf(own)]);
      }
      rescale[own] = Exp2(reference_[own] - largest);
      reference_[own] = largest;
      total_[own] *= rescale[own];
    }
    if (lane_.warp == 0 && lane_.g() == 0) {
#pragma unroll
      for (int own = 0; own < kOwnQueries; ++own) {
        note.rescale[QueryOf(own)] = rescale[own];
      }
    }
  }

  // Totals add up the weights as rounded, so that rounding cancels where the rows agree.
  __device__ void StoreWeights(const Scores& scores, const float (&row_scale)[2]) {
    float factor[2] = {1, 1};
    float inverse[2] = {1, 1};
    if constexpr (kFormat == KvFormat::kFp8) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        // A row with no scale still counts in the total; its values underflow to zero.
        factor[h] =
            (fabsf(row_scale[h]) < 0x1p-126f ? 0x1p-126f : row_scale[h]) * Codec::kWeightFactor;
        inverse[h] = Reciprocal(factor[h]);
      }
    }
    const uint32_t to =
        SharedAddress(shared_.weights[note_.slot]) +
        SlabOffset(lane_.index / 16 * 8 + lane_.index % 8, 2 * lane_.warp + lane_.index / 8 % 2);
#pragma unroll
    for (int first = 0; first < 2 * kOwnQueries; first += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int i = first + 2 * matrix;
        const int own = OwnQuery(i);
        const int h = OwnRow(i);
        pairs[matrix] = PackBf16(Exp2(scores[i] - reference_[own]) * factor[h],
                                 Exp2(scores[i + 1] - reference_[own + 1]) * factor[h]);
        total_[own] += LowBf16(pairs[matrix]) * inverse[h];
        total_[own + 1] += HighBf16(pairs[matrix]) * inverse[h];
      }
      StoreMatricesTransposed(to + 2 * first * kSlabLineBytes, pairs);
    }
  }

  __device__ void SendTotals() {
#pragma unroll
    for (float& total : total_) {
#pragma unroll
      for (int step = 4; step < kWarpThreads; step *= 2) {
        total += __shfl_xor_sync(kAllLanes, total, step);
      }
    }
    shared_.note_ring.WaitDrained(note_);
    Note<kQueries>& note = shared_.notes[note_.slot];
    if (lane_.g() == 0) {
#pragma unroll
      for (int own = 0; own < kOwnQueries; ++own) {
        note.totals[lane_.warp][QueryOf(own)] = total_[own];
        if (lane_.warp == 0) note.reference[QueryOf(own)] = reference_[own];
      }
    }
    shared_.note_ring.MarkFilled(note_);
    note_.Advance();
  }

  const AttendArgs& args_;
  Shared& shared_;
  const Lane lane_;
  RingCursor<Shared::kStages> stage_;
  RingCursor<Shared::kNotes> note_;
  int unmasked_end_ = 0;  // All of this thread's queries see the rows before it.
  float reference_[kOwnQueries];
  float total_[kOwnQueries];  // Over this thread's rows alone.
};

}  // namespace mla::sm90
