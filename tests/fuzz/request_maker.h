// Requests that are nearly right, as the fuzzer's input chooses them. Their rows are all zeros.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/rows/format.h"
#include "tests/fuzz/rig.h"

namespace mla::fuzz {

// With `shared`, tensors may be spans of the rig's region.
class RequestMaker {
 protected:
  static constexpr std::array kIds = {"a", "b", "c"};

  RequestMaker(std::string_view input, bool shared)
      : choices_(input), shared_(shared), rig_(Rig::Chosen(choices_)) {}

  static bool Fits(const v1::RegionSpan& span) {
    return span.offset() <= Rig::kRegionBytes && span.bytes() <= Rig::kRegionBytes - span.offset();
  }

  std::string Id() {
    return choices_.Rarely() ? std::string(choices_.Below(2) * 257, 'x') : kIds[choices_.Below(3)];
  }
  uint64_t PickOwner() { return choices_.Below(4) == 3 ? Count(3) : 0; }
  uint32_t Count(uint32_t bound) { return choices_.Near(choices_.Below(bound)); }

  v1::RegionSpan Span(uint64_t bytes) {
    v1::RegionSpan span;
    span.set_region_id(choices_.Near(rig_.region_id));
    const uint64_t last = Rig::kRegionBytes - bytes;
    span.set_offset(choices_.Near(choices_.Below(8) == 0 ? last : choices_.Below(256) * 156));
    span.set_bytes(choices_.Near(bytes));
    return span;
  }
  bool Share() { return shared_ && choices_.Below(2) == 0; }

  v1::Tensor MakeTensor(int dtype, std::string data, uint64_t scale_bytes) {
    v1::Tensor tensor;
    tensor.set_dtype(static_cast<v1::DType>(choices_.Near(dtype)));
    if (Share()) {
      const v1::RegionSpan& span = *tensor.mutable_shared_data() = Span(data.size());
      if (Fits(span) && span.bytes() >= data.size()) {
        std::ranges::copy(data, rig_.region.begin() + static_cast<int64_t>(span.offset()));
      }
      if (!choices_.Rarely()) data.clear();
    }
    data.resize(choices_.Near(data.size()) % 100'000);
    tensor.set_data(data);
    if (Share()) *tensor.mutable_shared_scales() = Span(std::exchange(scale_bytes, 0));
    tensor.set_scales(std::string(choices_.Near(scale_bytes) % 100'000, '\0'));
    return tensor;
  }

  v1::Tensor Zeros(uint64_t rows) {
    rows %= 40;
    const int dtype = 1 + static_cast<int>(choices_.Below(7));
    const DType type = dtype == v1::DTYPE_FP8_E4M3_FNUZ ? DType::kFp8 : static_cast<DType>(dtype);
    const bool one_scale = ScaleBytes(type) == 4 && choices_.Below(2) == 0;
    return MakeTensor(dtype, std::string(rows * DataBytes(type), '\0'),
                      (one_scale ? 1 : rows) * ScaleBytes(type));
  }

  v1::Tensor IndexVectors(uint64_t count, char fill) {
    count %= 200;
    const auto dtype = static_cast<DType>(1 + choices_.Below(4));
    const uint64_t scales = dtype != DType::kFp8 ? 0 : choices_.Below(2) == 0 ? 1 : count;
    return MakeTensor(static_cast<int>(dtype),
                      std::string(DataBytes(dtype, count * kIndexKeyWidth), fill),
                      scales * sizeof(float));
  }

  // Whether a call on `layer` uses index keys, which is nearly always right.
  bool UsesKeys(uint32_t layer) {
    return rig_.layout.HasKeys(static_cast<int32_t>(layer)) != choices_.Rarely();
  }

  // Its queries and weights may be anything, NaN included.
  v1::Index MakeIndex(uint64_t tokens) {
    v1::Index index;
    index.set_heads(1 + Count(3));
    index.set_top_k(1 + Count(12));
    index.set_return_rows(choices_.Below(3) > 0);
    const uint64_t queries = tokens * index.heads();
    *index.mutable_query() = IndexVectors(queries, static_cast<char>(choices_.Bits(1)));
    *index.mutable_weights() = MakeTensor(
        v1::DTYPE_F32, std::string(queries % 200 * 4, static_cast<char>(choices_.Bits(1))), 0);
    if (Share()) *index.mutable_rows_to() = Span(tokens * index.top_k() * 4);
    return index;
  }

  // For each query.
  static uint64_t OutputBytes(const v1::DecodeRequest& request) {
    return request.output_dtype() == v1::DTYPE_F32 ? 2048 : 1024;
  }

  v1::DecodeRequest MakeDecode() {
    v1::DecodeRequest request;
    request.set_layer(Count(2));
    request.set_heads(1 + Count(2));
    request.set_softmax_scale(
        std::bit_cast<float>(static_cast<uint32_t>(choices_.Near(0x3d800000))));
    request.set_precision(static_cast<v1::Precision>(Count(4)));
    request.set_output_dtype(
        static_cast<v1::DType>(choices_.Near(choices_.Below(2) * v1::DTYPE_F32)));
    request.set_return_lse(choices_.Below(2) == 0);
    if (choices_.Rarely()) request.set_row_width(static_cast<uint32_t>(choices_.Near(512)));
    const uint32_t sinks = choices_.Below(3) == 2 ? request.heads() % 10 : 0;
    for (uint32_t head = 0; head < sinks || choices_.Rarely(); ++head) {
      request.add_sinks(std::bit_cast<float>(static_cast<uint32_t>(choices_.Near(0x3f800000))));
    }
    const bool readers = choices_.Below(4) == 3;
    request.set_max_wait_seconds(std::bit_cast<double>(choices_.Near(0)));
    const bool indexed = UsesKeys(request.layer()) && choices_.Below(4) > 0;
    uint64_t tokens = 0;
    uint64_t rows = 0;
    std::vector<uint32_t> listed;
    for (uint32_t items = 1 + choices_.Below(3); items > 0; --items) {
      v1::DecodeItem& item = *request.add_items();
      item.set_sequence_id(Id());
      item.set_query_tokens(1 + Count(3));
      item.set_new_rows(Count(4));
      if (!choices_.Rarely()) item.set_position(Count(10));
      item.set_revision(Count(3));
      item.set_owner(PickOwner());
      item.set_epoch(Count(3));
      if (readers) {
        item.set_wait_for_length(Count(10));
        if (!choices_.Rarely()) item.set_new_rows(0);
      }
      const uint32_t kind = choices_.Below(5);
      if (kind % 2 == 1 && indexed == choices_.Rarely()) item.set_listed_rows(Count(7));
      for (uint32_t token = 0; (kind == 4 && token < 3) || choices_.Rarely(); ++token) {
        item.add_parents(static_cast<int32_t>(Count(token + 1) - 1));
      }
      for (uint32_t token = 0; token < item.query_tokens() % 10; ++token) {
        if (kind == 2 || choices_.Rarely()) item.add_visible_rows(Count(10));
        for (uint32_t i = 0; i < item.listed_rows() % 10; ++i) listed.push_back(Count(10) - 1);
      }
      tokens += item.query_tokens();
      rows += item.new_rows();
    }
    const uint64_t queries = tokens * request.heads();
    *request.mutable_query() = Zeros(queries);
    *request.mutable_new_rows() = Zeros(rows);
    if (UsesKeys(request.layer())) *request.mutable_new_index_keys() = IndexVectors(rows, 0);
    if (indexed) *request.mutable_index() = MakeIndex(tokens);
    if (!listed.empty()) {
      *request.mutable_listed_rows() = MakeTensor(
          v1::DTYPE_I32, std::string(reinterpret_cast<char*>(listed.data()), listed.size() * 4), 0);
    }
    if (Share()) *request.mutable_output_to() = Span(queries * OutputBytes(request));
    if (Share()) *request.mutable_lse_to() = Span(queries * 4);
    return request;
  }

  template <typename Message>
  Message About() {
    Message request;
    request.set_sequence_id(Id());
    request.set_owner(PickOwner());
    return request;
  }

  // A batch of what `make` gives.
  template <typename Message, typename Make>
  Message Several(Make make) {
    Message request;
    for (uint32_t items = (1 + Count(2)) % 5; items > 0; --items) *request.add_items() = make();
    if constexpr (requires { request.layers(); }) {
      const uint32_t first = Count(2);
      for (uint32_t i = (1 + Count(2)) % 5; i > 0; --i) request.add_layers(first ^ (i - 1));
    }
    return request;
  }

  // For a message that changes rows from some position on.
  template <typename Message>
  Message Changing() {
    auto request = About<Message>();
    request.set_position(Count(10));
    request.set_revision(Count(3));
    request.set_epoch(Count(3));
    return request;
  }

  v1::ForkSequenceRequest MakeFork() {
    auto request = About<v1::ForkSequenceRequest>();
    request.set_parent_id(Id());
    request.set_parent_owner(PickOwner());
    if (choices_.Below(2) == 0) request.set_length(Count(10));
    return request;
  }

  v1::TruncateSequenceRequest MakeTruncate() {
    auto request = About<v1::TruncateSequenceRequest>();
    request.set_length(Count(10));
    request.set_revision(Count(3));
    request.set_epoch(Count(3));
    for (uint32_t layers = choices_.Below(4); layers > 0; --layers) {
      request.add_layer_lengths(Count(10));
      if (!choices_.Rarely()) request.clear_length();
    }
    return request;
  }

  // Few enough kinds that they are often known. Those of kind 0 pass for KeyPages's.
  std::string PageKeys() {
    if (choices_.Below(4) == 3) return keys_heard_;
    std::string keys;
    char kind = 0;
    for (uint32_t left = Count(5) % 40'000, page = 0; left > 0; --left, ++page) {
      if (page == 0 || choices_.Rarely()) kind = static_cast<char>(choices_.Below(3));
      keys += std::string(31, kind) + static_cast<char>(choices_.Near(page));
    }
    keys.resize(choices_.Near(keys.size()) % (2 << 20));
    return keys;
  }

  v1::CreateSequenceRequest MakeCreate() {
    auto request = About<v1::CreateSequenceRequest>();
    request.set_page_keys(PageKeys());
    return request;
  }

  Choices choices_;
  const bool shared_;
  Rig& rig_;
  std::string keys_heard_;  // From the last KeyPages.
};

}  // namespace mla::fuzz
