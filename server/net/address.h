// Addresses to listen on.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace mla {

struct Address {
  std::string host;       // An IPv6 address keeps its brackets.
  int port = 0;           // 0 takes any that is free.
  std::string unix_path;  // An abstract name starts with a zero.

  bool is_unix() const { return !unix_path.empty(); }
  std::string ToString() const;
};

// Takes HOST:PORT, [IPV6]:PORT or unix:PATH.
absl::StatusOr<Address> ParseAddress(const std::string& text);

}  // namespace mla
