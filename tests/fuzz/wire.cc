// Any bytes, in any slices, through our own reader and through protobuf: the two must agree.
#include "server/grpc/wire.h"

#include <zlib.h>

#include "server/grpc/inflate.h"
#include "tests/fuzz/rig.h"

namespace mla::fuzz {
namespace {

grpc::ByteBuffer Sliced(const std::string& bytes, size_t slice_bytes, size_t from) {
  std::vector<grpc::Slice> slices = {grpc::Slice(bytes.data(), from)};
  for (size_t at = from; at < bytes.size(); at += slice_bytes) {
    slices.emplace_back(bytes.data() + at, std::min(slice_bytes, bytes.size() - at));
  }
  return {slices.data(), slices.size()};
}

void PutDataBack(google::protobuf::Message& message, const CallTensors& tensors) {
  if (auto* tensor = dynamic_cast<v1::Tensor*>(&message)) {
    const std::span<const uint8_t> data = tensors.Input(*tensor).data;
    return tensor->set_data(std::string(data.begin(), data.end()));
  }
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr || field->is_repeated()) continue;
    PutDataBack(*message.GetReflection()->MutableMessage(&message, field), tensors);
  }
}

template <typename Message>
void CompareParsers(Choices& choices) {
  // An unknown field of 16 KiB in front keeps the request from being left to protobuf as short.
  const std::string padding =
      choices.Below(4) == 0 ? "" : "\xfa\x07\x80\x80\x01" + std::string(16 << 10, ' ');
  const size_t slice_bytes = 1 + choices.Below(64);
  Rig& rig = Rig::Chosen(choices);
  const std::string bytes = padding + std::string(choices.rest());
  grpc::ByteBuffer buffer = Sliced(bytes, slice_bytes, padding.size());

  CallTensors tensors(rig.buffers, &rig.regions);
  Message ours;
  Message theirs;
  const absl::Status status = ParseRequest(buffer, ours, tensors);
  if (status.message().find("max_items") != std::string::npos) return;
  Require(status.ok() == theirs.ParseFromString(bytes), "both take the request, or neither does");
  if (!status.ok()) return;
  PutDataBack(ours, tensors);
  ours.DiscardUnknownFields();
  theirs.DiscardUnknownFields();
  Require(ours.SerializeAsString() == theirs.SerializeAsString(), "both read the same request");

  CallTensors fresh(rig.buffers, &rig.regions);
  if constexpr (requires { theirs.request(); }) {
    Validate(theirs.request(), rig.ConversionWith(fresh)).IgnoreError();
  } else if constexpr (requires { theirs.save(); }) {
    v1::SaveCacheResponse response;
    Require(absl::IsUnimplemented(AnswerSave(theirs, nullptr, 0, response)),
            "a save needs a store");
  } else {
    Validate(theirs, rig.ConversionWith(fresh)).IgnoreError();
  }
}

void Inflate(Choices& choices) {
  constexpr size_t kLimit = 70'000;
  const size_t repeats = 1 + choices.Below(255);
  const size_t slice_bytes = 1 + choices.Below(64);
  grpc::ByteBuffer anything = Sliced(std::string(choices.rest()), slice_bytes, 0);
  const bool accepted = InflateIfCompressed(anything, kLimit).ok();
  Require(!accepted || anything.Length() <= std::max(kLimit, choices.rest().size()),
          "nothing inflates past the limit");

  std::string content;
  for (size_t i = 0; i < repeats && content.size() <= kLimit; ++i) content += choices.rest();
  uLongf size = compressBound(content.size());
  std::string packed(size, '\0');
  compress2(reinterpret_cast<Bytef*>(packed.data()), &size,
            reinterpret_cast<const Bytef*>(content.data()), content.size(), 1);
  grpc::ByteBuffer buffer = Sliced(packed.substr(0, size), slice_bytes, 0);
  const bool fits = InflateIfCompressed(buffer, kLimit).ok();
  Require(fits == (content.size() <= kLimit), "the limit is on the content");
  grpc::Slice whole;
  Require(!fits || (buffer.DumpToSingleSlice(&whole).ok() &&
                    std::string(whole.begin(), whole.end()) == content),
          "the content comes back");
}

}  // namespace

void Wire(std::string_view input) {
  Choices choices(input);
  switch (choices.Below(15)) {
    case 0:
      return CompareParsers<v1::DecodeStreamRequest>(choices);
    case 1:
      return CompareParsers<v1::DecodeRequest>(choices);
    case 2:
      return CompareParsers<v1::WriteKvRequest>(choices);
    case 3:
      return CompareParsers<v1::ReadKvRequest>(choices);
    case 4:
      return CompareParsers<v1::WriteKvBatchRequest>(choices);
    case 5:
      return CompareParsers<v1::ReadKvBatchRequest>(choices);
    case 6:
      return CompareParsers<v1::TruncateSequencesRequest>(choices);
    case 7:
      return CompareParsers<v1::KeepPathsRequest>(choices);
    case 8:
      return CompareParsers<v1::CreateSequencesRequest>(choices);
    case 9:
      return CompareParsers<v1::PublishPagesRequest>(choices);
    case 10:
      return CompareParsers<v1::FindPagesRequest>(choices);
    case 11:
      return CompareParsers<v1::FetchSequencesRequest>(choices);
    case 12:
      return CompareParsers<v1::ResumeSequencesRequest>(choices);
    case 13:
      return CompareParsers<v1::SaveCacheRequest>(choices);
    default:
      return Inflate(choices);
  }
}

}  // namespace mla::fuzz
