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

  // Of the file of pages. Offsets, addresses and sizes are multiples of 4,096.
  // A write fails if it would grow the file and leave less than `spare_bytes` of the disk free.
  absl::Status Write(int64_t offset, std::span<const uint8_t> bytes, int64_t spare_bytes) const;
  absl::Status Read(int64_t offset, std::span<uint8_t> bytes) const;
  absl::Status Sync() const;
  void CutPagesTo(int64_t bytes) const;

 private:
  Folder(std::string path, File folder) : path_(std::move(path)), folder_(std::move(folder)) {}

  int64_t PagesBytes() const;
  template <typename Call, typename Byte>
  bool Transfer(Call call, int64_t offset, std::span<Byte> bytes) const;

  std::string path_;
  File folder_;
  File pages_{-1};
  File direct_pages_{-1};  // The same, past the system's cache, if the file system allows that.
};

}  // namespace mla
