// The keys by which pages are found. It knows nothing of who holds a page, or where it is.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace mla {

struct PageKey {
  // Whether a caller derived it from the page's content. The others are made here, for moves.
  bool published() const {
    return std::ranges::any_of(std::span(bytes).first<16>(), [](uint8_t byte) { return byte; });
  }

  bool operator==(const PageKey&) const = default;
  template <typename State>
  friend State AbslHashValue(State state, const PageKey& key) {
    return State::combine(std::move(state), key.bytes);
  }

  std::array<uint8_t, 32> bytes;
};

inline constexpr int32_t kNoPage = -1;

struct KeyedPage {
  PageKey key;
  int32_t index;               // In the sequences that hold it.
  int32_t previous;            // The page that had the key before its own, or kNoPage.
  std::vector<uint16_t> rows;  // By layer, or empty if all layers have filled it.
};

// A page has at most one key, and a key one page. Engine thread only.
class PageKeys {
 public:
  explicit PageKeys(int32_t pages);
  void AddPage() { keyed_.push_back(false); }

  bool Has(int32_t page) const { return keyed_[page]; }
  bool IsPublished(int32_t page) const { return Has(page) && Of(page).key.published(); }
  // Valid until the next Add.
  const KeyedPage& Of(int32_t page) const { return by_page_.at(page); }
  // kNoPage if no page has it, or one at another index does.
  int32_t Find(const PageKey& key, int32_t index) const;
  bool Knows(const PageKey& key) const { return by_key_.contains(key); }
  // The page that a look-up must pass to reach this one, or kNoPage.
  int32_t Previous(int32_t page) const;

  const absl::flat_hash_map<int32_t, KeyedPage>& by_page() const { return by_page_; }

  // In place of any key that the page has. The key must be unknown.
  void Add(int32_t page, KeyedPage keyed);
  void Remove(int32_t page);  // If it has one.
  // One that no server has made before.
  PageKey MakeKey();

 private:
  std::vector<bool> keyed_;  // By page. Every write asks, so it must not cost a hash.
  absl::flat_hash_map<int32_t, KeyedPage> by_page_;
  absl::flat_hash_map<PageKey, int32_t> by_key_;
  std::array<uint64_t, 4> last_made_ = {};
};

}  // namespace mla
