#include "server/memory/regions.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace mla {
namespace {

// Touching a mapped page that its file no longer has would kill the server. Only a memfd can be
// sealed against that, and one on hugetlbfs can still fail to refill a hole.
absl::StatusOr<int64_t> SealedSize(int file) {
  const int seals = fcntl(file, F_GET_SEALS);
  struct statfs file_system = {};
  struct stat status = {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstatfs(file, &file_system) != 0 ||
      file_system.f_type != TMPFS_MAGIC || fstat(file, &status) != 0) {
    return InvalidRequest(
        "the descriptor is not a region: expected a memfd, without MFD_HUGETLB, that is sealed "
        "with F_SEAL_SHRINK");
  }
  if (status.st_size > 0) return status.st_size;
  return InvalidRequest("the region has 0 bytes, expected at least 1");
}

}  // namespace

absl::StatusOr<uint64_t> Regions::Register(int file) {
  MLA_ASSIGN_OR_RETURN(const int64_t bytes, SealedSize(file));
  if (usage_.regions == kMaxRegions) {
    return WithReason(Reason::kOverloaded, absl::ResourceExhaustedError(absl::StrCat(
                                               "the region would be number ", kMaxRegions + 1,
                                               ", above max_regions, ", kMaxRegions)));
  }
  if (bytes > limit_bytes_ - usage_.bytes) {
    return WithReason(bytes > limit_bytes_ ? Reason::kInvalidRequest : Reason::kOverloaded,
                      absl::ResourceExhaustedError(
                          absl::StrCat("the region has ", bytes, " bytes, and ", usage_.bytes,
                                       " of --shared-memory-bytes=", limit_bytes_, " are in use")));
  }
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<Mapping> mapping, Mapping::Create(backend_, file, bytes));
  usage_ = {usage_.regions + 1, usage_.bytes + bytes};
  const std::shared_ptr<Mapping> shared(mapping.release(), [this](Mapping* unused) {
    {
      const MutexLock lock(mutex_);
      unused_.emplace_back(unused);
    }
    on_unused_();
  });
  std::random_device random;
  for (;;) {
    const uint64_t id = std::uniform_int_distribution<uint64_t>(1)(random);
    const MutexLock lock(mutex_);
    if (registered_.try_emplace(id, shared).second) return id;
  }
}

void Regions::Unregister(uint64_t id) {
  std::shared_ptr<Mapping> region;  // Outlives the lock, which its deleter takes too.
  const MutexLock lock(mutex_);
  if (auto removed = registered_.extract(id)) region = std::move(removed.mapped());
}

void Regions::FreeUnused() {
  std::vector<std::unique_ptr<Mapping>> unused;
  {
    const MutexLock lock(mutex_);
    unused.swap(unused_);
  }
  for (const std::unique_ptr<Mapping>& mapping : unused) {
    usage_ = {usage_.regions - 1, usage_.bytes - std::ssize(mapping->bytes())};
  }
}

absl::StatusOr<HostBytes> Regions::Find(uint64_t id, uint64_t offset, uint64_t bytes) const {
  std::shared_ptr<Mapping> region;
  {
    const MutexLock lock(mutex_);
    if (const auto found = registered_.find(id); found != registered_.end()) region = found->second;
  }
  if (region == nullptr) {
    return WithReason(Reason::kRegionNotFound,
                      absl::NotFoundError(absl::StrCat("region_id ", id, " names no region")));
  }
  const size_t size = region->bytes().size();
  if (offset > size || bytes > size - offset) {
    return WithReason(
        Reason::kInvalidRequest,
        absl::OutOfRangeError(absl::StrCat("offset ", offset, " plus ", bytes,
                                           " bytes is past the region's ", size, " bytes")));
  }
  return HostBytes{region->bytes().subspan(offset, bytes), std::move(region)};
}

}  // namespace mla
