// The kernels that make a step's plan from tables in device memory.
//
// Attention only ever sees the plan's own page table, whose entries are all inside the cache. A
// token that names anything else reads the cache's first page instead, and its queries get a scale
// of NaN, so that its output cannot pass for an answer.
#pragma once

#include "kernels/portable/deal.h"
#include "kernels/rows/codec.h"

namespace mla::portable {

// What attention reads of a plan, beside its splits and merges.
struct StepTables {
  int32_t* page_table;
  int32_t* visible;     // [tokens]
  float* query_scales;  // [queries]
};

constexpr float ScaleUnless(bool wrong) { return wrong ? FloatOf(kNanBits) : 1; }

// If the launch `deals`, its first block does. Each other block fills in an item's tables. A
// caller's page becomes `page_parts` of the kernels' pages, which are a power of two long.
struct PlanStep {
  static constexpr int kThreads = 512;

  struct Args {
    DealArgs deal;
    StepTables to;
    const int32_t* block_table;   // [items, table_stride]
    const int32_t* visible_rows;  // [tokens], or null.
    // [tokens], or null. For the indexer, to which a wrong item's tokens have a length of -1.
    RowMap* maps;
    int32_t table_stride;
    int32_t pages;       // In the cache.
    int32_t page_parts;  // Part k of page p is the kernels' page `p * page_pitch + k`.
    int32_t page_pitch;
    int32_t part_shift;
    int32_t item_tokens;
    int32_t causal;
    int32_t deals;
  };

  union Notes {
    DealNotes deal;
    bool wrong;
  };

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& notes) {
    const int32_t item = block.index() - args.deals;
    if (item < 0) return Dealer::Run(block, args.deal, notes.deal);
    const int32_t rows = args.deal.RowsOf(item);
    const bool right_length = args.deal.HasRightLength(item);
    ForFew(block, 1, [&](int) { notes.wrong = !right_length; });

    ForFew(block, DivideUp(rows, 1 << args.part_shift), [&](int32_t part) {
      const int32_t page =
          args.block_table[int64_t{item} * args.table_stride + part / args.page_parts];
      const bool inside = IsBelow(page, args.pages);
      if (!inside) notes.wrong = true;
      args.to.page_table[item * args.deal.row_entries + part] =
          inside ? page * args.page_pitch + part % args.page_parts : 0;
    });
    ForFew(block, args.item_tokens, [&](int32_t i) {
      const int32_t token = item * args.item_tokens + i;
      const int32_t later = args.causal ? args.item_tokens - 1 - i : 0;
      const int32_t visible =
          args.visible_rows != nullptr ? args.visible_rows[token] : Max(rows - later, 0);
      const bool inside = IsBelow(visible, rows + 1);
      if (!inside) notes.wrong = true;
      args.to.visible[token] = inside ? visible : rows;
    });
    ForFew(block, args.deal.item_queries, [&](int32_t i) {
      args.to.query_scales[item * args.deal.item_queries + i] = ScaleUnless(notes.wrong);
    });
    ForFew(block, args.item_tokens, [&](int32_t i) {
      const int32_t token = item * args.item_tokens + i;
      if (args.maps != nullptr) {
        args.maps[token] = {item * args.deal.row_entries, 0};
        if (notes.wrong) args.to.visible[token] = -1;
      } else if (notes.wrong && rows > 0) {
        // The NaN needs a row to act on. Counted back from here, no mask can hide one.
        args.to.visible[token] = args.deal.max_rows + 64;
      }
    });
  }
};

// A block for each token: turns its list into a table of one-token pages, in order and without the
// entries that are -1. The token is then an item whose length is in `visible`.
struct CompactLists {
  static constexpr int kThreads = 512;
  static constexpr int kLoads = 4;  // That a thread has in flight.
  static constexpr int kChunk = kThreads * kLoads;
  static constexpr int kWords = kChunk / 32;

  struct Args {
    StepTables to;
    const int32_t* lists;    // [tokens, list_stride] of `page * page_tokens + offset`.
    const int32_t* lengths;  // [tokens / item_tokens]: how many entries count. Null means all.
    int32_t list_stride;
    int32_t list_entries;
    int32_t item_tokens;
    int32_t heads;
    int32_t rows;  // In the cache.
    int32_t page_tokens;
    int32_t page_stride;
  };

  // Of a chunk of the list.
  struct Notes {
    Vector<int32_t, 4> rows[kChunk / 4];
    uint32_t gaps[kWords];  // A bit for each entry.
    int32_t gap_counts[kWords];
    int32_t gaps_before[kWords + 1];
    bool wrong;

    constexpr int32_t& Row(uint32_t i) { return rows[i / 4].values[i % 4]; }
  };

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& notes) {
    const int32_t token = block.index();
    const int32_t* list = args.lists + int64_t{token} * args.list_stride;
    const int32_t length =
        args.lengths == nullptr ? args.list_entries : args.lengths[token / args.item_tokens];
    const bool right_length = IsBelow(length, args.list_entries + 1);
    const int32_t entries = right_length ? length : 1;

    int32_t kept = 0;
    ForFew(block, 1, [&](int) { notes.wrong = false; });
    for (int32_t first = 0; first < entries; first += kChunk) {
      const int32_t count = Min(entries - first, kChunk);
      ForFew(block, kThreads, [&](uint32_t thread) {
        int32_t rows[kLoads];
        MLA_PORTABLE_UNROLL
        for (int load = 0; load < kLoads; ++load) {
          const int i = thread + load * kThreads;
          rows[load] = i >= count ? -1 : right_length ? list[first + i] : args.rows;
        }
        MLA_PORTABLE_UNROLL
        for (int load = 0; load < kLoads; ++load) notes.Row(thread + load * kThreads) = rows[load];
      });
      ForFew(block, kWords, [&](uint32_t word) { FindGaps(word, notes); });
      ForFew(block, kWords + 1, [&](int word) {
        int32_t gaps = 0;
        MLA_PORTABLE_ROLLED
        for (int at = 0; at < word; at += 16) {
          MLA_PORTABLE_UNROLL
          for (int i = 0; i < 16; ++i) gaps += notes.gap_counts[at + i] * (i < word - at);
        }
        notes.gaps_before[word] = gaps;
      });
      int32_t* const table = args.to.page_table + token * args.list_entries + kept;
      ForFew(block, kThreads, [&](uint32_t thread) {
        bool wrong = false;
        MLA_PORTABLE_UNROLL
        for (int load = 0; load < kLoads; ++load) {
          const uint32_t i = thread + load * kThreads;
          const int32_t row = notes.Row(i);
          const uint32_t earlier = notes.gaps[i / 32] & ((1u << thread % 32) - 1);
          const uint32_t place = i - notes.gaps_before[i / 32] - CountOnes(earlier);
          const bool inside = IsBelow(row, args.rows);
          const int32_t slot = SlotOfRow(inside ? row : 0, args.page_tokens, args.page_stride);
          if (row != -1) table[place] = slot;
          wrong |= row != -1 && !inside;
        }
        if (wrong) notes.wrong = true;
      });
      kept += kChunk - notes.gaps_before[kWords];
    }
    if (block.thread() == 0) args.to.visible[token] = kept;
    ForFew(block, args.heads, [&](int32_t head) {
      args.to.query_scales[token * args.heads + head] = ScaleUnless(notes.wrong);
    });
  }

 private:
  static MLA_PORTABLE void FindGaps(uint32_t word, Notes& notes) {
    uint32_t gaps = 0;
    MLA_PORTABLE_UNROLL
    for (uint32_t step = 0; step < 8; ++step) {
      const uint32_t at = (word + step) % 8;  // Neighbouring threads keep to different banks.
      const Vector<int32_t, 4> rows = notes.rows[word * 8 + at];
      uint32_t bits = 0;
      MLA_PORTABLE_UNROLL
      for (int i = 0; i < 4; ++i) bits |= rows.values[i] == -1 ? 1 << i : 0;
      gaps |= bits << at * 4;
    }
    notes.gaps[word] = gaps;
    notes.gap_counts[word] = CountOnes(gaps);
  }
};

}  // namespace mla::portable
