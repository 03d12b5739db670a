#include "server/cache/page_table.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "server/base/extent_allocator.h"
#include "server/cache/cache_layout.h"

namespace mla {
namespace {

using ::testing::HasSubstr;

TEST(ExtentAllocator, NeverOverlapsAndCoalescesFully) {
  constexpr int kEntries = 1024;
  std::mt19937 random(1);
  ExtentAllocator allocator(kEntries);
  std::vector<Extent> held;
  int refusals = 0;
  for (int round = 0; round < 5000; ++round) {
    const int wanted = 1 + static_cast<int>(random() % (1 << random() % 9));
    if (held.empty() || random() % 5 < 3) {
      const std::optional<Extent> extent = allocator.Allocate(wanted);
      refusals += !extent.has_value();
      if (!extent) continue;
      ASSERT_GE(extent->size, wanted);
      ASSERT_LT(extent->size, 2 * wanted);
      held.push_back(*extent);
    } else {
      std::swap(held[random() % held.size()], held.back());
      const int kept = random() % 4 == 0 ? std::min(wanted, held.back().size) : 0;
      allocator.Trim(held.back(), kept);
      ASSERT_GE(held.back().size, kept);
      ASSERT_LT(held.back().size, std::max(1, 4 * kept));
      if (kept == 0) held.pop_back();
    }
    std::vector<uint8_t> holders(kEntries);
    for (const Extent& extent : held) {
      for (int i = 0; i < extent.size; ++i) ++holders.at(extent.begin + i);
    }
    ASSERT_LE(std::ranges::max(holders), 1);
    ASSERT_EQ(std::ranges::count(holders, 0), allocator.free_entries());
  }
  EXPECT_GT(refusals, 0);
  for (const Extent& extent : held) allocator.Free(extent);
  EXPECT_FALSE(allocator.Allocate(kEntries + 1));
  EXPECT_TRUE(allocator.Allocate(kEntries));
}

// The model gives each page's contents a number that is never reused, and knows nothing of pages.
// The "device" sees only the steps.
class PageTableProperty : public ::testing::TestWithParam<int> {
 protected:
  static constexpr int kPages = 40;
  static constexpr int kLists = 8;
  using Model = std::array<std::vector<int>, kLists>;

  static std::map<int, int> HoldersByContents(const Model& model) {
    std::map<int, int> holders;
    for (const std::vector<int>& list : model) {
      for (const int contents : list) ++holders[contents];
    }
    return holders;
  }

  int Below(size_t bound) { return static_cast<int>(random_() % bound); }

  void Run(const Step& step) {
    table_.pages().EndStep();
    std::set<int> entries;
    for (const TableUpdate& update : step.table_updates) {
      ASSERT_TRUE(entries.insert(update.entry).second);
      device_table_.at(update.entry) = update.page;
    }
    for (const PageCopy& copy : step.page_copies) {
      for (const PageCopy& other : step.page_copies) ASSERT_NE(copy.to, other.from);
      device_pages_.at(copy.to) = device_pages_.at(copy.from);
    }
  }

  int& OnDevice(int list, int i) {
    return device_pages_.at(device_table_.at(lists_[list].extent.begin + i));
  }

  void EditSomeLists() {
    Model after = model_;
    std::vector<PageEdit> edits;
    for (int list = 0; list < kLists; ++list) {
      if (Below(3) != 0) continue;
      const int old_size = static_cast<int>(model_[list].size());
      const int begin = Below(2) == 0 ? Below(old_size + 1) : std::max(0, old_size - 1);
      const int end = begin + Below(5);
      const int size = Below(2) == 0 ? end : std::max(end, old_size);
      edits.push_back({&lists_[list], size, begin, end, Below(old_size + 1)});
      after[list].resize(size);
      for (int i = begin; i < end; ++i) after[list][i] = ++last_contents_;
    }
    const bool pages_suffice = HoldersByContents(after).size() <= kPages;
    const int free_entries = table_.free_entries();
    Step step;
    if (const absl::Status status = table_.Edit(edits, step); !status.ok()) {
      ASSERT_TRUE(absl::IsResourceExhausted(status));
      ASSERT_THAT(std::string(status.message()),
                  HasSubstr(pages_suffice ? "page table is full" : "cache is full"));
      ASSERT_TRUE(step.table_updates.empty() && step.page_copies.empty());
      ASSERT_EQ(table_.free_entries(), free_entries);
      ++(pages_suffice ? table_refusals_ : page_refusals_);
      return;
    }
    ASSERT_TRUE(pages_suffice);
    Run(step);
    for (const PageEdit& edit : edits) {
      const int list = static_cast<int>(edit.list - lists_.data());
      for (int i = edit.write_begin; i < edit.write_end; ++i) {
        if (i < edit.keep_end) {
          ASSERT_EQ(OnDevice(list, i), model_[list][i]);
        }
        OnDevice(list, i) = after[list][i];
      }
    }
    model_ = after;
  }

  void Shrink(int list, int size) {
    table_.Shrink(lists_[list], size);
    model_[list].resize(std::min<size_t>(size, model_[list].size()));
  }

  void Fork() {
    const int parent = Below(kLists);
    const int child = (parent + 1 + Below(kLists - 1)) % kLists;
    const int size = Below(model_[parent].size() + 1);
    Shrink(child, 0);
    Step step;
    const absl::StatusOr<PageList> shared = table_.Share(lists_[parent], size, step);
    Run(step);
    if (!shared.ok()) return;
    lists_[child] = *shared;
    model_[child].assign(model_[parent].begin(), model_[parent].begin() + size);
  }

  void CheckAgainstModel() {
    int entries = 0;
    for (int list = 0; list < kLists; ++list) {
      ASSERT_EQ(lists_[list].pages.size(), model_[list].size());
      for (int i = 0; i < std::ssize(model_[list]); ++i) {
        ASSERT_EQ(OnDevice(list, i), model_[list][i]);
      }
      entries += lists_[list].extent.size;
    }
    const std::map<int, int> holders = HoldersByContents(model_);
    ASSERT_EQ(table_.free_pages() + std::ssize(holders), kPages);
    ASSERT_EQ(table_.shared_pages(),
              std::ranges::count_if(holders, [](const auto& page) { return page.second > 1; }));
    ASSERT_EQ(table_.free_entries() + entries, entries_);
  }

  const int entries_ = GetParam() % 2 == 0 ? 1024 : 64;
  std::mt19937 random_{static_cast<uint32_t>(GetParam())};
  PageTable table_{kPages, entries_};
  std::array<PageList, kLists> lists_;
  Model model_;
  std::vector<int> device_table_ = std::vector<int>(entries_, -1);
  std::vector<int> device_pages_ = std::vector<int>(kPages, -1);
  int last_contents_ = 0;
  int page_refusals_ = 0;
  int table_refusals_ = 0;
};

TEST_P(PageTableProperty, MatchesAModelAndRefusesOnlyWhatCannotFit) {
  for (int round = 0; round < 10000 && !HasFailure(); ++round) {
    if (const int choice = Below(10); choice < 7) {
      EditSomeLists();
    } else if (choice < 9) {
      Fork();
    } else {
      Shrink(Below(kLists), Below(8));
    }
    CheckAgainstModel();
  }
  EXPECT_GT(entries_ == 64 ? table_refusals_ : page_refusals_, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, PageTableProperty, ::testing::Range(0, 4));

TEST(PageTable, AppendsSendAFewEntriesEachHoweverLongTheList) {
  constexpr int kPages = 10000;
  PageTable table(kPages, 1 << 16);
  PageList list;
  Step step;
  for (int page = 0; page < kPages; ++page) {
    const PageEdit edit = {&list, page + 1, page, page + 1, page};
    ASSERT_TRUE(table.Edit({&edit, 1}, step).ok());
  }
  // Its own entry, and under two more as its share of the moves to doubled extents.
  EXPECT_LT(step.table_updates.size(), 3 * kPages);
}

TEST(PageTable, ForksLeaveEveryListRoomToGrowIntoTheFreePages) {
  for (const int32_t shared : {1, 5, 32, 33, 64}) {
    constexpr int32_t kPages = 1024;
    PageTable table(kPages, 64 * kPages);
    Step step;
    const auto grow = [&](PageList& list, int32_t more) {
      const auto size = static_cast<int32_t>(list.pages.size());
      const PageEdit edit = {&list, size + more, size, size + more, size};
      return table.Edit({&edit, 1}, step).ok();
    };
    PageList parent;
    ASSERT_TRUE(grow(parent, shared));
    std::vector<PageList> forks;
    for (absl::StatusOr<PageList> fork; (fork = table.Share(parent, shared, step)).ok();) {
      forks.push_back(*fork);
    }
    EXPECT_GE(std::ssize(forks), 20 * kPages / shared);
    for (PageList& fork : std::span(forks).first(std::min<size_t>(forks.size(), 768))) {
      ASSERT_TRUE(grow(fork, 1)) << shared;
    }
    PageList other;
    while (table.free_pages() > 0) ASSERT_TRUE(grow(other, 1)) << shared;

    for (PageList& fork : forks) table.Shrink(fork, 0);
    EXPECT_TRUE(table.Share(parent, shared, step).ok());
  }
}

TEST(CacheLayout, FitsWholePagesAndBoundsTheTable) {
  constexpr int64_t kPageBytes = 61 * 64 * 580;
  EXPECT_EQ(LayOutCache({KvFormat::kFp8, 61, 64}, 4 * kPageBytes - 1)->pages, 3);
  EXPECT_FALSE(LayOutCache({KvFormat::kFp8, 61, 64}, kPageBytes - 1).ok());
  EXPECT_EQ(LayOutCache({KvFormat::kMxfp4, 1, 1}, int64_t{256} << 30)->table_entries, 1 << 27);
  EXPECT_FALSE(LayOutCache({KvFormat::kMxfp4, 1, 1}, int64_t{306} << 31).ok());
}

}  // namespace
}  // namespace mla
