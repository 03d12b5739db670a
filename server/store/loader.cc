#include "server/store/loader.h"

#include "server/store/checksum.h"

namespace mla {

Loader::Loader(StoreParts& parts, const std::vector<Dock>& docks) : parts_(parts) {
  for (const Dock& dock : docks) {
    threads_.emplace_back(&Loader::Run, this, dock, 1.0 / static_cast<double>(docks.size()));
  }
}

Loader::~Loader() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  asked_.NotifyAll();
}

void Loader::Load(int32_t shelf) {
  parts_.shelves.Hold(shelf);
  const MutexLock lock(mutex_);
  wanted_.push_back(shelf);
  asked_.NotifyOne();
}

std::vector<int32_t> Loader::NextShelves(int32_t most) {
  const MutexLock lock(mutex_);
  while (wanted_.empty() && !stopping_) asked_.Wait(mutex_);
  if (stopping_) return {};
  const auto end = wanted_.begin() + std::min<int64_t>(most, std::ssize(wanted_));
  std::vector<int32_t> next(wanted_.begin(), end);
  wanted_.erase(wanted_.begin(), end);
  return next;
}

std::vector<Incoming> Loader::Read(std::span<const int32_t> shelves, const Dock& dock) {
  const auto read = [&](int32_t first, int32_t count) {
    return parts_.folder.Read(shelves[first] * dock.shelf_bytes, dock.Room(first, count));
  };
  std::vector<Incoming> pages;
  absl::Status first_error;
  for (int32_t i = 0; i < std::ssize(shelves);) {
    const int32_t end = i + Adjacent(shelves.subspan(i));
    for (const bool all_read = read(i, end - i).ok(); i < end; ++i) {
      absl::Status status = all_read ? absl::OkStatus() : read(i, 1);
      if (status.ok() && Checksum(dock.Page(i)) != parts_.shelves.ChecksumOf(shelves[i])) {
        status = absl::DataLossError(absl::StrCat("shelf ", shelves[i], " has a wrong checksum"));
      }
      pages.push_back({shelves[i], dock.first_berth + i, status.ok()});
      parts_.totals.damages += !status.ok();
      first_error.Update(status);
    }
  }
  if (!first_error.ok()) parts_.observer.on_error("lost stored pages", first_error);
  return pages;
}

void Loader::Run(const Dock& dock, double time_share) {
  for (std::vector<int32_t> shelves; !(shelves = NextShelves(dock.pages())).empty();) {
    const TimePoint start = Clock::now();
    const std::vector<Incoming> pages = Read(shelves, dock);
    parts_.totals.bytes_read += std::ssize(shelves) * dock.page_bytes;
    // An engine that refuses this has refused the calls that wait for it too.
    dock.Run([&](Cache& cache) { cache.Import(pages); }).IgnoreError();
    for (const int32_t shelf : shelves) parts_.shelves.LetGo(shelf);
    parts_.totals.read_seconds += Seconds(Clock::now() - start) * time_share;
  }
}

}  // namespace mla
