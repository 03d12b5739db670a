#include "server/net/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace mla {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

// Adds a socket to `files` and returns 0, or returns errno.
int Listen(const sockaddr* address, socklen_t size, int type, std::vector<File>& files) {
  File file(socket(address->sa_family, type | kSocketFlags, 0));
  if (file.get() < 0) return errno;
  const int on = 1;
  const int off = 0;
  setsockopt(file.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (address->sa_family == AF_INET6) {
    setsockopt(file.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  }
  if (bind(file.get(), address, size) != 0 || listen(file.get(), SOMAXCONN) != 0) return errno;
  files.push_back(std::move(file));
  return 0;
}

in_port_t& PortOf(sockaddr* address) {
  return address->sa_family == AF_INET ? reinterpret_cast<sockaddr_in*>(address)->sin_port
                                       : reinterpret_cast<sockaddr_in6*>(address)->sin6_port;
}

bool IsLoopback(const sockaddr* address) {
  if (address->sa_family == AF_INET) {
    return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr) >> 24 == 127;
  }
  return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
}

}  // namespace

absl::StatusOr<ListeningSockets> ListeningSockets::Open(const Address& address, int type) {
  ListeningSockets sockets(address);
  const std::string problem = address.is_unix() ? sockets.OpenUnix(type) : sockets.OpenTcp();
  if (problem.empty()) return sockets;
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", address.ToString(), ": ", problem));
}

ListeningSockets::~ListeningSockets() {
  if (!files_.empty() && address_.is_unix()) unlink(address_.unix_path.c_str());
}

std::string ListeningSockets::OpenUnix(int type) {
  const std::string& path = address_.unix_path;
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return absl::StrCat("the path has ", path.size(), " bytes, expected at most ",
                        sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const socklen_t size = offsetof(sockaddr_un, sun_path) + path.size();
  if (struct stat file = {}; stat(path.c_str(), &file) == 0) {
    if (!S_ISSOCK(file.st_mode)) return "it exists and is not a socket";
    const File probe(socket(AF_UNIX, type | kSocketFlags, 0));
    if (connect(probe.get(), generic, size) == 0 || errno == EAGAIN || errno == EPROTOTYPE) {
      return std::strerror(EADDRINUSE);
    }
    if (errno != ECONNREFUSED) return std::strerror(errno);
    unlink(path.c_str());
  }
  const int error = Listen(generic, size, type, files_);
  return error == 0 ? "" : std::strerror(error);
}

std::string ListeningSockets::OpenTcp() {
  std::string host = address_.host;
  if (host.front() == '[') host = host.substr(1, host.size() - 2);
  const bool wildcard = host == "0.0.0.0" || host == "::";
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV | AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(wildcard ? nullptr : host.c_str(), "0", &hints, &found)) {
    return gai_strerror(error);
  }
  const absl::Cleanup freer = [&] { freeaddrinfo(found); };
  std::vector<addrinfo*> candidates;
  std::set<std::string> seen;  // A hosts file may name an address twice.
  for (addrinfo* each = found; each != nullptr; each = each->ai_next) {
    if (seen.emplace(reinterpret_cast<char*>(each->ai_addr), each->ai_addrlen).second) {
      candidates.push_back(each);
    }
  }
  std::ranges::partition(candidates, [](auto* each) { return each->ai_family == AF_INET6; });

  int error = 0;
  for (const addrinfo* each : candidates) {
    PortOf(each->ai_addr) = htons(address_.port);
    error = Listen(each->ai_addr, each->ai_addrlen, SOCK_STREAM, files_);
    if (error == EADDRINUSE) return std::strerror(error);
    if (error != 0) continue;
    socklen_t size = each->ai_addrlen;
    getsockname(files_.back().get(), each->ai_addr, &size);
    address_.port = ntohs(PortOf(each->ai_addr));
    is_local_ = is_local_ && IsLoopback(each->ai_addr);
    if (wildcard) break;
  }
  return files_.empty() ? std::strerror(error) : "";
}

int AcceptConnection(int listener) {
  const int socket = accept4(listener, nullptr, nullptr, kSocketFlags);
  if (socket < 0 && errno != EAGAIN && errno != ECONNABORTED) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return socket;
}

}  // namespace mla
