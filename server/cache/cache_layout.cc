#include "server/cache/cache_layout.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

// A sequence's extent is under four times its pages, and a fork has an extent of its own however
// much it shares. So the table gets many entries for each page: between 32 MiB and 512 MiB of them.
constexpr uint64_t kEntriesPerPage = 64;
constexpr uint64_t kMinTableEntries = 1 << 23;
constexpr uint64_t kMaxTableEntries = 1 << 27;

constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxHostPages = kMaxTableEntries / 8;

// One berth is always kept free, for pages that change places.
absl::Status CheckHostTier(const BackendOptions& layout, int64_t host_bytes) {
  if (layout.page_tokens < kMinHostPageTokens) {
    return absl::InvalidArgumentError(absl::StrCat("--page-tokens is ", layout.page_tokens,
                                                   ", but --host-cache-bytes needs at least ",
                                                   kMinHostPageTokens));
  }
  const int64_t pages = host_bytes / layout.page_bytes();
  if (pages >= 2 && pages <= kMaxHostPages) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("--host-cache-bytes is ", host_bytes,
                                                 ", expected 2 to ", kMaxHostPages, " pages of ",
                                                 layout.page_bytes(), " bytes"));
}

}  // namespace

int64_t MaxCacheBytes(const BackendOptions& pages) {
  return kMaxRows / (int64_t{pages.layers} * pages.page_tokens) * pages.page_bytes();
}

absl::StatusOr<BackendOptions> LayOutCache(BackendOptions layout, int64_t cache_bytes,
                                           int64_t host_bytes) {
  const int64_t page_bytes = layout.page_bytes();
  const int64_t pages = cache_bytes / page_bytes;
  if (pages < 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--cache-bytes is ", cache_bytes, ", less than one page of ", page_bytes, " bytes"));
  }
  if (pages * page_bytes > MaxCacheBytes(layout)) {
    return absl::InvalidArgumentError(absl::StrCat("--cache-bytes is ", cache_bytes, ", above the ",
                                                   MaxCacheBytes(layout), " that 2^31 rows take"));
  }
  if (host_bytes > 0) MLA_RETURN_IF_ERROR(CheckHostTier(layout, host_bytes));
  layout.pages = static_cast<int32_t>(pages);
  layout.host_pages = static_cast<int32_t>(host_bytes / page_bytes);
  const uint64_t entries = std::bit_ceil((pages + layout.host_pages) * kEntriesPerPage);
  layout.table_entries =
      static_cast<int32_t>(std::clamp(entries, kMinTableEntries, kMaxTableEntries));
  return layout;
}

}  // namespace mla
