#include "server/net/address.h"

#include <sys/un.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace mla {
namespace {

constexpr size_t kMaxUnixPathBytes = sizeof(sockaddr_un::sun_path) - 1;

absl::StatusOr<Address> ParseUnixAddress(std::string path) {
  if (path.starts_with("///")) path.erase(0, 2);  // gRPC's other way to write an absolute path.
  if (path.empty() || path.size() > kMaxUnixPathBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("expected a path of 1 to ", kMaxUnixPathBytes, " bytes"));
  }
  // Clients read a target as a URI, and would look for some other file.
  if (path.starts_with("//") || path.find_first_of("?#%") != std::string::npos) {
    return absl::InvalidArgumentError("expected a path with no ?, # or % and no leading //");
  }
  return Address{.unix_path = std::move(path)};
}

bool IsHost(const std::string& host) {
  const bool bracketed = host.size() > 2 && host.front() == '[' && host.back() == ']';
  const absl::string_view name =
      absl::string_view(host).substr(bracketed, host.size() - 2 * bracketed);
  return !name.empty() && std::ranges::all_of(name, [&](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_' || (bracketed && c == ':');
  });
}

}  // namespace

std::string Address::ToString() const {
  return is_unix() ? "unix:" + unix_path : absl::StrCat(host, ":", port);
}

absl::StatusOr<Address> ParseAddress(const std::string& text) {
  if (text.starts_with("unix:")) return ParseUnixAddress(text.substr(std::strlen("unix:")));
  const size_t colon = text.rfind(':');
  Address address = {.host = text.substr(0, colon)};
  if (colon == std::string::npos || !IsHost(address.host) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return absl::InvalidArgumentError("expected HOST:PORT, with a port from 0 to 65535");
  }
  return address;
}

}  // namespace mla
