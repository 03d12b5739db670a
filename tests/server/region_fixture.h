// Shared memory, registered by hand as decode.proto describes it.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "tests/server/gated_fixture.h"

namespace mla {

inline constexpr char kAllow[] = "--allow-shared-memory=true";

inline int MakeMemfd(int64_t bytes, int seals = F_SEAL_SHRINK) {
  const int file = memfd_create("test", MFD_ALLOW_SEALING | MFD_CLOEXEC);
  EXPECT_EQ(ftruncate(file, bytes), 0);
  EXPECT_EQ(fcntl(file, F_ADD_SEALS, seals), 0);
  return file;
}

struct TestRegion {
  TestRegion() = default;
  TestRegion(const TestRegion&) = delete;
  ~TestRegion() { Close(); }

  void Close() {
    for (const int descriptor : std::exchange(files, {})) close(descriptor);
    if (connection >= 0) close(std::exchange(connection, -1));
  }

  void Unregister() const {
    shutdown(connection, SHUT_WR);
    char unused = 0;
    EXPECT_EQ(recv(connection, &unused, 1, 0), 0);
  }

  v1::RegionSpan Span(uint64_t offset, uint64_t bytes) const {
    v1::RegionSpan span;
    span.set_region_id(id);
    span.set_offset(offset);
    span.set_bytes(bytes);
    return span;
  }

  v1::RegionSpan Take(uint64_t bytes) { return Span(std::exchange(used, used + bytes), bytes); }

  v1::RegionSpan Put(const std::string& bytes) {
    EXPECT_EQ(pwrite(files[0], bytes.data(), bytes.size(), static_cast<off_t>(used)), bytes.size());
    return Take(bytes.size());
  }

  std::string Get(const v1::RegionSpan& span) const {
    std::string bytes(span.bytes(), '\0');
    EXPECT_EQ(pread(files[0], bytes.data(), bytes.size(), static_cast<off_t>(span.offset())),
              bytes.size());
    return bytes;
  }

  void Share(v1::Tensor& tensor) {
    *tensor.mutable_shared_data() = Put(std::exchange(*tensor.mutable_data(), {}));
    *tensor.mutable_shared_scales() = Put(std::exchange(*tensor.mutable_scales(), {}));
  }

  // The same request with all its tensors here.
  v1::DecodeRequest Share(v1::DecodeRequest request) {
    const int64_t queries =
        std::ssize(request.query().data()) / DataBytes(static_cast<DType>(request.query().dtype()));
    *request.mutable_output_to() =
        Take(queries * (request.output_dtype() == v1::DTYPE_F32 ? 2048 : 1024));
    Share(*request.mutable_query());
    Share(*request.mutable_new_rows());
    *request.mutable_lse_to() = Take(queries * 4);
    used += 12 * queries;  // So that the next starts as well aligned as this one did.
    return request;
  }

  // The reply as it would have been without shared memory.
  Reply<v1::DecodeResponse> Unshare(Reply<v1::DecodeResponse> reply) const {
    for (v1::Tensor* tensor : {reply.message.mutable_output(), reply.message.mutable_lse()}) {
      EXPECT_EQ(tensor->data(), "");
      tensor->set_data(Get(tensor->shared_data()));
      tensor->clear_shared_data();
    }
    return reply;
  }

  std::vector<int> files;
  int connection = -1;
  grpc::Status status;
  uint64_t id = 0;
  uint64_t used = 0;
};

class SharedMemory : public Gated {
 protected:
  std::unique_ptr<TestRegion> Offer(const std::vector<int>& files,
                                    const std::string& instance_id = "") {
    v1::RegisterRegionRequest request;
    request.set_instance_id(instance_id.empty() ? ReadyField("instance_id") : instance_id);
    return Offer(files, request);
  }

  // Sends `files`, which the result then owns.
  std::unique_ptr<TestRegion> Offer(const std::vector<int>& files,
                                    const v1::RegisterRegionRequest& request) {
    auto region = std::make_unique<TestRegion>();
    region->files = files;
    region->connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    const std::string name = server_->address().starts_with("unix:")
                                 ? server_->address().substr(5) + ".shm"
                                 : std::string(1, '\0') + "mla-" + ReadyField("instance_id");
    sockaddr_un address = {.sun_family = AF_UNIX};
    name.copy(address.sun_path, name.size());
    if (connect(region->connection, reinterpret_cast<sockaddr*>(&address),
                offsetof(sockaddr_un, sun_path) + name.size()) != 0) {
      region->status = {Code::UNAVAILABLE, std::strerror(errno)};
      return region;
    }

    std::string text = request.SerializeAsString();
    iovec buffer = {text.data(), text.size()};
    const size_t file_bytes = files.size() * sizeof(int);
    std::vector<cmsghdr> control(4, {CMSG_LEN(file_bytes), SOL_SOCKET, SCM_RIGHTS});
    std::ranges::copy(files, reinterpret_cast<int*>(CMSG_DATA(control.data())));
    const msghdr message = {.msg_iov = &buffer,
                            .msg_iovlen = 1,
                            .msg_control = control.data(),
                            .msg_controllen = CMSG_SPACE(file_bytes)};
    EXPECT_EQ(sendmsg(region->connection, &message, 0), text.size());
    std::array<char, 1024> reply;
    v1::RegisterRegionResponse response;
    const ssize_t size = recv(region->connection, reply.data(), reply.size(), 0);
    EXPECT_TRUE(size > 0 && response.ParseFromArray(reply.data(), static_cast<int>(size)));
    region->status = {static_cast<Code>(response.code()), response.message()};
    region->id = response.region_id();
    return region;
  }

  std::unique_ptr<TestRegion> Register(int64_t bytes = 1 << 20) {
    std::unique_ptr<TestRegion> region = Offer({MakeMemfd(bytes)});
    EXPECT_TRUE(region->status.ok()) << region->status.error_message();
    return region;
  }

  Reply<std::string> Outcome(const std::vector<int>& files, const std::string& instance_id = "") {
    return {Offer(files, instance_id)->status};
  }

  int64_t OpenFiles() const {
    return std::distance(
        std::filesystem::directory_iterator(absl::StrCat("/proc/", server_->pid(), "/fd")), {});
  }
};

}  // namespace mla
