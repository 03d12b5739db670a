#include "server/start_store.h"

#include "server/base/errors.h"
#include "server/cache/cache_layout.h"
#include "server/start_backend.h"

namespace mla {

absl::StatusOr<std::optional<OpenedStore>> OpenStore(const Flags& flags) {
  if (flags.store_dir.empty()) {
    if (flags.store_bytes > 0) {
      Log(LogLevel::kWarning, "--store-bytes does nothing without --store-dir");
    }
    return std::nullopt;
  }
  const BackendOptions pages = PagesOf(flags);
  if (pages.page_tokens < kMinHostPageTokens) {
    return InvalidRequest("--page-tokens is ", pages.page_tokens,
                          ", but --store-dir needs at least ", kMinHostPageTokens);
  }
  if (flags.store_bytes > 0 && flags.store_bytes < pages.dock_bytes()) {
    return InvalidRequest("--store-bytes is ", flags.store_bytes, ", less than one page of ",
                          pages.dock_bytes(), " bytes");
  }
  absl::StatusOr<OpenedStore> opened = OpenedStore::Open(flags.store_dir, pages);
  if (!opened.ok()) return Prefixed("--store-dir: ", opened.status());
  return *std::move(opened);
}

std::unique_ptr<Store> MakeStore(std::optional<OpenedStore> opened, const Flags& flags,
                                 const BackendOptions& layout,
                                 std::function<void(const absl::Status&)> on_fault) {
  if (!opened) return nullptr;
  const int64_t pages = flags.store_bytes > 0 ? flags.store_bytes / layout.dock_bytes()
                                              : 2 * (int64_t{layout.pages} + layout.host_pages);
  const auto log = [](const char* what, const absl::Status& error) {
    Log(LogLevel::kWarning, what, {{"error", std::string(error.message())}});
  };
  return std::make_unique<Store>(*std::move(opened),
                                 static_cast<int32_t>(std::min<int64_t>(pages, kMaxStorePages)),
                                 StoreObserver{log, std::move(on_fault)});
}

}  // namespace mla
