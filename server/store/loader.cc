#include "server/store/loader.h"

#include "kernels/base/status_macros.h"
#include "server/store/checksum.h"

namespace mla {
namespace {

// The disk reads this many batches ahead, while one is checked and copied.
constexpr int kBatchesAhead = 8;

}  // namespace

Loader::~Loader() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  asked_.NotifyOne();
  thread_.join();
}

void Loader::Load(int32_t shelf) {
  parts_.shelves.Hold(shelf);
  const MutexLock lock(mutex_);
  wanted_.push_back(shelf);
  asked_.NotifyOne();
}

std::vector<int32_t> Loader::NextShelves(std::vector<int32_t>& ahead) {
  const MutexLock lock(mutex_);
  while (wanted_.empty() && !stopping_) asked_.Wait(mutex_);
  if (stopping_) return {};
  const int64_t count = std::min<int64_t>(dock_.pages(), std::ssize(wanted_));
  const int64_t known = std::min(kBatchesAhead * count, std::ssize(wanted_));
  ahead.assign(wanted_.begin() + announced_, wanted_.begin() + known);
  announced_ = known - count;
  std::vector<int32_t> next(wanted_.begin(), wanted_.begin() + count);
  wanted_.erase(wanted_.begin(), wanted_.begin() + count);
  return next;
}

absl::Status Loader::Read(int32_t shelf, std::span<uint8_t> page) {
  MLA_RETURN_IF_ERROR(parts_.folder.Read(shelf, page));
  if (Checksum(page) == parts_.shelves.ChecksumOf(shelf)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("page ", shelf, " of the store has a wrong checksum"));
}

void Loader::Run() {
  std::vector<int32_t> ahead;
  for (std::vector<int32_t> shelves; !(shelves = NextShelves(ahead)).empty();) {
    const TimePoint start = Clock::now();
    for (const int32_t shelf : ahead) parts_.folder.ReadAhead(shelf, dock_.page_bytes);
    std::vector<Incoming> pages;
    absl::Status first_error;
    for (int32_t i = 0; i < std::ssize(shelves); ++i) {
      const absl::Status read = Read(shelves[i], dock_.Page(i));
      pages.push_back({shelves[i], dock_.first_berth + i, read.ok()});
      parts_.totals.damages += !read.ok();
      first_error.Update(read);
    }
    if (!first_error.ok()) parts_.observer.on_error("lost stored pages", first_error);
    parts_.totals.bytes_read += std::ssize(shelves) * dock_.page_bytes;
    // An engine that refuses this has refused the calls that wait for it too.
    dock_.Run([&](Cache& cache) { cache.Import(pages); }).IgnoreError();
    for (const int32_t shelf : shelves) parts_.shelves.LetGo(shelf);
    parts_.totals.read_seconds += Seconds(Clock::now() - start);
  }
}

}  // namespace mla
