// The cache's operations on page keys, which serve both shared prefixes and moves.
#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/cache/cache.h"

namespace mla {

// If the page table has no room for them it starts empty, which it would have without the keys.
void Cache::StartFrom(std::span<const PageKey> keys, Sequence& sequence) {
  FoundPages found = pool_.Find(keys, layout_.layers);
  absl::StatusOr<PageList> list = pool_.table().Share(found.pages, builder_.edits());
  if (list.ok()) {
    sequence.list = *std::move(list);
    sequence.lengths = std::move(found.lengths);
    builder_.Use(sequence);
  }
  if (!keys.front().published()) return;
  totals_.prefix_pages_asked += std::ssize(keys);
  totals_.prefix_pages_found += std::ssize(sequence.list.pages);
}

absl::Status Cache::Run(const PublishOp& op) {
  MLA_ASSIGN_OR_RETURN(const Sequence* sequence, directory_.Open(op.id, op.owner));
  for (int32_t layer = 0; layer < layout_.layers; ++layer) {
    MLA_RETURN_IF_ERROR(sequence->CheckRevision(op.id, layer, op.revision));
  }
  op.on_pages(pool_.Publish(*sequence, op.keys));
  return absl::OkStatus();
}

absl::Status Cache::Run(const FindOp& op) {
  const std::vector<int32_t> found = pool_.Find(op.keys, layout_.layers).pages;
  const Pages& pages = pool_.pages();
  const auto unused = static_cast<int32_t>(
      std::ranges::count_if(found, [&](int32_t page) { return !pages.IsUsed(page); }));
  op.on_found(static_cast<int32_t>(found.size()), std::max(0, pages.available() - unused));
  return absl::OkStatus();
}

absl::Status Cache::Run(const KeyPagesOp& op) {
  MLA_ASSIGN_OR_RETURN(const Sequence* sequence, directory_.Open(op.id, op.owner));
  op.on_keys(pool_.KeysOf(*sequence), sequence->State());
  return absl::OkStatus();
}

}  // namespace mla
