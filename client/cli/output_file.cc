#include "client/cli/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <random>

#include "absl/strings/str_cat.h"

namespace mla::cli {

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path) {
  if (path.empty()) return absl::InvalidArgumentError("the output's path is empty");
  std::unique_ptr<OutputFile> file(new OutputFile(path));
  struct stat existing = {};
  const bool exists = stat(path.c_str(), &existing) == 0;
  if (!exists && errno != ENOENT) return file->LastError();
  if (exists && !S_ISREG(existing.st_mode)) {
    file->descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
    if (file->descriptor_ < 0) return file->LastError();
    return file;
  }
  // A rename would replace even a read-only file.
  if (exists && access(path.c_str(), W_OK) != 0) return file->LastError();

  std::error_code error;
  const std::filesystem::path destination = std::filesystem::weakly_canonical(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot write " + path);
  const std::string temporary =
      destination.parent_path() / absl::StrCat(".mla-client-", absl::Hex(std::random_device()()));
  file->descriptor_ = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file->descriptor_ < 0) return file->LastError();
  file->destination_ = destination;
  file->temporary_ = temporary;
  if (exists && fchmod(file->descriptor_, existing.st_mode & 0777) != 0) return file->LastError();
  return file;
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

absl::Status OutputFile::Write(absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0) return LastError();
    bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Flush() {
  return temporary_.empty() || fsync(descriptor_) == 0 ? absl::OkStatus() : LastError();
}

absl::Status OutputFile::Commit() {
  if (temporary_.empty()) return absl::OkStatus();
  if (std::rename(temporary_.c_str(), destination_.c_str()) != 0) return LastError();
  temporary_.clear();
  return absl::OkStatus();
}

absl::Status OutputFile::LastError() const {
  const int error = errno;
  return absl::ErrnoToStatus(error, "cannot write " + path_);
}

}  // namespace mla::cli
