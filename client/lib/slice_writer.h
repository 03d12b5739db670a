// Serialises requests for gRPC.
#pragma once

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream.h>
#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

namespace mla {

// Keeps a request alive for as long as gRPC may read it, which can be longer than its call.
using Keeper = std::shared_ptr<const void>;

// Collects a serialised message as slices. With a keeper, long strings are lent and not copied.
class SliceWriter final : public google::protobuf::io::ZeroCopyOutputStream {
 public:
  SliceWriter(size_t message_bytes, Keeper keeper)
      : block_bytes_(keeper ? std::min(message_bytes, kBlockBytes) : message_bytes),
        keeper_(std::move(keeper)) {}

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
  bool AllowsAliasing() const override { return keeper_ != nullptr; }

  bool WriteAliasedRaw(const void* data, int size) override {
    slices_.emplace_back(
        const_cast<void*>(data), size, [](void* keeper) { delete static_cast<Keeper*>(keeper); },
        new Keeper(keeper_));
    bytes_ += size;
    return true;
  }

  grpc::ByteBuffer ToBuffer() const { return {slices_.data(), slices_.size()}; }

 private:
  static constexpr size_t kBlockBytes = 16 << 10;

  const size_t block_bytes_;
  const Keeper keeper_;
  std::vector<grpc::Slice> slices_;
  int64_t bytes_ = 0;
};

// `head`, and then `message`, whose ByteSizeLong() has just given `bytes`.
inline grpc::ByteBuffer Serialise(const std::string& head, const google::protobuf::Message& message,
                                  size_t bytes, Keeper keeper) {
  SliceWriter slices(head.size() + bytes, std::move(keeper));
  {
    google::protobuf::io::CodedOutputStream output(&slices);
    output.EnableAliasing(true);
    output.WriteString(head);
    message.SerializeWithCachedSizes(&output);
  }
  return slices.ToBuffer();
}

}  // namespace mla
