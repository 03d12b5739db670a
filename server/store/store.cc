#include "server/store/store.h"

#include "kernels/base/status_macros.h"
#include "server/store/records.h"

namespace mla {
namespace {

// What one step copies for the store, while other calls wait. A guess.
constexpr int64_t kBatchBytes = int64_t{8} << 20;
// A running sequence may write to several pages between steps, and a save must gain on it.
constexpr int64_t kLeastBatchPages = 4;
constexpr int64_t kMostBatchPages = 256;
constexpr int32_t kLoaders = 3;

}  // namespace

absl::StatusOr<OpenedStore> OpenedStore::Open(const std::string& path,
                                              const BackendOptions& layout) {
  MLA_ASSIGN_OR_RETURN(Folder folder, Folder::Open(path));
  MLA_ASSIGN_OR_RETURN(Catalog catalog, Catalog::Open(folder, GeometryOf(layout)));
  return OpenedStore{std::move(folder), std::move(catalog)};
}

// A batch for the saver, and one for each loader.
int32_t DocksFor(const BackendOptions& layout) {
  return (kLoaders + 1) * static_cast<int32_t>(std::clamp(kBatchBytes / layout.page_bytes(),
                                                          kLeastBatchPages, kMostBatchPages));
}

Store::Store(OpenedStore opened, int32_t most_pages, StoreObserver observer)
    : parts_{std::move(opened.folder), std::move(observer), Shelves(most_pages)},
      damage_(opened.catalog.damage()),
      ledger_(parts_, std::move(opened.catalog)) {}

absl::Status Store::Start(Engine& engine, Backend& backend, const BackendOptions& layout) {
  if (!damage_.empty()) {
    ++parts_.totals.damages;
    parts_.observer.on_error("set the store's directory aside", absl::DataLossError(damage_));
  }
  MLA_ASSIGN_OR_RETURN(const StoreContents contents, ledger_.Open(layout));
  MLA_RETURN_IF_ERROR(engine.Restore(contents));
  parts_.totals.restored_sequences = std::ssize(contents.sequences);
  const int32_t batch = layout.docks / (kLoaders + 1);
  const int64_t bytes = layout.dock_bytes();
  std::vector<Dock> docks;
  for (int32_t first = 0; first < layout.docks; first += batch) {
    docks.push_back({engine, backend.docks().subspan(first * bytes, batch * bytes),
                     layout.page_bytes(), bytes, layout.host_pages + first});
  }
  saver_ = std::make_unique<Saver>(parts_, ledger_, docks.back());
  docks.pop_back();
  loader_ = std::make_unique<Loader>(parts_, docks);
  return absl::OkStatus();
}

}  // namespace mla
