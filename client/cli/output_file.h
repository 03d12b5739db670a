// A file that takes its place only once it is complete.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace mla::cli {

// Writes go to a temporary file beside the destination. Until Commit, whatever is at the
// destination is untouched, and destruction leaves no trace. A device or a pipe, which cannot be
// replaced, is written directly.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  absl::Status Write(absl::string_view bytes);
  // Waits for the disk. Call it on each of several files before committing any.
  absl::Status Flush();
  absl::Status Commit();

 private:
  explicit OutputFile(std::string path) : path_(std::move(path)) {}
  absl::Status LastError() const;

  std::string path_;
  std::string destination_;  // `path_` with its links followed.
  std::string temporary_;    // Empty if there is none.
  int descriptor_ = -1;
};

}  // namespace mla::cli
