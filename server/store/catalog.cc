#include "server/store/catalog.h"

#include <sqlite3.h>

#include <cstdio>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/store/checksum.h"

namespace mla {
namespace {

constexpr const char* kFile = "mla-directory.db";
constexpr const char* kJournal = "mla-directory.db-journal";
constexpr const char* kGeometry = "geometry";
constexpr int kApplicationId = 0x4d4c4153;  // "MLAS"

using Statement = std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)>;

// Null on an error.
Statement Prepare(sqlite3* database, const std::string& sql) {
  sqlite3_stmt* statement = nullptr;
  sqlite3_prepare_v2(database, sql.c_str(), -1, &statement, nullptr);
  return {statement, sqlite3_finalize};
}

std::string Column(const Statement& row, int column) {
  const auto* const bytes = static_cast<const char*>(sqlite3_column_blob(row.get(), column));
  return {bytes, bytes + sqlite3_column_bytes(row.get(), column)};
}

void Bind(const Statement& statement, int parameter, const std::string& bytes) {
  sqlite3_bind_blob64(statement.get(), parameter, bytes.data(), bytes.size(), SQLITE_STATIC);
}

}  // namespace

void Catalog::Close::operator()(sqlite3* database) const { sqlite3_close(database); }

Catalog::Catalog(std::string path, const std::string& geometry)
    : path_(std::move(path)), seed_(Checksum(geometry)) {}

absl::StatusOr<Catalog> Catalog::Open(const Folder& folder, const std::string& geometry) {
  Catalog catalog(folder.PathOf(kFile), geometry);
  MLA_RETURN_IF_ERROR(catalog.Connect(folder));
  absl::Status read = catalog.Read(geometry);
  if (absl::IsDataLoss(read)) {
    catalog.damage_ = std::string(read.message());
    catalog.database_.reset();
    std::remove(folder.PathOf(kJournal).c_str());
    if (std::rename(catalog.path_.c_str(), (catalog.path_ + ".damaged").c_str()) != 0) return read;
    MLA_RETURN_IF_ERROR(catalog.Connect(folder));
  } else {
    MLA_RETURN_IF_ERROR(read);
  }
  // With a log written ahead, a cut-off log would quietly undo commits. A journal that stays has
  // its room when the disk is full. And what is erased cannot come back through a damaged pointer.
  MLA_RETURN_IF_ERROR(catalog.Execute(
      "PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON"));
  if (!read.ok() || !catalog.found_.contains(kGeometry))
    MLA_RETURN_IF_ERROR(catalog.Create(geometry));
  catalog.found_.erase(kGeometry);
  MLA_RETURN_IF_ERROR(folder.OpenPrivate(kJournal).status());
  return catalog;
}

absl::Status Catalog::Connect(const Folder& folder) {
  MLA_RETURN_IF_ERROR(folder.OpenPrivate(kFile).status());
  sqlite3* database = nullptr;
  // A relative path that began with "file:" would be taken for a URI.
  const std::string path = path_.starts_with('/') ? path_ : "./" + path_;
  const int result = sqlite3_open_v2(path.c_str(), &database, SQLITE_OPEN_READWRITE, nullptr);
  database_.reset(database);
  return result == SQLITE_OK ? Execute("PRAGMA locking_mode = EXCLUSIVE") : Error();
}

// DATA_LOSS if the file is not wholly sound. An empty one is.
absl::Status Catalog::Read(const std::string& geometry) {
  std::string pages;
  std::string application;
  std::string version;
  // That first pragma lets SQLite read what there is of a file that is cut short.
  MLA_RETURN_IF_ERROR(Execute("PRAGMA writable_schema = ON; PRAGMA page_count", &pages));
  MLA_RETURN_IF_ERROR(Execute("PRAGMA application_id", &application));
  MLA_RETURN_IF_ERROR(Execute("PRAGMA user_version", &version));
  if (pages == "0") return Execute("PRAGMA writable_schema = OFF");
  if (application != absl::StrCat(kApplicationId)) {
    return absl::DataLossError(path_ + " is not a store's directory");
  }
  if (version != absl::StrCat(kStoreVersion)) {
    return absl::InvalidArgumentError(absl::StrCat(path_, " has format version ", version,
                                                   ", and this server reads ", kStoreVersion));
  }
  absl::Status status = Scan("ASC");
  if (!status.ok()) Scan("DESC").IgnoreError();  // For the records beyond the damage.
  if (const auto stored = found_.find(kGeometry); stored == found_.end()) {
    status.Update(absl::DataLossError(path_ + " has lost its geometry"));
  } else if (stored->second != geometry) {
    return absl::InvalidArgumentError(absl::StrCat(path_, " was written with ",
                                                   stored->second.value_or(""),
                                                   ", but this server has ", geometry));
  }
  std::string verdict;
  MLA_RETURN_IF_ERROR(status);
  MLA_RETURN_IF_ERROR(Execute("PRAGMA writable_schema = OFF; PRAGMA integrity_check(1)", &verdict));
  return verdict == "ok" ? absl::OkStatus() : absl::DataLossError(path_ + ": " + verdict);
}

absl::Status Catalog::Scan(const char* order) {
  const Statement row =
      Prepare(database_.get(),
              absl::StrCat("SELECT name, body, checksum FROM records ORDER BY name ", order));
  if (row == nullptr) return Error();
  absl::Status status;
  int result = 0;
  while ((result = sqlite3_step(row.get())) == SQLITE_ROW) {
    std::string name = Column(row, 0);
    std::string body = Column(row, 1);
    if (static_cast<uint64_t>(sqlite3_column_int64(row.get(), 2)) == ChecksumOf(name, body)) {
      found_.emplace(std::move(name), std::move(body));
    } else {
      status = absl::DataLossError(path_ + " has a record with a wrong checksum");
    }
  }
  return result == SQLITE_DONE ? status : Error();
}

absl::Status Catalog::Create(const std::string& geometry) {
  found_[kGeometry] = geometry;
  MLA_RETURN_IF_ERROR(Execute(absl::StrCat("BEGIN; PRAGMA application_id = ", kApplicationId,
                                           "; PRAGMA user_version = ", kStoreVersion,
                                           "; CREATE TABLE records (name BLOB PRIMARY KEY, body "
                                           "BLOB, checksum INTEGER) WITHOUT ROWID")));
  return Change(found_);
}

absl::Status Catalog::Write(const Records& changes) {
  absl::Status status = Execute("BEGIN");
  if (status.ok()) status = Change(changes);
  if (!status.ok()) Execute("ROLLBACK").IgnoreError();  // SQLite may have done so already.
  return status;
}

// Commits the transaction that has begun.
absl::Status Catalog::Change(const Records& changes) {
  const Statement put = Prepare(database_.get(), "INSERT OR REPLACE INTO records VALUES (?, ?, ?)");
  const Statement erase = Prepare(database_.get(), "DELETE FROM records WHERE name = ?");
  if (put == nullptr || erase == nullptr) return Error();
  for (const auto& [name, body] : changes) {
    const Statement& statement = body ? put : erase;
    Bind(statement, 1, name);
    if (body) {
      Bind(put, 2, *body);
      sqlite3_bind_int64(put.get(), 3, static_cast<int64_t>(ChecksumOf(name, *body)));
    }
    if (sqlite3_step(statement.get()) != SQLITE_DONE) return Error();
    sqlite3_reset(statement.get());
  }
  return Execute("COMMIT");
}

// The other records are sound only for the geometry that they were written with.
uint64_t Catalog::ChecksumOf(const std::string& name, const std::string& body) const {
  return Checksum(body, Checksum(name, name == kGeometry ? 0 : seed_));
}

absl::Status Catalog::Execute(const std::string& sql, std::string* last_result) {
  const auto keep = [](void* result, int, char** values, char**) {
    if (result != nullptr && values[0] != nullptr) *static_cast<std::string*>(result) = values[0];
    return 0;
  };
  const int result = sqlite3_exec(database_.get(), sql.c_str(), keep, last_result, nullptr);
  return result == SQLITE_OK ? absl::OkStatus() : Error();
}

// Our statements are fixed, so SQLITE_ERROR means a table that is not as we made it.
absl::Status Catalog::Error() const {
  const int code = sqlite3_errcode(database_.get());
  const bool damaged = code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR;
  return {damaged ? absl::StatusCode::kDataLoss : absl::StatusCode::kUnavailable,
          absl::StrCat(path_, ": ", sqlite3_errmsg(database_.get()))};
}

}  // namespace mla
