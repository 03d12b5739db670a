#include "mla/shared_region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "connection.h"
#include "forks.h"
#include "reasons.h"

namespace mla {
namespace {

constexpr size_t kBufferAlignment = 256;

absl::Status SystemError(absl::StatusCode code, const std::string& what) {
  const int error = errno;
  if (error == EAGAIN) return absl::DeadlineExceededError(what + ": the server does not answer");
  if (error == ECANCELED) return absl::CancelledError(what + ": the call was stopped");
  return {code, absl::StrCat(what, ": ", std::strerror(error))};
}

// How long calls on the region's socket may take in all. The socket's own timeout is only the
// interval at which this is checked, since a signal would start it anew.
struct SocketPatience {
  static constexpr timeval kInterval = {0, 50'000};

  SocketPatience(std::chrono::milliseconds timeout, std::stop_token stop)
      : deadline(std::chrono::steady_clock::now() + timeout), stop(std::move(stop)) {}

  // Fails with EAGAIN at the deadline, and with ECANCELED at a stop.
  template <typename SystemCall>
  ssize_t Persist(SystemCall call) const {
    for (;;) {
      const ssize_t result = call();
      if (result >= 0 || (errno != EINTR && errno != EAGAIN)) return result;
      errno = stop.stop_requested() ? ECANCELED : EAGAIN;
      if (errno == ECANCELED || std::chrono::steady_clock::now() >= deadline) return -1;
    }
  }

  std::chrono::steady_clock::time_point deadline;
  std::stop_token stop;
};

// As RegisterRegionRequest in decode.proto has it. An abstract name starts with a zero.
std::string RegionSocketName(const std::string& target, const std::string& instance_id) {
  if (!target.starts_with("unix:")) return std::string(1, '\0') + "mla-" + instance_id;
  return target.substr(std::strlen(target.starts_with("unix:///") ? "unix://" : "unix:")) + ".shm";
}

absl::Status ConnectTo(int socket, const std::string& name, const SocketPatience& patience) {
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
  const timeval& limit = SocketPatience::kInterval;
  if (socket < 0 || setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) != 0 ||
      setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) != 0 ||
      patience.Persist(
          [&] { return connect(socket, reinterpret_cast<sockaddr*>(&address), size); }) != 0) {
    return SystemError(absl::StatusCode::kFailedPrecondition, what);
  }
  return absl::OkStatus();
}

// Returns the region's id.
absl::StatusOr<uint64_t> HandOver(int socket, int file, const v1::RegisterRegionRequest& request,
                                  const SocketPatience& patience) {
  std::string text = request.SerializeAsString();
  iovec buffer = {text.data(), text.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof file)> control = {};
  msghdr message = {.msg_iov = &buffer,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof file);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &file, sizeof file);

  std::array<char, 4096> reply;
  ssize_t size = patience.Persist([&] { return sendmsg(socket, &message, MSG_NOSIGNAL); });
  if (size >= 0)
    size = patience.Persist([&] { return recv(socket, reply.data(), reply.size(), 0); });
  if (size < 0) return SystemError(absl::StatusCode::kUnavailable, "cannot register the region");
  v1::RegisterRegionResponse response;
  if (size == 0 || !response.ParseFromArray(reply.data(), static_cast<int>(size))) {
    return absl::UnavailableError("cannot register the region: the server gave no valid answer");
  }
  if (response.code() != 0)
    return MakeStatus(response.code(), response.message(), response.reason());
  return response.region_id();
}

}  // namespace

struct SharedRegion::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (connection < 0) return;
    // A forked child holds the socket open too, so closing it alone would not unregister the
    // region.
    if (!InForkedChild()) shutdown(connection, SHUT_RDWR);
    close(connection);
  }

  const int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  std::optional<SharedBuffer> whole;
  size_t used_bytes = 0;
  std::chrono::milliseconds timeout{};
};

absl::StatusOr<SharedRegion> Client::RegisterRegion(size_t bytes,
                                                    const CallOptions& options) const {
  // Asked afresh, since the server may have restarted.
  const absl::StatusOr<v1::GetInfoResponse> info = GetInfo(options);
  if (!info.ok()) return info.status();
  const uint64_t limit = info->limits().max_shared_bytes();
  if (limit == 0) {
    return absl::FailedPreconditionError("the server was started without --allow-shared-memory");
  }
  if (bytes == 0 || bytes > limit) {
    return absl::InvalidArgumentError(
        absl::StrCat("the region has ", bytes,
                     " bytes, expected 1 to the server's max_shared_bytes of ", limit));
  }
  auto state = std::make_unique<SharedRegion::State>();
  const std::string name = RegionSocketName(connection_->target, info->instance_id());

  // The pages are taken here, so that they count against this process and not the server.
  const int file = memfd_create("mla-region", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  const absl::Cleanup closer = [&] {
    if (file >= 0) close(file);
  };
  std::shared_ptr<uint8_t> data;
  if (file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0 &&
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    data = MapForThisProcess(file, bytes);
  }
  if (data == nullptr) {
    return SystemError(absl::StatusCode::kResourceExhausted,
                       absl::StrCat("cannot make a region of ", bytes, " bytes"));
  }

  state->timeout = connection_->Timeout(options);
  const SocketPatience patience(state->timeout, options.stop);
  MLA_RETURN_IF_ERROR(ConnectTo(state->connection, name, patience));
  v1::RegisterRegionRequest request;
  request.set_instance_id(info->instance_id());
  if (connection_->token) request.set_token(connection_->token->Get());
  const absl::StatusOr<uint64_t> id = HandOver(state->connection, file, request, patience);
  if (!id.ok()) return id.status();
  v1::RegionSpan span;
  span.set_region_id(*id);
  span.set_bytes(bytes);
  state->whole = SharedBuffer(std::move(data), std::move(span));
  return SharedRegion(std::move(state));
}

SharedRegion::SharedRegion(std::unique_ptr<State> state) : state_(std::move(state)) {}
SharedRegion::SharedRegion(SharedRegion&& other) noexcept = default;
SharedRegion& SharedRegion::operator=(SharedRegion&& other) noexcept = default;
SharedRegion::~SharedRegion() = default;

absl::StatusOr<SharedBuffer> SharedRegion::Allocate(size_t bytes) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  const size_t size = state_->whole->bytes().size();
  const size_t offset = state_->used_bytes;
  if (bytes > size - offset) {
    return absl::ResourceExhaustedError(absl::StrCat("the buffer needs ", bytes, " bytes, and ",
                                                     size - offset, " of the region's ", size,
                                                     " are free"));
  }
  const size_t padded = (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
  state_->used_bytes = std::min(size, offset + padded);
  return state_->whole->Part(offset, bytes);
}

absl::Status SharedRegion::Unregister() {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  const SocketPatience patience(state_->timeout, {});
  shutdown(state_->connection, SHUT_WR);
  char unused = 0;
  // A server that has gone has no regions either.
  if (patience.Persist([&] { return recv(state_->connection, &unused, 1, 0); }) >= 0 ||
      errno == ECONNRESET) {
    return absl::OkStatus();
  }
  return SystemError(absl::StatusCode::kUnavailable, "cannot unregister the region");
}

absl::StatusOr<SharedBuffer> SharedBuffer::Part(size_t offset, size_t bytes) const {
  if (offset > span_.bytes() || bytes > span_.bytes() - offset) {
    return absl::OutOfRangeError(absl::StrCat("offset ", offset, " plus ", bytes,
                                              " bytes is past the buffer's ", span_.bytes()));
  }
  v1::RegionSpan part = span_;
  part.set_offset(span_.offset() + offset);
  part.set_bytes(bytes);
  return SharedBuffer({data_, data_.get() + offset}, std::move(part));
}

v1::Tensor MakeTensor(v1::DType dtype, const SharedBuffer& data) {
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  *tensor.mutable_shared_data() = data.span();
  return tensor;
}

}  // namespace mla
