// Keeps a plan that the host made away from page numbers that are outside the cache.
#pragma once

#include "kernels/portable/deal.h"

namespace mla::portable {

struct CheckedItem {
  int32_t table_begin;
  int32_t pages;
  int32_t query_begin;
  int32_t queries;  // 0 pads a launch.
  int32_t wrong;    // Set here, and cleared by the plan's next upload.
};

// A block for each item, before attention. The page table is the caller's and may have any size, so
// it is not copied. Instead a wrong item is taken out of the plan, and given NaN for its results.
struct CheckPages {
  static constexpr int kThreads = 256;

  struct Args {
    CheckedItem* items;
    const int32_t* page_table;
    const int32_t* split_count;
    Split* splits;
    Merge* merges;
    uint32_t* output;
    uint32_t* lse;
    int32_t merge_count;
    int32_t spare_partial;
    int32_t pages;         // In the cache.
    int32_t output_words;  // Of one query.
  };

  struct Notes {};

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& /*notes*/) {
    CheckedItem& item = args.items[block.index()];
    ForEach(block, item.pages, [&](int32_t i) {
      if (!IsBelow(args.page_table[item.table_begin + i], args.pages)) item.wrong = true;
    });
    if (!item.wrong) return;

    const auto own = [&](int32_t query) { return IsBelow(query - item.query_begin, item.queries); };
    ForEach(block, *args.split_count, [&](int32_t i) {
      Split& split = args.splits[i];
      if (!own(split.query_begin)) return;
      split.row_end = split.row_begin;
      split.query_count = 1;
      split.partial = args.spare_partial;
    });
    ForEach(block, args.merge_count, [&](int32_t i) {
      if (own(args.merges[i].query_begin)) args.merges[i].query_count = 0;
    });
    constexpr uint32_t kNan = 0x7fc07fc0;  // As one float32, and as two bf16.
    ForEach(block, item.queries * args.output_words,
            [&](int32_t i) { args.output[item.query_begin * args.output_words + i] = kNan; });
    ForEach(block, item.queries, [&](int32_t i) { args.lse[item.query_begin + i] = kNan; });
  }
};

}  // namespace mla::portable
