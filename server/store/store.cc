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

}  // namespace

absl::StatusOr<OpenedStore> OpenedStore::Open(const std::string& path,
                                              const BackendOptions& layout) {
  MLA_ASSIGN_OR_RETURN(Folder folder, Folder::Open(path));
  MLA_ASSIGN_OR_RETURN(Catalog catalog, Catalog::Open(folder, GeometryOf(layout)));
  return OpenedStore{std::move(folder), std::move(catalog)};
}

// A batch for the saver, and one for the loader.
int32_t DocksFor(const BackendOptions& layout) {
  return 2 * static_cast<int32_t>(
                 std::clamp(kBatchBytes / layout.page_bytes(), kLeastBatchPages, kMostBatchPages));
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
  const std::span<uint8_t> memory = backend.docks();
  const auto dock = [&](int32_t half) {
    return Dock{engine, memory.subspan(half * memory.size() / 2, memory.size() / 2),
                layout.page_bytes(), layout.host_pages + half * layout.docks / 2};
  };
  loader_ = std::make_unique<Loader>(parts_, dock(0));
  saver_ = std::make_unique<Saver>(parts_, ledger_, dock(1));
  return absl::OkStatus();
}

}  // namespace mla
