// Which pages a sequence needs for its rows and its reservation.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "server/cache/page_table.h"
#include "server/cache/sequence.h"
#include "server/executor/backend_options.h"

namespace mla {

// What some page keys lead to.
struct FoundPages {
  std::vector<int32_t> pages;
  std::vector<int32_t> lengths;  // By layer.
};

// A page holds the same tokens of every layer, so a sequence holds enough for its longest layer, or
// for what it has reserved if that is more. What the device must do for a change is added to
// `step`. A call that returns an error has changed nothing. Engine thread only.
class PagePool {
 public:
  PagePool(const BackendOptions& layout, bool keep_published, StoreLink* store);

  int32_t PagesFor(int64_t tokens) const { return PageOf(tokens + page_tokens_ - 1); }
  PageTable& table() { return table_; }
  const PageTable& table() const { return table_; }
  const Pages& pages() const { return table_.pages(); }

  // Gives `child`, whose lengths are set, the pages of `parent` that hold them.
  absl::Status Share(const Sequence& parent, Sequence& child, Step& step);
  absl::Status Reserve(Sequence& sequence, int64_t tokens, Step& step);
  // Gives up what its lengths and its reservation no longer need.
  void Trim(Sequence& sequence);
  void Release(Sequence& sequence) { table_.Shrink(sequence.list, 0); }

  // How many pages releasing it would free.
  int32_t OwnPages(const Sequence& sequence) const;
  // Whether it holds one that is Pages::InTransit, beyond its first `tokens`.
  bool HoldsPageInTransit(const Sequence& sequence, int64_t tokens) const;

  // In page_pool_keys.cc, as FindPages, PublishPages and KeyPages of the wire contract.
  FoundPages Find(std::span<const PageKey> keys, int32_t layers) const;
  int32_t Publish(const Sequence& sequence, std::span<const PageKey> keys);
  std::vector<PageKey> KeysOf(const Sequence& sequence);

  // Whether a write of at least one row takes no page and gives none up, so that it needs no edit.
  // This is true of nearly every row that a decode appends. If the page's other holders let go of
  // it in the same call the answer is needlessly false, which does no harm.
  bool KeepsPages(const Sequence& sequence, int32_t layer, const NewRows& write) const {
    const int64_t end = write.position + write.count;
    const std::vector<int32_t>& pages = sequence.list.pages;
    if (end < sequence.lengths[layer] || PagesFor(end) > std::ssize(pages)) return false;
    for (int32_t i = PageOf(write.position); i < PagesFor(end); ++i) {
      if (table_.IsShared(pages[i]) || table_.pages().IsNamed(pages[i])) return false;
    }
    return true;
  }
  // For the same write in each of `layers`.
  PageEdit EditFor(Sequence& sequence, std::span<const int32_t> layers, const NewRows& write) const;
  // For rows that move into [begin, end) from later ones, all of whose pages must stay.
  PageEdit EditForMoves(Sequence& sequence, int64_t begin, int64_t end) const;
  // Makes all the edits or none.
  absl::Status Edit(std::span<const PageEdit> edits, Step& step) {
    return table_.Edit(edits, step);
  }

 private:
  void GiveKey(const Sequence& sequence, int32_t index, const PageKey& key, int32_t previous);
  // What `sequence` would hold if its longest layer had `tokens`.
  int32_t PagesHeld(const Sequence& sequence, int64_t tokens) const;
  int32_t PageOf(int64_t position) const { return static_cast<int32_t>(position >> page_shift_); }

  const int32_t page_tokens_;
  const int page_shift_;
  PageTable table_;
};

}  // namespace mla
