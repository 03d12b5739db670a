#include "server/service/region_socket.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"
#include "mla/v1/decode.pb.h"

namespace mla {
namespace {

// How long a connection may hold a descriptor without having sent its request.
constexpr std::chrono::seconds kRequestTime(5);
// Those beyond max_regions are there to be told so. Any more wait to be accepted.
constexpr size_t kMaxConnections = Regions::kMaxRegions + 64;

}  // namespace

RegionSocket::File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

RegionSocket::RegionSocket(Backend& backend, Options options)
    : options_(std::move(options)),
      listener_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      regions_(backend, options_.limit_bytes, [this] { eventfd_write(wake_.get(), 1); }) {}

absl::StatusOr<std::unique_ptr<RegionSocket>> RegionSocket::Start(Backend& backend,
                                                                  Options options) {
  std::unique_ptr<RegionSocket> socket(new RegionSocket(backend, std::move(options)));
  MLA_RETURN_IF_ERROR(socket->Listen());
  socket->thread_ = std::thread(&RegionSocket::Run, socket.get());
  return socket;
}

RegionSocket::~RegionSocket() {
  stopping_ = true;
  eventfd_write(wake_.get(), 1);
  if (thread_.joinable()) thread_.join();
  if (!path_.empty()) unlink(path_.c_str());
  for (const Connection& connection : connections_) {
    if (connection.region) regions_.Unregister(*connection.region);
  }
}

absl::Status RegionSocket::Listen() {
  const bool is_file = options_.listen.is_unix();
  const std::string name =
      is_file ? options_.listen.unix_path + ".shm" : "mla-" + options_.instance_id;
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (name.size() >= sizeof address.sun_path) {
    return absl::InvalidArgumentError(absl::StrCat("the path ", name, " has ", name.size(),
                                                   " bytes, expected at most ",
                                                   sizeof address.sun_path - 1));
  }
  if (is_file) {
    MLA_RETURN_IF_ERROR(CheckCanListen({.unix_path = name}));
    unlink(name.c_str());  // Left by a server that was killed, if it is there.
  }
  // A path ends with a zero, and an abstract name starts with one.
  name.copy(address.sun_path + (is_file ? 0 : 1), name.size());
  const socklen_t size = offsetof(sockaddr_un, sun_path) + name.size() + 1;
  if (wake_.get() < 0 || listener_.get() < 0 ||
      bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), size) != 0 ||
      listen(listener_.get(), SOMAXCONN) != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", name, ": ", std::strerror(errno)));
  }
  if (is_file) path_ = name;
  return absl::OkStatus();
}

void RegionSocket::Run() {
  pthread_setname_np(pthread_self(), "mla-regions");
  std::vector<pollfd> watched;
  while (!stopping_) {
    watched.clear();
    int timeout_ms = -1;
    for (const Connection& connection : connections_) {
      watched.push_back({connection.socket.get(), POLLIN});
      if (!connection.region) timeout_ms = 1000;
    }
    watched.push_back({wake_.get(), POLLIN});
    watched.push_back({connections_.size() < kMaxConnections ? listener_.get() : -1, POLLIN});
    if (poll(watched.data(), watched.size(), timeout_ms) < 0) continue;

    const auto now = std::chrono::steady_clock::now();
    auto event = watched.begin();
    for (auto connection = connections_.begin(); connection != connections_.end(); ++event) {
      const bool stays = event->revents != 0
                             ? OnReadable(*connection)
                             : connection->region || now < connection->accepted + kRequestTime;
      connection = stays ? std::next(connection) : connections_.erase(connection);
    }
    if (eventfd_t count = 0; eventfd_read(wake_.get(), &count) == 0) FreeUnused();
    if (watched.back().revents != 0) Accept();
  }
}

void RegionSocket::Accept() {
  const int socket = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (socket >= 0) {
    connections_.emplace_back(socket);
  } else {
    // Out of descriptors, most likely, and the listener will be ready again at once.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

bool RegionSocket::OnReadable(Connection& connection) {
  if (connection.region) {
    regions_.Unregister(*connection.region);
    FreeUnused();
    return false;
  }
  const absl::StatusOr<uint64_t> region = ReceiveRegion(connection.socket.get());
  options_.on_usage(regions_.usage());
  v1::RegisterRegionResponse response;
  response.set_code(static_cast<uint32_t>(region.status().code()));
  response.set_message(std::string(region.status().message()));
  if (region.ok()) {
    connection.region = *region;
    response.set_region_id(*region);
  }
  // If the caller has gone, the next poll says so.
  const std::string reply = response.SerializeAsString();
  send(connection.socket.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
  return region.ok();
}

absl::StatusOr<uint64_t> RegionSocket::ReceiveRegion(int socket) {
  std::array<char, 256> text = {};
  iovec buffer = {text.data(), text.size()};
  // With room for exactly one descriptor, the kernel closes any others.
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr message = {.msg_iov = &buffer,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  int descriptor = -1;
  if (const cmsghdr* header = size < 0 ? nullptr : CMSG_FIRSTHDR(&message);
      header != nullptr && header->cmsg_type == SCM_RIGHTS &&
      header->cmsg_len == CMSG_LEN(sizeof(int))) {
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
  }
  const File file(descriptor);

  v1::RegisterRegionRequest request;
  if (descriptor < 0 || (message.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) != 0 ||
      !request.ParseFromArray(text.data(), static_cast<int>(size))) {
    return absl::InvalidArgumentError(absl::StrCat("expected a RegisterRegionRequest of at most ",
                                                   text.size(), " bytes, with one descriptor"));
  }
  if (request.instance_id() != options_.instance_id) {
    return absl::FailedPreconditionError(
        absl::StrCat("instance_id is \"", absl::CEscape(request.instance_id()),
                     "\", but this server's is \"", options_.instance_id, "\""));
  }
  return regions_.Register(file.get());
}

void RegionSocket::FreeUnused() {
  regions_.FreeUnused();
  options_.on_usage(regions_.usage());
}

}  // namespace mla
