// Pages and their shelves in the store.
#include <algorithm>

#include "server/cache/pages.h"

namespace mla {

int32_t Pages::AddStored(int32_t shelf) {
  const int32_t page = TakePlaceless();
  pages_[page].shelf = shelf;
  options_.store->Hold(shelf);
  return page;
}

void Pages::RestorePublished(std::span<const PublishedPage> published,
                             absl::FunctionRef<int32_t(int32_t)> page_on) {
  if (!options_.keep_published) return;
  absl::flat_hash_map<PageKey, int32_t> by_key;
  for (const PublishedPage& each : published) by_key[each.key] = page_on(each.shelf);
  for (const PublishedPage& each : published) {
    const auto previous = by_key.find(each.previous);
    keys_.Add(by_key[each.key],
              {each.key, each.index, previous == by_key.end() ? kNoPage : previous->second});
    disk_cached_.Push(by_key[each.key]);
  }
}

std::vector<PublishedPage> Pages::Published(int32_t& unheld) const {
  std::vector<int32_t> order;
  for (const PageQueue* queue : {&disk_cached_, &host_cached_, &cached_}) {
    std::ranges::copy(queue->oldest_first(), std::back_inserter(order));
  }
  unheld = static_cast<int32_t>(order.size());
  for (const auto& [page, keyed] : keys_.by_page()) {
    if (IsKept(page) && HoldersOf(page) > 0) order.push_back(page);
  }
  std::ranges::sort(order.begin() + unheld, order.end(), std::greater(),
                    [&](int32_t page) { return std::pair(keys_.Of(page).index, page); });
  std::vector<PublishedPage> published;
  published.reserve(order.size());
  for (const int32_t page : order) {
    const KeyedPage& keyed = keys_.Of(page);
    const int32_t previous = keys_.Previous(page);
    published.push_back({keyed.key, previous == kNoPage ? PageKey{} : keys_.Of(previous).key,
                         keyed.index, ShelfOf(page)});
  }
  return published;
}

int32_t Pages::Export(int32_t page, Outgoing& out, Step& step) {
  if (ShelfOf(page) != kNoShelf || out.full()) return ShelfOf(page);
  const int32_t berth = out.first_berth + out.count;
  if (OnDevice(page)) {
    step.pages_out.push_back({FrameOf(page), berth});
  } else {
    step.berth_copies.push_back({pages_[page].place - frames_, berth});
  }
  pages_[page].shelf = out.shelves[out.count++];
  options_.store->Hold(ShelfOf(page));
  exported_.Push(page);
  return ShelfOf(page);
}

void Pages::ConfirmExports() {
  while (!exported_.empty()) {
    const int32_t page = exported_.PopOldest();
    if (HoldersOf(page) > 0 && !IsUsed(page)) idle_saved_.Push(page);
  }
}

void Pages::DropShelf(int32_t page) {
  const int32_t shelf = std::exchange(pages_[page].shelf, kNoShelf);
  exported_.Remove(page);
  idle_saved_.Remove(page);
  loading_.erase(shelf);
  options_.store->LetGo(shelf);
}

void Pages::Unshelve(const absl::flat_hash_set<int32_t>& shelves) {
  for (int32_t page = 0; page < std::ssize(pages_); ++page) {
    if (!shelves.contains(ShelfOf(page))) continue;
    if (!OnDisk(page)) {
      DropShelf(page);
    } else if (HoldersOf(page) == 0) {
      Condemn(page);
      ++evicted_;
    }
  }
}

void Pages::Load(int32_t page) {
  if (loading_.try_emplace(ShelfOf(page), page).second) options_.store->Load(ShelfOf(page));
}

int32_t Pages::Import(const Incoming& incoming, Step& step) {
  const auto asked = loading_.extract(incoming.shelf);
  if (!asked) return kNoPage;
  const int32_t page = asked.mapped();
  if (!incoming.sound || !IsUsed(page) || loadable() == 0) return page;
  const int32_t other = TakeUnused(step);
  step.pages_in.push_back({FrameOf(other), incoming.berth});
  std::swap(pages_[page].place, pages_[other].place);
  placeless_.push_back(other);
  in_transit_.insert(page);
  return page;
}

void Pages::Condemn(int32_t page) {
  if (HoldersOf(page) > 0) return keys_.Remove(page);
  disk_cached_.Remove(page);
  Free(page);
}

}  // namespace mla
