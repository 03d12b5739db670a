#include "server/cache/page_pool.h"

#include <algorithm>
#include <bit>

#include "kernels/base/status_macros.h"

namespace mla {
namespace {

// What one step may bring back from the host, while other calls wait: a sixth of a millisecond of
// PCIe 5. A guess.
constexpr int64_t kStepPageBytes = int64_t{8} << 20;

TierOptions TiersOf(const BackendOptions& layout, bool keep_published, StoreLink* store) {
  const int64_t step_pages =
      std::min<int64_t>(kStepPageBytes / layout.page_bytes(), layout.host_pages / 8);
  return {keep_published, layout.host_pages,
          layout.host_pages == 0 ? 0 : static_cast<int32_t>(std::max<int64_t>(step_pages, 1)),
          store};
}

}  // namespace

PagePool::PagePool(const BackendOptions& layout, bool keep_published, StoreLink* store)
    : page_tokens_(layout.page_tokens),
      page_shift_(std::countr_zero(static_cast<uint32_t>(layout.page_tokens))),
      table_(layout.pages, layout.table_entries, TiersOf(layout, keep_published, store)) {}

int32_t PagePool::PagesHeld(const Sequence& sequence, int64_t tokens) const {
  return PagesFor(std::max<int64_t>(tokens, sequence.reserved_tokens));
}

absl::Status PagePool::Share(const Sequence& parent, Sequence& child, Step& step) {
  MLA_ASSIGN_OR_RETURN(child.list, table_.Share(parent.list, PagesFor(child.LongestLayer()), step));
  return absl::OkStatus();
}

// Shared pages that some layer has still to fill are copied now, and so is one that a short
// rollback would reach. Covering every rollback would mean copying the whole shared prefix.
absl::Status PagePool::Reserve(Sequence& sequence, int64_t tokens, Step& step) {
  const int32_t rollback_rows = std::max(1, page_tokens_ / 4);
  const int32_t first_row = std::max(0, std::ranges::min(sequence.lengths) - rollback_rows);
  const int32_t used = PagesFor(sequence.LongestLayer());
  const PageEdit edit = {.list = &sequence.list,
                         .size = std::max(used, PagesFor(tokens)),
                         .write_begin = PageOf(first_row),
                         .write_end = tokens > first_row ? PagesFor(tokens) : PageOf(first_row),
                         .keep_end = used};
  MLA_RETURN_IF_ERROR(table_.Edit({&edit, 1}, step));
  sequence.reserved_tokens = static_cast<int32_t>(tokens);
  return absl::OkStatus();
}

int32_t PagePool::OwnPages(const Sequence& sequence) const {
  return static_cast<int32_t>(std::ranges::count_if(
      sequence.list.pages, [&](int32_t page) { return !table_.IsShared(page); }));
}

bool PagePool::HoldsPageInTransit(const Sequence& sequence, int64_t tokens) const {
  const std::vector<int32_t>& held = sequence.list.pages;
  const int32_t kept = PagesFor(std::min<int64_t>(tokens, kMaxSequenceTokens));
  return pages().any_in_transit() && kept < std::ssize(held) &&
         std::any_of(
             held.begin() + kept, held.end(),
             [&](int32_t page) { return pages().InTransit(page); });
}

void PagePool::Trim(Sequence& sequence) {
  table_.Shrink(sequence.list, PagesHeld(sequence, sequence.LongestLayer()));
}

PageEdit PagePool::EditFor(Sequence& sequence, std::span<const int32_t> layers,
                           const NewRows& write) const {
  // A page holds every layer, so the other layers' rows keep it alive and must survive a copy.
  const int64_t others = sequence.LongestLayerBut(layers);
  const int64_t end = write.position + write.count;
  return {.list = &sequence.list,
          .size = PagesHeld(sequence, std::max(others, end)),
          .write_begin = PageOf(write.position),
          .write_end = write.count == 0 ? PageOf(write.position) : PagesFor(end),
          .keep_end = PagesFor(std::max(others, write.position)),
          .spare_begin = PagesFor(std::max(others, end))};
}

PageEdit PagePool::EditForMoves(Sequence& sequence, int64_t begin, int64_t end) const {
  const int32_t used = PagesFor(sequence.LongestLayer());
  return {.list = &sequence.list,
          .size = static_cast<int32_t>(sequence.list.pages.size()),
          .write_begin = PageOf(begin),
          .write_end = PagesFor(end),
          .keep_end = used,
          .spare_begin = used};
}

}  // namespace mla
