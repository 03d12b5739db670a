// How a prompt's pages are known to a server's prefix cache, which never sees its tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace mla {

inline constexpr size_t kPageKeyBytes = 32;

// Read only during the call that it is given to.
struct Prompt {
  std::span<const uint32_t> tokens;
  // All else that its rows depend on, or that must keep them apart: the model, and the tenant.
  // Prompts in different namespaces never match.
  std::string prefix_namespace = {};
};

// The keys of its full pages, end to end, as the Python client derives them. Each is the SHA-256 of
// the key before it and its page's tokens. A Decoder does this itself.
absl::StatusOr<std::string> PageKeysOf(const Prompt& prompt, uint32_t page_tokens);

}  // namespace mla
