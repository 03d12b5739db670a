// The cache's side of the store: sequences to and from their records, and those that are behind.
#include <algorithm>
#include <utility>

#include "server/base/errors.h"
#include "server/cache/cache.h"

namespace mla {

absl::Status Cache::Restore(const StoreContents& contents) {
  absl::flat_hash_map<int32_t, int32_t> by_shelf;
  const auto page_on = [&](int32_t shelf) {
    const auto [entry, is_new] = by_shelf.try_emplace(shelf);
    if (is_new) entry->second = pages().AddStored(shelf);
    return entry->second;
  };
  pages().RestorePublished(contents.prefixes, page_on);
  for (const auto& [id, stored] : contents.sequences) {
    Sequence sequence(layout_.layers, stored.standing.owner);
    sequence.lengths = stored.standing.lengths;
    sequence.fences = stored.fences;
    sequence.rollbacks = stored.rollbacks;
    sequence.saved = stored.standing;
    sequence.hidden = sequence.behind = stored.standing.behind;
    std::vector<int32_t> held(pool_.PagesFor(sequence.LongestLayer()));
    std::ranges::transform(std::span(stored.shelves).first(held.size()), held.begin(), page_on);
    absl::StatusOr<PageList> list = pool_.table().MakeList(held, builder_.edits());
    if (!list.ok()) {
      return CacheFull("its sequences need more than the ", layout_.table_entries,
                       " page table entries that --cache-bytes and --host-cache-bytes give");
    }
    sequence.list = *std::move(list);
    directory_.Add(id, std::move(sequence));
  }
  return absl::OkStatus();
}

absl::Status Cache::Run(const StoreOp& op) {
  op.run(*this);
  return absl::OkStatus();
}

int32_t Cache::ExportSequence(SequenceId id, Outgoing& out,
                              absl::FunctionRef<void(StoredSequence)> on_saved) {
  Sequence* const sequence = directory_.Peek(id);
  if (sequence == nullptr) return 0;
  std::vector<int32_t> shelves(pool_.PagesFor(sequence->LongestLayer()));
  for (size_t i = 0; i < shelves.size(); ++i) {
    shelves[i] = pages().Export(sequence->list.pages[i], out, builder_.edits());
  }
  const auto left = static_cast<int32_t>(std::ranges::count(shelves, kNoShelf));
  if (left > 0) return left;
  sequence->saved = {sequence->owner, sequence->lengths, sequence->behind};
  on_saved({*sequence->saved, sequence->fences, sequence->rollbacks, std::move(shelves)});
  return 0;
}

void Cache::ExportPublished(std::span<const PublishedPage> published, Outgoing& out) {
  for (const PublishedPage& each : published) {
    const int32_t page = pages().keys().Find(each.key, each.index);
    if (page != kNoPage) pages().Export(page, out, builder_.edits());
  }
}

void Cache::Import(std::span<const Incoming> incoming) {
  absl::flat_hash_set<int32_t> lost;
  for (const Incoming& each : incoming) {
    const int32_t page = pages().Import(each, builder_.edits());
    if (page != kNoPage && !each.sound) lost.insert(page);
  }
  if (!lost.empty()) CutBefore(lost);
}

// Their holders are all asleep, since those pages are not on the device.
void Cache::CutBefore(const absl::flat_hash_set<int32_t>& lost_pages) {
  for (const int32_t page : lost_pages) pages().Condemn(page);
  directory_.ForEach([&](SequenceId id, Sequence& sequence) {
    const std::vector<int32_t>& held = sequence.list.pages;
    const auto lost =
        std::ranges::find_if(held, [&](int32_t page) { return lost_pages.contains(page); });
    if (lost == held.end()) return;
    const auto good = static_cast<int32_t>((lost - held.begin()) * layout_.page_tokens);
    for (int32_t layer = 0; layer < layout_.layers; ++layer) {
      sequence.lengths[layer] = std::min(sequence.lengths[layer], good);
      if (sequence.saved) sequence.FallBehind(layer, good);
    }
    sequence.hidden = sequence.behind = true;
    pool_.Trim(sequence);
    pool_.table().Park(sequence.list);
    TellStore(id);
  });
}

uint64_t Cache::TellStore(SequenceId id) {
  Sequence* const sequence = directory_.Peek(id);
  if (sequence == nullptr) return 0;
  if (!sequence->saved) return sequence->notes;
  const Owner told = std::exchange(sequence->saved->owner, sequence->owner);
  if (std::exchange(sequence->fell_further, false) || told != sequence->owner) {
    store_->Note(id, &*sequence->saved);
    sequence->notes = store_->notes();
  }
  return sequence->notes;
}

absl::Status Cache::Run(const Batched<ResumeOp>& op) {
  for (const ResumeOp& item : op.items) {
    Sequence* const sequence = directory_.Peek(item.id);
    if (sequence == nullptr || !sequence->Admits(item.owner)) {
      item.on_result(sequence == nullptr ? Reason::kSequenceNotFound : Reason::kNotOwner, {},
                     false);
      continue;
    }
    const SequenceState state = sequence->State();
    if (!sequence->behind && state.revision < item.revision) {
      item.on_result(Reason::kRowsReplaced, {}, false);
      continue;
    }
    if (std::exchange(sequence->hidden, false)) {
      sequence->rollbacks.Note(std::max(item.epoch, state.epoch), std::ranges::min(state.lengths));
      for (Fence& fence : sequence->fences) {
        fence = {std::max(fence.revision, item.revision), fence.epoch};
      }
    }
    directory_.Renew(item.id);
    item.on_result(Reason::kUnspecified, state.lengths, sequence->behind);
  }
  return absl::OkStatus();
}

}  // namespace mla
