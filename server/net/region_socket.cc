#include "server/net/region_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <random>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "mla/v1/decode.pb.h"
#include "server/base/errors.h"

namespace mla {
namespace {

// How long a connection may hold a descriptor without having sent its request.
constexpr std::chrono::seconds kRequestTime(5);

uint64_t RandomKey() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>(1)(random);
}

}  // namespace

RegionSocket::RegionSocket(Backend& backend, Options options)
    : options_(std::move(options)),
      direct_stream_key_(RandomKey()),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      regions_(backend, options_.limit_bytes, [this] { eventfd_write(wake_.get(), 1); }) {}

absl::StatusOr<std::unique_ptr<RegionSocket>> RegionSocket::Open(Backend& backend,
                                                                 Options options) {
  std::unique_ptr<RegionSocket> socket(new RegionSocket(backend, std::move(options)));
  MLA_RETURN_IF_ERROR(socket->Listen());
  return socket;
}

RegionSocket::~RegionSocket() {
  for (const Connection& connection : connections_) {
    if (connection.region) regions_.Unregister(*connection.region);
  }
}

absl::Status RegionSocket::Listen() {
  if (wake_.get() < 0) return absl::ErrnoToStatus(errno, "eventfd");
  for (const Address& address : options_.listen) {
    const std::string name = address.is_unix()
                                 ? address.unix_path + ".shm"
                                 : std::string(1, '\0') + "mla-" + options_.instance_id;
    MLA_ASSIGN_OR_RETURN(ListeningSockets sockets,
                         ListeningSockets::Open({.unix_path = name}, SOCK_SEQPACKET));
    listeners_.push_back(std::move(sockets));
  }
  return absl::OkStatus();
}

std::jthread RegionSocket::Serve(StreamTaker take_stream) {
  take_stream_ = std::move(take_stream);
  return std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void RegionSocket::Run(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "mla-regions");
  const std::stop_callback wake(stop, [this] { eventfd_write(wake_.get(), 1); });
  std::vector<pollfd> watched;
  while (!stop.stop_requested()) {
    watched.clear();
    int timeout_ms = -1;
    for (const Connection& connection : connections_) {
      watched.push_back({connection.socket.get(), POLLIN});
      if (!connection.region) timeout_ms = 1000;
    }
    watched.push_back({wake_.get(), POLLIN});
    for (const ListeningSockets& listener : listeners_) {
      if (connections_.size() < kMaxConnections)
        watched.push_back({listener.files()[0].get(), POLLIN});
    }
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
    while (++event != watched.end()) {
      const int socket = event->revents != 0 ? AcceptConnection(event->fd) : -1;
      if (socket >= 0) connections_.emplace_back(socket);
    }
  }
}

bool RegionSocket::OnReadable(Connection& connection) {
  if (connection.region) {
    regions_.Unregister(*connection.region);
    FreeUnused();
    return false;
  }
  const absl::StatusOr<uint64_t> region = ReceiveRequest(connection);
  options_.on_usage(regions_.usage());
  v1::RegisterRegionResponse response;
  response.set_code(static_cast<uint32_t>(region.status().code()));
  response.set_message(std::string(region.status().message()));
  response.set_reason(static_cast<v1::ErrorReason>(ReasonOf(region.status())));
  response.set_region_id(region.value_or(0));
  // If the caller has gone, the next poll says so.
  const std::string reply = response.SerializeAsString();
  send(connection.socket.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
  return connection.region.has_value();
}

absl::StatusOr<uint64_t> RegionSocket::ReceiveRequest(Connection& connection) {
  const int socket = connection.socket.get();
  std::array<char, Tokens::kMaxTokenBytes + 256> text = {};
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
  if (size < 0 || (message.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) != 0 ||
      !request.ParseFromArray(text.data(), static_cast<int>(size)) ||
      (descriptor >= 0) == (request.direct_stream_key() != 0)) {
    return InvalidRequest("expected a RegisterRegionRequest of at most ", text.size(),
                          " bytes, with one descriptor or else a direct_stream_key");
  }
  if (options_.tokens != nullptr && !options_.tokens->Accepts(request.token())) {
    return WithReason(Reason::kAccessDenied,
                      absl::UnauthenticatedError("token is missing or wrong"));
  }
  if (descriptor < 0) {
    MLA_RETURN_IF_ERROR(OpenStream(socket, request.direct_stream_key()));
    return direct_stream_key_;  // An empty reply would look like the connection's end.
  }
  if (request.instance_id() != options_.instance_id) {
    return WithReason(Reason::kInvalidRequest,
                      absl::FailedPreconditionError(
                          absl::StrCat("instance_id is \"", absl::CEscape(request.instance_id()),
                                       "\", but this server's is \"", options_.instance_id, "\"")));
  }
  MLA_ASSIGN_OR_RETURN(connection.region, regions_.Register(file.get()));
  return *connection.region;
}

absl::Status RegionSocket::OpenStream(int socket, uint64_t key) {
  if (key != direct_stream_key_) {
    return WithReason(Reason::kAccessDenied,
                      absl::UnauthenticatedError("direct_stream_key is not this server's"));
  }
  // The stream may close its descriptor at any time, and the reply has yet to be sent on ours.
  File copy(fcntl(socket, F_DUPFD_CLOEXEC, 0));
  if (copy.get() < 0) return absl::ErrnoToStatus(errno, "cannot open a direct stream");
  return take_stream_(std::move(copy));
}

void RegionSocket::FreeUnused() {
  regions_.FreeUnused();
  options_.on_usage(regions_.usage());
}

}  // namespace mla
