#include "server/cache/page_keys.h"

#include <bit>
#include <random>

namespace mla {

PageKeys::PageKeys(int32_t pages) : keyed_(pages) {
  std::random_device random;
  std::uniform_int_distribution<uint64_t> any;
  last_made_ = {0, 0, any(random), any(random)};
}

int32_t PageKeys::Find(const PageKey& key, int32_t index) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() && Of(found->second).index == index ? found->second : kNoPage;
}

// That page may have been given another use since. The falling index keeps a walk finite even so.
int32_t PageKeys::Previous(int32_t page) const {
  const KeyedPage& keyed = Of(page);
  const bool valid = keyed.previous != kNoPage && Has(keyed.previous) &&
                     Of(keyed.previous).index == keyed.index - 1;
  return valid ? keyed.previous : kNoPage;
}

void PageKeys::Add(int32_t page, KeyedPage keyed) {
  Remove(page);
  keyed_[page] = true;
  by_key_.emplace(keyed.key, page);
  by_page_.emplace(page, std::move(keyed));
}

void PageKeys::Remove(int32_t page) {
  if (!Has(page)) return;
  keyed_[page] = false;
  by_key_.erase(by_page_.extract(page).mapped().key);
}

PageKey PageKeys::MakeKey() {
  ++last_made_.back();
  return std::bit_cast<PageKey>(last_made_);
}

}  // namespace mla
