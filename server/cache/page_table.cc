#include "server/cache/page_table.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace mla {
namespace {

int32_t SizeOf(const PageList& list) { return static_cast<int32_t>(list.pages.size()); }

// An extent doubles when its list outgrows it.
int32_t ClaimOf(const PageList& list) { return std::max(list.extent.size, 2 * SizeOf(list)); }

int32_t UsersOf(PageList::State state) { return state == PageList::State::kParked ? 0 : 1; }

}  // namespace

// Forks may claim three quarters of the table. Growth claims at most two entries for each free
// page, and the rest allows for the gaps between extents.
PageTable::PageTable(int32_t pages, int32_t table_entries, const TierOptions& tiers)
    : pages_(pages, tiers),
      extents_(table_entries),
      max_claimed_entries_(int64_t{extents_.free_entries()} * 3 / 4) {}

void PageTable::SendEntry(const PageList& list, int32_t index, Step& step) const {
  step.table_updates.push_back({list.extent.begin + index, pages_.FrameOf(list.pages[index])});
}

void PageTable::SendEntries(const PageList& list, Step& step) const {
  for (int32_t i = 0; i < SizeOf(list); ++i) SendEntry(list, i, step);
}

absl::Status PageTable::Edit(std::span<const PageEdit> edits, Step& step) {
  const auto claims = [&] {
    int64_t entries = 0;
    for (const PageEdit& edit : edits) entries += ClaimOf(*edit.list);
    return entries;
  };
  const int64_t earlier_claims = claims();
  std::vector<bool> moved(edits.size());
  if (!TakeRoom(edits, moved).ok()) {
    MLA_RETURN_IF_ERROR(TakeRoomBySwapping(edits, moved, step));
  }
  // Every page is freed before any is copied, so no source of these copies can be a destination.
  for (const PageEdit& edit : edits) Cut(*edit.list, edit.size);
  for (size_t i = 0; i < edits.size(); ++i) Grant(edits[i], moved[i], step);
  claimed_entries_ += claims() - earlier_claims;
  return absl::OkStatus();
}

absl::Status PageTable::TakeRoom(std::span<const PageEdit> edits, std::vector<bool>& moved) {
  MLA_RETURN_IF_ERROR(CheckFreePages(edits));
  return GrowExtents(edits, moved);
}

// The shared page moves to the far end of the reservation. There it needs a free page only if the
// sequence grows that far while another still holds it.
absl::Status PageTable::TakeRoomBySwapping(std::span<const PageEdit> edits,
                                           std::vector<bool>& moved, Step& step) {
  const std::vector<Swap> swaps = FindSwaps(edits);
  const auto swap_all = [&] {
    for (const auto& [edit, shared, spare] : swaps) {
      std::swap(edit->list->pages[shared], edit->list->pages[spare]);
    }
  };
  swap_all();
  if (absl::Status room = TakeRoom(edits, moved); !room.ok()) {
    swap_all();
    return room;
  }
  for (const auto& [edit, shared, spare] : swaps) {
    const PageList& list = *edit->list;
    pages_.Unname(list.pages[shared]);
    if (shared < edit->keep_end) pages_.Copy(list.pages[spare], list.pages[shared], step);
    for (const int32_t i : {shared, spare}) SendEntry(list, i, step);
  }
  return absl::OkStatus();
}

std::vector<PageTable::Swap> PageTable::FindSwaps(std::span<const PageEdit> edits) const {
  std::vector<Swap> swaps;
  for (const PageEdit& edit : edits) {
    const std::vector<int32_t>& pages = edit.list->pages;
    int32_t spare = std::min(edit.size, SizeOf(*edit.list)) - 1;
    for (int32_t i = edit.write_begin; i < edit.write_end; ++i) {
      while (spare >= edit.spare_begin && IsShared(pages[spare])) --spare;
      if (spare < edit.spare_begin) break;
      if (IsShared(pages[i])) swaps.push_back({&edit, i, spare--});
    }
  }
  return swaps;
}

absl::StatusOr<PageList> PageTable::Share(std::span<const int32_t> pages, Step& step) {
  if (!pages.empty() && claimed_entries_ + 2 * std::ssize(pages) > max_claimed_entries_) {
    return CacheFull("the page table is full: a fork of ", pages.size(),
                     " pages would leave too few of the ", free_entries(),
                     " free entries for other sequences to grow");
  }
  return MakeList(pages, step);
}

absl::StatusOr<PageList> PageTable::MakeList(std::span<const int32_t> pages, Step& step) {
  PageList child;
  if (pages.empty()) return child;
  MLA_ASSIGN_OR_RETURN(child.extent, AllocateExtent(static_cast<int32_t>(pages.size())));
  if (!std::ranges::all_of(pages, [&](int32_t page) { return pages_.OnDevice(page); })) {
    SetState(child, PageList::State::kParked);
  }
  child.pages.assign(pages.begin(), pages.end());
  for (const int32_t page : pages) pages_.Count(page, 1, UsersOf(child.state));
  claimed_entries_ += ClaimOf(child);
  if (child.awake()) SendEntries(child, step);
  return child;
}

// From the end, so that its first pages, which others are likelier to want, leave last.
void PageTable::SetState(PageList& list, PageList::State state) {
  if (const int32_t users = UsersOf(state) - UsersOf(list.state); users != 0) {
    for (int32_t i = SizeOf(list); i-- > 0;) pages_.Count(list.pages[i], 0, users);
  }
  sleeping_lists_ += list.awake();
  list.state = state;
  sleeping_lists_ -= list.awake();
}

void PageTable::Park(PageList& list) {
  if (list.pages.empty()) return;
  if (list.awake()) list.departures = pages_.departures();
  SetState(list, PageList::State::kParked);
}

absl::StatusOr<bool> PageTable::Wake(std::span<PageList* const> lists, Step& step) {
  const auto is_waking = [](const PageList* list) {
    return list->state == PageList::State::kWaking;
  };
  if (pages_.is_backed_up() && std::ranges::all_of(lists, is_waking)) return false;
  std::vector<int32_t> on_host;
  std::vector<int32_t> on_disk;
  absl::flat_hash_set<int32_t> seen;
  for (PageList* const list : lists) {
    SetState(*list, PageList::State::kWaking);
    for (const int32_t page : list->pages) {
      if (pages_.OnDevice(page) || (lists.size() > 1 && !seen.insert(page).second)) continue;
      (pages_.OnHost(page) ? on_host : on_disk).push_back(page);
    }
  }
  const auto away = static_cast<int32_t>(on_host.size() + on_disk.size());
  if (const bool fits = pages_.HasFramesFor(away);
      !fits || std::ssize(on_disk) > pages_.loadable()) {
    for (PageList* const list : lists) Park(*list);
    return CacheFull("the cache is full: the call needs ", away, " pages brought back, and ",
                     fits ? "idle sequences that have not been saved"
                          : "sequences that are running or have reserved pages",
                     " leave too few of the ", total_pages(), " on the device");
  }
  for (const int32_t page : on_disk) pages_.Load(page);
  for (const int32_t page : on_host) {
    if (pages_.step_room() == 0 || pages_.is_backed_up()) return false;
    lists.front()->arrival = pages_.BringBack(page, step);
  }
  if (!on_disk.empty() || !pages_.HasArrived(lists.front()->arrival)) return false;
  bool ready = true;
  for (PageList* const list : lists) {
    if (list->awake()) continue;  // It is listed twice.
    SetState(*list, PageList::State::kAwake);
    if (list->departures == pages_.departures()) continue;
    SendEntries(*list, step);
    ready = false;
  }
  return ready;
}

void PageTable::Shrink(PageList& list, int32_t size) {
  claimed_entries_ -= ClaimOf(list);
  Cut(list, size);
  claimed_entries_ += ClaimOf(list);
}

void PageTable::Cut(PageList& list, int32_t size) {
  if (size >= SizeOf(list)) return;
  for (; SizeOf(list) > size; list.pages.pop_back()) {
    pages_.Count(list.pages.back(), -1, -UsersOf(list.state));
  }
  if (size == 0) SetState(list, PageList::State::kAwake);
  extents_.Trim(list.extent, size);
  if (list.pages.capacity() / 2 > static_cast<size_t>(list.extent.size)) list.pages.shrink_to_fit();
}

// A dry run of Edit, in the same order. It is exact: the last holder of a page needs no copy, even
// if the others let go only in this call.
absl::Status PageTable::CheckFreePages(std::span<const PageEdit> edits) {
  absl::flat_hash_map<int32_t, int32_t> shared_holders;
  const auto let_go_if_shared = [&](int32_t page) {
    if (!IsShared(page)) return false;
    int32_t& holders = shared_holders.try_emplace(page, pages_.HoldersOf(page)).first->second;
    if (holders == 1) return false;
    --holders;
    return true;
  };
  int64_t needed = 0;
  for (const PageEdit& edit : edits) {
    for (int32_t i = edit.size; i < SizeOf(*edit.list); ++i) {
      if (!let_go_if_shared(edit.list->pages[i])) --needed;
    }
  }
  for (const PageEdit& edit : edits) {
    for (int32_t i = edit.write_begin; i < edit.write_end; ++i) {
      if (i >= SizeOf(*edit.list) || let_go_if_shared(edit.list->pages[i])) ++needed;
    }
  }
  spare_pages_ = free_pages() - needed;
  if (spare_pages_ >= 0) return absl::OkStatus();
  return CacheFull("the cache is full: the call needs ", needed, " more pages, and ", free_pages(),
                   " of ", total_pages(), " are free");
}

absl::StatusOr<Extent> PageTable::AllocateExtent(int32_t entries) {
  if (const std::optional<Extent> extent = extents_.Allocate(entries)) return *extent;
  return CacheFull("the page table is full: the call needs a run of ", entries,
                   " entries, and there is none among the ", free_entries(), " that are free");
}

absl::Status PageTable::GrowExtents(std::span<const PageEdit> edits, std::vector<bool>& moved) {
  std::vector<std::pair<size_t, Extent>> grown;
  for (size_t i = 0; i < edits.size(); ++i) {
    if (edits[i].size <= edits[i].list->extent.size) continue;
    const absl::StatusOr<Extent> extent = AllocateExtent(edits[i].size);
    if (!extent.ok()) {
      for (const auto& [index, unused] : grown) extents_.Free(unused);
      return extent.status();
    }
    grown.emplace_back(i, *extent);
  }
  for (const auto& [index, extent] : grown) {
    extents_.Free(std::exchange(edits[index].list->extent, extent));
    moved[index] = true;
  }
  return absl::OkStatus();
}

// For a page that is about to be written. One that is kept for its key alone is copied only if a
// page can be spared, and otherwise loses the key.
bool PageTable::NeedsCopy(int32_t page) {
  if (IsShared(page)) return true;
  if (pages_.IsKept(page) && spare_pages_-- > 0) return true;
  pages_.Unname(page);
  return false;
}

void PageTable::Grant(const PageEdit& edit, bool moved, Step& step) {
  PageList& list = *edit.list;
  for (int32_t i = edit.write_begin; i < edit.write_end; ++i) {
    if (i == SizeOf(list)) {
      list.pages.push_back(pages_.Take(step));
    } else if (const int32_t page = list.pages[i]; NeedsCopy(page)) {
      list.pages[i] = pages_.Take(step);
      if (i < edit.keep_end) pages_.Copy(page, list.pages[i], step);
      pages_.Count(page, -1, -1);
    } else {
      continue;
    }
    if (!moved) SendEntry(list, i, step);
  }
  if (moved) SendEntries(list, step);
}

}  // namespace mla
