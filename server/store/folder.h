// The store's folder, which one server holds at a time, and its file of pages.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/base/file.h"

namespace mla {

// Any thread may call. Errors name the file.
class Folder {
 public:
  // Makes it if need be. FAILED_PRECONDITION if another server holds it.
  static absl::StatusOr<Folder> Open(const std::string& path);

  std::string PathOf(const char* name) const { return path_ + "/" + name; }
  // Opens a file that only this user can read, and makes it if need be.
  absl::StatusOr<File> OpenPrivate(const char* name) const;

  // Whether the directory has heard of every change that was acknowledged. Saying that it has not
  // takes no room on the disk.
  bool IsCurrent() const;
  absl::Status SetCurrent(bool current) const;

  // A shelf is as large as `page`.
  absl::Status Write(int32_t shelf, std::span<const uint8_t> page) const;
  absl::Status Read(int32_t shelf, std::span<uint8_t> page) const;
  void ReadAhead(int32_t shelf, int64_t page_bytes) const;
  absl::Status Sync() const;
  void CutPagesTo(int64_t bytes) const;

 private:
  Folder(std::string path, File folder) : path_(std::move(path)), folder_(std::move(folder)) {}

  std::string path_;
  File folder_;
  File pages_{-1};
};

}  // namespace mla
