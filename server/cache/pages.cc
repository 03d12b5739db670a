#include "server/cache/pages.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace mla {
namespace {

template <typename List>
int32_t Pop(List& pages) {
  const int32_t page = pages.back();
  pages.pop_back();
  return page;
}

// Sequences may grow past the memory only while the store could hold all their pages, and an eighth
// of it stay free for those that are saved beside their old copies. That share is a guess.
int32_t MostOnDisk(int32_t frames, const TierOptions& options) {
  if (options.store == nullptr) return 0;
  const int32_t shelves = options.store->most_pages();
  return std::max(0, shelves - shelves / 8 - frames - options.host_pages);
}

}  // namespace

Pages::Pages(int32_t frames, const TierOptions& options)
    : frames_(frames),
      options_(options),
      most_on_disk_(MostOnDisk(frames, options)),
      pages_(frames + options.host_pages),
      keys_(frames + options.host_pages) {
  for (auto page = static_cast<int32_t>(pages_.size()); page-- > 0;) {
    pages_[page].place = page;
    (OnDevice(page) ? free_ : host_free_).push_back(page);
  }
}

// A saved page that leaves frees its frame, or a berth for an idle one.
int32_t Pages::FramesWith(int32_t to_disk) const {
  return Unheld() + std::min(idle_.size(), SpareBerths() + std::min(idle_saved_.size(), to_disk));
}

int32_t Pages::HeldOnDisk() const {
  return static_cast<int32_t>(std::ssize(pages_) - std::ssize(placeless_)) - frames_ -
         options_.host_pages - disk_cached_.size();
}

TierStats Pages::stats() const {
  return {.cached_pages = cached_.size(),
          .idle_pages = idle_.size(),
          .host_held_pages = options_.host_pages - options_.step_pages - SpareBerths(),
          .host_cached_pages = host_cached_.size(),
          .disk_held_pages = HeldOnDisk(),
          .disk_cached_pages = disk_cached_.size(),
          .evicted_pages = evicted_};
}

int32_t Pages::Take(Step& step) {
  const int32_t page = TakeUnused(step);
  pages_[page].holders = pages_[page].users = 1;
  return page;
}

int32_t Pages::TakeUnused(Step& step, bool frees_berth) {
  return free_.empty() ? Vacate(step, frees_berth) : Pop(free_);
}

// Returns a free page on the device. Cached pages go first: an idle one is sure to be wanted again.
// A caller that `frees_berth` in this step may use one of those that are kept from holders.
int32_t Pages::Vacate(Step& step, bool frees_berth) {
  if (!cached_.empty()) {
    const int32_t page = cached_.PopOldest();
    return HostRoom() > 0 ? MoveToHost(page, step) : Evict(page);
  }
  if (!frees_berth && SpareBerths() == 0) {
    const int32_t saved = idle_saved_.PopOldest();
    idle_.Remove(saved);
    const int32_t freed = LeaveOnDisk(saved);
    if (OnDevice(freed)) return freed;
    host_free_.push_back(freed);
  }
  return MoveToHost(idle_.PopOldest(), step);
}

// Returns the free page that has taken over its frame.
int32_t Pages::MoveToHost(int32_t page, Step& step) {
  const int32_t other = host_free_.empty() ? Evict(host_cached_.PopOldest()) : Pop(host_free_);
  const PageMove move = {.frame = FrameOf(page), .berth = pages_[other].place - frames_};
  // The page that this step was to put in that berth is no longer wanted.
  const auto [entry, is_new] = filled_.try_emplace(move.berth, step.pages_out.size());
  (is_new ? step.pages_out.emplace_back() : step.pages_out[entry->second]) = move;
  std::swap(pages_[page].place, pages_[other].place);
  if (pages_[page].holders == 0) host_cached_.Push(page);
  ++departures_;
  return other;
}

// Like the next, it returns the free page that has its place afterwards.
int32_t Pages::LeaveOnDisk(int32_t page) {
  departures_ += OnDevice(page);
  const int32_t other = TakePlaceless();
  std::swap(pages_[page].place, pages_[other].place);
  return other;
}

int32_t Pages::Evict(int32_t page) {
  if (IsSaved(page)) {
    disk_cached_.Push(page);
    return LeaveOnDisk(page);
  }
  Unname(page);
  ++evicted_;
  return page;
}

int32_t Pages::TakePlaceless() {
  if (!placeless_.empty()) return Pop(placeless_);
  pages_.push_back({kOnDisk});
  keys_.AddPage();
  return static_cast<int32_t>(pages_.size()) - 1;
}

void Pages::Unname(int32_t page) {
  keys_.Remove(page);
  if (ShelfOf(page) != kNoShelf) DropShelf(page);
}

void Pages::Free(int32_t page) {
  Unname(page);
  if (OnDisk(page)) return placeless_.push_back(page);
  (OnDevice(page) ? free_ : host_free_).push_back(page);
}

int64_t Pages::BringBack(int32_t page, Step& step) {
  const int32_t other = TakeUnused(step, /*frees_berth=*/true);
  step.pages_in.push_back({.frame = FrameOf(other), .berth = pages_[page].place - frames_});
  std::swap(pages_[page].place, pages_[other].place);
  emptied_.push_back(other);
  in_transit_.insert(page);
  return ++brought_back_;
}

bool Pages::MakeRoom(int64_t pages, Step& step) {
  const auto lacking = [&] { return pages - std::ssize(free_); };
  if (options_.host_pages == 0 || lacking() <= options_.step_pages || pages > available()) {
    return false;
  }
  while (!is_backed_up() && lacking() > 0 && std::ssize(step.pages_out) < options_.step_pages) {
    free_.push_front(Vacate(step));
  }
  return true;
}

bool Pages::CanHold(int32_t page, int32_t berths_taken) const {
  return !OnHost(page) || HoldersOf(page) > 0 || berths_taken < SpareBerths();
}

void Pages::Count(int32_t page, int32_t more_holders, int32_t more_users) {
  if (PageQueue* const queue = QueueOf(page)) queue->Remove(page);
  State& state = pages_[page];
  if (state.users == 0) idle_saved_.Remove(page);
  shared_ -= state.holders > 1;
  state.holders += more_holders;
  state.users += more_users;
  releases_ += more_holders < 0 || more_users < 0;
  shared_ += state.holders > 1;
  if (state.users == 0) Rest(page);
}

void Pages::Refresh(int32_t page) {
  if (HoldersOf(page) == 0 && IsKept(page) && !InTransit(page)) QueueOf(page)->Push(page);
}

// Null for one that is in use, free, or held and not on the device.
PageQueue* Pages::QueueOf(int32_t page) {
  if (pages_[page].users > 0) return nullptr;
  if (pages_[page].holders > 0) return OnDevice(page) ? &idle_ : nullptr;
  if (!IsKept(page)) return nullptr;
  return OnDevice(page) ? &cached_ : OnHost(page) ? &host_cached_ : &disk_cached_;
}

void Pages::Rest(int32_t page) {
  if (InTransit(page)) return withheld_.Push(page);
  if (HoldersOf(page) > 0) {
    if (OnDevice(page)) idle_.Push(page);
    if (!OnDisk(page) && IsSaved(page)) idle_saved_.Push(page);
  } else if (IsKept(page)) {
    // It can only be found through those before it, so they must outlast it.
    for (; page != kNoPage && HoldersOf(page) == 0; page = keys_.Previous(page)) Refresh(page);
  } else {
    Free(page);
  }
}

void Pages::Copy(int32_t from, int32_t to, Step& step) {
  in_transit_.insert(from);
  step.page_copies.push_back({FrameOf(from), FrameOf(to)});
}

void Pages::EndStep() {
  in_transit_.clear();
  while (!withheld_.empty()) {
    if (const int32_t page = withheld_.PopOldest(); !IsUsed(page)) Rest(page);
  }
  std::ranges::copy(emptied_, std::front_inserter(host_free_));
  emptied_.clear();
  filled_.clear();
}

}  // namespace mla
