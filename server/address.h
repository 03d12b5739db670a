// Addresses to listen on.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace mla {

struct Address {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;      // 0 takes any that is free.
  std::string unix_path;

  bool is_unix() const { return !unix_path.empty(); }
  std::string ToString() const;
};

// Takes HOST:PORT, [IPV6]:PORT or unix:PATH.
absl::StatusOr<Address> ParseAddress(const std::string& text);

// Says why we could not listen on `address`, in plainer words than the libraries have. It also
// covers what gRPC would do without complaint: take over a live Unix socket, or settle for one of a
// name's addresses when another is busy.
absl::Status CheckCanListen(const Address& address);

}  // namespace mla
