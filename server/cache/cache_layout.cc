#include "server/cache/cache_layout.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "absl/strings/str_cat.h"

namespace mla {
namespace {

// A sequence's extent is under four times its pages, and a fork has an extent of its own however
// much it shares. So the table gets many entries for each page: between 32 MiB and 512 MiB of them.
constexpr uint64_t kEntriesPerPage = 64;
constexpr uint64_t kMinTableEntries = 1 << 23;
constexpr uint64_t kMaxTableEntries = 1 << 27;

constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max();

}  // namespace

int64_t MaxCacheBytes(KvFormat format, int32_t layers, int32_t page_tokens, RowShape shape) {
  const int64_t page_rows = int64_t{layers} * page_tokens;
  return kMaxRows / page_rows * page_rows * PackedLayout(format, shape).row_bytes();
}

absl::StatusOr<BackendOptions> LayOutCache(KvFormat format, int32_t layers, int32_t page_tokens,
                                           int64_t cache_bytes, RowShape shape) {
  const int64_t page_rows = int64_t{layers} * page_tokens;
  const int64_t page_bytes = page_rows * PackedLayout(format, shape).row_bytes();
  const int64_t pages = cache_bytes / page_bytes;
  if (pages < 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--cache-bytes is ", cache_bytes, ", less than one page of ", page_bytes, " bytes"));
  }
  if (pages > kMaxRows / page_rows) {
    return absl::InvalidArgumentError(
        absl::StrCat("--cache-bytes is ", cache_bytes, ", above the ",
                     MaxCacheBytes(format, layers, page_tokens, shape), " that 2^31 rows take"));
  }
  const uint64_t entries =
      std::clamp(std::bit_ceil(pages * kEntriesPerPage), kMinTableEntries, kMaxTableEntries);
  return BackendOptions{.format = format,
                        .layers = layers,
                        .page_tokens = page_tokens,
                        .pages = static_cast<int32_t>(pages),
                        .table_entries = static_cast<int32_t>(entries),
                        .shape = shape};
}

}  // namespace mla
