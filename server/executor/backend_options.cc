#include "server/executor/backend_options.h"

#include <bit>
#include <limits>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

constexpr int64_t kMaxStagingBytes = int64_t{1} << 30;
constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

absl::Status CheckRange(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", value, ", expected ", low, " to ", high));
}

absl::Status CheckPool(const PoolOptions& pool, int32_t pages) {
  const int32_t page_rows = pool.rows.page_tokens();
  MLA_RETURN_IF_ERROR(CheckRange("the rows on a page", page_rows, 1, kMaxPageTokens));
  if (PackedLayout(pool.rows.format, pool.rows).Paged(page_rows) != pool.rows) {
    return absl::InvalidArgumentError("a pool's rows are not a packed layout");
  }
  MLA_RETURN_IF_ERROR(CheckRange("layers", pool.layers, 1, kMaxIndex));
  return CheckRange("pages", pages, 1, kMaxIndex / pool.layers / page_rows);
}

}  // namespace

std::vector<PoolOptions> BackendOptions::pools() const {
  std::vector<PoolOptions> all = {{rows(), layers}};
  for (const PoolOptions& pool : more_pools) all.push_back(pool);
  if (const auto keyed = static_cast<int32_t>(index_layers.size()); keyed > 0) {
    all.push_back({kIndexKeyRows.Paged(page_tokens), keyed, /*attended=*/false});
  }
  return all;
}

int64_t BackendOptions::page_bytes() const {
  int64_t bytes = 0;
  for (const PoolOptions& pool : pools()) {
    bytes += int64_t{pool.layers} * pool.rows.page_stride * pool.rows.row_bytes();
  }
  return bytes;
}

absl::Status CheckOptions(const BackendOptions& options) {
  MLA_RETURN_IF_ERROR(CheckRange("page_tokens", options.page_tokens, 1, kMaxPageTokens));
  if (!std::has_single_bit(static_cast<uint32_t>(options.page_tokens))) {
    return absl::InvalidArgumentError(
        absl::StrCat("page_tokens is ", options.page_tokens, ", expected a power of two"));
  }
  for (const PoolOptions& pool : options.pools())
    MLA_RETURN_IF_ERROR(CheckPool(pool, options.pages));
  MLA_RETURN_IF_ERROR(CheckRange("table_entries", options.table_entries, 1, kMaxIndex));
  return CheckRange("staging_bytes", options.staging_bytes, kMinStagingBytes, kMaxStagingBytes);
}

}  // namespace mla
