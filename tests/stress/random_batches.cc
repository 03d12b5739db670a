// RandomCaller's calls on the rows of several sequences and layers.
#include <algorithm>

#include "tests/stress/random_caller.h"

namespace mla::stress {
namespace {

// Sets the fields that every item has if it changes rows.
template <typename Item>
Item& Describe(const Access& access, Item* item) {
  item->set_sequence_id(access.id);
  item->set_owner(access.owner);
  item->set_revision(access.revision);
  item->set_epoch(access.epoch);
  return *item;
}

}  // namespace

std::set<std::string> RandomCaller::PickIds() {
  std::set<std::string> ids = {PickId()};
  while (Percent(35)) ids.insert(PickId());
  return ids;
}

std::vector<uint32_t> RandomCaller::PickLayers() {
  const uint32_t first = UpTo(1);
  return Percent(30) ? std::vector{first} : std::vector{first, 1 - first};
}

uint32_t RandomCaller::ShortestOf(const std::string& id, std::span<const uint32_t> layers) const {
  uint32_t shortest = UINT32_MAX;
  for (const uint32_t layer : layers) shortest = std::min(shortest, LengthOf(model_, id, layer));
  return shortest;
}

RandomCaller::Operation RandomCaller::MakeTruncates() {
  const auto request = std::make_shared<v1::TruncateSequencesRequest>();
  Operation operation = {"TruncateSequences", request};
  for (const std::string& id : PickIds()) {
    const LayerLengths lengths = {UpTo(shape_.max_length), UpTo(shape_.max_length)};
    const Access& access = operation.effect.emplace_back(Access{.id = id,
                                                                .owner = PickOwner(model_, id),
                                                                .revision = ++revision_,
                                                                .epoch = ++epoch_,
                                                                .cut = lengths});
    Describe(access, request->add_items())
        .mutable_layer_lengths()
        ->Add(lengths.begin(), lengths.end());
  }
  return operation;
}

RandomCaller::Operation RandomCaller::MakeWrites() {
  const auto request = std::make_shared<v1::WriteKvBatchRequest>();
  Operation operation = {"WriteKvBatch", request};
  const std::vector<uint32_t> layers = PickLayers();
  request->mutable_layers()->Add(layers.begin(), layers.end());
  std::vector<Rows> by_layer(layers.size());
  for (const std::string& id : PickIds()) {
    const uint32_t count = UpTo(Percent(50) ? 4 : shape_.max_length / 3);
    Access write = PickWrite(model_, id, layers.front(), count);
    if (Percent(90)) write.position = std::min(*write.position, ShortestOf(id, layers));
    v1::WriteKvItem& item = Describe(write, request->add_items());
    item.set_position(*write.position);
    item.set_count(count);
    for (size_t i = 0; i < layers.size(); ++i) {
      write.layer = layers[i];
      write.rows = PickRows(count);
      by_layer[i].insert(by_layer[i].end(), write.rows.begin(), write.rows.end());
      operation.effect.push_back(write);
    }
  }
  Rows all;
  Rows indexed;
  for (size_t i = 0; i < layers.size(); ++i) {
    std::ranges::copy(by_layer[i], std::back_inserter(all));
    if (shape_.HasIndex(layers[i])) std::ranges::copy(by_layer[i], std::back_inserter(indexed));
  }
  *request->mutable_rows() = PickEncoding(pool_, all, operation);
  if (!indexed.empty())
    *request->mutable_index_keys() = PickEncoding(index_pool_, indexed, operation);
  return operation;
}

RandomCaller::Operation RandomCaller::MakeReads() {
  const auto request = std::make_shared<v1::ReadKvBatchRequest>();
  const auto response = std::make_shared<v1::ReadKvBatchResponse>();
  Operation operation = {"ReadKvBatch", request, response};
  const std::vector<uint32_t> layers = PickLayers();
  request->mutable_layers()->Add(layers.begin(), layers.end());
  size_t count = 0;
  for (uint32_t items = 1 + UpTo(2); items > 0; --items) {
    const std::string id = PickId();
    const uint32_t end = Percent(3) ? ShortestOf(id, layers) + 1 : UpTo(ShortestOf(id, layers));
    v1::ReadKvItem& item = *request->add_items();
    item.set_sequence_id(id);
    item.set_owner(PickOwner(model_, id));
    item.set_position(UpTo(end));
    item.set_count(end - item.position());
    for (const uint32_t layer : layers) {
      operation.effect.push_back(
          {.id = id, .owner = item.owner(), .layer = layer, .rows_needed = end});
      count += item.count();
    }
  }
  ExpectRows(operation, *request, *response, layers, count, [=, this](uint32_t layer) {
    Rows all;
    for (const v1::ReadKvItem& item : request->items()) {
      const Rows& rows = model_.sequences.at(item.sequence_id()).layers[layer];
      std::copy_n(rows.begin() + item.position(), item.count(), std::back_inserter(all));
    }
    return all;
  });
  return operation;
}

RandomCaller::Operation RandomCaller::MakeFetch() {
  const auto request = std::make_shared<v1::FetchSequencesRequest>();
  Operation operation = {"FetchSequences", request};
  for (uint32_t items = 1 + UpTo(2); items > 0; --items) {
    v1::FetchItem& item = *request->add_items();
    item.set_sequence_id(PickId());
    item.set_owner(PickOwner(model_, item.sequence_id()));
    operation.effect.push_back({.id = item.sequence_id(), .owner = item.owner()});
  }
  return operation;
}

RandomCaller::Operation RandomCaller::MakeKeep() {
  const auto request = std::make_shared<v1::KeepPathsRequest>();
  Operation operation = {"KeepPaths", request};
  std::vector<uint32_t> layers = {0, 1};
  if (Percent(50)) {
    layers = PickLayers();
    request->mutable_layers()->Add(layers.begin(), layers.end());
  }
  for (const std::string& id : PickIds()) {
    const uint32_t length = LengthOf(model_, id, layers.back()) + (Percent(10) ? 1 : 0);
    const uint32_t tokens = UpTo(std::min(length, Percent(80) ? 8U : 64U));
    Path path = {.position = length - tokens, .layers = layers};
    for (uint32_t token = 0; token < tokens; ++token) {
      if (Percent(70)) path.tokens.push_back(token);
    }
    const Access& access = operation.effect.emplace_back(Access{.id = id,
                                                                .owner = PickOwner(model_, id),
                                                                .revision = ++revision_,
                                                                .epoch = ++epoch_,
                                                                .path = path});
    v1::KeepPathItem& item = Describe(access, request->add_items());
    item.set_position(path.position);
    item.mutable_path()->Add(path.tokens.begin(), path.tokens.end());
  }
  return operation;
}

}  // namespace mla::stress
