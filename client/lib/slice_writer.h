// Serialises requests for gRPC. For the library's own files only.
#pragma once

#include <google/protobuf/io/zero_copy_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace mla {

// Keeps a request alive for as long as gRPC may read it, which can be longer than its call.
using Owner = std::shared_ptr<const void>;

// Collects a serialised message as slices. With an owner, long strings are lent and not copied.
class SliceWriter final : public google::protobuf::io::ZeroCopyOutputStream {
 public:
  SliceWriter(size_t message_bytes, Owner owner)
      : block_bytes_(owner ? std::min(message_bytes, kBlockBytes) : message_bytes),
        owner_(std::move(owner)) {}

  bool Next(void** data, int* size) override {
    // A shorter slice would hold its bytes in itself, and they would move with it.
    const grpc::Slice& block = slices_.emplace_back(std::max<size_t>(block_bytes_, 64));
    *data = const_cast<uint8_t*>(block.begin());
    *size = static_cast<int>(block.size());
    bytes_ += *size;
    return true;
  }

  void BackUp(int count) override {
    if (count == 0) return;
    slices_.back() = slices_.back().sub(0, slices_.back().size() - count);
    bytes_ -= count;
  }

  int64_t ByteCount() const override { return bytes_; }
  bool AllowsAliasing() const override { return owner_ != nullptr; }

  bool WriteAliasedRaw(const void* data, int size) override {
    slices_.emplace_back(
        const_cast<void*>(data), size, [](void* owner) { delete static_cast<Owner*>(owner); },
        new Owner(owner_));
    bytes_ += size;
    return true;
  }

  grpc::ByteBuffer ToBuffer() const { return {slices_.data(), slices_.size()}; }

 private:
  static constexpr size_t kBlockBytes = 16 << 10;

  const size_t block_bytes_;
  const Owner owner_;
  std::vector<grpc::Slice> slices_;
  int64_t bytes_ = 0;
};

}  // namespace mla
