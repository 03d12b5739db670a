#include "server/address.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/cleanup/cleanup.h"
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

// Returns errno, or 0.
int TryBind(int family, const sockaddr* address, socklen_t size) {
  const int probe = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return errno;
  const absl::Cleanup closer = [&] { close(probe); };
  const int on = 1;
  setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  return bind(probe, address, size) == 0 ? 0 : errno;
}

// These two return what is wrong, or nothing.
std::string UnixProblem(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, kMaxUnixPathBytes);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  struct stat file = {};
  if (stat(path.c_str(), &file) != 0) {
    if (const int error = TryBind(AF_UNIX, generic, sizeof address)) return std::strerror(error);
    unlink(path.c_str());
    return "";
  }
  if (!S_ISSOCK(file.st_mode)) return "it exists and is not a socket";
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (probe < 0) return std::strerror(errno);
  const absl::Cleanup closer = [&] { close(probe); };
  if (connect(probe, generic, sizeof address) == 0 || errno == EAGAIN) {
    return std::strerror(EADDRINUSE);
  }
  // A socket that refuses is left from a server that was killed, and will be replaced.
  return errno == ECONNREFUSED ? "" : std::strerror(errno);
}

std::string TcpProblem(std::string host, int port) {
  if (host.front() == '[') host = host.substr(1, host.size() - 2);
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    return gai_strerror(error);
  }
  const absl::Cleanup freer = [&] { freeaddrinfo(found); };
  int error = 0;
  bool any_bound = false;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    error = TryBind(each->ai_family, each->ai_addr, each->ai_addrlen);
    if (error == EADDRINUSE) return std::strerror(error);
    any_bound = any_bound || error == 0;
  }
  return any_bound ? "" : std::strerror(error);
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

absl::Status CheckCanListen(const Address& address) {
  const std::string problem =
      address.is_unix() ? UnixProblem(address.unix_path) : TcpProblem(address.host, address.port);
  if (problem.empty()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", address.ToString(), ": ", problem));
}

}  // namespace mla
