// The size and shape of the cache, and the limits that follow from them.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/executor/backend_options.h"

namespace mla {

inline constexpr int32_t kMaxLayers = 256;
inline constexpr int32_t kMaxItems = 1024;
inline constexpr int32_t kMaxItemTokens = 8192;  // Query tokens.
inline constexpr int32_t kMaxTreeTokens = 64;
inline constexpr int32_t kMaxSequenceTokens = 1 << 20;
inline constexpr int32_t kMaxSequences = 1 << 16;
inline constexpr int32_t kMaxListedSequences = 1000;  // In one reply.
inline constexpr int32_t kMaxPageKeys = 1 << 15;      // In one message.
inline constexpr int32_t kMaxStorePages = 1 << 26;
inline constexpr int32_t kMaxSequenceIdBytes = 256;
inline constexpr int64_t kMaxMessageBytes = int64_t{256} << 20;
// What a reply's tensors may take: the rest is for its tags and lengths.
inline constexpr int64_t kTensorFramingBytes = 32;
inline constexpr int64_t kMaxReplyTensorBytes = kMaxMessageBytes - kTensorFramingBytes;

// The most rows that one reply can carry.
constexpr int64_t MaxReadRows(const RowLayout& rows) {
  return kMaxReplyTensorBytes / rows.row_bytes();
}

// The most that a cache of such pages can hold: 2^31 rows, rounded down to whole pages.
int64_t MaxCacheBytes(const BackendOptions& pages);

// Completes `layout`, which describes a page, with as many as fit in each tier and a page table to
// suit. Errors name the server's flags.
absl::StatusOr<BackendOptions> LayOutCache(BackendOptions layout, int64_t cache_bytes,
                                           int64_t host_bytes = 0);

}  // namespace mla
