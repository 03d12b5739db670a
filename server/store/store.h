// The cache's copy on disk. docs/store.md has its promises and its format.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/store/ledger.h"
#include "server/store/loader.h"
#include "server/store/saver.h"

namespace mla {

// A folder that has been locked, and found to suit the server's pages.
struct OpenedStore {
  // Quick, and needs none of the layout's sizes. A store that it refuses is left as it is.
  static absl::StatusOr<OpenedStore> Open(const std::string& path, const BackendOptions& layout);

  Folder folder;
  Catalog catalog;
};

// What BackendOptions::docks must be for a store.
int32_t DocksFor(const BackendOptions& layout);

// Give it to the engine as its link, and Start it before the engine's thread. That thread must
// have ended before it is destroyed, and a save before the engine is.
class Store final : public StoreLink {
 public:
  Store(OpenedStore opened, int32_t most_pages, StoreObserver observer);

  // Gives the engine all that is stored. No page is read until a call needs it.
  absl::Status Start(Engine& engine, Backend& backend, const BackendOptions& layout);

  Saver& saver() { return *saver_; }
  const StoreTotals& totals() const { return parts_.totals; }
  const Shelves& shelves() const { return parts_.shelves; }

  int32_t most_pages() const override { return parts_.shelves.limit(); }
  void Hold(int32_t shelf) override { parts_.shelves.Hold(shelf); }
  void LetGo(int32_t shelf) override { parts_.shelves.LetGo(shelf); }
  void Load(int32_t shelf) override { loader_->Load(shelf); }
  void Note(SequenceId id, const Standing* standing) override { ledger_.Note(id, standing); }
  uint64_t notes() const override { return ledger_.notes(); }
  uint64_t lasting_notes() const override { return ledger_.lasting_notes(); }

 private:
  StoreParts parts_;
  const std::string damage_;
  Ledger ledger_;
  std::unique_ptr<Loader> loader_;
  std::unique_ptr<Saver> saver_;
};

}  // namespace mla
