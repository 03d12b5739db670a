#include "server/grpc/inflate.h"

#include <grpcpp/support/proto_buffer_reader.h>
#include <zlib.h>

#include <new>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"

namespace mla {
namespace {

// gzip's first byte has a wire type that does not exist, and zlib's would be a varint field 15.
bool MayBeCompressed(uint8_t first) { return first == 0x1f || first == 0x78; }

}  // namespace

bool MayReach(grpc::ByteBuffer& message, size_t bytes) {
  constexpr size_t kMostGrowth = 1032;  // Of deflate.
  if (message.Length() * kMostGrowth < bytes) return false;
  if (message.Length() >= bytes) return true;
  grpc::ProtoBufferReader reader(&message);
  const void* data = nullptr;
  int size = 0;
  while (size == 0 && reader.Next(&data, &size)) {
  }
  return size > 0 && MayBeCompressed(*static_cast<const uint8_t*>(data));
}

absl::Status InflateIfCompressed(grpc::ByteBuffer& message, size_t limit_bytes) {
  constexpr size_t kSliceBytes = 64 << 10;
  constexpr int kEitherHeader = MAX_WBITS + 32;
  std::vector<grpc::Slice> content;
  {
    grpc::ProtoBufferReader reader(&message);
    z_stream stream = {};
    const auto refill = [&] {
      const void* data = nullptr;
      int bytes = 0;
      while (stream.avail_in == 0 && reader.Next(&data, &bytes)) {
        stream.next_in = static_cast<Bytef*>(const_cast<void*>(data));
        stream.avail_in = bytes;
      }
      return stream.avail_in > 0;
    };
    if (!refill() || !MayBeCompressed(*stream.next_in)) return absl::OkStatus();
    if (inflateInit2(&stream, kEitherHeader) != Z_OK) throw std::bad_alloc();
    const absl::Cleanup end = [&] { inflateEnd(&stream); };
    int result = Z_OK;
    while (result == Z_OK && stream.total_out <= limit_bytes) {
      if (stream.avail_out == 0) {
        stream.next_out = const_cast<Bytef*>(content.emplace_back(kSliceBytes).begin());
        stream.avail_out = kSliceBytes;
      }
      refill();
      result = inflate(&stream, Z_NO_FLUSH);
    }
    if (stream.total_out > limit_bytes) {
      const char* limit =
          limit_bytes == kMaxMessageBytes ? "max_message_bytes" : "there is memory for";
      return WithReason(Reason::kMessageTooLarge,
                        absl::ResourceExhaustedError(absl::StrCat(
                            "the request inflates to more than ", limit, ", ", limit_bytes)));
    }
    if (result != Z_STREAM_END) return absl::OkStatus();  // The parser will say what it is not.
    content.back() = content.back().sub(0, kSliceBytes - stream.avail_out);
  }
  message = grpc::ByteBuffer(content.data(), content.size());
  return absl::OkStatus();
}

}  // namespace mla
