// Pages in the order in which they were last used.
#pragma once

#include <cstdint>
#include <list>

#include "absl/container/flat_hash_map.h"

namespace mla {

class PageQueue {
 public:
  int32_t size() const { return static_cast<int32_t>(order_.size()); }
  const std::list<int32_t>& oldest_first() const { return order_; }
  bool empty() const { return order_.empty(); }
  bool contains(int32_t page) const { return places_.contains(page); }

  // It becomes the newest, whether or not it was here.
  void Push(int32_t page) {
    Remove(page);
    places_[page] = order_.insert(order_.end(), page);
  }
  void Remove(int32_t page) {
    if (const auto place = places_.extract(page)) order_.erase(place.mapped());
  }
  int32_t PopOldest() {
    const int32_t page = order_.front();
    Remove(page);
    return page;
  }

 private:
  std::list<int32_t> order_;
  absl::flat_hash_map<int32_t, std::list<int32_t>::iterator> places_;
};

}  // namespace mla
