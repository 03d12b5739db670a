#include "mla/shared_region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "connection.h"
#include "forks.h"
#include "local_socket.h"

namespace mla {
namespace {

constexpr size_t kBufferAlignment = 256;

}  // namespace

struct SharedRegion::State {
  LocalSocket socket;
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
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot make a region of ", bytes, " bytes: ", std::strerror(errno)));
  }

  auto state = std::make_unique<SharedRegion::State>();
  state->timeout = connection_->Timeout(options);
  v1::RegisterRegionRequest request;
  request.set_instance_id(info->instance_id());
  if (connection_->token) request.set_token(connection_->token->Get());
  const absl::StatusOr<uint64_t> id =
      state->socket.Open(connection_->target, request, file,
                         {LocalSocket::Clock::now() + state->timeout, options.stop});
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
  return state_->socket.HangUp({LocalSocket::Clock::now() + state_->timeout});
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
