#include "server/store/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <system_error>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

constexpr const char* kPages = "mla-pages";
constexpr const char* kCurrent = "mla-current";

absl::Status SystemError(const char* action, const std::string& path) {
  return absl::UnavailableError(
      absl::StrCat("cannot ", action, " ", path, ": ", std::system_category().message(errno)));
}

}  // namespace

absl::StatusOr<Folder> Folder::Open(const std::string& path) {
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) return SystemError("make", path);
  File handle(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (handle.get() < 0) return SystemError("open", path);
  Folder folder(path, std::move(handle));
  MLA_ASSIGN_OR_RETURN(folder.pages_, folder.OpenPrivate(kPages));
  folder.direct_pages_ = File(openat(folder.folder_.get(), kPages, O_RDWR | O_DIRECT | O_CLOEXEC));
  if (flock(folder.pages_.get(), LOCK_EX | LOCK_NB) == 0) return folder;
  if (errno != EWOULDBLOCK) return SystemError("lock", folder.PathOf(kPages));
  return absl::FailedPreconditionError(path + " is in use by another server");
}

absl::StatusOr<File> Folder::OpenPrivate(const char* name) const {
  File file(openat(folder_.get(), name, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  // Kubernetes opens a volume's files to the pod's group whenever it mounts them.
  if (file.get() < 0 || fchmod(file.get(), 0600) != 0) return SystemError("open", PathOf(name));
  return file;
}

bool Folder::IsCurrent() const { return faccessat(folder_.get(), kCurrent, F_OK, 0) == 0; }

absl::Status Folder::SetCurrent(bool current) const {
  if (current) {
    MLA_RETURN_IF_ERROR(OpenPrivate(kCurrent).status());
  } else if (unlinkat(folder_.get(), kCurrent, 0) != 0 && errno != ENOENT) {
    return SystemError("remove", PathOf(kCurrent));
  }
  return fsync(folder_.get()) == 0 ? absl::OkStatus() : SystemError("sync", path_);
}

// Going past the system's cache about doubles the rate. What that leaves undone goes the usual
// way: some file systems refuse it, and so does some pinned memory. errno is 0 if the file ended.
template <typename Call, typename Byte>
bool Folder::Transfer(Call call, int64_t offset, std::span<Byte> bytes) const {
  for (const File* file : {&direct_pages_, &pages_}) {
    while (!bytes.empty()) {
      errno = 0;
      const ssize_t done = call(file->get(), bytes.data(), bytes.size(), offset);
      if (done <= 0) break;
      bytes = bytes.subspan(done);
      offset += done;
    }
  }
  return bytes.empty();
}

int64_t Folder::PagesBytes() const { return lseek(pages_.get(), 0, SEEK_END); }

absl::Status Folder::Write(int64_t offset, std::span<const uint8_t> bytes,
                           int64_t spare_bytes) const {
  struct statvfs disk = {};
  if (fstatvfs(pages_.get(), &disk) != 0) return SystemError("write", PathOf(kPages));
  const auto free = static_cast<int64_t>(disk.f_bavail * disk.f_frsize);
  const int64_t growth = offset + std::ssize(bytes) - PagesBytes();
  // A file system that does not know its size reports no blocks.
  if (disk.f_blocks > 0 && growth > 0 && growth + spare_bytes > free) {
    return absl::UnavailableError(
        absl::StrCat("cannot write ", PathOf(kPages), ": the disk is full: it has ", free,
                     " bytes free, and ", spare_bytes, " must stay so for the directory"));
  }
  return Transfer(pwrite, offset, bytes) ? absl::OkStatus() : SystemError("write", PathOf(kPages));
}

absl::Status Folder::Read(int64_t offset, std::span<uint8_t> bytes) const {
  if (Transfer(pread, offset, bytes)) return absl::OkStatus();
  if (errno != 0) return SystemError("read", PathOf(kPages));
  return absl::DataLossError(PathOf(kPages) + " is cut short");
}

absl::Status Folder::Sync() const {
  return fdatasync(pages_.get()) == 0 ? absl::OkStatus() : SystemError("sync", PathOf(kPages));
}

// It only gives room back, so a failure does no harm.
void Folder::CutPagesTo(int64_t bytes) const {
  if (PagesBytes() > bytes) std::ignore = ftruncate(pages_.get(), bytes);
}

}  // namespace mla
