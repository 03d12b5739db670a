// The sequences' lists of pages, and the host's copy of the device's page table.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/extent_allocator.h"
#include "server/cache/pages.h"
#include "server/executor/step.h"

namespace mla {

// One sequence's pages. While it is awake, entry `extent.begin + i` of the device's table holds the
// frame of `pages[i]`.
struct PageList {
  enum class State : uint8_t {
    kAwake,
    kParked,  // It does not use its pages, so they may move to the host.
    kWaking,  // It uses them again, but not all may be back.
  };

  bool awake() const { return state == State::kAwake; }

  std::vector<int32_t> pages;
  Extent extent;
  State state = State::kAwake;
  int64_t departures = -1;  // What Pages counted when it was last awake.
  int64_t arrival = 0;      // Of the last page that a Wake brought back with this list first.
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
  PageTable(int32_t pages, int32_t table_entries, const TierOptions& tiers = {});

  // Resizes each list and makes it the only holder of the pages that it will write, which then have
  // no names. The lists differ, and are awake. Pages that one edit gives up can serve another. If
  // too few are free, a list's spare pages take the copies of its shared ones. RESOURCE_EXHAUSTED
  // if that is still too few.
  absl::Status Edit(std::span<const PageEdit> edits, Step& step);

  // A new list of pages that are held or cached; a parked one if any is not on the device.
  // RESOURCE_EXHAUSTED if the table has no room for it.
  absl::StatusOr<PageList> MakeList(std::span<const int32_t> pages, Step& step);
  // The same, but also if it would leave the other lists too few entries to grow into free pages.
  absl::StatusOr<PageList> Share(std::span<const int32_t> pages, Step& step);
  absl::StatusOr<PageList> Share(const PageList& parent, int32_t size, Step& step) {
    return Share(std::span(parent.pages).first(size), step);
  }

  // Gives up the pages of `list` from the `size`th on, if it has any.
  void Shrink(PageList& list, int32_t size);

  // No step that is being made may use it.
  void Park(PageList& list);
  // Brings back as many of their pages as the step has room for, and wakes them once all have come.
  // Returns whether they are awake with no work for the device. RESOURCE_EXHAUSTED, which leaves
  // them parked, if the pages that are in use leave too little room.
  absl::StatusOr<bool> Wake(std::span<PageList* const> lists, Step& step);
  int32_t sleeping_lists() const { return sleeping_lists_; }

  bool IsShared(int32_t page) const { return pages_.HoldersOf(page) > 1; }
  Pages& pages() { return pages_; }
  const Pages& pages() const { return pages_; }

  int32_t total_pages() const { return pages_.frames(); }
  int32_t free_pages() const { return pages_.available(); }
  int32_t shared_pages() const { return pages_.shared(); }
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
  absl::Status CheckFreePages(std::span<const PageEdit> edits);
  absl::StatusOr<Extent> AllocateExtent(int32_t entries);
  absl::Status GrowExtents(std::span<const PageEdit> edits, std::vector<bool>& moved);
  void Grant(const PageEdit& edit, bool moved, Step& step);
  bool NeedsCopy(int32_t page);
  void SendEntry(const PageList& list, int32_t index, Step& step) const;
  void SendEntries(const PageList& list, Step& step) const;
  void SetState(PageList& list, PageList::State state);

  Pages pages_;
  int64_t spare_pages_ = 0;  // During an edit: the free pages that it does not need.
  int32_t sleeping_lists_ = 0;
  ExtentAllocator extents_;
  // The sum over the lists of the entries that each may take by growing just a little.
  int64_t claimed_entries_ = 0;
  const int64_t max_claimed_entries_;
};

}  // namespace mla
