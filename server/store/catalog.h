// The store's directory: named records with checksums, in SQLite. docs/store.md has the format.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/store/folder.h"

struct sqlite3;

namespace mla {

inline constexpr int kStoreVersion = 1;

// By name. One with no body is to be deleted.
using Records = std::map<std::string, std::optional<std::string>>;

// One thread at a time.
class Catalog {
 public:
  // INVALID_ARGUMENT for a store of a later version, or of another `geometry`, which is a line of
  // flags. A file that is damaged or foreign is set aside, and a new one gets its sound records.
  static absl::StatusOr<Catalog> Open(const Folder& folder, const std::string& geometry);

  // What Open found, and why it set the file aside, if it did.
  Records TakeRecords() { return std::move(found_); }
  const std::string& damage() const { return damage_; }

  // All or none, and on the disk when it returns.
  absl::Status Write(const Records& changes);

 private:
  struct Close {
    void operator()(sqlite3* database) const;
  };

  explicit Catalog(std::string path, const std::string& geometry);

  absl::Status Connect(const Folder& folder);
  absl::Status Read(const std::string& geometry);
  absl::Status Scan(const char* order);
  absl::Status Create(const std::string& geometry);
  absl::Status Change(const Records& changes);
  uint64_t ChecksumOf(const std::string& name, const std::string& body) const;
  absl::Status Execute(const std::string& sql, std::string* last_result = nullptr);
  absl::Status Error() const;

  std::string path_;
  uint64_t seed_;
  std::unique_ptr<sqlite3, Close> database_;
  Records found_;
  std::string damage_;
};

}  // namespace mla
