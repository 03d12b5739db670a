#include "server/store/saver.h"

#include <algorithm>
#include <random>

#include "kernels/base/status_macros.h"
#include "server/store/checksum.h"
#include "server/store/records.h"

namespace mla {
namespace {

// The most that a crash costs of a save's work, beside the sequence that it has reached.
constexpr int64_t kCommitBytes = int64_t{256} << 20;

// Pages must not take the directory's room, or a full disk would cost what was saved before. SQLite
// needs under five times a record's size, its journal as much again, and each a few pages at least.
int64_t DirectoryRoom(int64_t record_bytes) { return 10 * record_bytes + (64 << 10); }

// So that another server's numbers mean nothing here.
uint64_t FirstSave() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>(2, uint64_t{1} << 62)(random);
}

}  // namespace

Saver::Saver(StoreParts& parts, Ledger& ledger, const Dock& dock)
    : parts_(parts), ledger_(ledger), dock_(dock), first_save_(FirstSave()) {}

Saver::~Saver() {
  deadline_ = TimePoint::min();
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  thread_.join();
}

uint64_t Saver::Start() {
  const MutexLock lock(mutex_);
  changed_.NotifyAll();
  return last_asked_ = running_.save + 1;
}

std::optional<SaveProgress> Saver::ProgressOf(uint64_t save) const {
  const MutexLock lock(mutex_);
  if (save < first_save_ || save > last_asked_) return std::nullopt;
  SaveProgress progress;
  if (save <= running_.save) progress = save <= last_done_.save ? last_done_ : running_;
  progress.save = save;
  return progress;
}

SaveProgress Saver::SaveUntil(TimePoint deadline) {
  deadline_ = deadline;
  const uint64_t save = Start();
  const MutexLock lock(mutex_);
  while (last_done_.save < save) changed_.Wait(mutex_);
  return last_done_;
}

void Saver::Run() {
  for (;;) {
    {
      const MutexLock lock(mutex_);
      while (!stopping_ && last_asked_ == running_.save) changed_.Wait(mutex_);
      if (stopping_) return;
      running_ = {.save = last_asked_};
    }
    const TimePoint start = Clock::now();
    const absl::Status status = SaveAll();
    parts_.totals.write_seconds += Seconds(Clock::now() - start);
    if (!status.ok()) {
      ++parts_.totals.write_errors;
      parts_.observer.on_error("a save left something out", status);
    }
    const MutexLock lock(mutex_);
    last_done_ = running_;
    last_done_.done = true;
    last_done_.error = status;
    changed_.NotifyAll();
  }
}

// Whatever fails, what has been written whole is kept.
absl::Status Saver::SaveAll() {
  room_was_made_ = false;
  absl::Status status = SaveSequences();
  status.Update(Commit());
  if (status.ok() || absl::IsResourceExhausted(status)) status.Update(SavePrefixes());
  status.Update(RecordPrefixes());
  parts_.folder.CutPagesTo(parts_.shelves.end() * dock_.shelf_bytes);
  return status;
}

absl::Status Saver::SaveSequences() {
  std::vector<std::pair<int32_t, std::string>> lacking;
  MLA_RETURN_IF_ERROR(dock_.Run([&](Cache& cache) {
    cache.directory().ForEach([&](SequenceId id, Sequence&) { lacking.emplace_back(0, id); });
    spare_bytes_ = DirectoryRoom(RecordBytes(cache));
  }));
  {
    const MutexLock lock(mutex_);
    running_.sequences = static_cast<int32_t>(lacking.size());
  }
  for (auto& [pages, id] : lacking) {
    MLA_ASSIGN_OR_RETURN(pages, SaveSome(id, 0));
  }
  std::ranges::sort(lacking);
  int32_t left_out = 0;
  for (const auto& [pages, id] : lacking) {
    MLA_ASSIGN_OR_RETURN(const bool saved, pages == 0 ? true : SaveSequence(id));
    left_out += !saved;
    const MutexLock lock(mutex_);
    ++running_.sequences_done;
  }
  if (left_out == 0) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(left_out, " of ", lacking.size(), " sequences do not fit in the ",
                   parts_.shelves.limit(), " pages of --store-bytes"));
}

absl::StatusOr<int32_t> Saver::SaveSome(const std::string& id, int32_t most) {
  int32_t left = 0;
  MLA_RETURN_IF_ERROR(WritePages(most, id, [&](Cache& cache, Outgoing& out) {
    left = cache.ExportSequence(
        id, out, [&](StoredSequence saved) { ledger_.Propose(id, std::move(saved)); });
  }));
  return left;
}

// False if there is no room for it.
absl::StatusOr<bool> Saver::SaveSequence(const std::string& id) {
  MLA_ASSIGN_OR_RETURN(int32_t left, SaveSome(id, 0));  // Others may have brought its pages since.
  while (left > 0) {
    if (left > parts_.shelves.room() && !std::exchange(room_was_made_, true)) {
      MLA_RETURN_IF_ERROR(FitPrefixes(left).status());
    }
    if (left > parts_.shelves.room()) return false;
    MLA_ASSIGN_OR_RETURN(left, SaveSome(id, dock_.pages()));
  }
  return true;
}

absl::Status Saver::SavePrefixes() {
  MLA_ASSIGN_OR_RETURN(const std::vector<PublishedPage> lacking, FitPrefixes(0));
  for (std::span left = lacking; !left.empty();) {
    const std::span some = left.first(std::min<size_t>(left.size(), dock_.pages()));
    left = left.subspan(some.size());
    MLA_RETURN_IF_ERROR(WritePages(
        dock_.pages(), {}, [&](Cache& cache, Outgoing& out) { cache.ExportPublished(some, out); }));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<PublishedPage>> Saver::FitPrefixes(int64_t reserve) {
  MLA_RETURN_IF_ERROR(RecordPrefixes());  // That frees what only old records hold.
  std::vector<PublishedPage> all;
  int32_t unheld = 0;
  MLA_RETURN_IF_ERROR(dock_.Run([&](Cache& cache) { all = cache.pages().Published(unheld); }));
  const auto shelved = [](const PublishedPage& page) { return page.shelf != kNoShelf; };
  int64_t room =
      parts_.shelves.room() - reserve + std::count_if(all.begin(), all.begin() + unheld, shelved);
  std::vector<PublishedPage> lacking;
  if (room < 0) return lacking;
  std::vector<int32_t> too_old;
  for (int64_t i = std::ssize(all); i-- > 0;) {
    if (!shelved(all[i])) {
      if (reserve == 0 && room-- > 0) lacking.push_back(all[i]);
    } else if (i < unheld && room-- <= 0) {
      too_old.push_back(all[i].shelf);
    }
  }
  if (too_old.empty()) return lacking;
  Unshelve(too_old);
  MLA_RETURN_IF_ERROR(RecordPrefixes());
  return lacking;
}

absl::Status Saver::RecordPrefixes() {
  MLA_RETURN_IF_ERROR(Commit());
  MLA_RETURN_IF_ERROR(dock_.Run([&](Cache& cache) {
    int32_t unheld = 0;
    std::vector<PublishedPage> pages = cache.pages().Published(unheld);
    std::erase_if(pages, [](const PublishedPage& page) { return page.shelf == kNoShelf; });
    ledger_.SetPrefixes(std::move(pages));
  }));
  return ledger_.Commit();
}

absl::Status Saver::WritePages(int32_t most, SequenceId id,
                               const std::function<void(Cache&, Outgoing&)>& fill) {
  if (most > 0 && Clock::now() >= deadline_.load()) {
    return absl::DeadlineExceededError("the server is stopping, and --stop-save-time has passed");
  }
  const std::vector<int32_t> shelves = parts_.shelves.Take(most);
  Outgoing out = {shelves, dock_.first_berth};
  absl::Status status = dock_.Run([&](Cache& cache) { fill(cache, out); }, id);
  int32_t written = 0;
  while (status.ok() && written < out.count) {
    const int32_t count = Adjacent(out.shelves.subspan(written, out.count - written));
    status = parts_.folder.Write(shelves[written] * dock_.shelf_bytes, dock_.Room(written, count),
                                 spare_bytes_);
    for (const int32_t end = written + count; status.ok() && written < end; ++written) {
      parts_.shelves.SetChecksum(shelves[written], Checksum(dock_.Page(written)));
      unsynced_.push_back(shelves[written]);
    }
    room_was_made_ = false;
  }
  if (!status.ok()) {
    ledger_.Withdraw(id);
    Unshelve(out.shelves.subspan(written));
  }
  for (const int32_t shelf : shelves) parts_.shelves.LetGo(shelf);
  parts_.totals.bytes_written += written * dock_.page_bytes;
  {
    const MutexLock lock(mutex_);
    running_.pages_written += written;
  }
  MLA_RETURN_IF_ERROR(status);
  return std::ssize(unsynced_) * dock_.page_bytes >= kCommitBytes ? Commit() : status;
}

absl::Status Saver::Commit() {
  const std::vector<int32_t> shelves = std::exchange(unsynced_, {});
  if (shelves.empty()) return ledger_.Commit();
  if (absl::Status synced = parts_.folder.Sync(); !synced.ok()) {
    ledger_.WithdrawAll();
    Unshelve(shelves);
    return synced;
  }
  dock_.Run([](Cache& cache) { cache.pages().ConfirmExports(); }).IgnoreError();
  return ledger_.Commit();
}

// An engine that refuses this will give no more pages either.
void Saver::Unshelve(std::span<const int32_t> shelves) {
  const absl::flat_hash_set<int32_t> set(shelves.begin(), shelves.end());
  dock_.Run([&](Cache& cache) { cache.pages().Unshelve(set); }).IgnoreError();
}

}  // namespace mla
