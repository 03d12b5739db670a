// Turns each token's ranks into its lists.
//
// A block finds the rank of the last entry to keep a digit at a time, by counting the entries that
// share the digits so far. Then each thread counts what it keeps of a run of entries, and so learns
// where they go. That reads the entries five times at most, whatever they hold.
//
// A long token takes two launches. In the *heats*, a block keeps the best of each part of its rows.
// The *final* chooses among those, which are still in rising position, so ties fall the same way.
#pragma once

#include "kernels/portable/ranks.h"

namespace mla::portable {

struct KeepBest {
  static constexpr int kThreads = 512;
  static constexpr bool kLongBlocks = true;

  struct Args : ChooseRowsArgs {
    int32_t parts;  // Of each token. With 1 there are no heats.
    int32_t heats;  // Whether this launch is the heats, with a block for each part.
  };

  // The two launches take least time in all when they have as many entries for each block. The
  // other two limits are guesses.
  static constexpr int32_t PartsFor(const ChooseRowsArgs& args) {
    constexpr int32_t kLeastRows = 4096;
    constexpr int32_t kEnoughBlocks = 1024;
    const int32_t most = Min(Min(args.max_visible / kLeastRows, kEnoughBlocks / args.tokens),
                             FinalistRoom(args.max_visible) / args.top_k);
    int32_t parts = 1;
    while (parts < most && (parts + 1) * (parts + 1) <= args.max_visible / args.top_k) ++parts;
    return parts;
  }

  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kGroupThreads = 32;
  static constexpr int kGroups = kThreads / kGroupThreads;

  // Entries above some rank, and entries at it.
  struct alignas(8) Tally {
    int32_t above;
    int32_t tied;

    constexpr Tally operator+(Tally other) const {
      return {above + other.above, tied + other.tied};
    }
  };

  // All entries above `rank` are kept, and the first `ties` of those at it.
  struct Cut {
    uint32_t rank;
    int32_t ties;

    constexpr int32_t Kept(Tally tally) const { return tally.above + Min(tally.tied, ties); }
  };

  struct Notes {
    union {
      int32_t bins[kBins];  // The largest digit first.
      int32_t kept[kMaxListedRows];
    };
    Tally tallies[kThreads];
    Tally group_tallies[kGroups];
    Cut cut;
    int32_t cut_bin;  // How many entries share the cut's digits.
  };

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& notes) {
    const int32_t token = block.index() % args.tokens;
    const int32_t part = block.index() / args.tokens;
    const int32_t visible = args.visible[token];
    const bool right_length = IsRightLength(args, visible);
    const bool ranked = IsRanked(args, visible);
    if (args.heats && !ranked) return;

    const int32_t room = FinalistRoom(args.max_visible);
    uint32_t* const final_ranks = RanksOf(args, args.tokens) + int64_t{token} * 2 * room;
    uint32_t* const final_rows = final_ranks + room;
    const bool is_final = ranked && args.parts > 1 && !args.heats;
    Entries entries = {final_ranks, {0, args.parts * args.top_k}};
    if (!is_final) {
      entries = {ranked ? RanksOf(args, token) : nullptr,
                 PartOf(right_length ? visible : 0, part, args.heats ? args.parts : 1, kQuad),
                 visible, args.hidden == nullptr ? 0 : args.hidden[token]};
    }
    const int32_t count = Keep(block, entries, FindCut(block, entries, args.top_k, notes), notes);

    ForEach(block, args.top_k, [&](int32_t i) {
      int32_t row = i < count ? notes.kept[i] : right_length ? kNoRow : kWrongRow;
      if (args.heats) {
        final_ranks[part * args.top_k + i] = i < count ? entries.ranks[row] : kAbsentRank;
        final_rows[part * args.top_k + i] = row;
        return;
      }
      if (is_final && i < count) row = static_cast<int32_t>(final_rows[row]);
      List(args, token, args.maps[token], i, row);
    });
  }

 private:
  static constexpr int kQuad = 4;  // Entries that are loaded at once.

  // Rows, or finalists.
  struct Entries {
    const uint32_t* ranks;  // Null if all are alike.
    RowRange range;         // Begins at a multiple of kQuad, unless it is empty.
    int32_t visible;
    uint64_t hidden;

    constexpr int32_t quads() const { return DivideUp(range.end - range.begin, kQuad); }

    // Calls `visit(entry, rank)` for each entry of a quad, in order. Those beyond the end are
    // absent.
    template <typename Visit>
    MLA_PORTABLE void ForQuad(int32_t quad, const Visit& visit) const {
      const int32_t first = range.begin + quad * kQuad;
      Vector<uint32_t, kQuad> loaded = {{kNanRank, kNanRank, kNanRank, kNanRank}};
      if (ranks != nullptr) loaded = *reinterpret_cast<const decltype(loaded)*>(ranks + first);
      if (first + kQuad > range.end || (hidden != 0 && first + kQuad > visible - 64)) {
        for (int i = 0; i < kQuad; ++i) {
          if (first + i >= range.end || IsHidden(hidden, visible, first + i)) {
            loaded.values[i] = kAbsentRank;
          }
        }
      }
      for (int i = 0; i < kQuad; ++i) visit(first + i, loaded.values[i]);
    }
  };

  // Takes a tally for each thread's run, so that Before can add up those of the first `runs`.
  template <typename Block, typename Count>
  static MLA_PORTABLE void TallyRuns(const Block& block, Notes& notes, const Count& count) {
    ForEach(block, kThreads, [&](int run) { notes.tallies[run] = count(run); });
    ForEach(block, kGroups, [&](int group) {
      Tally sum = {};
      for (int run = group * kGroupThreads; run < (group + 1) * kGroupThreads; ++run) {
        const Tally own = notes.tallies[run];
        notes.tallies[run] = sum;
        sum = sum + own;
      }
      notes.group_tallies[group] = sum;
    });
  }

  static MLA_PORTABLE Tally Before(const Notes& notes, int runs) {
    Tally sum = {};
    if (runs < kThreads) sum = notes.tallies[runs];
    for (int group = 0; group < runs / kGroupThreads; ++group) {
      sum = sum + notes.group_tallies[group];
    }
    return sum;
  }

  template <typename Block>
  static MLA_PORTABLE Cut FindCut(const Block& block, const Entries& entries, int32_t top_k,
                                  Notes& notes) {
    constexpr int kRunBins = kBins / kThreads;
    if (entries.range.end - entries.range.begin <= top_k) return {kAbsentRank, 0};
    // Until the last digit, `ties` are wanted of the entries whose `known` bits are the cut's.
    Cut cut = {0, top_k};
    uint32_t known = 0;
    for (int bits = 32; bits > 0; bits -= kDigitBits) {
      const int shift = Max(bits - kDigitBits, 0);  // The last digit repeats a known bit.
      ForEach(block, kBins, [&](int bin) { notes.bins[bin] = 0; });
      ForEach(block, entries.quads(), [&](int32_t quad) {
        entries.ForQuad(quad, [&](int32_t /*entry*/, uint32_t rank) {
          if ((rank & known) == cut.rank) Increment(notes.bins[~rank >> shift & (kBins - 1)]);
        });
      });
      TallyRuns(block, notes, [&](int run) {
        Tally tally = {};
        for (int i = 0; i < kRunBins; ++i) tally.above += notes.bins[run * kRunBins + i];
        return tally;
      });
      ForEach(block, kThreads, [&](int run) {
        int32_t wanted = cut.ties - Before(notes, run).above;
        for (int bin = run * kRunBins; bin < (run + 1) * kRunBins; ++bin) {
          const int32_t count = notes.bins[bin];
          if (wanted > 0 && wanted <= count) {
            notes.cut = {cut.rank | static_cast<uint32_t>(kBins - 1 - bin) << shift, wanted};
            notes.cut_bin = count;
          }
          wanted -= count;
        }
      });
      cut = notes.cut;
      known = ~0u << shift;
      if (cut.ties == notes.cut_bin) break;  // All are wanted, whatever their other digits.
    }
    return {cut.rank, cut.rank == kAbsentRank ? 0 : cut.ties};
  }

  // Lists the entries that make the cut in `notes.kept`, and returns their number.
  template <typename Block>
  static MLA_PORTABLE int32_t Keep(const Block& block, const Entries& entries, Cut cut,
                                   Notes& notes) {
    const int32_t each = DivideUp(entries.quads(), kThreads);
    const auto walk = [&](int run, Tally tally, bool lists) {
      for (int32_t quad = run * each; quad < Min((run + 1) * each, entries.quads()); ++quad) {
        entries.ForQuad(quad, [&](int32_t entry, uint32_t rank) {
          const Tally next = tally + Tally{rank > cut.rank, rank == cut.rank};
          if (lists && cut.Kept(next) > cut.Kept(tally)) notes.kept[cut.Kept(tally)] = entry;
          tally = next;
        });
      }
      return tally;
    };
    TallyRuns(block, notes, [&](int run) { return walk(run, {}, false); });
    ForEach(block, kThreads, [&](int run) { walk(run, Before(notes, run), true); });
    return cut.Kept(Before(notes, kThreads));
  }
};

}  // namespace mla::portable
