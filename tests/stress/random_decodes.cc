// RandomCaller's decodes: their requests, and the checks of their results.
#include <algorithm>
#include <numeric>

#include "tests/stress/random_caller.h"

namespace mla::stress {
namespace {

OutputType OutputTypeOf(const v1::DecodeRequest& request) {
  return request.output_dtype() == v1::DTYPE_F32 ? OutputType::kF32 : OutputType::kBf16;
}

// The positions, rising, that a token sees in a layer of `length` rows, unless its item has a list.
std::vector<int32_t> SeenBy(const v1::DecodeItem& item, int token, int length) {
  const int later_tokens = static_cast<int>(item.query_tokens()) - 1 - token;
  const int before_tree = length - item.parents_size();
  std::vector<int32_t> seen(item.parents_size() > 0        ? before_tree
                            : item.visible_rows_size() > 0 ? item.visible_rows(token)
                                                           : std::max(0, length - later_tokens));
  std::iota(seen.begin(), seen.end(), 0);
  for (int node = item.parents_size() - 1 - later_tokens; node >= 0; node = item.parents(node)) {
    seen.insert(seen.begin() + before_tree, before_tree + node);
  }
  return seen;
}

}  // namespace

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
  if (shape_.HasIndex(request->layer()) && Percent(40)) request->mutable_index();
  DecodeInputs inputs;
  std::vector<int32_t>& listed = inputs.listed;
  for (const std::string& id : PickIds()) AddItem(model, id, *request, operation.effect, listed);

  Rows new_rows;
  for (const Access& access : operation.effect) {
    new_rows.insert(new_rows.end(), access.rows.begin(), access.rows.end());
  }
  if (!new_rows.empty()) *request->mutable_new_rows() = PickEncoding(pool_, new_rows, operation);
  if (!new_rows.empty() && shape_.HasIndex(request->layer())) {
    *request->mutable_new_index_keys() = PickEncoding(index_pool_, new_rows, operation);
  }
  size_t tokens = 0;
  for (const v1::DecodeItem& item : request->items()) tokens += item.query_tokens();
  const Rows& queries = inputs.queries = PickRows(tokens * request->heads());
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
  if (request->has_index()) FillIndex(*request->mutable_index(), tokens, inputs, operation);
  const size_t listed_back = request->index().return_rows() ? tokens * request->index().top_k() : 0;
  const auto chosen = MaybeShareOutput(listed_back * sizeof(int32_t), operation);
  if (chosen) *request->mutable_index()->mutable_rows_to() = chosen->span();
  operation.direct = output && (lse || lse_bytes == 0) && (chosen || listed_back == 0) &&
                     request->ByteSizeLong() < (63 << 10) && Percent(70);
  operation.check_response = [this, request, response, inputs, output, lse, chosen] {
    CheckDecode(*request, inputs,
                {ResultOf(output, response->output().data()), ResultOf(lse, response->lse().data()),
                 ResultOf(chosen, response->chosen_rows().data())});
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
  if (!request.has_index() && Percent(25)) {
    item.set_listed_rows(1 + UpTo(20));
    for (uint32_t i = 0; i < item.query_tokens() * item.listed_rows(); ++i) {
      listed.push_back(static_cast<int32_t>(pick_end()) - 1);
    }
  } else if (Percent(15)) {
    for (uint32_t i = 0; i < item.query_tokens(); ++i) item.add_visible_rows(pick_end());
  } else if (Percent(25)) {
    access.rows_needed = item.query_tokens() + UpTo(3);
    for (int32_t node = 0; std::cmp_less(node, access.rows_needed); ++node) {
      item.add_parents(static_cast<int32_t>(UpTo(node)) - 1);
    }
  }
  effect.push_back(std::move(access));
}

void RandomCaller::FillIndex(v1::Index& index, size_t tokens, DecodeInputs& inputs,
                             Operation& operation) {
  index.set_heads(Percent(2) ? client_.limits().max_index_heads() : 1 + UpTo(2));
  index.set_top_k(Percent(2) ? client_.limits().max_listed_rows()
                             : 1 + UpTo(shape_.max_length / 4));
  index.set_return_rows(Percent(60));
  inputs.index_queries = PickRows(tokens * index.heads());
  inputs.index_weights.resize(inputs.index_queries.size());
  for (float& weight : inputs.index_weights) weight = static_cast<float>(UpTo(4)) - 1;
  *index.mutable_query() = index_pool_.Queries(inputs.index_queries);
  *index.mutable_weights() = MakeTensor(inputs.index_weights);
  MaybeShareInput(*index.mutable_query(), operation);
  MaybeShareInput(*index.mutable_weights(), operation);
}

void RandomCaller::CheckDecode(const v1::DecodeRequest& request, const DecodeInputs& inputs,
                               const DecodeResults& results) {
  const OutputType type = OutputTypeOf(request);
  const v1::Index& index = request.index();
  const size_t heads = request.heads();
  const size_t all_tokens = inputs.queries.size() / heads;
  const size_t output_bytes = heads * kDefaultShape.output_bytes(type);
  const size_t lse_bytes = request.return_lse() ? heads * sizeof(float) : 0;
  Check(results.output.size() == all_tokens * output_bytes &&
            results.lse.size() == all_tokens * lse_bytes,
        "Decode's results have the wrong size");
  std::span<const int32_t> listed = inputs.listed;
  std::vector<int32_t> chosen;
  size_t at = 0;  // The token's number in the request.
  for (const v1::DecodeItem& item : request.items()) {
    const Rows& rows = model_.sequences.at(item.sequence_id()).layers[request.layer()];
    const int tokens = static_cast<int>(item.query_tokens());
    for (int token = 0; token < tokens; ++token, ++at) {
      std::vector<int32_t> positions(listed.begin(), listed.begin() + item.listed_rows());
      listed = listed.subspan(item.listed_rows());
      if (item.listed_rows() == 0) positions = SeenBy(item, token, static_cast<int>(rows.size()));
      if (request.has_index()) {
        ++tally_[positions.size() > index.top_k() ? "token that chose" : "token with no choice"];
        positions = index_pool_.Choose(
            std::span(inputs.index_queries).subspan(at * index.heads(), index.heads()),
            std::span(inputs.index_weights).subspan(at * index.heads(), index.heads()), rows,
            positions, index.top_k());
      }
      if (index.return_rows()) {
        chosen.insert(chosen.end(), positions.begin(), positions.end());
        chosen.resize((at + 1) * index.top_k(), -1);
      }
      Rows seen;
      for (const int32_t position : positions) {
        if (position >= 0) seen.push_back(rows[position]);
      }
      if (!pool_.Attends(std::span(inputs.queries).subspan(at * heads, heads), seen,
                         request.softmax_scale(),
                         results.output.subspan(at * output_bytes, output_bytes),
                         results.lse.subspan(at * lse_bytes, lse_bytes), type,
                         {request.sinks().data(), request.sinks().empty() ? 0 : heads})) {
        Check(false, "wrong attention for token ", token, " of ", item.ShortDebugString(),
              " with a top_k of ", index.top_k());
      }
    }
    ++tally_[request.has_index()      ? "indexed item"
             : item.listed_rows() > 0 ? "sparse item"
                                      : "dense item"];
    if (item.parents_size() > 0) ++tally_[request.has_index() ? "indexed tree item" : "tree item"];
    if (!request.sinks().empty()) ++tally_["item with sinks"];
    if (tokens > 8) ++tally_["long item"];
    if (type == OutputType::kF32) ++tally_["float32 item"];
  }
  Check(std::ranges::equal(std::as_bytes(results.chosen_rows), std::as_bytes(std::span(chosen))),
        "chosen_rows is wrong for a top_k of ", index.top_k());
}

}  // namespace mla::stress
