// Who holds which page, and the host's copy of the device's page table.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/extent_allocator.h"
#include "server/executor/step.h"

namespace mla {

// One sequence's pages. On the device, entry `extent.begin + i` holds `pages[i]`.
struct PageList {
  std::vector<int32_t> pages;
  Extent extent;
};

// What a write needs of a list. All of these count pages of the list.
struct PageEdit {
  PageList* list;
  int32_t size;  // Afterwards. Every page that this adds lies in [write_begin, write_end).
  int32_t write_begin;
  int32_t write_end;
  int32_t keep_end;                 // Pages before this one hold rows that outlive the write.
  int32_t spare_begin = INT32_MAX;  // Pages from this one on are reserved, and hold no rows.
};

// Changes go to the device as table updates and page copies appended to a step. A call that
// returns an error has changed nothing. Engine thread only.
class PageTable {
 public:
  PageTable(int32_t pages, int32_t table_entries);

  // Resizes each list and makes it the only holder of the pages that it will write. The lists
  // differ. Pages that one edit gives up can serve another. If too few are free, a list's
  // spare pages take the copies of its shared ones. RESOURCE_EXHAUSTED if that is still too few.
  absl::Status Edit(std::span<const PageEdit> edits, Step& step);

  // A second list of the first `size` pages of `parent`. RESOURCE_EXHAUSTED if that would
  // leave the other lists too few entries to grow into the free pages.
  absl::StatusOr<PageList> Share(const PageList& parent, int32_t size, Step& step);

  // Gives up the pages of `list` from the `size`th on, if it has any.
  void Shrink(PageList& list, int32_t size);

  bool IsShared(int32_t page) const { return holders_[page] > 1; }

  int32_t total_pages() const { return static_cast<int32_t>(holders_.size()); }
  int32_t free_pages() const { return static_cast<int32_t>(free_.size()); }
  int32_t shared_pages() const { return shared_pages_; }
  int32_t free_entries() const { return extents_.free_entries(); }

 private:
  // A list's shared page, which it will write, and a spare page of its own to take its place.
  struct Swap {
    const PageEdit* edit;
    int32_t shared;
    int32_t spare;
  };

  absl::Status TakeRoom(std::span<const PageEdit> edits, std::vector<bool>& moved);
  absl::Status TakeRoomBySwapping(std::span<const PageEdit> edits, std::vector<bool>& moved,
                                  Step& step);
  std::vector<Swap> FindSwaps(std::span<const PageEdit> edits) const;
  void Cut(PageList& list, int32_t size);
  absl::Status CheckFreePages(std::span<const PageEdit> edits) const;
  absl::StatusOr<Extent> AllocateExtent(int32_t entries);
  absl::Status GrowExtents(std::span<const PageEdit> edits, std::vector<bool>& moved);
  void Grant(const PageEdit& edit, bool moved, Step& step);
  int32_t TakeFreePage();
  void Drop(int32_t page);

  std::vector<int32_t> holders_;  // By page.
  std::vector<int32_t> free_;
  int32_t shared_pages_ = 0;
  ExtentAllocator extents_;
  // The sum over the lists of the entries that each may take by growing just a little.
  int64_t claimed_entries_ = 0;
  const int64_t max_claimed_entries_;
};

}  // namespace mla
