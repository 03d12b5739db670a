// One caller's seeded random calls, and a model that takes them one by one and has no pages.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <random>

#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/reference.h"
#include "server/engine/request.h"
#include "server/executor/backend_options.h"

namespace mla {

using absl::StatusCode;

inline constexpr int kHistoryLayers = 2;
inline constexpr int kPoolRows = 256;

// Keys that one call publishes, and the rows that they then stand for.
struct Prefix {
  std::array<PageKey, 8> keys;
  int pages = 0;
  std::array<std::vector<int>, kHistoryLayers> rows;
};

struct HistoryCall {
  Request request;
  std::optional<StatusCode> code;
  std::vector<uint8_t> data;
  std::vector<uint8_t> scales;  // Or the log-sum-exps.
  std::array<uint32_t, kHistoryLayers> lengths = {};
  std::deque<std::vector<uint32_t>> numbers;  // Visible rows, paths and layers' lengths.
  std::deque<std::vector<int32_t>> positions;
  std::deque<std::vector<ListedRows>> listed_rows;
  Prefix* prefix = nullptr;
};

// One caller: it makes up calls on sequences of its own, and checks their answers.
class History {
 public:
  History(const BackendOptions& layout, uint32_t seed)
      : format_(layout.format),
        page_tokens_(layout.page_tokens),
        has_host_tier_(layout.host_pages > 0),
        random_(seed) {
    for (int i = 0; i < 6; ++i) ids_.push_back(absl::StrCat(seed, "/", i));
    std::vector<float> values(kPoolRows * kRowValues);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    pool_ = EncodeRows(format_, values);
    pool_values_ = reference::Decode(pool_.dtype, pool_.data, pool_.scales);
    query_room_.resize(QueryRoom(Pool()));
    queries_ = ToQueries(Pool(), std::span(query_room_));
  }

  const std::vector<std::string>& ids() const { return ids_; }
  const std::map<StatusCode, int>& outcomes() const { return outcomes_; }
  int found_rows() const { return found_rows_; }

  // The model lags behind the calls in flight, so positions are often right and sometimes not.
  HistoryCall& MakeCall() {
    HistoryCall& call = calls_.emplace_back();
    call.request.operation = MakeOperation(call);
    call.request.cancelled = Below(50) == 0;
    return call;
  }

  // Checks the answered calls, in the order in which they were made.
  void CheckAnswers() {
    for (; !calls_.empty() && calls_.front().code; calls_.pop_front()) {
      const HistoryCall& call = calls_.front();
      ++outcomes_[*call.code];
      if (call.request.cancelled) {
        ASSERT_EQ(call.code, StatusCode::kCancelled);
        continue;
      }
      // The model cannot tell when pages run out; the page table's own test does.
      const bool full = call.code == StatusCode::kResourceExhausted;
      if (full && has_host_tier_) continue;  // Its pages must be back before the other checks.
      const Model before = model_;
      const StatusCode expected =
          std::visit([&](const auto& op) { return Apply(op, call); }, call.request.operation);
      if (full || expected != StatusCode::kOk) model_ = before;
      ASSERT_EQ(full ? StatusCode::kOk : *call.code, expected);
    }
  }

 private:
  struct Layer {
    std::vector<int> rows;  // Of the pool.
    uint64_t revision = 0;
    bool kept_path = false;
  };
  using Model = std::map<SequenceId, std::array<Layer, kHistoryLayers>>;

  int Below(int64_t bound) { return static_cast<int>(random_() % bound); }

  int64_t NearLength(SequenceId id, int layer) {
    const int64_t length = model_.contains(id) ? std::ssize(model_[id][layer].rows) : 0;
    return Below(3) == 0 ? Below(length + 2) : length;
  }

  uint64_t Revision() { return Below(4) == 0 ? revision_ - Below(30) : ++revision_; }

  TensorView Pool() const {
    return {pool_.dtype, std::span(pool_.data), pool_.scales.data(), ScaleBytes(format_)};
  }
  TensorView FromPool(int64_t rows) { return Pool().From(Below(kPoolRows - rows)); }

  int PoolIndex(const TensorView& view) const {
    return static_cast<int>((view.data.data() - pool_.data.data()) / DataBytes(format_));
  }

  NewRows MakeRows(SequenceId id, int layer, int count) {
    return {NearLength(id, layer), count, Revision(), FromPool(count)};
  }

  Operation MakeOperation(HistoryCall& call) {
    const SequenceId id = ids_[Below(std::ssize(ids_))];
    const SequenceId other = ids_[Below(std::ssize(ids_))];
    const int layer = Below(kHistoryLayers);
    const int choice = Below(110);
    const auto keep_lengths = [&call](const SequenceState& state) {
      std::ranges::copy(state.lengths, call.lengths.begin());
    };
    if (choice >= 108)
      return ForSome<Batched<FetchOp>>([](SequenceId each) { return FetchOp{each}; });
    if (choice >= 104) return MakePublish(call, id);
    if (choice >= 100 && !published_.empty()) {
      call.prefix = published_.end()[-1 - Below(std::min<int64_t>(std::ssize(published_), 6))];
      return CreateOp{.id = id, .keys = call.prefix->keys, .on_state = keep_lengths};
    }
    if (choice < 3) return CreateOp{id};
    if (choice < 7) return GetOp{id, keep_lengths};
    if (choice < 19) return ForkOp{other, id};
    if (choice < 23) {
      return ForSome<Batched<ForkOp>>(
          [&](SequenceId each) { return ForkOp{other, each, NearLength(other, layer)}; });
    }
    if (choice < 25) return TruncateOp{id, NearLength(id, layer), Revision()};
    if (choice < 27) {
      return ForSome<Batched<TruncateOp>>([&](SequenceId each) {
        std::vector<uint32_t>& lengths = call.numbers.emplace_back();
        for (int i = 0; i < kHistoryLayers; ++i) lengths.push_back(NearLength(each, i));
        return TruncateOp{.id = each, .revision = Revision(), .layer_lengths = lengths};
      });
    }
    if (choice < 33) return ReleaseOp{id};
    if (choice < 34)
      return ForSome<Batched<ReleaseOp>>([](SequenceId each) { return ReleaseOp{each}; });
    if (choice < 37) return ReserveOp{id, Below(3) * NearLength(id, layer)};
    if (choice < 52) return WriteOp{id, layer, MakeRows(id, layer, Below(9))};
    if (choice < 60) return MakeWrites(layer);
    if (choice < 70) return MakeKeep(call, layer);
    if (choice >= 80) return MakeDecode(call, layer);
    auto op = ForSome<ReadOp>(
        [&](SequenceId each) { return ReadItem{each, Below(8) / 7, NearLength(each, layer)}; });
    op.layers = Below(4) == 0 ? SomeLayers(layer) : std::vector{layer};
    call.data.resize(op.row_count() * DataBytes(format_));
    call.scales.resize(op.row_count() * ScaleBytes(format_));
    op.data = std::span(call.data);
    op.scales = call.scales.data();
    return op;
  }

  // An operation on one or two sequences.
  template <typename Op, typename MakeItem>
  Op ForSome(MakeItem make) {
    Op op;
    const int first = Below(std::ssize(ids_));
    for (int i = Below(2); i >= 0; --i) {
      auto item = make(ids_[(first + i) % ids_.size()]);
      if constexpr (requires { op.layers; }) {
        op.Add(item);
      } else {
        op.items.push_back(std::move(item));
      }
    }
    return op;
  }

  PublishOp MakePublish(HistoryCall& call, SequenceId id) {
    Prefix* const prefix = call.prefix = &prefixes_.emplace_back();
    for (PageKey& key : prefix->keys) std::ranges::generate(key.bytes, std::ref(random_));
    return {.id = id,
            .keys = prefix->keys,
            .on_pages = [prefix](int32_t pages) { prefix->pages = pages; },
            .revision = Revision()};
  }

  std::vector<int32_t> SomeLayers(int first) {
    return Below(3) == 0 ? std::vector{first} : std::vector{first, 1 - first};
  }

  WriteOp MakeWrites(int layer) {
    auto op = ForSome<WriteOp>([&](SequenceId id) {
      const int64_t position = std::min(NearLength(id, 0), NearLength(id, 1));
      return WriteItem{id, {position, Below(9), Revision(), FromPool(32)}};
    });
    op.layers = SomeLayers(layer);
    return op;
  }

  KeepOp MakeKeep(HistoryCall& call, int layer) {
    auto op = ForSome<KeepOp>([&](SequenceId id) {
      const int64_t length = NearLength(id, layer);
      const int tokens = Below(std::min<int64_t>(length, 9) + 1);
      std::vector<uint32_t>& path = call.numbers.emplace_back();
      for (int token = 0; token < tokens; ++token) {
        if (Below(3) > 0) path.push_back(token);
      }
      return KeptPath{id, length - tokens, path, Revision()};
    });
    op.layers = SomeLayers(layer);
    return op;
  }

  std::span<const ListedRows> MakeLists(HistoryCall& call, int tokens, int64_t length) {
    std::vector<ListedRows>& lists = call.listed_rows.emplace_back(tokens);
    for (ListedRows& list : lists) {
      std::vector<int32_t>& positions = call.positions.emplace_back(8);
      list = {std::span(positions), length == 0 ? 0 : Below(9)};
      for (int32_t& position : std::span(positions).first(list.count)) position = Below(length);
      list.largest = std::ranges::max(positions);
    }
    return lists;
  }

  DecodeOp MakeDecode(HistoryCall& call, int layer) {
    DecodeOp op = {.layer = layer, .heads = 1 + Below(5) / 4, .softmax_scale = 0.05f};
    int queries = 0;
    const int first = Below(std::ssize(ids_));
    for (int i = Below(3); i >= 0; --i) {
      DecodeOp::Item item = {ids_[(first + i) % ids_.size()], 1 + Below(3)};
      item.write = MakeRows(item.id, layer, Below(3));
      if (Below(5) == 0) {
        std::vector<uint32_t>& visible = call.numbers.emplace_back(item.query_tokens);
        for (uint32_t& rows : visible) rows = NearLength(item.id, layer);
        item.visible_rows = visible;
      } else if (Below(4) == 0) {
        item.listed_rows = MakeLists(call, item.query_tokens, NearLength(item.id, layer));
      }
      for (int copy = item.write.count == 0 ? Below(2) : 0; copy >= 0; --copy) {
        op.items.push_back(item);
        queries += item.query_tokens * op.heads;
      }
    }
    op.output_type = Below(8) == 0 ? OutputType::kF32 : OutputType::kBf16;
    call.data.resize(queries * kDefaultShape.output_bytes(op.output_type));
    call.scales.resize(queries * 4);
    op.query = queries_.From(Below(kPoolRows - queries), kDefaultShape);
    op.output = std::span(call.data);
    op.lse = call.scales.data();
    return op;
  }

  std::vector<double> Values(std::span<const int> rows) const {
    std::vector<double> values;
    for (const int row : rows) {
      const auto begin = pool_values_.begin() + row * kRowValues;
      values.insert(values.end(), begin, begin + kRowValues);
    }
    return values;
  }

  // The caller puts the model back if an item fails.
  template <typename Item>
  StatusCode Apply(const Batched<Item>& op, const HistoryCall& call) {
    for (const Item& item : op.items) {
      if (const StatusCode code = Apply(item, call); code != StatusCode::kOk) return code;
    }
    return StatusCode::kOk;
  }

  // The model cannot tell which published pages have given way.
  StatusCode Apply(const CreateOp& op, const HistoryCall& call) {
    if (!model_.try_emplace(op.id).second) return StatusCode::kAlreadyExists;
    for (int i = 0; call.prefix != nullptr && i < kHistoryLayers; ++i) {
      EXPECT_EQ(call.lengths[i], call.lengths[0] / page_tokens_ * page_tokens_);
      EXPECT_LE(call.lengths[i], call.prefix->pages * page_tokens_);
      (model_[op.id][i].rows = call.prefix->rows[i]).resize(call.lengths[i]);
      found_rows_ += static_cast<int>(call.lengths[i]);
    }
    return StatusCode::kOk;
  }

  StatusCode Apply(const PublishOp& op, const HistoryCall& call) {
    if (!model_.contains(op.id)) return StatusCode::kNotFound;
    for (int i = 0; i < kHistoryLayers; ++i) {
      if (op.revision < model_[op.id][i].revision) return StatusCode::kAborted;
      call.prefix->rows[i] = model_[op.id][i].rows;
      EXPECT_LE(call.prefix->pages * page_tokens_, call.prefix->rows[i].size());
    }
    if (call.prefix->pages > 0) published_.push_back(call.prefix);
    return StatusCode::kOk;
  }

  StatusCode Apply(const FetchOp& op, const HistoryCall&) {
    return model_.contains(op.id) ? StatusCode::kOk : StatusCode::kNotFound;
  }

  StatusCode Apply(const GetOp& op, const HistoryCall& call) {
    if (!model_.contains(op.id)) return StatusCode::kNotFound;
    for (int layer = 0; layer < kHistoryLayers; ++layer) {
      EXPECT_EQ(call.lengths[layer], model_[op.id][layer].rows.size());
    }
    return StatusCode::kOk;
  }

  StatusCode Apply(const ForkOp& op, const HistoryCall&) {
    if (!model_.contains(op.parent_id)) return StatusCode::kNotFound;
    if (model_.contains(op.id)) return StatusCode::kAlreadyExists;
    for (Layer& layer : model_[op.id] = model_[op.parent_id]) {
      if (op.length > std::ssize(layer.rows)) return StatusCode::kOutOfRange;
      layer.rows.resize(op.length.value_or(layer.rows.size()));
      layer = {std::move(layer.rows)};
    }
    return StatusCode::kOk;
  }

  StatusCode Apply(const TruncateOp& op, const HistoryCall&) {
    if (!model_.contains(op.id)) return StatusCode::kNotFound;
    for (int i = 0; i < kHistoryLayers; ++i) {
      Layer& layer = model_[op.id][i];
      if (op.revision < layer.revision) return StatusCode::kAborted;
      const int64_t length = op.layer_lengths.empty() ? op.length : op.layer_lengths[i];
      layer.rows.resize(std::min(length, std::ssize(layer.rows)));
      layer = {std::move(layer.rows), op.revision};
    }
    return StatusCode::kOk;
  }

  StatusCode Apply(const ReleaseOp& op, const HistoryCall&) {
    model_.erase(op.id);
    return StatusCode::kOk;
  }

  StatusCode Apply(const ReserveOp& op, const HistoryCall&) {
    return model_.contains(op.id) ? StatusCode::kOk : StatusCode::kNotFound;
  }

  // The history has none of the others.
  static StatusCode Apply(const auto&, const HistoryCall&) { return StatusCode::kUnimplemented; }

  StatusCode Apply(const WriteOp& op, const HistoryCall&) {
    for (const auto& [id, write, owner] : op.items) {
      if (!model_.contains(id)) return StatusCode::kNotFound;
      for (int i = 0; i < std::ssize(op.layers); ++i) {
        Layer& layer = model_[id][op.layers[i]];
        if (write.revision < layer.revision) return StatusCode::kAborted;
        if (write.position > std::ssize(layer.rows)) return StatusCode::kFailedPrecondition;
        layer = {std::move(layer.rows), write.revision};
        layer.rows.resize(write.position);
        const int first = PoolIndex(write.rows) + i * static_cast<int>(op.layer_rows);
        for (int row = 0; row < write.count; ++row) layer.rows.push_back(first + row);
      }
    }
    return StatusCode::kOk;
  }

  StatusCode Apply(const ReadOp& op, const HistoryCall& call) {
    std::vector<std::vector<int>> by_layer(op.layers.size());
    for (const ReadItem& item : op.items) {
      if (!model_.contains(item.id)) return StatusCode::kNotFound;
      for (size_t i = 0; i < op.layers.size(); ++i) {
        const std::span<const int> rows = model_[item.id][op.layers[i]].rows;
        if (item.position + item.count > std::ssize(rows)) return StatusCode::kOutOfRange;
        std::ranges::copy(rows.subspan(item.position, item.count), std::back_inserter(by_layer[i]));
      }
    }
    std::vector<int> all;
    for (const std::vector<int>& rows : by_layer) all.insert(all.end(), rows.begin(), rows.end());
    EXPECT_TRUE(reference::Decode(pool_.dtype, call.data, call.scales) == Values(all));
    return StatusCode::kOk;
  }

  StatusCode Apply(const KeepOp& op, const HistoryCall&) {
    for (const KeptPath& item : op.items) {
      if (!model_.contains(item.id)) return StatusCode::kNotFound;
      auto& layers = model_[item.id];
      const auto repeats = [&](int i) {
        return layers[i].kept_path && layers[i].revision == item.revision;
      };
      if (std::ranges::all_of(op.layers, repeats)) continue;
      bool whole = false;
      for (const int i : op.layers) {
        if (item.revision <= layers[i].revision) return StatusCode::kAborted;
        const std::vector<int> old = layers[i].rows;
        layers[i] = {{old.begin(), old.begin() + std::min(item.position, std::ssize(old))},
                     item.revision,
                     true};
        for (const uint32_t token : item.path) {
          if (item.position + token >= std::ssize(old)) break;
          layers[i].rows.push_back(old[item.position + token]);
        }
        whole |= std::ssize(layers[i].rows) == item.position + std::ssize(item.path);
      }
      if (!whole) return StatusCode::kOutOfRange;
    }
    return StatusCode::kOk;
  }

  StatusCode Apply(const DecodeOp& op, const HistoryCall& call) {
    for (const DecodeOp::Item& item : op.items) {
      if (!model_.contains(item.id)) return StatusCode::kNotFound;
      if (item.write.count > 0) {
        const StatusCode code = Apply(WriteOp{item.id, op.layer, item.write}, call);
        if (code != StatusCode::kOk) return code;
      }
      for (const uint32_t visible : item.visible_rows) {
        if (visible > model_[item.id][op.layer].rows.size()) return StatusCode::kOutOfRange;
      }
      for (const ListedRows& list : item.listed_rows) {
        if (list.count > 0 && list.largest >= model_[item.id][op.layer].rows.size()) {
          return StatusCode::kOutOfRange;
        }
      }
    }
    if (call.code == StatusCode::kOk) CheckAttention(op, call);
    return StatusCode::kOk;
  }

  void CheckAttention(const DecodeOp& op, const HistoryCall& call) {
    const int64_t first_query =
        (op.query.data.data() - queries_.data.data()) / kDefaultShape.query_bytes();
    const int bytes = kDefaultShape.output_bytes(op.output_type);
    int query = 0;
    for (const DecodeOp::Item& item : op.items) {
      const std::span<const int> rows = model_[item.id][op.layer].rows;
      for (int token = 0; token < item.query_tokens; ++token, query += op.heads) {
        const int64_t causal = std::ssize(rows) - (item.query_tokens - 1 - token);
        const int64_t visible =
            item.visible_rows.empty() ? std::max<int64_t>(0, causal) : item.visible_rows[token];
        std::vector<int> seen(rows.begin(), rows.begin() + visible);
        if (!item.listed_rows.empty()) {
          const ListedRows& list = item.listed_rows[token];
          seen.clear();
          for (int i = 0; i < list.count; ++i) seen.push_back(rows[list.positions[i]]);
        }
        const reference::Answer expected = reference::Attend(
            std::span(pool_values_)
                .subspan((first_query + query) * kRowValues, op.heads * kRowValues),
            Values(seen), op.softmax_scale);
        const std::vector<double> actual = reference::Decode(
            ToDType(op.output_type), std::span(call.data).subspan(query * bytes, op.heads * bytes));
        EXPECT_LE(reference::WorstQueryError(actual, expected.output), reference::kDefaultBound);
        EXPECT_TRUE(reference::LseMatches(LoadF32(&call.scales[query * 4]), expected.lse[0]));
      }
    }
  }

  const KvFormat format_;
  const int page_tokens_;
  const bool has_host_tier_;
  std::mt19937 random_;
  std::vector<std::string> ids_;
  EncodedRows pool_;  // Rows and queries are runs of these.
  std::vector<double> pool_values_;
  std::vector<uint8_t> query_room_;
  QueryView queries_;
  uint64_t revision_ = 30;
  Model model_;
  std::deque<Prefix> prefixes_;
  std::vector<Prefix*> published_;  // Those that had pages.
  int found_rows_ = 0;
  std::deque<HistoryCall> calls_;
  std::map<StatusCode, int> outcomes_;
};

}  // namespace mla
