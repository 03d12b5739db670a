// RandomCaller's calls on rows: their requests, and the checks of their responses.
#include <algorithm>
#include <cstring>

#include "tests/stress/random_caller.h"

namespace mla::stress {

RandomCaller::Operation RandomCaller::MakeGet() {
  const auto request = std::make_shared<v1::GetSequenceRequest>();
  const auto response = std::make_shared<v1::GetSequenceResponse>();
  request->set_sequence_id(PickId());
  const auto check = [=, this] {
    const ModelSequence& sequence = model_.sequences.at(request->sequence_id());
    Check(sequence.Matches(*response) && response->owner() == sequence.owner, "GetSequence gave ",
          response->ShortDebugString());
  };
  return {"GetSequence", request, response, {{.id = request->sequence_id()}}, check};
}

RandomCaller::Operation RandomCaller::MakeTruncate(const std::string& id, uint32_t length,
                                                   uint64_t owner) {
  const auto request = std::make_shared<v1::TruncateSequenceRequest>();
  request->set_sequence_id(id);
  request->set_owner(owner);
  request->set_length(length);
  request->set_revision(++revision_);
  request->set_epoch(++epoch_);
  return {"TruncateSequence",
          request,
          nullptr,
          {{.id = id,
            .owner = owner,
            .revision = revision_,
            .epoch = epoch_,
            .cut = {{length, length}}}}};
}

RandomCaller::Operation RandomCaller::MakeWrite() {
  const uint32_t layer = UpTo(ModelSequence::kLayers - 1);
  const uint32_t count = UpTo(Percent(50) ? 4 : shape_.max_length / 2);
  return MakeWrite(PickWrite(model_, PickId(), layer, count));
}

RandomCaller::Operation RandomCaller::MakeWrite(const Access& write) {
  const auto request = std::make_shared<v1::WriteKvRequest>();
  const auto response = std::make_shared<v1::WriteKvResponse>();
  const size_t count = write.rows.size();
  Operation operation = {"WriteKv", request, response, {write}};
  request->set_sequence_id(write.id);
  request->set_owner(write.owner);
  request->set_layer(write.layer);
  request->set_position(*write.position);
  request->set_revision(write.revision);
  request->set_epoch(write.epoch);
  *request->mutable_rows() = PickEncoding(pool_, write.rows, operation);
  if (shape_.HasIndex(write.layer)) {
    *request->mutable_index_keys() = PickEncoding(index_pool_, write.rows, operation);
  }
  operation.check_response = [=, this] {
    Check(response->length() == request->position() + count, "WriteKv gave the wrong length");
  };
  return operation;
}

RandomCaller::Operation RandomCaller::MakeRead() {
  const auto request = std::make_shared<v1::ReadKvRequest>();
  const auto response = std::make_shared<v1::ReadKvResponse>();
  const std::string id = PickId();
  const uint32_t layer = UpTo(ModelSequence::kLayers - 1);
  const uint32_t length = LengthOf(model_, id, layer);
  const uint32_t position = Percent(50) ? 0 : UpTo(length);
  const uint32_t count =
      Percent(5) ? length - position + 1 : length - position - UpTo(length - position) / 2;
  request->set_sequence_id(id);
  request->set_layer(layer);
  request->set_position(position);
  request->set_count(count);
  request->set_owner(PickOwner(model_, id));
  Operation operation = {
      "ReadKv",
      request,
      response,
      {{.id = id, .owner = request->owner(), .layer = layer, .rows_needed = position + count}}};
  ExpectRows(operation, *request, *response, {layer}, count, [=, this](uint32_t) {
    const auto first = model_.sequences.at(id).layers[layer].begin() + position;
    return Rows(first, first + count);
  });
  return operation;
}

Access RandomCaller::PickWrite(const CacheModel& model, const std::string& id, uint32_t layer,
                               uint32_t count) {
  const uint32_t length = LengthOf(model, id, layer);
  const uint32_t last = std::min(length, shape_.max_length - count);
  const uint32_t position = Percent(3) ? length + 1 : Percent(15) ? UpTo(last) : last;
  return {.id = id,
          .owner = PickOwner(model, id),
          .layer = layer,
          .revision = ++revision_,
          .epoch = ++epoch_,
          .position = position,
          .rows = PickRows(count)};
}

std::optional<SharedBuffer> RandomCaller::MaybeShare(size_t bytes, Operation& operation) {
  if (bytes == 0 || !Percent(operation.shared ? 70 : 10)) return std::nullopt;
  if (!region_) {
    const size_t size = shape_.max_length * DataBytes(DType::kBf16) + (64 << 10);
    const auto serving = server_.Uninterrupted();
    region_.emplace(Must(client_.RegisterRegion(size)));
    region_bytes_ = Must(region_->Allocate(size));
    ++tally_["region"];
  }
  const size_t offset = Percent(10) ? region_used_ : (region_used_ + 15) / 16 * 16;
  const absl::StatusOr<SharedBuffer> part = region_bytes_->Part(offset, bytes);
  if (!part.ok()) return std::nullopt;
  region_used_ = offset + bytes + UpTo(3);
  operation.shared = true;
  return *part;
}

void RandomCaller::MaybeShareInput(v1::Tensor& tensor, Operation& operation) {
  const auto move = [&](std::string& bytes) {
    std::optional<SharedBuffer> buffer = MaybeShare(bytes.size(), operation);
    if (buffer) std::ranges::copy(BytesOf(std::exchange(bytes, {})), buffer->bytes().begin());
    return buffer;
  };
  if (const auto data = move(*tensor.mutable_data())) *tensor.mutable_shared_data() = data->span();
  if (const auto scales = move(*tensor.mutable_scales())) {
    *tensor.mutable_shared_scales() = scales->span();
  }
}

std::optional<SharedBuffer> RandomCaller::MaybeShareOutput(size_t bytes, Operation& operation) {
  std::optional<SharedBuffer> buffer = MaybeShare(bytes, operation);
  if (!buffer) return std::nullopt;
  std::ranges::fill(buffer->bytes(), 0xff);
  operation.outputs.push_back(*buffer);
  return buffer;
}

}  // namespace mla::stress
