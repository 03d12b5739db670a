// One thread's pass over one split, for every instruction set. Include inside a target.
//
// For each tile of rows: widen a strip and score it against every panel of queries while it is in
// L1; then, for each panel, update the softmax and add the weighted rows, from L2, to its output.
// A row comes from memory once, prefetched during the tile before, and is converted once. At 16
// queries it costs 17,408 multiply-adds, so arithmetic is the limit on all but AMX.
//
// There are no masks. A tile ends wherever some query's visible rows end, and that query's result
// is written there and then, so that no later row can touch it, not even as NaN times zero.
#pragma once

#include "kernels/cpu/softmax.h"
#include "kernels/cpu/tile.h"

namespace mla::cpu {

// `Products` has the two matrix products, Score and Accumulate. Its BeginStrip sees each strip
// once, before they do.
template <typename Isa, typename Products>
class SplitPass {
 public:
  static constexpr KernelSet Describe(const char* name, int32_t row_ns) {
    return {name, Isa::kGroupQueries, row_ns, sizeof(SplitPass), &Attend};
  }

 private:
  using Element = typename Isa::Element;
  static constexpr int kLineBytes = 64;

  // Leaves the arrays uninitialised.
  SplitPass(const AttendArgs& args, const Split& split) : args_(args), split_(split) {}

  static void Attend(const AttendArgs& args, const Split& split, void* scratch) {
    auto* pass = new (scratch) SplitPass(args, split);
    pass->Run();
    pass->~SplitPass();
  }

  void Run() {
    for (int q = 0; q < RoundUp(split_.query_count, kPanelQueries); ++q) LoadQuery(q);
    int begin = split_.row_begin;
    int end = TileEnd(begin);
    FinishQueries(begin);
    Locate(begin, end, slots_[0]);
    for (int turn = 0; begin < end; turn ^= 1) {
      const int next_end = TileEnd(end);
      Locate(end, next_end, slots_[turn ^ 1]);
      Prefetcher prefetcher = ListLines(slots_[turn ^ 1], next_end - end);
      AttendTile(slots_[turn], end - begin, prefetcher);
      while (prefetcher.next != prefetcher.last) prefetcher.Step();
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
    Element elements[kRowValues];
    const Element* query = elements;
    if (q < split_.query_count) {
      const auto* data = reinterpret_cast<const uint8_t*>(args_.query + index * kRowValues);
      query = Isa::Widen(elements, KvFormat::kBf16, data, nullptr).elements;
      panel.to_log2[lane] = args_.softmax_scale * std::numbers::log2e_v<float> *
                            (args_.query_scales == nullptr ? 1 : args_.query_scales[index]);
      panel.count = lane + 1;
      row_ends_[q] =
          std::clamp(args_.visible[index / args_.heads], split_.row_begin, split_.row_end);
    } else {
      std::memset(elements, 0, sizeof(elements));
      panel.to_log2[lane] = 0;
    }
    for (auto& step : panel.queries) {
      std::memcpy(step[lane], query, sizeof(step[lane]));
      query += Isa::kStepWords * kWordElements<Isa>;
    }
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
    return begin + rows;
  }

  void Locate(int begin, int end, int64_t* slots) const {
    const CacheView cache = args_.cache;
    const RowMap map = split_.map;
    for (int row = begin; row < end; ++row) *slots++ = SlotOf(cache, map, row);
  }

  Prefetcher ListLines(const int64_t* slots, int count) {
    const CacheView cache = args_.cache;
    const int row_bytes = DataBytes(cache.format);
    const uint8_t** line = lines_;
    for (int i = 0; i < count; ++i) {
      const uint8_t* row = cache.rows + slots[i] * row_bytes;
      for (int offset = 0; offset < row_bytes; offset += kLineBytes) *line++ = row + offset;
      if (cache.format != KvFormat::kBf16) *line++ = cache.scales + slots[i] * cache.scale_stride;
    }
    *line = reinterpret_cast<const uint8_t*>(line);  // Where the prefetcher idles.
    return {lines_, line};
  }

  void AttendTile(const int64_t* slots, int count, Prefetcher& prefetcher) {
    const CacheView cache = args_.cache;
    const int panel_count = RoundUp(split_.query_count, kPanelQueries) / kPanelQueries;
    tile_.count = count;
    const int strips_end = RoundUp(count, Isa::kStripRows);
    for (int row = count; row < std::max(strips_end, RoundUp(count, Isa::kDepthRows)); ++row) {
      std::memset(tile_.buffer[row], 0, sizeof(tile_.buffer[row]));
      tile_.rows[row] = tile_.buffer[row];
    }
    for (int strip = 0; strip < count; strip += Isa::kStripRows) {
      for (int row = strip; row < std::min(count, strip + Isa::kStripRows); ++row) {
        const WideRow<Element> wide = Isa::Widen(
            tile_.buffer[row], cache.format, cache.rows + slots[row] * DataBytes(cache.format),
            cache.format == KvFormat::kBf16 ? nullptr
                                            : cache.scales + slots[row] * cache.scale_stride);
        tile_.rows[row] = wide.elements;
        tile_.factors[row] = wide.factor;
      }
      products_.BeginStrip(tile_, strip, prefetcher);
      for (int p = 0; p < panel_count; ++p) products_.Score(panels_[p], tile_, strip, prefetcher);
    }
    if constexpr (kWordElements<Isa> == 2) {
      if (NeedsTwoTerms()) return AddValues<2>(panel_count, prefetcher);
    }
    AddValues<1>(panel_count, prefetcher);
  }

  // A bf16 weight errs by up to 2^-8 of its row. Over 512 similar columns that averages out, but an
  // outlier column can cancel between rows and leave only its error. So once a row shows outliers,
  // the split's weights get a second term. Such columns run through all rows: a sample finds them.
  bool NeedsTwoTerms() {
    for (int row = 0; row < std::min(tile_.count, sample_rows_) && !outliers_; ++row) {
      outliers_ = Isa::HasOutliers(tile_.rows[row]);
    }
    sample_rows_ = 2;
    return outliers_;
  }

  template <int kTerms>
  void AddValues(int panel_count, Prefetcher& prefetcher) {
    for (int p = 0; p < panel_count; ++p) {
      UpdateSoftmax<kTerms>(panels_[p], tile_);
      for (int term = 0; term < kTerms; ++term) {
        products_.Accumulate(panels_[p], term, tile_, prefetcher);
      }
    }
  }

  // Writes the results of the queries whose rows end at `row_end`.
  void FinishQueries(int row_end) const {
    for (int q = 0; q < split_.query_count; ++q) {
      if (row_ends_[q] != row_end) continue;
      const Panel<Isa>& panel = panels_[q / kPanelQueries];
      const int lane = q % kPanelQueries;
      const float inverse = row_end == split_.row_begin ? 0 : 1 / panel.total[lane];
      const float lse = panel.largest[lane] + std::log2(panel.total[lane]);
      float values[kLatentValues];
      for (int c = 0; c < kLatentValues; c += 4) {
        const float* sums = &panel.output[lane][Isa::OutputPosition(c)];
        for (int i = 0; i < 4; ++i) values[c + i] = sums[i] * inverse;
      }
      if (split_.partial == kUnsplit) {
        const int64_t index = int64_t{split_.query_begin} + q;
        uint16_t* output = args_.output + index * kLatentValues;
        for (int c = 0; c < kLatentValues; ++c) output[c] = FloatToBf16(values[c]);
        args_.lse[index] = lse * std::numbers::ln2_v<float>;
      } else {
        const int64_t index = int64_t{split_.partial} + q;
        std::memcpy(args_.partial_output + index * kLatentValues, values, sizeof(values));
        args_.partial_lse[index] = lse;
      }
    }
  }

  Tile<Isa> tile_;
  Panel<Isa> panels_[Isa::kGroupQueries / kPanelQueries];
  Products products_;
  const AttendArgs& args_;
  const Split& split_;
  int sample_rows_ = 8;  // Of the next tile.
  bool outliers_ = false;
  int row_ends_[Isa::kGroupQueries];
  int64_t slots_[2][Isa::kTileRows];  // Of this tile and the next.
  const uint8_t* lines_[Isa::kTileRows * DataBytes(KvFormat::kBf16) / kLineBytes + 1];
};

}  // namespace mla::cpu
