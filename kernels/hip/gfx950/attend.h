// Split-KV attention on the matrix cores: one persistent workgroup on each CU.
//
// Rows go from memory straight into a ring of 36 KiB tiles that fills most of the LDS. Wave w loads
// strip w of each tile. For each tile a wave scores its strips, agrees on the maximum with its
// panel, writes its weights to LDS, and adds its columns of the whole tile to its accumulator. The
// query takes up to 77 registers and the accumulator 16 to 64; a wave has 256.
//
// With one panel a row is read once from memory and twice from LDS, and memory is the limit. With
// four, the panels share the tile, and those that have no queries only keep the barriers.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/results.h"
#include "kernels/hip/gfx950/ring.h"
#include "kernels/hip/gfx950/scores.h"
#include "kernels/hip/gfx950/softmax.h"
#include "kernels/hip/gfx950/values.h"

namespace mla::gfx950 {

// One wave's share of one lap, which is given as a split of its own.
template <Shape kShape>
class SplitWave {
 public:
  MLA_DEVICE SplitWave(const AttendArgs& args, const Split& split, int wave)
      : args_(args),
        split_(split),
        wave_(wave),
        panel_(kShape.panels == 1 ? 0 : wave / kShape.parts()),
        part_(wave % kShape.parts()),
        tiles_((split.row_end - split.row_begin + kShape.tile_rows() - 1) / kShape.tile_rows()),
        index_(panel_ * kPanelQueries + LaneRow()),
        // Lanes beyond the group's queries repeat the last one, and store nothing.
        query_(split.query_begin + Lesser(index_, split.query_count - 1)),
        scorer_(MakeScorer<kShape>(args.query + int64_t{query_} * kShape.rows.key_width, part_)),
        loader_(args, split, wave),
        buffer_(panel_),
        accumulator_(part_) {}

  // If `carried`, the result includes the earlier laps', which this wave left in the carry.
  MLA_DEVICE void Run(bool carried) {
    const float factor = ScoreFactor(args_, query_);
    const int visible = VisibleEnd(args_, split_, query_);
    FillRing();
    scorer_.Prepare(part_);
    Softmax<kShape> softmax(panel_, part_, factor * scorer_.factor(), visible);

    int tile = 0;
    for (; tile + kAhead < tiles_; ++tile) {
      WaitForLoads<(kAhead - 1) * kShape.strip_loads()>();  // This tile's strip has landed.
      ConsumeTile<true>(tile, softmax);
    }
    for (; tile < tiles_; ++tile) {
      // The same, with ever fewer tiles behind it.
      const int behind = tiles_ - 1 - tile;
      if (behind == 0) {
        WaitForLoads<0>();
      } else if (kAhead == 2 || behind == 1) {
        WaitForLoads<kShape.strip_loads()>();
      } else {
        WaitForLoads<2 * kShape.strip_loads()>();
      }
      ConsumeTile<false>(tile, softmax);
    }

    const Mass earlier = carried ? Load<Mass>(PartialMass(args_, rows_, Carry(), part_)) : Mass{};
    softmax.OfferTotals();
    Barrier();  // Publishes the totals, and frees the ring for the next split.
    const Normaliser normaliser = softmax.Finish();
    Barrier();  // The next split may reuse the exchange.
    if (index_ >= split_.query_count) return;
    Result result = {.mass = normaliser.mass};
    MLA_UNROLL
    for (int i = 0; i < kQuads; ++i) result.quads[i] = normaliser.Apply(accumulator_.Quad(i));
    if (carried) AddCarry(result, earlier);
    StoreResult(result);
  }

 private:
  static constexpr int kAhead = kShape.stages() - 1;  // Tiles in flight.
  static_assert(kAhead == 2 || kAhead == 3);
  static_assert(kShape.lds_bytes() <= kLdsBytes, "rows this wide need fewer strips or stages");
  static_assert(kShape.rows.value_width % (4 * kLanes) == 0,
                "the reduce takes 256 value columns at a time, and has no code for a remainder");
  static constexpr int kQuads = Accumulator<kShape>::kQuads;

  // The lane's columns of its query's output.
  struct Result {
    Array<Floats<4>, kQuads> quads;
    Mass mass;
  };

  MLA_DEVICE bool Loads() const {
    return kShape.threads() == kShape.strips() * kLanes || wave_ < kShape.strips();
  }
  MLA_DEVICE bool Computes() const {
    return kShape.panels == 1 || panel_ * kPanelQueries < split_.query_count;
  }

  MLA_DEVICE void FillRing() {
    Array<int32_t, kAhead> entries = {};
    if (Loads() && tiles_ > 0) {
      MLA_UNROLL
      for (int tile = 0; tile < kAhead; ++tile) entries[tile] = loader_.FetchEntry(tile);
    }
    SettleOrdinaryLoads();
    MLA_UNROLL
    for (int tile = 0; tile < kAhead; ++tile) {
      if (Loads() && tile < tiles_) loader_.Start(tile * kShape.stage_bytes(), tile, entries[tile]);
    }
  }

  template <bool kRefill>
  MLA_DEVICE void ConsumeTile(int tile, Softmax<kShape>& softmax) {
    // With one panel a wave scores the strip that it loaded, so its own wait is enough.
    if constexpr (kShape.panels > 1) Barrier();
    const int32_t entry = kRefill && Loads() ? loader_.EntryIn(stage_) : 0;
    if (Computes()) ScoreTile(tile, softmax);
    // Publishes the maxima and the strips. Every wave has also finished the last tile, which frees
    // its stage, the weights and the exponents.
    Barrier();
    if (kRefill && Loads()) loader_.Start(free_stage_, tile + kAhead, entry);
    if (kShape.mxfp4() && Loads()) TabulateExponents<kShape>(stage_, wave_);
    if (Computes()) accumulator_.Rescale(softmax.Weigh(buffer_));
    Barrier();  // Publishes the weights and the exponents, and frees the exchange.
    if (Computes()) accumulator_.AddTile(stage_, buffer_);
    free_stage_ = stage_;
    stage_ = stage_ == kAhead * kShape.stage_bytes() ? 0 : stage_ + kShape.stage_bytes();
  }

  MLA_DEVICE void ScoreTile(int tile, Softmax<kShape>& softmax) const {
    MLA_UNROLL
    for (int i = 0; i < kShape.part_strips(); ++i) {
      const int strip = part_ * kShape.part_strips() + i;
      const LdsAddress address(stage_ + (strip - i) * kShape.strip_bytes(),
                               i * kShape.strip_bytes());
      softmax.SetScores(i, scorer_.Score(address), address,
                        split_.row_begin + tile * kShape.tile_rows() + strip * kStripRows);
    }
    softmax.OfferMaximum();
  }

  MLA_DEVICE int Carry() const { return FirstCarry(args_.plan, WorkgroupIndex()) + index_; }

  MLA_DEVICE void AddCarry(Result& result, Mass earlier) const {
    const float largest = Max(result.mass.largest, earlier.largest);
    const float own = result.mass.TotalAt(largest);
    const float other = earlier.TotalAt(largest);
    result.mass = {largest, own + other};
    const float inverse = own + other == 0 ? 0 : Reciprocal(own + other);
    const float* from = PartialOutput(args_, rows_, Carry()) + accumulator_.FirstColumn();
    MLA_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const auto carry = Load<Floats<4>>(from + accumulator_.QuadOffset(i));
      MLA_UNROLL
      for (int j = 0; j < 4; ++j) {
        result.quads[i][j] = result.quads[i][j] * (own * inverse) + carry[j] * (other * inverse);
      }
    }
  }

  MLA_DEVICE void StoreResult(const Result& result) const {
    if (split_.partial != kUnsplit) {
      const int partial = split_.partial + index_;
      if (Quarter() == 0) Store(PartialMass(args_, rows_, partial, part_), result.mass);
      return StoreQuads(PartialOutput(args_, rows_, partial), result);
    }
    if (part_ == 0 && Quarter() == 0) StoreLse(args_, query_, result.mass);
    switch (args_.output_type) {
      case OutputType::kBf16:
        return StoreQuads(FinalOutput<uint16_t>(args_, rows_, query_), result);
      case OutputType::kF32:
        return StoreQuads(FinalOutput<float>(args_, rows_, query_), result);
    }
  }

  template <typename Element>
  MLA_DEVICE void StoreQuads(Element* columns, const Result& result) const {
    Element* to = columns + accumulator_.FirstColumn();
    MLA_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      if constexpr (sizeof(Element) == sizeof(float)) {
        Store(to + accumulator_.QuadOffset(i), result.quads[i]);
      } else {
        Store(to + accumulator_.QuadOffset(i), FloatsToBf16(result.quads[i]));
      }
    }
  }

  const AttendArgs& args_;
  const Split& split_;
  const RowShape rows_ = ShapeOfRows<kShape.rows>();
  int wave_;
  int panel_;
  int part_;
  int tiles_;
  int index_;  // Of the lane's query in the group.
  int query_;
  decltype(MakeScorer<kShape>(nullptr, 0)) scorer_;
  StripLoader<kShape> loader_;
  WeightBuffer<kShape> buffer_;
  Accumulator<kShape> accumulator_;
  int stage_ = 0;  // The LDS address of the current tile.
  int free_stage_ = kAhead * kShape.stage_bytes();
};

template <Shape kShape>
MLA_DEVICE void Attend(const AttendArgs& args) {
  int rows_done = 0;  // Of the current split.
  for (int next = WorkgroupIndex(); next != kNoSplit;) {
    const int wave = Uniform(Opaque(ThreadIndex()) >> 6 & 7);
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
