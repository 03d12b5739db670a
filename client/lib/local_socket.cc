#include "local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <thread>

#include "absl/strings/str_cat.h"
#include "forks.h"
#include "kernels/base/status_macros.h"
#include "poller.h"
#include "reasons.h"

namespace mla {
namespace {

// The socket's own timeout is only the interval at which patience is checked, since a signal would
// start it anew.
constexpr timeval kPatienceInterval = {0, 50'000};
constexpr size_t kMaxReplyBytes = 16 << 10;

absl::Status SocketError(absl::StatusCode code, absl::string_view what) {
  const int error = errno;
  if (error == EAGAIN) {
    return absl::DeadlineExceededError(absl::StrCat(what, ": the server does not answer"));
  }
  if (error == ECANCELED) return absl::CancelledError(absl::StrCat(what, ": the call was stopped"));
  return {code, absl::StrCat(what, ": ", std::strerror(error))};
}

// Fails with EAGAIN at the deadline, and with ECANCELED at a stop.
template <typename SystemCall>
ssize_t Persist(const LocalSocket::Patience& patience, SystemCall call) {
  for (;;) {
    const ssize_t result = call();
    if (result >= 0 || (errno != EINTR && errno != EAGAIN)) return result;
    errno = patience.stop.stop_requested() ? ECANCELED : EAGAIN;
    if (errno == ECANCELED || LocalSocket::Clock::now() >= patience.deadline) return -1;
  }
}

// An abstract name starts with a zero.
std::string SocketName(const std::string& target, const std::string& instance_id) {
  if (!target.starts_with("unix:")) return std::string(1, '\0') + "mla-" + instance_id;
  return target.substr(std::strlen(target.starts_with("unix:///") ? "unix://" : "unix:")) + ".shm";
}

}  // namespace

// One on a Unix socket needs a link to the server's own socket for regions.
bool LocalSocket::MayBeProxied(const std::string& target) {
  std::error_code ignored;
  return !target.starts_with("unix:") ||
         std::filesystem::is_symlink(SocketName(target, ""), ignored);
}

LocalSocket::LocalSocket() : socket_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {}

LocalSocket::~LocalSocket() {
  if (socket_ < 0) return;
  // A forked child holds the socket open too, so closing it alone would not tell the server.
  if (!InForkedChild()) shutdown(socket_, SHUT_RDWR);
  close(socket_);
}

absl::StatusOr<uint64_t> LocalSocket::Open(const std::string& target,
                                           const v1::RegisterRegionRequest& request, int file,
                                           const Patience& patience) {
  MLA_RETURN_IF_ERROR(Connect(SocketName(target, request.instance_id()), patience));
  v1::RegisterRegionResponse response;
  MLA_RETURN_IF_ERROR(Exchange(request.SerializeAsString(), response, patience, file));
  MLA_RETURN_IF_ERROR(MakeStatus(response.code(), response.message(), response.reason()));
  return response.region_id();
}

absl::Status LocalSocket::Exchange(const std::string& request, google::protobuf::Message& reply,
                                   const Patience& patience, int file) {
  iovec buffer = {const_cast<char*>(request.data()), request.size()};
  msghdr message = {.msg_iov = &buffer, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof file)> control = {};
  if (file >= 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof file);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &file, sizeof file);
  }
  std::array<char, kMaxReplyBytes> packet;
  ssize_t size = Persist(patience, [&] { return sendmsg(socket_, &message, MSG_NOSIGNAL); });
  if (size >= 0) {
    Spin(patience);
    size = Persist(patience, [&] { return recv(socket_, packet.data(), packet.size(), 0); });
  }
  constexpr absl::string_view kWhat = "no reply on the server's socket for shared memory";
  if (size < 0) return SocketError(absl::StatusCode::kUnavailable, kWhat);
  if (size == 0 || !reply.ParseFromArray(packet.data(), static_cast<int>(size))) {
    return absl::UnavailableError(absl::StrCat(kWhat, ": the server gave no valid answer"));
  }
  return absl::OkStatus();
}

absl::Status LocalSocket::HangUp(const Patience& patience) {
  shutdown(socket_, SHUT_WR);
  char unused = 0;
  if (Persist(patience, [&] { return recv(socket_, &unused, 1, 0); }) >= 0 || errno == ECONNRESET) {
    return absl::OkStatus();
  }
  return SocketError(absl::StatusCode::kUnavailable, "cannot unregister the region");
}

absl::Status LocalSocket::Connect(const std::string& name, const Patience& patience) {
  const bool abstract = name.starts_with('\0');
  const std::string what = "cannot reach the server's socket for shared memory, " +
                           (abstract ? "@" + name.substr(1) : name) +
                           ", which serves only its own host";
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (name.size() >= sizeof address.sun_path) {
    return absl::InvalidArgumentError(what + ": the name is too long");
  }
  name.copy(address.sun_path, name.size());
  const socklen_t size = offsetof(sockaddr_un, sun_path) + name.size();
  const timeval& limit = kPatienceInterval;
  if (socket_ < 0 || setsockopt(socket_, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) != 0 ||
      setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) != 0 ||
      Persist(
          patience,
          [&] { return connect(socket_, reinterpret_cast<sockaddr*>(&address), size); }) != 0) {
    return SocketError(absl::StatusCode::kFailedPrecondition, what);
  }
  return absl::OkStatus();
}

void LocalSocket::Spin(const Patience& patience) const {
  static std::atomic<int> spinners = 0;
  const Clock::time_point end = std::min(patience.deadline, Clock::now() + patience.spin_time);
  if (++spinners <= Poller::kMaxPollers) {
    pollfd watched = {socket_, POLLIN};
    while (Clock::now() < end && !patience.stop.stop_requested() && poll(&watched, 1, 0) == 0) {
      std::this_thread::yield();
    }
  }
  --spinners;
}

}  // namespace mla
