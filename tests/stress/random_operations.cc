// RandomCaller's calls on rows: their requests, and the checks of their responses.
#include <algorithm>
#include <cstring>

#include "tests/stress/random_caller.h"

namespace mla::stress {
namespace {

OutputType OutputTypeOf(const v1::DecodeRequest& request) {
  return request.output_dtype() == v1::DTYPE_F32 ? OutputType::kF32 : OutputType::kBf16;
}

// Of `rows`, whose last ones are the item's tree, those that its token `node` sees.
Rows SeenInTree(const v1::DecodeItem& item, const Rows& rows, int node) {
  const auto tree = rows.end() - item.parents_size();
  Rows seen(rows.begin(), tree);
  for (; node >= 0; node = item.parents(node)) seen.push_back(tree[node]);
  return seen;
}

}  // namespace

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
  *request->mutable_rows() = PickEncoding(write.rows, operation);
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
  ExpectRows(operation, *request, *response, count, [=, this] {
    const auto first = model_.sequences.at(id).layers[layer].begin() + position;
    return Rows(first, first + count);
  });
  return operation;
}

RandomCaller::Operation RandomCaller::MakeDecode(const CacheModel& model) {
  const auto request = std::make_shared<v1::DecodeRequest>();
  const auto response = std::make_shared<v1::DecodeResponse>();
  Operation operation = {"Decode", request, response};
  // Few enough kinds that callers often share a step. The scores are flat, so every row counts.
  request->set_heads(Percent(2) ? 17 : Percent(20) ? 2 : 1);
  request->set_softmax_scale(Percent(10) ? 0.05F : 0.03F);
  request->set_layer(UpTo(ModelSequence::kLayers - 1));
  request->set_return_lse(Percent(50));
  if (Percent(20)) request->set_output_dtype(Percent(70) ? v1::DTYPE_F32 : v1::DTYPE_BF16);
  const uint32_t sinks = Percent(25) ? request->heads() : 0;
  for (uint32_t head = 0; head < sinks; ++head) {
    request->add_sinks(Percent(10) ? -INFINITY : static_cast<float>(UpTo(12)) - 3);
  }
  std::vector<int32_t> listed;
  for (const std::string& id : PickIds()) AddItem(model, id, *request, operation.effect, listed);

  Rows new_rows;
  for (const Access& access : operation.effect) {
    new_rows.insert(new_rows.end(), access.rows.begin(), access.rows.end());
  }
  if (!new_rows.empty()) *request->mutable_new_rows() = PickEncoding(new_rows, operation);
  size_t tokens = 0;
  for (const v1::DecodeItem& item : request->items()) tokens += item.query_tokens();
  const Rows queries = PickRows(tokens * request->heads());
  *request->mutable_query() = pool_.Queries(queries);
  MaybeShareInput(*request->mutable_query(), operation);
  if (!listed.empty()) {
    request->mutable_listed_rows()->set_dtype(v1::DTYPE_I32);
    request->mutable_listed_rows()->set_data(listed.data(), listed.size() * sizeof(int32_t));
    MaybeShareInput(*request->mutable_listed_rows(), operation);
  }
  const auto output = MaybeShareOutput(
      queries.size() * kDefaultShape.output_bytes(OutputTypeOf(*request)), operation);
  const size_t lse_bytes = request->return_lse() ? queries.size() * sizeof(float) : 0;
  const auto lse = MaybeShareOutput(lse_bytes, operation);
  if (output) *request->mutable_output_to() = output->span();
  if (lse) *request->mutable_lse_to() = lse->span();
  operation.check_response = [=, this] {
    CheckDecode(*request, queries, listed, ResultOf(output, response->output().data()),
                ResultOf(lse, response->lse().data()));
  };
  return operation;
}

void RandomCaller::AddItem(const CacheModel& model, const std::string& id,
                           v1::DecodeRequest& request, Effect& effect,
                           std::vector<int32_t>& listed) {
  v1::DecodeItem& item = *request.add_items();
  item.set_sequence_id(id);
  item.set_query_tokens(Percent(80) ? 1 : Percent(80) ? 2 : 3 + UpTo(17));
  Access access = {.id = id, .owner = PickOwner(model, id), .layer = request.layer()};
  uint32_t length = LengthOf(model, id, request.layer());
  if (Percent(70)) {
    access = PickWrite(model, id, request.layer(), item.query_tokens());
    item.set_new_rows(item.query_tokens());
    item.set_position(*access.position);
    item.set_revision(access.revision);
    item.set_epoch(access.epoch);
    length = item.position() + item.new_rows();
  }
  item.set_owner(access.owner);
  const auto pick_end = [&] {
    const uint32_t end = UpTo(299) == 0 ? length + 1 : UpTo(length);
    access.rows_needed = std::max(access.rows_needed, end);
    return end;
  };
  if (Percent(25)) {
    item.set_listed_rows(1 + UpTo(20));
    for (uint32_t i = 0; i < item.query_tokens() * item.listed_rows(); ++i) {
      listed.push_back(static_cast<int32_t>(pick_end()) - 1);
    }
  } else if (Percent(15)) {
    for (uint32_t i = 0; i < item.query_tokens(); ++i) item.add_visible_rows(pick_end());
  } else if (Percent(25)) {
    access.rows_needed = item.query_tokens() + UpTo(3);
    for (int32_t node = 0; std::cmp_less(node, access.rows_needed); ++node) {
      item.add_parents((has_trees_ ? static_cast<int32_t>(UpTo(node)) : node) - 1);
    }
  }
  effect.push_back(std::move(access));
}

void RandomCaller::CheckDecode(const v1::DecodeRequest& request, const Rows& queries,
                               std::span<const int32_t> listed, std::span<const uint8_t> output,
                               std::span<const uint8_t> lse) {
  const OutputType type = OutputTypeOf(request);
  const size_t output_bytes = kDefaultShape.output_bytes(type);
  const size_t lse_bytes = request.return_lse() ? sizeof(float) : 0;
  Check(output.size() == queries.size() * output_bytes && lse.size() == queries.size() * lse_bytes,
        "Decode's results have the wrong size");
  const size_t heads = request.heads();
  size_t query = 0;
  for (const v1::DecodeItem& item : request.items()) {
    const Rows& rows = model_.sequences.at(item.sequence_id()).layers[request.layer()];
    const int tokens = static_cast<int>(item.query_tokens());
    for (int token = 0; token < tokens; ++token, query += heads) {
      Rows seen;
      if (item.listed_rows() > 0) {
        for (const int32_t position : listed.first(item.listed_rows())) {
          if (position >= 0) seen.push_back(rows[position]);
        }
        listed = listed.subspan(item.listed_rows());
      } else if (item.parents_size() > 0) {
        seen = SeenInTree(item, rows, item.parents_size() - tokens + token);
      } else {
        const int64_t causal = std::max<int64_t>(0, std::ssize(rows) - (tokens - 1 - token));
        seen.assign(
            rows.begin(),
            rows.begin() + (item.visible_rows().empty() ? causal : item.visible_rows(token)));
      }
      if (!pool_.Attends(std::span(queries).subspan(query, heads), seen, request.softmax_scale(),
                         output.subspan(query * output_bytes, heads * output_bytes),
                         lse.subspan(query * lse_bytes, heads * lse_bytes), type,
                         {request.sinks().data(), request.sinks().empty() ? 0 : heads})) {
        Check(false, "wrong attention for token ", token, " of ", item.ShortDebugString());
      }
    }
    ++tally_[item.listed_rows() > 0 ? "sparse item" : "dense item"];
    if (item.parents_size() > 0) ++tally_["tree item"];
    if (!request.sinks().empty()) ++tally_["item with sinks"];
    if (tokens > 8) ++tally_["long item"];
    if (type == OutputType::kF32) ++tally_["float32 item"];
  }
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

v1::Tensor RandomCaller::PickEncoding(const Rows& rows, Operation& operation) {
  v1::Tensor tensor = Percent(50) ? pool_.Stored(rows) : pool_.Bf16(rows);
  MaybeShareInput(tensor, operation);
  return tensor;
}

std::optional<SharedBuffer> RandomCaller::MaybeShare(size_t bytes, Operation& operation) {
  if (bytes == 0 || !Percent(operation.shared ? 70 : 10)) return std::nullopt;
  if (!region_) {
    const size_t size = shape_.max_length * DataBytes(DType::kBf16) + (64 << 10);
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
