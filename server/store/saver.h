// The thread that writes to the store what the cache holds and the store lacks.
#pragma once

#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "server/store/ledger.h"
#include "server/store/parts.h"

namespace mla {

// As SaveCacheResponse.
struct SaveProgress {
  uint64_t save = 0;
  bool done = false;
  int32_t sequences = 0;
  int32_t sequences_done = 0;
  int64_t pages_written = 0;
  absl::Status error;
};

// Calls go on during a save: each sequence is saved as it was at some moment of it. Sequences come
// before prefixes, and those that lack the fewest pages come first. Any thread may call.
class Saver {
 public:
  Saver(StoreParts& parts, Ledger& ledger, const Dock& dock);
  ~Saver();

  // Asks for a save that begins after now, and returns its number.
  uint64_t Start();
  // Nothing for a number that Start has not given.
  std::optional<SaveProgress> ProgressOf(uint64_t save) const;
  // Saves and waits. From `deadline` on, no save takes up more pages.
  SaveProgress SaveUntil(TimePoint deadline);

 private:
  void Run();
  absl::Status SaveAll();
  absl::Status SaveSequences();
  // Returns how many pages it still lacks, after up to `most` more.
  absl::StatusOr<int32_t> SaveSome(const std::string& id, int32_t most);
  absl::StatusOr<bool> SaveSequence(const std::string& id);
  absl::Status SavePrefixes();
  // Gives up old prefixes' shelves until `reserve` are free and the newer ones fit, and returns
  // those of the newer that have none.
  absl::StatusOr<std::vector<PublishedPage>> FitPrefixes(int64_t reserve);
  absl::Status RecordPrefixes();
  // Lets `fill` send up to `most` pages, and writes them.
  absl::Status WritePages(int32_t most, SequenceId id,
                          const std::function<void(Cache&, Outgoing&)>& fill);
  absl::Status Commit();
  void Unshelve(std::span<const int32_t> shelves);

  StoreParts& parts_;
  Ledger& ledger_;
  const Dock dock_;
  const uint64_t first_save_;
  std::atomic<TimePoint> deadline_ = TimePoint::max();

  // The thread's alone.
  std::vector<int32_t> unsynced_;
  bool room_was_made_ = false;  // And nothing has been written since.
  int64_t spare_bytes_ = 0;     // What pages must leave of the disk, for the directory.

  mutable Mutex mutex_;
  CondVar changed_;
  uint64_t last_asked_ ABSL_GUARDED_BY(mutex_) = first_save_ - 1;
  SaveProgress running_ ABSL_GUARDED_BY(mutex_) = {.save = last_asked_};
  SaveProgress last_done_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_{&Saver::Run, this};
};

}  // namespace mla
