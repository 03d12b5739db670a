#include "tests/stress/costly_requests.h"

#include <google/protobuf/io/coded_stream.h>
#include <sys/socket.h>
#include <zlib.h>

#include <vector>

#include "kernels/rows/format.h"
#include "tests/stress/row_pool.h"

namespace mla::stress {
namespace {

// The key and length of a bytes or message field.
std::string FieldHeader(int number, int64_t bytes) {
  std::array<uint8_t, 16> header = {static_cast<uint8_t>(number << 3 | 2)};
  uint8_t* end = google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(bytes, &header[1]);
  return {header.data(), end};
}

// Deflate blocks that refer to nothing before them, and so can be strung together.
std::string DeflateAlone(const std::string& content, int flush) {
  z_stream stream = {};
  deflateInit2(&stream, Z_BEST_COMPRESSION, Z_DEFLATED, -MAX_WBITS, 8, Z_DEFAULT_STRATEGY);
  std::string blocks(content.size() + 1024, '\0');
  stream.next_in = const_cast<Bytef*>(BytesOf(content).data());
  stream.avail_in = content.size();
  stream.next_out = reinterpret_cast<Bytef*>(blocks.data());
  stream.avail_out = blocks.size();
  deflate(&stream, flush);
  blocks.resize(stream.total_out);
  deflateEnd(&stream);
  return blocks;
}

uLong ChecksumOf(const std::string& content) {
  return crc32(0, BytesOf(content).data(), content.size());
}

std::string BigEndian(uint64_t value, int bytes) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(value >> (8 * bytes));
  return text;
}

enum class FrameType { kData = 0, kHeaders = 1, kSettings = 4, kWindowUpdate = 8 };

std::string Frame(FrameType type, int flags, int stream, const std::string& payload) {
  return BigEndian(payload.size(), 3) + BigEndian(static_cast<int>(type), 1) + BigEndian(flags, 1) +
         BigEndian(stream, 4) + payload;
}

// HPACK's plainest form, for names and values of under 127 bytes.
std::string LiteralHeader(const std::string& name, const std::string& value) {
  return BigEndian(name.size(), 2) + name + BigEndian(value.size(), 1) + value;
}

}  // namespace

grpc::ByteBuffer PaddedRequest::Plain() const {
  const grpc::Slice padding(std::string(kMiB, '\0'));
  std::vector<grpc::Slice> slices = {grpc::Slice(head)};
  for (int64_t left = zeros; left > 0; left -= kMiB) {
    slices.push_back(padding.sub(0, std::min(left, kMiB)));
  }
  return {slices.data(), slices.size()};
}

grpc::ByteBuffer PaddedRequest::Gzipped() const {
  const std::string first = head + std::string(zeros % kMiB, '\0');
  const std::string padding(kMiB, '\0');
  const std::string padding_blocks = DeflateAlone(padding, Z_FULL_FLUSH);
  const uLong padding_checksum = ChecksumOf(padding);
  std::string gzip =
      BigEndian(0x1f8b08, 3) + std::string(7, '\0') + DeflateAlone(first, Z_FULL_FLUSH);
  uLong checksum = ChecksumOf(first);
  for (int64_t i = 0; i < zeros / kMiB; ++i) {
    gzip += padding_blocks;
    checksum = crc32_combine(checksum, padding_checksum, kMiB);
  }
  gzip += DeflateAlone("", Z_FINISH);
  for (const uint32_t word : std::array<uint64_t, 2>{checksum, head.size() + zeros}) {
    gzip += BigEndian(__builtin_bswap32(word), 4);
  }
  return ToBuffer(std::move(gzip));
}

PaddedRequest WriteOfSize(const std::string& id, int64_t bytes) {
  v1::WriteKvRequest request;
  request.set_sequence_id(id);
  v1::Tensor rows;
  rows.set_dtype(v1::DTYPE_FP8_E4M3);
  constexpr float kScale = 1;
  rows.set_scales(&kScale, sizeof kScale);
  const int64_t zeros = (bytes - std::ssize(id) - 32) / kRowValues * kRowValues;
  const std::string tensor =
      rows.SerializeAsString() + FieldHeader(v1::Tensor::kDataFieldNumber, zeros);
  return {request.SerializeAsString() +
              FieldHeader(v1::WriteKvRequest::kRowsFieldNumber, std::ssize(tensor) + zeros) +
              tensor,
          zeros};
}

grpc::ByteBuffer Repeated(const std::string& field, int64_t bytes) {
  std::string all = field;
  while (2 * std::ssize(all) <= bytes) all += all;
  return ToBuffer(std::move(all));
}

void CallAndFreeze(const Socket& socket, const std::string& method, const Message& request,
                   int calls) {
  constexpr int kInitialWindowSetting = 4;
  constexpr int kFirstWindow = 65'535;
  constexpr int kEndStream = 1;
  constexpr int kEndHeaders = 4;
  std::string bytes = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" +
                      Frame(FrameType::kSettings, 0, 0,
                            BigEndian(kInitialWindowSetting, 2) + BigEndian(INT32_MAX, 4)) +
                      Frame(FrameType::kWindowUpdate, 0, 0, BigEndian(INT32_MAX - kFirstWindow, 4));
  const std::string headers =
      LiteralHeader(":method", "POST") + LiteralHeader(":scheme", "http") +
      LiteralHeader(":path", PathOf(method)) + LiteralHeader(":authority", "localhost") +
      LiteralHeader("content-type", "application/grpc") + LiteralHeader("te", "trailers");
  const std::string message = BigEndian(request.ByteSizeLong(), 5) + request.SerializeAsString();
  for (int call = 0; call < calls; ++call) {
    bytes += Frame(FrameType::kHeaders, kEndHeaders, 2 * call + 1, headers);
    bytes += Frame(FrameType::kData, kEndStream, 2 * call + 1, message);
  }
  Require(send(socket.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes), "cannot send");
}

}  // namespace mla::stress
