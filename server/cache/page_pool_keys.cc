// Which rows of a sequence a page key stands for.
#include <algorithm>

#include "server/cache/page_pool.h"

namespace mla {

// A layer's rows end at the first page that it has not filled.
FoundPages PagePool::Find(std::span<const PageKey> keys, int32_t layers) const {
  FoundPages found = {.lengths = std::vector<int32_t>(layers)};
  int32_t berths = 0;
  for (int32_t i = 0; i < std::ssize(keys); ++i) {
    const int32_t page = pages().keys().Find(keys[i], i);
    if (page == kNoPage || !pages().CanHold(page, berths)) break;
    const std::vector<uint16_t>& rows = pages().keys().Of(page).rows;
    const int32_t begin = i * page_tokens_;
    int32_t added = 0;
    for (int32_t layer = 0; layer < layers; ++layer) {
      const int32_t held = rows.empty() ? page_tokens_ : rows[layer];
      const int32_t more = found.lengths[layer] == begin ? held : 0;
      found.lengths[layer] += more;
      added |= more;
    }
    if (added == 0) break;
    found.pages.push_back(page);
    berths += pages().OnHost(page) && pages().HoldersOf(page) == 0;
  }
  return found;
}

int32_t PagePool::Publish(const Sequence& sequence, std::span<const PageKey> keys) {
  PageKeys& known = table_.pages().keys();
  const int32_t full = PageOf(std::ranges::min(sequence.lengths));
  const int64_t most = std::min<int64_t>(std::ssize(keys), PagesFor(sequence.LongestLayer()));
  std::vector<int32_t> found;
  for (int32_t i = 0; i < most && (i < full || !keys[i].published()); ++i) {
    if (!known.Knows(keys[i]) && !known.IsPublished(sequence.list.pages[i])) {
      GiveKey(sequence, i, keys[i], found.empty() ? kNoPage : found.back());
    }
    const int32_t page = known.Find(keys[i], i);
    if (page == kNoPage) break;
    found.push_back(page);
  }
  for (size_t i = found.size(); i-- > 0;) table_.pages().Refresh(found[i]);
  return static_cast<int32_t>(found.size());
}

std::vector<PageKey> PagePool::KeysOf(const Sequence& sequence) {
  PageKeys& known = table_.pages().keys();
  std::vector<PageKey> keys(std::min(PagesFor(sequence.LongestLayer()), kMaxPageKeys));
  for (int32_t i = 0; i < std::ssize(keys); ++i) {
    const int32_t page = sequence.list.pages[i];
    if (!known.Has(page)) GiveKey(sequence, i, known.MakeKey(), kNoPage);
    keys[i] = known.Of(page).key;
  }
  return keys;
}

void PagePool::GiveKey(const Sequence& sequence, int32_t index, const PageKey& key,
                       int32_t previous) {
  KeyedPage keyed = {key, index, previous};
  const int32_t begin = index * page_tokens_;
  if (std::ranges::min(sequence.lengths) < begin + page_tokens_) {
    for (const int32_t length : sequence.lengths) {
      keyed.rows.push_back(static_cast<uint16_t>(std::clamp(length - begin, 0, page_tokens_)));
    }
  }
  table_.pages().keys().Add(sequence.list.pages[index], std::move(keyed));
}

}  // namespace mla
