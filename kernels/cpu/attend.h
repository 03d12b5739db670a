// One thread's pass over one split, for every instruction set. Include inside a target.
//
// For each tile of rows: widen a strip and score it against every panel of queries while it is in
// L1; then, for each panel, update the softmax and add the weighted rows, from L2, to its output.
// A row comes from memory once, prefetched during the tile before, and is converted once. At 16
// queries it costs 17,408 multiply-adds, so arithmetic is the limit on all but AMX.
//
// There are no masks. A tile ends wherever some query's visible rows end, and that query's result
// is written there and then, so that no later row can touch it, not even as NaN times zero. A tile
// also ends wherever some query's hidden rows begin or end. The sums of the queries that must not
// see a tile are set aside before it, and put back after it.
#pragma once

#include "kernels/cpu/chores.h"
#include "kernels/cpu/results.h"
#include "kernels/cpu/score_keys.h"
#include "kernels/cpu/softmax.h"
#include "kernels/cpu/tile.h"

namespace mla::cpu {

// `Products` has the two matrix products, Score and Accumulate.
template <typename Isa, typename Products>
class SplitPass {
 public:
  static void Attend(const AttendArgs& args, const Split& split, ForeignCache foreign,
                     void* scratch) {
    auto* pass = new (scratch) SplitPass(args, split, foreign);
    pass->Run();
    pass->~SplitPass();
  }

 private:
  using Element = typename Isa::Element;
  static constexpr int kKeyWidth = Isa::kKeyWidth;
  static constexpr int kValueWidth = Isa::kValueWidth;
  // Lines listed at a time, as vectors. The last may overhang.
  static constexpr int kListBatch = 8;

  // A query's entries of AttendArgs::visible and hidden.
  struct View {
    int32_t visible;
    uint64_t hidden;

    bool Hides(int row) const {
      const int bit = visible - 1 - row;
      return bit >= 0 && bit < 64 && (hidden >> bit & 1) != 0;
    }
    int FirstHidden() const {
      return hidden == 0 ? std::numeric_limits<int>::max() : visible - 64 + __builtin_clzll(hidden);
    }
  };

  // Leaves the arrays uninitialised.
  SplitPass(const AttendArgs& args, const Split& split, ForeignCache foreign)
      : args_(args), split_(split), foreign_(foreign) {}

  void Run() {
    for (int q = 0; q < RoundUp(split_.query_count, kPanelQueries); ++q) LoadQuery(q);
    int begin = split_.row_begin;
    int end = TileEnd(begin);
    FinishQueries(begin);
    Locate(split_.map, begin, end, slots_[0]);
    for (int turn = 0; begin < end; turn ^= 1) {
      const int next_end = TileEnd(end);
      Locate(split_.map, end, next_end, slots_[turn ^ 1]);
      Prefetcher prefetcher = ListLines(
          slots_[turn ^ 1], end < next_end ? next_end - end : LocateNextSplit(slots_[turn ^ 1]));
      if (SetAside(begin)) AttendTile(slots_[turn], end - begin, prefetcher);
      PutBack(begin);
      while (prefetcher.next != prefetcher.last) prefetcher.Step();
      if (end - lap_begin_ >= kLapRows) EndLap(end);
      FinishQueries(end);
      begin = end;
      end = next_end;
    }
  }

  // Past the split's queries, pads the last panel with zeros.
  void LoadQuery(int q) {
    Panel<Isa>& panel = panels_[q / kPanelQueries];
    const int lane = q % kPanelQueries;
    const int64_t index = int64_t{split_.query_begin} + q;
    Element elements[kKeyWidth];
    if (q < split_.query_count) {
      const auto* data = reinterpret_cast<const uint8_t*>(args_.query + index * kKeyWidth);
      if (foreign_ != ForeignCache::kF16 || !WidenForeign(elements, data)) {
        Isa::template Widen<kKeyWidth>(elements, KvFormat::kBf16, data, nullptr);
      }
      panel.to_log2[lane] = args_.softmax_scale * std::numbers::log2e_v<float> *
                            (args_.query_scales == nullptr ? 1 : args_.query_scales[index]);
      panel.count = lane + 1;
      const int64_t token = index / args_.heads;
      views_[q] = {args_.visible[token], args_.hidden == nullptr ? 0 : args_.hidden[token]};
      row_ends_[q] = std::clamp(views_[q].visible, split_.row_begin, split_.row_end);
      first_hidden_ = std::min(first_hidden_, views_[q].FirstHidden());
    } else {
      std::memset(elements, 0, sizeof(elements));
      panel.to_log2[lane] = 0;
    }
    panel.SetQuery(lane, elements);
    std::memset(panel.output[lane], 0, sizeof(panel.output[lane]));
    panel.largest[lane] = std::numeric_limits<float>::lowest();
    panel.total[lane] = 0;
  }

  // Equal to `begin` if no query sees that row.
  int TileEnd(int begin) const {
    int rows = 0;
    for (int q = 0; q < split_.query_count; ++q) {
      const int left = std::min(row_ends_[q] - begin, int{Isa::kTileRows});
      if (left > 0 && (rows == 0 || left < rows)) rows = left;
    }
    const int end = begin + rows;
    for (int row = std::max(begin + 1, first_hidden_); row < end; ++row) {
      for (int q = 0; q < split_.query_count; ++q) {
        if (views_[q].Hides(row) != views_[q].Hides(begin)) return row;
      }
    }
    return end;
  }

  // Keeps the sums of the queries from which `row` is hidden. Returns whether any query sees it.
  bool SetAside(int row) {
    if (row < first_hidden_) return true;
    bool seen = false;
    for (int q = 0; q < split_.query_count; ++q) {
      if (views_[q].Hides(row)) {
        CopySums(set_aside_, panels_, q);
      } else {
        seen = seen || row < row_ends_[q];
      }
    }
    return seen;
  }

  void PutBack(int row) {
    for (int q = 0; row >= first_hidden_ && q < split_.query_count; ++q) {
      if (views_[q].Hides(row)) CopySums(panels_, set_aside_, q);
    }
  }

  // Those of query `q`, between arrays of Panel and of Carry.
  template <typename To, typename From>
  static void CopySums(To* to, const From* from, int q) {
    const int p = q / kPanelQueries;
    const int lane = q % kPanelQueries;
    std::memcpy(to[p].output[lane], from[p].output[lane], kValueWidth * sizeof(float));
    to[p].largest[lane] = from[p].largest[lane];
    to[p].total[lane] = from[p].total[lane];
  }

  void Locate(RowMap map, int begin, int end, int64_t* slots) const {
    const CacheView cache = args_.cache;
    const int page_tokens = cache.layout.page_tokens();
    for (int row = begin; row < end;) {
      const int run_end =
          cache.page_table == nullptr ? end : std::min(end, (row | (page_tokens - 1)) + 1);
      for (int64_t slot = SlotOf(cache, map, row); row < run_end; ++row) *slots++ = slot++;
    }
  }

  // Finds the first tile of this thread's next split, and returns how many rows it has.
  int LocateNextSplit(int64_t* slots) const {
    if (split_.next == kNoSplit) return 0;
    const Split& next = args_.plan.splits[split_.next];
    const int count = std::min(next.row_end - next.row_begin, int{Isa::kTileRows});
    Locate(next.map, next.row_begin, next.row_begin + count, slots);
    return count;
  }

  Prefetcher ListLines(const int64_t* slots, int count) {
    return WithLayout(PackedLayout(args_.cache.layout.format),
                      [&]<RowLayout kRows>() { return ListLinesOf<kRows.format>(slots, count); });
  }

  template <KvFormat kFormat>
  Prefetcher ListLinesOf(const int64_t* slots, int count) {
    const CacheView cache = args_.cache;
    constexpr RowLayout kRows = PackedLayout(kFormat, {kKeyWidth, kValueWidth});
    constexpr int kLines = RoundUp(kRows.data_bytes(), kLineBytes) / kLineBytes;
    const uint8_t** line = lines_;
    for (int i = 0; i < count; ++i) {
      const uint8_t* row = cache.DataOf(slots[i]);
      MLA_UNROLL
      for (int64_t at = 0; at < kLines; at += kListBatch) {
        for (int64_t j = 0; j < kListBatch; ++j) line[at + j] = row + (at + j) * kLineBytes;
      }
      line += kLines;
      if (kRows.scale_bytes() > 0) *line++ = cache.ScalesOf(slots[i]);
    }
    *line = reinterpret_cast<const uint8_t*>(line);  // Where the prefetcher idles.
    return {lines_, line};
  }

  void AttendTile(const int64_t* slots, int count, Prefetcher& prefetcher) {
    const int panel_count = RoundUp(split_.query_count, kPanelQueries) / kPanelQueries;
    tile_.count = count;
    const int strips_end = RoundUp(count, Isa::kStripRows);
    for (int row = count; row < std::max(strips_end, RoundUp(count, Isa::kDepthRows)); ++row) {
      std::memset(tile_.buffer[row], 0, sizeof(tile_.buffer[row]));
      tile_.rows[row] = tile_.buffer[row];
    }
    bool ready = false;
    for (int strip = 0; strip < count; strip += Isa::kStripRows) {
      if (!ready && !PointAtCache(slots, strip)) WidenStrip(slots, strip);
      ready = ScoreAndFetchNext(slots, strip, prefetcher);
      for (int p = ready ? 1 : 0; p < panel_count; ++p) {
        products_.Score(panels_[p], tile_, strip, prefetcher);
      }
    }
    if constexpr (kWordElements<Isa> == 2) {
      if (NeedsTwoTerms()) return AddValues<2>(panel_count, prefetcher);
    }
    AddValues<1>(panel_count, prefetcher);
  }

  // Leaves a strip in the cache, if it can be multiplied there.
  bool PointAtCache(const int64_t* slots, int strip) {
    const int end = strip + Isa::kStripRows;
    if (kWordElements<Isa> == 1 || args_.cache.layout.format != KvFormat::kBf16 ||
        args_.cache.layout.row_stride != sizeof(tile_.buffer[0]) || end > tile_.count) {
      return false;
    }
    for (int row = strip + 1; row < end; ++row) {
      if (slots[row] != slots[row - 1] + 1) return false;
    }
    const auto* first = reinterpret_cast<const Element*>(args_.cache.DataOf(slots[strip]));
    for (int r = 0; r < Isa::kStripRows; ++r) {
      tile_.rows[strip + r] = first + r * kKeyWidth;
      tile_.factors[strip + r] = 1;
    }
    return true;
  }

  void WidenStrip(const int64_t* slots, int strip) {
    const CacheView cache = args_.cache;
    for (int row = strip; row < std::min(tile_.count, strip + Isa::kStripRows); ++row) {
      tile_.rows[row] = tile_.buffer[row];
      if (WidenForeign(tile_.buffer[row], cache.DataOf(slots[row]))) continue;
      tile_.factors[row] = Isa::template Widen<kKeyWidth>(
          tile_.buffer[row], cache.layout.format, cache.DataOf(slots[row]),
          cache.scales == nullptr ? nullptr : cache.ScalesOf(slots[row]));
    }
  }

  // Returns false, and does nothing, unless the cache is foreign. Like bf16 rows, these need no
  // factor.
  bool WidenForeign(Element* to, const uint8_t* data) const {
    if constexpr (std::is_same_v<Element, float>) {
      if (foreign_ == ForeignCache::kF16) Isa::template WidenF16Row<kKeyWidth>(to, data);
      return foreign_ != ForeignCache::kNone;
    }
    return false;
  }

  // Scores the first panel and meanwhile readies the next strip, or returns false and does neither.
  bool ScoreAndFetchNext(const int64_t* slots, int strip, Prefetcher& prefetcher) {
    if constexpr (requires { requires Isa::kFetchesWhileScoring && Products::TakesChores(); }) {
      const int next = strip + Isa::kStripRows;
      if (next + Isa::kStripRows > tile_.count) return false;
      if (PointAtCache(slots, next)) {
        products_.Score(panels_[0], tile_, strip, prefetcher, TouchChore{tile_.rows[next]});
        return true;
      }
      switch (args_.cache.layout.format) {
        case KvFormat::kBf16:
          ScoreAndWiden<KvFormat::kBf16>(slots, strip, prefetcher);
          break;
        case KvFormat::kFp8:
          ScoreAndWiden<KvFormat::kFp8>(slots, strip, prefetcher);
          break;
        case KvFormat::kMxfp4:
          ScoreAndWiden<KvFormat::kMxfp4>(slots, strip, prefetcher);
          break;
        case KvFormat::kFlashMla:
          return false;
      }
      return true;
    }
    return false;
  }

  template <KvFormat kFormat>
  void ScoreAndWiden(const int64_t* slots, int strip, Prefetcher& prefetcher) {
    const int next = strip + Isa::kStripRows;
    for (int row = next; row < next + Isa::kStripRows; ++row) tile_.rows[row] = tile_.buffer[row];
    products_.Score(panels_[0], tile_, strip, prefetcher,
                    WidenChore<Isa, kFormat>{args_.cache, slots + next, tile_.factors + next,
                                             tile_.buffer[next]});
  }

  // A bf16 weight errs by up to 2^-8 of its row. Over many similar columns that averages out, but
  // an outlier column can cancel between rows and leave only its error. So once a row shows
  // outliers, the split's weights get a second term. A sample of the rows says what size is usual,
  // and every value of every row is held against that.
  bool NeedsTwoTerms() {
    if (outliers_) return true;
    constexpr float kOutlierDeviations = 12;
    float usual = std::numeric_limits<float>::max();
    for (int row = 0; row < std::min(tile_.count, sample_rows_); ++row) {
      usual = std::min(usual, Isa::template EvenMagnitude<kValueWidth>(tile_.rows[row]) *
                                  std::abs(tile_.factors[row]));
    }
    sample_rows_ = Isa::kTileRows / 32;
    typename Isa::Floats peaks = {};
    for (int row = 0; row < tile_.count; ++row) {
      const auto own =
          Isa::template Peaks<kValueWidth>(tile_.rows[row]) * std::abs(tile_.factors[row]);
      peaks = own > peaks ? own : peaks;
    }
    for (int lane = 0; lane < kLanes<Isa>; ++lane) {
      outliers_ = outliers_ || peaks[lane] > kOutlierDeviations * usual;
    }
    return outliers_;
  }

  template <int kTerms>
  void AddValues(int panel_count, Prefetcher& prefetcher) {
    for (int p = 0; p < panel_count; ++p) {
      if (args_.cache.layout.format == KvFormat::kFp8) {
        UpdateSoftmax<kTerms, true>(panels_[p], tile_, prefetcher);
      } else {
        UpdateSoftmax<kTerms, false>(panels_[p], tile_, prefetcher);
      }
      for (int term = 0; term < kTerms; ++term) {
        const Pass pass = {p == 0 && term == 0, p == panel_count - 1 && term == kTerms - 1};
        products_.Accumulate(panels_[p], term, tile_, pass, prefetcher);
      }
    }
  }

  // Adds the carry, if there is one, to the sums of query `q`.
  void TakeCarry(int q) {
    if (lap_begin_ == split_.row_begin) return;
    Panel<Isa>& panel = panels_[q / kPanelQueries];
    const Carry<Isa>& carry = carries_[q / kPanelQueries];
    const int lane = q % kPanelQueries;
    const float factor = std::exp2(carry.largest[lane] - panel.largest[lane]);
    for (int c = 0; c < kValueWidth; ++c) panel.output[lane][c] += factor * carry.output[lane][c];
    panel.total[lane] += factor * carry.total[lane];
  }

  // Moves the sums into the carry, and starts the next lap at `row`.
  void EndLap(int row) {
    for (int q = 0; q < split_.query_count; ++q) {
      TakeCarry(q);
      CopySums(carries_, panels_, q);
      Panel<Isa>& panel = panels_[q / kPanelQueries];
      const int lane = q % kPanelQueries;
      std::memset(panel.output[lane], 0, sizeof(panel.output[lane]));
      panel.total[lane] = 0;
    }
    lap_begin_ = row;
  }

  // Writes the results of the queries whose rows end at `row_end`.
  void FinishQueries(int row_end) {
    for (int q = 0; q < split_.query_count; ++q) {
      if (row_ends_[q] != row_end) continue;
      TakeCarry(q);
      const Panel<Isa>& panel = panels_[q / kPanelQueries];
      const int lane = q % kPanelQueries;
      const float inverse = panel.total[lane] == 0 ? 0 : 1 / panel.total[lane];
      Result<kValueWidth> result;
      result.largest = panel.largest[lane];
      result.total = panel.total[lane];
      for (int block = 0; block < kValueWidth; block += 32) {
        MLA_UNROLL
        for (int c = 0; c < 32; c += 4) {
          const float* sums = &panel.output[lane][block + Isa::OutputPosition(c)];
          for (int i = 0; i < 4; ++i) result.values[block + c + i] = sums[i] * inverse;
        }
      }
      if (split_.partial == kUnsplit) {
        StoreOutput(args_, split_.query_begin + q, result);
      } else {
        PartialAt<kValueWidth>(args_, split_.partial + q) = result;
      }
    }
  }

  Tile<Isa> tile_;
  Panel<Isa> panels_[Isa::kGroupQueries / kPanelQueries];
  Products products_;
  const AttendArgs& args_;
  const Split& split_;
  const ForeignCache foreign_;
  int lap_begin_ = split_.row_begin;
  int sample_rows_ = 8;  // Of the next tile.
  bool outliers_ = false;
  int first_hidden_ = std::numeric_limits<int>::max();  // From any of the queries.
  int row_ends_[Isa::kGroupQueries];
  View views_[Isa::kGroupQueries];
  int64_t slots_[2][Isa::kTileRows];  // Of this tile and the next.
  const uint8_t*
      lines_[Isa::kTileRows * DataBytes(DType::kBf16, kKeyWidth) / kLineBytes + kListBatch];
  Carry<Isa> carries_[Isa::kGroupQueries / kPanelQueries];
  Carry<Isa> set_aside_[Isa::kGroupQueries / kPanelQueries];
};

template <typename Base, template <typename> typename Products, RowShape kShape>
using PassOf = SplitPass<Shaped<Base, kShape>, Products<Shaped<Base, kShape>>>;

template <typename Base, template <typename> typename Products>
void AttendSplit(const AttendArgs& args, const Split& split, ForeignCache foreign, void* scratch) {
  WithShape(args.cache.layout, [&]<RowShape kShape>() {
    PassOf<Base, Products, kShape>::Attend(args, split, foreign, scratch);
  });
}

// An instruction set's kernels, for every shape.
template <typename Base, template <typename> typename Products>
constexpr KernelSet DescribeKernels(const char* name, int32_t row_ns,
                                    const KernelSet* in_floats = nullptr) {
  const auto pass_bytes = []<RowShape kShape>() { return sizeof(PassOf<Base, Products, kShape>); };
  size_t scratch_bytes = sizeof(KeyPass<Base, Products>);
  for (const RowShape shape : kRowShapes) {
    scratch_bytes = std::max(scratch_bytes, WithShape(shape, pass_bytes));
  }
  return {name,          Base::kGroupQueries,          row_ns,
          scratch_bytes, &AttendSplit<Base, Products>, &KeyPass<Base, Products>::Score,
          in_floats};
}

}  // namespace mla::cpu
