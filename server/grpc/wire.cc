#include "server/grpc/wire.h"

#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"
#include "server/service/convert.h"

namespace mla {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;
using Wire = google::protobuf::internal::WireFormatLite;

constexpr size_t kShortRequestBytes = 16 << 10;

// Appends the key and length of a bytes or message field.
void AppendHeader(std::string& out, int field_number, size_t bytes) {
  std::array<uint8_t, 16> header;
  uint8_t* end =
      Wire::WriteTagToArray(field_number, Wire::WIRETYPE_LENGTH_DELIMITED, header.data());
  end = CodedOutputStream::WriteVarint64ToArray(bytes, end);
  out.append(reinterpret_cast<const char*>(header.data()), end - header.data());
}

// A large tensor is written past the cache: the device reads it next, and is a third slower at
// taking lines from a core than from memory.
bool ReadTensor(CodedInputStream& input, std::span<uint8_t> to) {
#ifdef __SSE2__
  constexpr size_t kLargeBytes = 256 << 10;
  constexpr size_t kLineBytes = 64;
  const absl::Cleanup fence = [] { _mm_sfence(); };
  const bool large = to.size() >= kLargeBytes;
  const void* slice = nullptr;
  int slice_bytes = 0;
  while (large && to.size() >= kLineBytes && input.GetDirectBufferPointer(&slice, &slice_bytes)) {
    const size_t misalignment = reinterpret_cast<uintptr_t>(to.data()) % kLineBytes;
    size_t bytes = std::min<size_t>(slice_bytes, to.size()) / kLineBytes * kLineBytes;
    if (misalignment > 0 || bytes == 0) {
      bytes = kLineBytes - misalignment;
      if (!input.ReadRaw(to.data(), static_cast<int>(bytes))) return false;
    } else {
      const auto* from = static_cast<const __m128i*>(slice);
      auto* lines = reinterpret_cast<__m128i*>(to.data());
      for (size_t i = 0; i < bytes / sizeof(__m128i); i += 4) {
        __builtin_prefetch(from + i + 128);
        for (size_t j = i; j < i + 4; ++j) _mm_stream_si128(lines + j, _mm_loadu_si128(from + j));
      }
      if (!input.Skip(static_cast<int>(bytes))) return false;
    }
    to = to.subspan(bytes);
  }
#endif
  return input.ReadRaw(to.data(), static_cast<int>(to.size()));
}

// `type` is null for a field that is not a message. None of ours contains itself.
bool HoldsTensors(const google::protobuf::Descriptor* type) {
  if (type == nullptr || type == v1::Tensor::descriptor()) return type != nullptr;
  for (int i = 0; i < type->field_count(); ++i) {
    if (HoldsTensors(type->field(i)->message_type())) return true;
  }
  return false;
}

// Walks down to the tensors, diverts their data, drops unknown fields, and leaves the others to
// protobuf. It bounds those and counts the items, since two bytes can take forty times that once
// they are parsed.
class Splitter {
 public:
  Splitter(CodedInputStream& input, CallTensors& tensors) : input_(input), tensors_(tensors) {}

  // Reads the next `bytes` of the input, whether or not they are a valid message.
  void Read(Message& message, int bytes) {
    const CodedInputStream::Limit outer = input_.PushLimit(bytes);
    std::string others;
    while (input_.BytesUntilLimit() > 0) {
      const size_t whole_fields = others.size();
      if (ReadField(message, others)) continue;
      valid_ = false;
      others.resize(whole_fields);
      std::ignore = input_.Skip(input_.BytesUntilLimit());
      break;
    }
    input_.PopLimit(outer);
    if (!message.MergeFromString(others)) valid_ = false;
  }

  bool valid() const { return valid_; }
  int64_t items() const { return items_; }
  bool too_large() const { return field_bytes_ > kMaxFieldBytes; }

 private:
  // Protobuf's parser takes no longer a tag or a size, though its stream would.
  static constexpr int kMaxVarint32Bytes = 5;
  // What each element of a repeated field of tensors counts as, so that they are at most 8,192.
  static constexpr int kElementBytes = kMaxFieldBytes / 8192;

  // 0 if there is none, or if there have been too many: fields cost time, kept or not.
  uint32_t ReadTag() {
    const int begin = input_.CurrentPosition();
    const uint32_t tag = input_.ReadTag();
    field_bytes_ += 2;
    return input_.CurrentPosition() - begin > kMaxVarint32Bytes || too_large() ? 0 : tag;
  }

  // Negative unless that many bytes follow.
  int ReadSize() {
    const int begin = input_.CurrentPosition();
    int bytes = 0;
    const bool valid = input_.ReadVarintSizeAsInt(&bytes) && bytes <= input_.BytesUntilLimit() &&
                       input_.CurrentPosition() - begin <= kMaxVarint32Bytes;
    return valid ? bytes : -1;
  }

  bool Skip(uint32_t tag) {
    const int number = Wire::GetTagFieldNumber(tag);
    if (number == 0) return false;
    if (Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED)
      return input_.Skip(ReadSize());
    if (Wire::GetTagWireType(tag) != Wire::WIRETYPE_START_GROUP)
      return Wire::SkipField(&input_, tag);
    const absl::Cleanup leave = [this] { input_.DecrementRecursionDepth(); };
    if (!input_.IncrementRecursionDepth()) return false;
    while ((tag = ReadTag()) != Wire::MakeTag(number, Wire::WIRETYPE_END_GROUP)) {
      if (!Skip(tag)) return false;
    }
    return true;
  }

  bool ReadField(Message& message, std::string& others) {
    const uint32_t tag = ReadTag();
    const int number = Wire::GetTagFieldNumber(tag);
    const Wire::WireType type = Wire::GetTagWireType(tag);
    const FieldDescriptor* field = message.GetDescriptor()->FindFieldByNumber(number);
    // None of our fields is a group, so to protobuf such a one would be unknown too.
    if (field == nullptr || type == Wire::WIRETYPE_START_GROUP) return Skip(tag);
    if (type != Wire::WIRETYPE_LENGTH_DELIMITED) {
      std::string copy;  // A stream onto `others` would fill all its spare room, for each field.
      google::protobuf::io::StringOutputStream stream(&copy);
      if (CodedOutputStream output(&stream); !Wire::SkipField(&input_, tag, &output)) return false;
      others += copy;
      return true;
    }
    const int bytes = ReadSize();
    if (bytes < 0) return false;

    if (field == data_field_) {
      return ReadTensor(input_, tensors_.Divert(static_cast<v1::Tensor&>(message), bytes));
    }
    if (field == scales_field_) {
      return input_.ReadString(static_cast<v1::Tensor&>(message).mutable_scales(), bytes);
    }
    if (field->is_repeated() && field->name() == "items") {
      if (++items_ > kMaxItems) return input_.Skip(bytes);
    } else if (HoldsTensors(field->message_type())) {
      if (field->is_repeated()) field_bytes_ += kElementBytes;
      const google::protobuf::Reflection& reflection = *message.GetReflection();
      std::ignore = input_.IncrementRecursionDepth();  // Our messages nest only a few deep.
      Read(field->is_repeated() ? *reflection.AddMessage(&message, field)
                                : *reflection.MutableMessage(&message, field),
           bytes);
      input_.DecrementRecursionDepth();
      return true;
    }
    if (field_bytes_ += bytes; too_large()) return false;
    AppendHeader(others, number, bytes);
    others.resize(others.size() + bytes);
    return input_.ReadRaw(others.data() + others.size() - bytes, bytes);
  }

  const FieldDescriptor* const data_field_ =
      v1::Tensor::descriptor()->FindFieldByNumber(v1::Tensor::kDataFieldNumber);
  const FieldDescriptor* const scales_field_ =
      v1::Tensor::descriptor()->FindFieldByNumber(v1::Tensor::kScalesFieldNumber);
  CodedInputStream& input_;
  CallTensors& tensors_;
  bool valid_ = true;
  int64_t items_ = 0;
  int64_t field_bytes_ = 0;
};

// Its tensors and items are too few to matter, so protobuf can have all of it. Leaves `request`
// clear if it fails, for the splitter to salvage what it can.
bool ParseShortRequest(grpc::ByteBuffer& serialised, Message& request) {
  if (serialised.Length() > kShortRequestBytes) return false;
  grpc::Slice whole;
  if (!serialised.TrySingleSlice(&whole).ok() && !serialised.DumpToSingleSlice(&whole).ok()) {
    return false;
  }
  CodedInputStream input(whole.begin(), static_cast<int>(whole.size()));
  if (request.MergeFromCodedStream(&input) && input.ConsumedEntireMessage()) return true;
  request.Clear();
  return false;
}

}  // namespace

absl::Status ParseRequest(grpc::ByteBuffer& serialised, Message& request, CallTensors& tensors) {
  if (ParseShortRequest(serialised, request)) {
    serialised.Clear();
    return absl::OkStatus();
  }
  bool valid = false;
  bool too_large = false;
  int64_t items = 0;
  if (grpc::ProtoBufferReader reader(&serialised); reader.status().ok()) {
    CodedInputStream input(&reader);
    Splitter splitter(input, tensors);
    splitter.Read(request, static_cast<int>(serialised.Length()));
    valid = splitter.valid();
    too_large = splitter.too_large();
    items = splitter.items();
  }
  serialised.Clear();
  if (items > kMaxItems) return CheckItemCount(items);
  if (too_large) {
    return InvalidRequest("the request has more than ", kMaxFieldBytes,
                          " bytes of fields beside its tensors");
  }
  if (valid) return absl::OkStatus();
  return InvalidRequest("the request is not a valid ", request.GetTypeName(),
                        ": it is cut short, corrupt, or has an id that is not UTF-8");
}

void WireReply::Enclose(int field_number) {
  std::string header;
  AppendHeader(header, field_number, head_.size() + data_.bytes.size());
  head_.insert(0, header);
}

void WireReply::AddFields(const Message& message) { head_.insert(0, message.SerializeAsString()); }

grpc::ByteBuffer WireReply::ToBuffer() && {
  std::array<grpc::Slice, 2> slices = {grpc::Slice(head_)};
  if (data_.bytes.empty()) return {slices.data(), 1};
  using Owner = std::shared_ptr<void>;
  slices[1] = grpc::Slice(
      data_.bytes.data(), data_.bytes.size(),
      [](void* owner) { delete static_cast<Owner*>(owner); }, new Owner(std::move(data_.owner)));
  return {slices.data(), 2};
}

}  // namespace mla
