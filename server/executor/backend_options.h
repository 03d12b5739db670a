// The sizes of a backend's pools, page table and staging.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kernels/index_args.h"
#include "kernels/plan/plan.h"
#include "kernels/rows/format.h"

namespace mla {

// Rows of one kind. A page number means the same page in every pool, so one page table serves them
// all, and forks and rollbacks cover them all. A pool whose rows each stand for several tokens has
// fewer rows on a page.
struct PoolOptions {
  RowLayout rows;  // Packed and Paged, of a shape that the device has.
  int32_t layers;
  bool attended = true;  // Otherwise it holds index keys.
};

// So that a layer's scales on a page are a multiple of 16 bytes, as pinned copies need.
inline constexpr int32_t kMinHostPageTokens = 8;

// A dock starts at a multiple of this and is as long as one, so that a disk can use it directly.
inline constexpr int64_t kDockAlignment = 4096;

// Enough for one item's queries or outputs.
inline constexpr int64_t kMinStagingBytes = int64_t{2} << 20;

struct BackendOptions {
  // These three and `shape` describe pool 0.
  KvFormat format = KvFormat::kFp8;
  int32_t layers = 1;
  int32_t page_tokens = 64;  // A power of two, up to kMaxPageTokens.

  int32_t pages = 0;          // Each pool must have fewer than 2^31 slots.
  int32_t table_entries = 0;  // The size of the page table, which all sequences share.
  // Of each staging buffer: at least 2 MiB, and enough for one item's queries or outputs. A step
  // that needs more passes through in several chunks.
  int64_t staging_bytes = int64_t{32} << 20;
  std::vector<PoolOptions> more_pools;  // Numbered from 1.
  PlanMode plan_mode = PlanMode::kFastest;
  RowShape shape = kDefaultShape;
  int32_t host_pages = 0;  // Of the host tier, which needs pages of kMinHostPageTokens or more.
  // More berths after those, for pages on their way to and from the store. They need such pages
  // too.
  int32_t docks = 0;
  // Rising. If there are any, a last pool holds their index keys, with a layer for each of them.
  std::vector<int32_t> index_layers;

  RowLayout rows() const { return PackedLayout(format, shape).Paged(page_tokens); }
  std::vector<PoolOptions> pools() const;
  int32_t key_pool() const { return static_cast<int32_t>(more_pools.size()) + 1; }
  bool HasKeys(int32_t layer) const { return std::ranges::binary_search(index_layers, layer); }
  int64_t page_bytes() const;  // In all pools and layers.
  int64_t dock_bytes() const {
    return (page_bytes() + kDockAlignment - 1) / kDockAlignment * kDockAlignment;
  }
  // Layer l of `pool` starts at slot l times this.
  int32_t LayerSlots(const PoolOptions& pool) const { return pages * pool.rows.page_stride; }
};

// INVALID_ARGUMENT that names the first option that is out of range.
absl::Status CheckOptions(const BackendOptions& options);

}  // namespace mla
