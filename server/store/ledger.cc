#include "server/store/ledger.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status_macros.h"
#include "server/store/records.h"

namespace mla {

Ledger::~Ledger() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  if (thread_.joinable()) thread_.join();
}

absl::StatusOr<StoreContents> Ledger::Open(const BackendOptions& layout) {
  const MutexLock lock(mutex_);
  page_tokens_ = layout.page_tokens;
  const bool current = parts_.folder.IsCurrent();
  StoreContents contents;
  Records refused;
  for (const auto& [name, found] : catalog_.TakeRecords()) {
    const std::string body = found.value_or("");
    if (absl::StartsWith(name, kPrefixRecord)) {
      prefix_names_.insert(name);
      std::ranges::copy(DecodePrefixes(body, parts_.shelves),
                        std::back_inserter(contents.prefixes));
    } else if (absl::StartsWith(name, kSequenceRecord)) {
      const std::optional<StoredSequence> sequence = DecodeSequence(body, layout, parts_.shelves);
      if (sequence && current) {
        contents.sequences.emplace_back(name.substr(kSequenceRecord.size()), *sequence);
      } else {
        refused[name] = std::nullopt;
      }
    }
  }
  if (!refused.empty()) {
    ++parts_.totals.damages;
    parts_.observer.on_error(
        "dropped stored sequences",
        absl::DataLossError(absl::StrCat(refused.size(), " of them may have missed changes")));
    MLA_RETURN_IF_ERROR(catalog_.Write(refused));
  }
  MLA_RETURN_IF_ERROR(parts_.folder.SetCurrent(true));
  for (const auto& [id, sequence] : contents.sequences) {
    for (const int32_t shelf : kept_.emplace(id, sequence).first->second.shelves)
      parts_.shelves.Hold(shelf);
  }
  ReplacePrefixes(contents.prefixes);
  thread_ = std::thread(&Ledger::Run, this);
  return contents;
}

// The kept record may be older than the one that `standing` is of. Then it is behind already.
void Ledger::Note(SequenceId id, const Standing* standing) {
  const std::string name(id);
  const MutexLock lock(mutex_);
  if (standing == nullptr) {
    Drop(name);
    Erase(name);
  } else {
    if (const auto proposed = proposed_.find(name); proposed != proposed_.end()) {
      proposed->second.standing = *standing;
    }
    if (const auto kept = kept_.find(name); kept != kept_.end()) {
      Standing& old = kept->second.standing;
      std::ranges::transform(old.lengths, standing->lengths, old.lengths.begin(), std::ranges::min);
      old.owner = standing->owner;
      old.behind |= standing->behind;
      DropDeadShelves(kept->second);
      changed_ids_.insert(name);
    }
  }
  ++notes_;
  changed_.NotifyAll();
}

// The pages that replace them may need their room.
void Ledger::DropDeadShelves(StoredSequence& kept) {
  const int32_t rows = std::ranges::max(kept.standing.lengths);
  for (; (std::ssize(kept.shelves) - 1) * page_tokens_ >= rows; kept.shelves.pop_back()) {
    leaving_.push_back(kept.shelves.back());
  }
}

void Ledger::Erase(const std::string& id) {
  if (const auto kept = kept_.extract(id)) {
    std::ranges::copy(kept.mapped().shelves, std::back_inserter(leaving_));
    changed_ids_.insert(id);
  }
}

void Ledger::Drop(const std::string& id) {
  if (const auto proposed = proposed_.extract(id)) {
    for (const int32_t shelf : proposed.mapped().shelves) parts_.shelves.LetGo(shelf);
  }
}

void Ledger::Propose(SequenceId id, StoredSequence sequence) {
  const std::string name(id);
  const MutexLock lock(mutex_);
  Drop(name);
  if (const auto kept = kept_.find(name); kept != kept_.end() && kept->second == sequence) return;
  for (const int32_t shelf : sequence.shelves) parts_.shelves.Hold(shelf);
  proposed_.emplace(name, std::move(sequence));
}

void Ledger::Withdraw(SequenceId id) {
  const MutexLock lock(mutex_);
  Drop(std::string(id));
}

void Ledger::WithdrawAll() {
  const MutexLock lock(mutex_);
  while (!proposed_.empty()) Drop(std::string(proposed_.begin()->first));
}

void Ledger::SetPrefixes(std::vector<PublishedPage> pages) {
  const MutexLock lock(mutex_);
  prefixes_changed_ |= pages != prefixes_;
  ReplacePrefixes(std::move(pages));
}

void Ledger::ReplacePrefixes(std::vector<PublishedPage> pages) {
  for (const PublishedPage& page : pages) parts_.shelves.Hold(page.shelf);
  for (const PublishedPage& page : std::exchange(prefixes_, std::move(pages)))
    leaving_.push_back(page.shelf);
}

absl::Status Ledger::Commit() {
  const MutexLock lock(mutex_);
  for (auto& [id, sequence] : std::exchange(proposed_, {})) {
    Erase(id);
    kept_.emplace(id, std::move(sequence));
    changed_ids_.insert(id);
  }
  const uint64_t commit = ++commits_asked_;
  changed_.NotifyAll();
  while (commits_done_ < commit) changed_.Wait(mutex_);
  return last_commit_;
}

// What cannot be written is erased, which takes less room. If that fails too, no sequence in the
// directory can be trusted until a later write has caught up.
void Ledger::Run() {
  for (bool current = true;;) {
    uint64_t notes = 0;
    uint64_t commits = 0;
    {
      const MutexLock lock(mutex_);
      while (!stopping_ && notes_ == lasting_notes_ && commits_asked_ == commits_done_)
        changed_.Wait(mutex_);
      if (stopping_) return;
      notes = notes_;
      commits = commits_asked_;
    }
    absl::Status status = WriteChanges(/*erase_instead=*/false);
    if (!status.ok()) {
      ++parts_.totals.write_errors;
      parts_.observer.on_error("cannot write the store's directory", status);
    }
    if (const bool written = status.ok() || WriteChanges(/*erase_instead=*/true).ok();
        written != current) {
      const absl::Status marked = parts_.folder.SetCurrent(written);
      if (!marked.ok() && !written) parts_.observer.on_fault(marked);
      current = written;
      status.Update(marked);
    }
    const MutexLock lock(mutex_);
    lasting_notes_ = notes;
    if (std::exchange(commits_done_, commits) < commits || !status.ok()) last_commit_ = status;
    changed_.NotifyAll();
  }
}

absl::Status Ledger::WriteChanges(bool erase_instead) {
  Records changes;
  std::set<std::string> ids;
  std::vector<int32_t> leaving;
  bool prefixes = false;
  {
    const MutexLock lock(mutex_);
    changes = Changes(erase_instead);
    ids.swap(changed_ids_);
    leaving.swap(leaving_);
    prefixes = std::exchange(prefixes_changed_, false);
  }
  absl::Status status = changes.empty() ? absl::OkStatus() : catalog_.Write(changes);
  if (status.ok()) {
    for (const int32_t shelf : leaving) parts_.shelves.LetGo(shelf);
    return status;
  }
  const MutexLock lock(mutex_);
  changed_ids_.merge(ids);
  std::ranges::copy(leaving, std::back_inserter(leaving_));
  prefixes_changed_ |= prefixes;
  return status;
}

Records Ledger::Changes(bool erase_instead) {
  Records changes;
  for (const std::string& id : changed_ids_) {
    if (erase_instead) Erase(id);
    std::optional<std::string>& body = changes[absl::StrCat(kSequenceRecord, id)];
    if (const auto kept = kept_.find(id); kept != kept_.end())
      body = EncodeSequence(kept->second, parts_.shelves);
  }
  if (!prefixes_changed_) return changes;
  if (erase_instead) ReplacePrefixes({});
  for (const std::string& name : prefix_names_) changes[name] = std::nullopt;
  for (size_t first = 0; first < prefixes_.size(); first += kPagesInPrefixRecord) {
    const std::string name = absl::StrFormat("%s%010d", kPrefixRecord, first);
    const size_t count = std::min(kPagesInPrefixRecord, prefixes_.size() - first);
    changes[name] = EncodePrefixes(std::span(prefixes_).subspan(first, count), parts_.shelves);
    prefix_names_.insert(name);
  }
  return changes;
}

}  // namespace mla
