// A store without a disk or threads, from which an engine starts as if after a crash.
#pragma once

#include <algorithm>
#include <deque>

#include "server/engine/engine.h"
#include "tests/fuzz/rig.h"

namespace mla::fuzz {

// Its sound pages hold zeros, and its damaged ones NaN.
class StoredPages final : public StoreLink {
 public:
  // Sequences that share their first page, and may each be behind.
  StoreContents Contents(Choices& choices, std::span<const char* const> ids, int32_t page_tokens) {
    StoreContents contents;
    int32_t last_shelf = 0;
    for (const char* id : ids) {
      StoredSequence stored = {
          .standing = {.owner = Owner{choices.Below(3)}, .behind = choices.Below(2) == 0},
          .shelves = {0, ++last_shelf}};
      for (int layer = 0; layer < 2; ++layer) {
        stored.standing.lengths.push_back(2 * page_tokens -
                                          static_cast<int32_t>(choices.Below(2 * page_tokens + 1)));
        stored.fences.push_back({.revision = choices.Below(3), .epoch = choices.Below(3)});
      }
      contents.sequences.emplace_back(id, std::move(stored));
    }
    damaged_shelf_ = static_cast<int32_t>(choices.Below(2 * ids.size() + 2));
    return contents;
  }

  // Submits a page that the engine has asked for, once it has taken the last.
  void Deliver(const Rig& rig, Engine& engine, TimePoint now) {
    if (wanted_.empty() || delivering_) return;
    const Incoming page = {wanted_.front(), rig.layout.host_pages,
                           wanted_.front() != damaged_shelf_};
    wanted_.pop_front();
    damages_ += page.sound ? 0 : 1;
    std::ranges::fill(rig.backend->docks(), page.sound ? 0 : 0xff);
    Request& request = deliveries_.emplace_back();
    request.operation = StoreOp{{}, [page](Cache& cache) { cache.Import({&page, 1}); }};
    request.on_done = [this](const absl::Status&) { delivering_ = false; };
    delivering_ = true;
    engine.Submit(request, now);
  }

  bool busy() const { return delivering_ || !wanted_.empty(); }
  int holds() const { return holds_; }
  int damages() const { return damages_; }  // That it has told of.

  int32_t most_pages() const override { return 64; }
  void Hold(int32_t) override { ++holds_; }
  void LetGo(int32_t) override { Require(--holds_ >= 0, "only a shelf that is held is let go"); }
  void Load(int32_t shelf) override { wanted_.push_back(shelf); }
  void Note(SequenceId, const Standing*) override {}
  uint64_t notes() const override { return 0; }
  uint64_t lasting_notes() const override { return 0; }

 private:
  std::deque<int32_t> wanted_;
  std::deque<Request> deliveries_;
  bool delivering_ = false;
  int32_t damaged_shelf_ = kNoShelf;
  int holds_ = 0;
  int damages_ = 0;
};

}  // namespace mla::fuzz
