// What the directory should say, and the thread that makes it so.
#pragma once

#include <atomic>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "server/cache/stored.h"
#include "server/store/catalog.h"
#include "server/store/parts.h"

namespace mla {

// A record holds its shelves until the directory no longer names them, so a crash finds every page
// of the last commit intact. Any thread may call, and only Commit waits for the disk.
class Ledger {
 public:
  Ledger(StoreParts& parts, Catalog catalog) : parts_(parts), catalog_(std::move(catalog)) {}
  ~Ledger();

  // Before all else: reads the catalog's records, and starts the thread.
  absl::StatusOr<StoreContents> Open(const BackendOptions& layout);

  // As in StoreLink.
  void Note(SequenceId id, const Standing* standing);
  uint64_t notes() const { return notes_; }
  uint64_t lasting_notes() const { return lasting_notes_; }

  // A record whose pages are not yet safe on the disk. Notes apply to it meanwhile.
  void Propose(SequenceId id, StoredSequence sequence);
  void Withdraw(SequenceId id);
  void WithdrawAll();
  // In place of all earlier ones. Their pages are safe.
  void SetPrefixes(std::vector<PublishedPage> pages);
  // Makes the proposals records, and waits until the directory has them and the prefixes.
  absl::Status Commit();

 private:
  using Sequences = std::map<std::string, StoredSequence>;

  void Run();
  absl::Status WriteChanges(bool erase_instead);
  Records Changes(bool erase_instead) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Those that hold none of its good rows.
  void DropDeadShelves(StoredSequence& kept) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Erase(const std::string& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Drop(const std::string& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReplacePrefixes(std::vector<PublishedPage> pages) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  StoreParts& parts_;
  Catalog catalog_;
  int32_t page_tokens_ = 0;

  Mutex mutex_;
  CondVar changed_;
  Sequences kept_ ABSL_GUARDED_BY(mutex_);
  Sequences proposed_ ABSL_GUARDED_BY(mutex_);
  std::vector<PublishedPage> prefixes_ ABSL_GUARDED_BY(mutex_);
  // What the directory has yet to hear of.
  std::set<std::string> changed_ids_ ABSL_GUARDED_BY(mutex_);
  bool prefixes_changed_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<std::string> prefix_names_ ABSL_GUARDED_BY(mutex_);  // All that it may have.
  std::vector<int32_t> leaving_ ABSL_GUARDED_BY(mutex_);        // Shelves to let go once it has.

  uint64_t commits_asked_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t commits_done_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_commit_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<uint64_t> notes_ = 0;
  std::atomic<uint64_t> lasting_notes_ = 0;
  std::thread thread_;
};

}  // namespace mla
