// What the cache and the store on disk say to each other.
//
// A page's copy on disk lies in a *shelf*. It stands for the page until that is next written.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/cache/operation.h"
#include "server/cache/page_keys.h"
#include "server/cache/rollbacks.h"

namespace mla {

inline constexpr int32_t kNoShelf = -1;

// What a layer has accepted.
struct Fence {
  uint64_t revision = 0;   // The highest.
  uint32_t epoch = 0;      // The highest.
  bool kept_path = false;  // Its last change was a KeepOp.

  bool operator==(const Fence&) const = default;
};

// All of a saved sequence that must be put right on disk before a change to it is acknowledged.
struct Standing {
  Owner owner = Owner::kNone;
  std::vector<int32_t> lengths;  // By layer: the saved rows that it still has.
  bool behind = false;           // It has changed since.

  bool operator==(const Standing&) const = default;
};

struct StoredSequence {
  Standing standing;
  std::vector<Fence> fences;  // By layer.
  Rollbacks rollbacks;
  std::vector<int32_t> shelves;  // By page.

  bool operator==(const StoredSequence&) const = default;
};

struct PublishedPage {
  PageKey key;
  PageKey previous;  // Zeros if it has none.
  int32_t index;
  int32_t shelf;

  bool operator==(const PublishedPage&) const = default;
};

struct StoreContents {
  std::vector<std::pair<std::string, StoredSequence>> sequences;
  std::vector<PublishedPage> prefixes;  // The first to give way comes first.
};

// Pages on their way to the store. The i'th goes to berth `first_berth + i`, and keeps
// `shelves[i]`.
struct Outgoing {
  bool full() const { return count == std::ssize(shelves); }

  std::span<const int32_t> shelves;
  int32_t first_berth = 0;
  int32_t count = 0;
};

// A page that the store has read for the cache.
struct Incoming {
  int32_t shelf;
  int32_t berth;
  bool sound;
};

// The engine's thread calls these, and none waits for the disk.
class StoreLink {
 public:
  virtual ~StoreLink() = default;

  virtual int32_t most_pages() const = 0;
  // A shelf gets no other use while it is held.
  virtual void Hold(int32_t shelf) = 0;
  virtual void LetGo(int32_t shelf) = 0;
  // It will be given to Cache::Import.
  virtual void Load(int32_t shelf) = 0;

  // Of a sequence that has been saved. `standing` is null for one that has been released.
  virtual void Note(SequenceId id, const Standing* standing) = 0;
  // How many notes there have been, and how many of them would outlast a crash.
  virtual uint64_t notes() const = 0;
  virtual uint64_t lasting_notes() const = 0;
};

}  // namespace mla
