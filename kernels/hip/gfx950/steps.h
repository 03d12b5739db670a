// One wave's attention: its queries, their softmax and their sums, and the order of a step's work.
//
// A wave has its SIMD to itself, so only the order of its own instructions overlaps the units.
// Vector work is placed between matrix instructions, where it is free.
#pragma once

#include "kernels/hip/gfx950/operands.h"
#include "kernels/hip/gfx950/role.h"
#include "kernels/hip/gfx950/scores.h"
#include "kernels/hip/gfx950/softmax.h"
#include "kernels/hip/gfx950/values.h"

namespace mla::gfx950 {

template <Shape kShape>
class Attender {
 public:
  using Scorer = decltype(MakeScorer<kShape>({}, 0));
  using Reader = decltype(MakeValueReader<kShape>(0));

  // Only starts loads, and waits for none.
  MLA_DEVICE Attender(const AttendArgs& args, const Split& split, Role<kShape> role)
      : role_(role),
        row_end_(split.row_end),
        scorer_(MakeScorer<kShape>(Queries(args, split), role.wave)) {
    MLA_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      query_scales_[p] = QueryScale(args, Query(split, p));
      masks_[p] = Mask(args, Query(split, p));
    }
  }

  // Once, before the first step. Masks are seldom needed, so they wait in the wave's notes.
  MLA_DEVICE void Prepare(const AttendArgs& args) {
    scorer_.Prepare(role_.wave);
    MLA_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      softmaxes_[p] = Softmax<kShape>(ScoreFactor(args, query_scales_[p]) * scorer_.factor(p));
      LdsStore(role_.Note(role_.wave, p), masks_[p]);
      clear_end_ = portable::Min(clear_end_, masks_[p].clear_end());
    }
    KeepOrder();
  }

  // Starts a step's first reads, so that other work can go between this and Attend.
  static MLA_DEVICE auto Begin(const Step<kShape>& step, Reader& reader) {
    reader.Begin(step);
    return StartPipeline<Scorer::kDepth>(KeyReader(step));
  }

  // `keys` came from Begin. `before_values` is called just before the first value is read, and
  // `chore` is for scalar work, which goes wherever it costs least.
  MLA_DEVICE void Attend(const Step<kShape>& step, int first_row, auto keys, Reader reader,
                         auto before_values, auto chore) {
    Drafts drafts;
    Floats<8> scales;
    const Array<Dots<kShape>, 2> dots = Score(step, keys, reader, drafts, scales, chore);
    before_values();
    const auto read = [&](int i) MLA_INLINE_LAMBDA { return reader.Read(step, i); };
    auto values = StartPipeline<kValueDepth>(read);
    MLA_UNROLL
    for (int i = kWeighsLate ? 0 : kPanels; i < 2 * kPanels; ++i) {
      const int s = i / kPanels;
      softmaxes_[i % kPanels].Quickly(drafts[i % kPanels], s, dots[s][i % kPanels],
                                      Half(scales, s));
    }
    const bool masked = first_row + kStepRows > clear_end_;
    if (Seldom(Any(masked | drafts[0].Overflowed(drafts[kPanels - 1])))) {
      MLA_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        WeighCarefully(p, drafts[p], Join(dots[0][p], dots[1][p]), step, first_row, reader);
      }
      values = StartPipeline<kValueDepth>(read);  // Reading again spares their registers above.
    }
    MLA_UNROLL
    for (int p = 0; p < kPanels; ++p) softmaxes_[p].Take(drafts[p]);
    if constexpr (kShape.flashmla()) scales = GroupScales(step, 0);
    RunPipeline<Sums<kShape>::kOperands, 2>(
        values, read,
        [](int /*i*/, auto operand) MLA_INLINE_LAMBDA { return Sums<kShape>::Widen(operand); },
        [&](int i, auto operand) MLA_INLINE_LAMBDA {
          if constexpr (kShape.flashmla()) WeighGroup(step, i, drafts, scales);
          sums_.Add(i, operand, drafts);
          if (!Scorer::kIdles && i >= Sums<kShape>::kOperands - kValueDepth) return;
          Interleave<Sums<kShape>::kProducts, 2>();
          KeepOrder();
        });
    if constexpr (!Scorer::kIdles) {
      chore();
      Interleave<kValueDepth * Sums<kShape>::kProducts, 3>();
      KeepOrder();
    }
  }

  MLA_DEVICE const Sums<kShape>& sums() const { return sums_; }

  MLA_DEVICE auto Normalisers() const {
    Array<Normaliser, kPanels> normalisers;
    MLA_UNROLL
    for (int p = 0; p < kPanels; ++p) normalisers[p] = softmaxes_[p].Finish();
    return normalisers;
  }

 private:
  static constexpr int kPanels = kShape.panels();
  static constexpr int kKeys = Scorer::kOperands;
  // Values are read as far ahead as there are registers for.
  static constexpr bool kCramped = !kShape.fp8() && !AllowsRoundedQuery(kShape.precision);
  static constexpr int kValueDepth = kShape.narrow() || (kShape.short_rows() && kShape.fp8()) ? 8
                                     : kCramped                                               ? 4
                                                                                              : 6;
  // Where widening keeps the vector unit busy, nothing is free beside the score product. Both
  // strips are then weighed after it, in packed instructions.
  static constexpr bool kWeighsLate = kShape.fp8() && !Scorer::kIdles;
  using Drafts = Array<Draft<kShape>, kPanels>;

  MLA_DEVICE int Query(const Split& split, int panel) const {
    return split.query_begin + role_.Index(split, panel);
  }

  MLA_DEVICE QueryPointers<kShape> Queries(const AttendArgs& args, const Split& split) const {
    QueryPointers<kShape> queries;
    MLA_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      queries[p] = args.query + int64_t{Query(split, p)} * kShape.rows.key_width;
    }
    return queries;
  }

  static MLA_DEVICE auto KeyReader(const Step<kShape>& step) {
    return [&step](int i) MLA_INLINE_LAMBDA { return Scorer::Read(step, i / kKeys, i % kKeys); };
  }

  // The first strip's product hides the values' preparation, and the second's hides the first's
  // weights, which go into `drafts`, unless kWeighsLate. The rows' scales go into `scales`.
  MLA_DEVICE Array<Dots<kShape>, 2> Score(const Step<kShape>& step, auto keys, Reader& reader,
                                          Drafts& drafts, Floats<8>& scales, auto chore) {
    Array<Dots<kShape>, 2> dots = {};
    const auto prepare = [&](int j) MLA_INLINE_LAMBDA { reader.Prepare(step, j); };
    const auto weigh = [&](int j) MLA_INLINE_LAMBDA {
      softmaxes_[j / 4].Quickly(drafts[j / 4], j % 4, dots[0][j / 4][j % 4], scales[j % 4]);
    };
    const auto widen = [&](int i, auto read) MLA_INLINE_LAMBDA {
      return Scorer::Widen(step, i / kKeys, i % kKeys, read);
    };
    const auto multiply = [&](int i, auto operand) MLA_INLINE_LAMBDA {
      const int s = i / kKeys;
      if (i == 0) scales = step.RowScales();
      if (i == 2 && Scorer::kIdles) chore();
      scorer_.Multiply(dots[s], s, i % kKeys, operand, [&](int turn) MLA_INLINE_LAMBDA {
        // The first strip's sums are not yet there at the second's first turn.
        if (s == 0 || turn == 0) {
          Share<Reader::kPreparations, Scorer::kTurns + 1>(s * Scorer::kTurns + turn, prepare);
        } else if (!kWeighsLate) {
          Share<4 * kPanels, Scorer::kTurns - 1>(turn - 1, weigh);
        }
      });
    };
    RunPipeline<2 * kKeys, 1>(keys, KeyReader(step), widen, multiply);
    return dots;
  }

  static MLA_DEVICE Floats<8> GroupScales(const Step<kShape>& step, int group) {
    const Floats<4> first = step.GroupScales(0, group);
    return Join(first, step.GroupScales(1, group));
  }

  // Before each operand of the values. A group's first gets its weights from `scales`, and the next
  // group's scales are read halfway through.
  static MLA_DEVICE void WeighGroup(const Step<kShape>& step, int operand, Drafts& drafts,
                                    Floats<8>& scales) {
    constexpr int kOperands = kFlashMlaGroupValues / 16;
    const int next = operand / kOperands + 1;
    MLA_UNROLL
    for (int p = 0; p < kPanels && operand % kOperands == 0; ++p) drafts[p].RoundTimes(scales);
    if (operand % kOperands == kOperands / 2 && next < kFlashMlaGroups)
      scales = GroupScales(step, next);
  }

  MLA_DEVICE void WeighCarefully(int panel, Draft<kShape>& draft, Floats<8> dots,
                                 const Step<kShape>& step, int first_row, const Reader& reader) {
    const Floats<8> scales = step.RowScales();
    Floats<8> scores = softmaxes_[panel].Scores(dots, scales);
    if (Any(first_row + kStepRows > clear_end_)) {
      const auto mask = LdsLoad<Mask>(role_.Note(role_.wave, panel));
      const uint32_t shown = mask.Shown(first_row, row_end_) >> 4 * Place().g;
      MLA_UNROLL
      for (int i = 0; i < 8; ++i) {
        if ((shown >> (i / 4 * kStripRows + i % 4) & 1) == 0) scores[i] = kMinusInfinity;
      }
    }
    const float decay = softmaxes_[panel].Carefully(
        draft, scores, scales, [&](int s, int i, Floats<4> sizes) MLA_INLINE_LAMBDA {
          if constexpr (Draft<kShape>::kShortRange) sizes = reader.Measure(step, s, i, sizes);
          return sizes;
        });
    if (Any(decay != 1)) sums_.Rescale(panel, decay);
  }

  Role<kShape> role_;
  int row_end_;
  int clear_end_ = row_end_;  // Rows before this need no mask in this lane.
  Scorer scorer_;
  Floats<kPanels> query_scales_;
  Array<Mask, kPanels> masks_;
  Array<Softmax<kShape>, kPanels> softmaxes_;
  Sums<kShape> sums_;
};

}  // namespace mla::gfx950
