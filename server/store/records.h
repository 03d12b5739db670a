// The names and bodies of the directory's records. docs/store.md has the format.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/cache/cache.h"
#include "server/cache/stored.h"
#include "server/executor/backend_options.h"
#include "server/store/shelves.h"

namespace mla {

inline constexpr absl::string_view kSequenceRecord = "sequence/";  // And its id.
inline constexpr absl::string_view kPrefixRecord = "prefixes/";    // And ten digits.
inline constexpr size_t kPagesInPrefixRecord = 256;

// The flags that decide what a page's bytes mean.
std::string GeometryOf(const BackendOptions& layout);

// At least the bytes of the records for all that `cache` holds.
int64_t RecordBytes(Cache& cache);

// A body names shelves with their checksums, which these take from `shelves` and put there.
// Decoding gives nothing for a body that is not well formed.
std::string EncodeSequence(const StoredSequence& sequence, const Shelves& shelves);
std::optional<StoredSequence> DecodeSequence(const std::string& body, const BackendOptions& layout,
                                             Shelves& shelves);
std::string EncodePrefixes(std::span<const PublishedPage> pages, const Shelves& shelves);
std::vector<PublishedPage> DecodePrefixes(const std::string& body, Shelves& shelves);

}  // namespace mla
