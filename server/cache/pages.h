// Where each page is, how many sequences hold it, and which page gives way when one is needed.
//
// A page's number stays the same wherever it is. On the device it lies in a *frame*, and in the
// host tier in a *berth*. In either it may have a copy in a shelf of the store, or it may be only
// there: *on disk*. Its *users* are those of its holders that are not parked. A page with no
// user is *idle* if it has holders, and *cached* if it is kept only for its published key.
//
// When a frame is needed, cached pages give way first, and then idle ones. An idle page moves to
// the host. If that is full, one that is *saved*, whose copy in the store is safe, stays only
// there.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "server/cache/page_keys.h"
#include "server/cache/page_queue.h"
#include "server/cache/stored.h"
#include "server/executor/step.h"

namespace mla {

struct TierOptions {
  bool keep_published = false;
  int32_t host_pages = 0;
  // The most that one step brings back. So many berths are kept from holders, so that pages can
  // still change places when both tiers are full. Below `host_pages`, if there are any.
  int32_t step_pages = 0;
  StoreLink* store = nullptr;
};

struct TierStats {
  int32_t cached_pages = 0;  // On the device.
  int32_t idle_pages = 0;    // Likewise.
  int32_t host_held_pages = 0;
  int32_t host_cached_pages = 0;
  int32_t disk_held_pages = 0;
  int32_t disk_cached_pages = 0;
  int64_t evicted_pages = 0;  // Cached ones that were dropped, since the start.

  bool operator==(const TierStats&) const = default;
};

// What the device must do for a change is added to `step`. Engine thread only.
class Pages {
 public:
  Pages(int32_t frames, const TierOptions& options);

  int32_t frames() const { return frames_; }
  // How many times Take can be called.
  int32_t available() const { return FramesWith(std::max(0, most_on_disk_ - HeldOnDisk())); }
  // How many pages could come from the disk. They may change places with any that are saved.
  int32_t loadable() const { return FramesWith(INT32_MAX); }
  int32_t shared() const { return shared_; }
  TierStats stats() const;

  int32_t HoldersOf(int32_t page) const { return pages_[page].holders; }
  bool IsUsed(int32_t page) const { return pages_[page].users > 0; }
  bool OnDevice(int32_t page) const { return pages_[page].place < frames_; }
  bool OnDisk(int32_t page) const { return pages_[page].place == kOnDisk; }
  bool OnHost(int32_t page) const { return !OnDevice(page) && !OnDisk(page); }
  int32_t FrameOf(int32_t page) const { return pages_[page].place; }
  // Rises whenever a page leaves its frame for the host or the disk.
  int64_t departures() const { return departures_; }
  // How often a page has lost a holder or a user.
  int64_t releases() const { return releases_; }

  // A page on the device, with one holder that uses it.
  int32_t Take(Step& step);
  void Count(int32_t page, int32_t more_holders, int32_t more_users);
  // If it is cached, it will be the last to give way.
  void Refresh(int32_t page);
  // Whether it may gain a holder. A cached page may not if its berth is one of the last.
  bool CanHold(int32_t page, int32_t berths_taken) const;

  // Whether `pages` more could be brought back, in as many steps as it takes.
  bool HasFramesFor(int32_t pages) const { return pages <= Unheld() + idle_.size(); }
  int32_t step_room() const { return options_.step_pages - static_cast<int32_t>(emptied_.size()); }
  // For a page on the host that has a user, if there is a frame for it and room in the step.
  // Returns a number for HasArrived.
  int64_t BringBack(int32_t page, Step& step);
  // Moves some pages to the host, ahead of a call that will take `pages`. False, and no change, if
  // that call would move no more than a step's worth itself, or be refused.
  bool MakeRoom(int64_t pages, Step& step);

  // What the device has still to move of the earlier steps. A step that ignores this is right too,
  // but waits for the pages that it uses, and so do all the calls in it.
  void set_backlog(PageBacklog backlog) { backlog_ = backlog; }
  bool is_backed_up() const { return std::max(backlog_.in, backlog_.out) > options_.step_pages; }
  bool HasArrived(int64_t number) const {
    return number <= brought_back_ - std::ssize(emptied_) - backlog_.in;
  }

  // Whether it would stay when its last holder let go.
  bool IsKept(int32_t page) const { return options_.keep_published && keys_.IsPublished(page); }
  // Whether it has a key or a shelf. These stand for its content, and must go before that changes.
  bool IsNamed(int32_t page) const { return keys_.Has(page) || ShelfOf(page) != kNoShelf; }
  void Unname(int32_t page);
  PageKeys& keys() { return keys_; }
  const PageKeys& keys() const { return keys_; }

  void Copy(int32_t from, int32_t to, Step& step);
  // Whether this step copies from it or brings it back. Its frame then gets no other use.
  bool InTransit(int32_t page) const { return in_transit_.contains(page); }
  bool any_in_transit() const { return !in_transit_.empty(); }
  // Whether such a page has lost its last user, and is missing from available() until EndStep.
  bool withholds_pages() const { return !withheld_.empty(); }
  void EndStep();

  // The rest are in pages_store.cc.
  int32_t ShelfOf(int32_t page) const { return pages_[page].shelf; }
  // A page on disk, which must next be given a key or a holder.
  int32_t AddStored(int32_t shelf);
  void RestorePublished(std::span<const PublishedPage> published,
                        absl::FunctionRef<int32_t(int32_t shelf)> page_on);
  // Those that are kept, in the order in which they would give way. The first `unheld` are cached.
  std::vector<PublishedPage> Published(int32_t& unheld) const;
  // Returns its shelf. If it has none and `out` has room, it gets one, and `step` copies it.
  int32_t Export(int32_t page, Outgoing& out, Step& step);
  // Says that all the pages that were exported so far are safe on the disk.
  void ConfirmExports();
  // Takes these from their pages, but for those on disk that have holders. Others on disk are lost.
  void Unshelve(const absl::flat_hash_set<int32_t>& shelves);
  // Asks for a page on disk, unless it is on its way.
  void Load(int32_t page);
  // Returns the page that was asked for, if it still exists. If it is sound and still has a user,
  // and there is a frame for it, it is brought in.
  int32_t Import(const Incoming& incoming, Step& step);
  // For a page on disk that cannot be read. Its holders must then let go.
  void Condemn(int32_t page);

 private:
  static constexpr int32_t kOnDisk = INT32_MAX;

  struct State {
    int32_t place;  // A frame, `frames_` plus a berth, or kOnDisk.
    int32_t shelf = kNoShelf;
    int32_t holders = 0;
    int32_t users = 0;
  };

  int32_t Unheld() const { return static_cast<int32_t>(free_.size()) + cached_.size(); }
  int32_t HostRoom() const { return static_cast<int32_t>(host_free_.size()) + host_cached_.size(); }
  int32_t SpareBerths() const { return HostRoom() - step_room(); }
  int32_t HeldOnDisk() const;
  // The frames that can be had if up to `to_disk` idle pages stay only on the disk.
  int32_t FramesWith(int32_t to_disk) const;
  bool IsSaved(int32_t page) const {
    return ShelfOf(page) != kNoShelf && !exported_.contains(page);
  }
  PageQueue* QueueOf(int32_t page);
  void Rest(int32_t page);
  void DropShelf(int32_t page);
  int32_t TakeUnused(Step& step, bool frees_berth = false);
  int32_t Vacate(Step& step, bool frees_berth = false);
  int32_t MoveToHost(int32_t page, Step& step);
  int32_t LeaveOnDisk(int32_t page);
  int32_t Evict(int32_t page);
  void Free(int32_t page);
  int32_t TakePlaceless();

  const int32_t frames_;
  const TierOptions options_;
  const int32_t most_on_disk_;  // How many held pages may be only there to make room for new ones.
  std::vector<State> pages_;    // The places are a permutation, so a free page has one too.
  PageKeys keys_;
  // These two are taken from the back. A place that a move may still be using joins at the front.
  std::deque<int32_t> free_;
  std::deque<int32_t> host_free_;
  std::vector<int32_t> placeless_;  // Free pages whose place is kOnDisk.
  PageQueue cached_;
  PageQueue host_cached_;
  PageQueue disk_cached_;
  absl::flat_hash_map<int32_t, int32_t> loading_;  // Pages, by shelf.
  PageQueue idle_;                                 // On the device.
  PageQueue idle_saved_;                           // On the device or the host.
  PageQueue exported_;                             // Those whose copies are not yet safe.
  int32_t shared_ = 0;
  int64_t departures_ = 0;
  int64_t releases_ = 0;
  int64_t brought_back_ = 0;
  int64_t evicted_ = 0;
  PageBacklog backlog_;

  // Of the step that is being made.
  absl::flat_hash_set<int32_t> in_transit_;
  PageQueue withheld_;
  std::vector<int32_t> emptied_;                 // Free pages whose berths it has yet to read.
  absl::flat_hash_map<int32_t, size_t> filled_;  // By berth, its entry in Step::pages_out.
};

}  // namespace mla
