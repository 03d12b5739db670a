// Index keys and the indexer, against float64 over what the server has stored.
#include "kernels/index_args.h"
#include "kernels/rows/index_reference.h"
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

// Layers 1 and 2 of three have index keys.
class Indexed : public WireTest {
 protected:
  static constexpr int kLayer = 2;
  static constexpr int kHeads = 3;
  static constexpr float kScale = 0.135234f;

  void SetUp() override {
    Start({"--layers=3", "--index-keys=2,1", "--page-tokens=8", "--cache-bytes=64MiB"});
  }

  std::vector<float> Normal(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }
  v1::Tensor Random(int count, RowShape shape = kDefaultShape, KvFormat format = KvFormat::kBf16) {
    const EncodedRows rows = EncodeRows(format, Normal(count * shape.key_width), shape);
    return MakeTensor(static_cast<v1::DType>(format), {rows.data.begin(), rows.data.end()},
                      {rows.scales.begin(), rows.scales.end()});
  }
  template <typename Number>
  static std::vector<Number> Numbers(const std::string& bytes) {
    std::vector<Number> numbers(bytes.size() / sizeof(Number));
    std::ranges::copy(bytes, reinterpret_cast<char*>(numbers.data()));
    return numbers;
  }
  static std::vector<double> KeyValues(const v1::Tensor& keys) {
    return reference::Decode(static_cast<DType>(keys.dtype()), Bytes(keys.data()),
                             Bytes(keys.scales()), kIndexKeyRows);
  }

  v1::WriteKvBatchRequest Prompt(const std::string& id, int rows) {
    auto request = FromText<v1::WriteKvBatchRequest>(
        absl::StrCat("layers: [2, 0, 1] items {sequence_id: '", id, "' count: ", rows, "}"));
    *request.mutable_rows() = Random(3 * rows);
    *request.mutable_index_keys() = Random(2 * rows, kIndexKeyRows, KvFormat::kFp8);
    return request;
  }
  void Prefill(const std::string& id, int rows) {
    ASSERT_THAT(Call(&Stub::WriteKvBatch, Prompt(id, rows)), Succeeds());
  }

  v1::ReadKvResponse Stored(const std::string& id) {
    auto request = About<v1::ReadKvRequest>(id);
    request.set_layer(kLayer);
    request.set_count(Get(id)->lengths(kLayer));
    request.set_return_index_keys(true);
    return Call(&Stub::ReadKv, request).message;
  }

  v1::DecodeRequest Request(const std::string& items, int index_heads, int top_k,
                            KvFormat format = KvFormat::kBf16) {
    auto request = FromText<v1::DecodeRequest>(items);
    int tokens = 0;
    int rows = 0;
    for (const v1::DecodeItem& item : request.items()) {
      tokens += static_cast<int>(item.query_tokens());
      rows += static_cast<int>(item.new_rows());
    }
    request.set_layer(kLayer);
    request.set_heads(kHeads);
    request.set_softmax_scale(kScale);
    *request.mutable_query() = Random(tokens * kHeads);
    *request.mutable_new_rows() = Random(rows);
    *request.mutable_new_index_keys() = Random(rows, kIndexKeyRows);
    v1::Index& index = *request.mutable_index();
    index.set_heads(index_heads);
    index.set_top_k(top_k);
    index.set_return_rows(true);
    *index.mutable_query() = Random(tokens * index_heads, kIndexKeyRows, format);
    const std::vector<float> weights = Normal(tokens * index_heads);
    *index.mutable_weights() = MakeTensor(
        v1::DTYPE_F32, {reinterpret_cast<const char*>(weights.data()), weights.size() * 4});
    return request;
  }

  // `hidden` is by token, if any hides rows.
  void ExpectRight(const v1::DecodeRequest& request, const std::vector<uint64_t>& hidden = {}) {
    const auto reply = Decode(request);
    ASSERT_THAT(reply, Succeeds());
    const v1::Index& index = request.index();
    const auto lists = Numbers<int32_t>(reply->chosen_rows().data());
    const auto weights = Numbers<float>(index.weights().data());
    const std::vector<double> index_query = KeyValues(index.query());
    const std::vector<double> query = ValuesOf(request.query());
    const std::vector<double> output = ValuesOf(reply->output());
    size_t token = 0;
    const auto part = [&](const auto& all, size_t size) {
      return std::span(all).subspan(token * size, size);
    };
    for (const v1::DecodeItem& item : request.items()) {
      const v1::ReadKvResponse stored = Stored(item.sequence_id());
      const std::vector<double> rows = ValuesOf(stored.rows());
      const std::vector<double> keys = KeyValues(stored.index_keys());
      for (int64_t later = item.query_tokens(); later-- > 0; ++token) {
        const int64_t visible = std::max<int64_t>(std::ssize(rows) / kRowValues - later, 0);
        const auto scores = reference::ScoreKeys(part(index_query, index.heads() * kIndexKeyWidth),
                                                 {}, part(weights, index.heads()),
                                                 std::span(keys).first(visible * kIndexKeyWidth));
        const std::span<const int32_t> list = part(lists, index.top_k());
        ASSERT_EQ(reference::JudgeChoice(list, scores, hidden.empty() ? 0 : hidden[token]),
                  absl::OkStatus());
        const reference::Answer expected = reference::Attend(
            part(query, kHeads * kRowValues), std::ranges::find(list, kNoRow) - list.begin(),
            [&](size_t i) { return &rows[list[i] * kRowValues]; }, kScale);
        EXPECT_LE(reference::WorstQueryError(part(output, kHeads * kLatentValues), expected.output),
                  reference::kDefaultBound);
      }
    }
  }

  std::mt19937 random_;
};

TEST_F(Indexed, OnlyIndexLayersPayForKeys) {
  EXPECT_THAT(Info()->index_layers(), ElementsAre(1, 2));
  EXPECT_EQ(Metric("mla_page_bytes"), 8 * (3 * 580 + 2 * 132));
  Start({"--layers=2", "--index-keys"});
  EXPECT_THAT(Info()->index_layers(), ElementsAre(0, 1));
  Start({"--layers=2", "--index-keys=1"});
  EXPECT_THAT(Info()->index_layers(), ElementsAre(1));
  Start({"--layers=2", "--index-keys=0"});
  EXPECT_THAT(Info()->index_layers(), ElementsAre(0));
  ExpectNoStart({"--layers=2", "--index-keys=2"}, 2, "has layer 2, expected 0 to 1");
  ExpectNoStart({"--index-keys=0,"}, 2, "layers such as 0,4,8");
}

TEST_F(Indexed, KeysComeBackBitForBit) {
  const v1::WriteKvBatchRequest prompt = Prompt("a", 21);
  ASSERT_THAT(Call(&Stub::WriteKvBatch, prompt), Succeeds());
  const auto read =
      Say(&Stub::ReadKvBatch,
          "layers: [2, 0, 1] items {sequence_id: 'a' count: 21} return_index_keys: true");
  EXPECT_EQ(read->index_keys().SerializeAsString(), prompt.index_keys().SerializeAsString());
  EXPECT_EQ(Metric("mla_rows_written_total"), 3 * 21);
}

TEST_F(Indexed, OneCallWritesChoosesAndAttends) {
  Prefill("a", 150);
  const std::string items =
      "items {sequence_id: 'a' query_tokens: 3 new_rows: 3 position: 150}"
      "items {sequence_id: 'b' query_tokens: 3 new_rows: 2 position: 0}";
  ExpectRight(Request(items, 64, 30));
  EXPECT_EQ(Metric("mla_index_keys_scored_total"), 151 + 152 + 153 + 0 + 1 + 2);
  ExpectRight(Request(items, 1, 1, KvFormat::kFp8));
  ExpectRight(Request(items, 5, kMaxListedRows));
}

TEST_F(Indexed, AForkThatWritesLeavesItsParentsKeys) {
  Prefill("a", 20);
  const std::string before = Stored("a").index_keys().data();
  Fork("a", "fork");
  ExpectRight(
      Request("items {sequence_id: 'fork' query_tokens: 1 new_rows: 2 position: 18}", 4, 6));
  EXPECT_EQ(Stored("a").index_keys().data(), before);
  EXPECT_EQ(Stored("fork").index_keys().data().substr(0, 18 * 128), before.substr(0, 18 * 128));
}

TEST_F(Indexed, ATreeHidesKeysAndAKeptPathMovesThem) {
  Prefill("a", 6);
  const std::string tree =
      "items {sequence_id: 'a' query_tokens: 3 new_rows: 3 position: 6 parents: [-1, 0, 0]}";
  for (const int top_k : {4, 16}) ExpectRight(Request(tree, 8, top_k), {0, 0, 0b10});
  std::string keys = Stored("a").index_keys().data();
  Say(&Stub::KeepPaths, "items {sequence_id: 'a' position: 6 path: [0, 2] revision: 1}");
  EXPECT_EQ(Stored("a").index_keys().data(), keys.erase(7 * 128, 128));
}

TEST_F(Indexed, ALongItemPassesInSeveralChunks) {
  if (TestBackend() == "gfx950-sim") GTEST_SKIP() << "too slow on the model";
  // Their lists alone are more than a staging buffer.
  ExpectRight(Request("items {sequence_id: 'a' query_tokens: 1100 new_rows: 40 position: 0}", 2,
                      kMaxListedRows));
}

TEST_F(Indexed, TokensWhoseScoresOutgrowTheScratchTakeSeveralLaunches) {
  if (TestBackend() == "gfx950-sim") GTEST_SKIP() << "too slow on the model";
  Prefill("a", 20000);
  ExpectRight(
      Request("items {sequence_id: 'b' query_tokens: 430 new_rows: 50 position: 0}"
              "items {sequence_id: 'a' query_tokens: 2}",
              1, 5));
}

TEST_F(Indexed, ABadCallIsRefusedByNameAndWritesNothing) {
  const auto expect_refusal = [&](const char* text, const auto& spoil) {
    auto request =
        Request("items {sequence_id: 'a' query_tokens: 1 new_rows: 1 position: 0}", 2, 4);
    spoil(request, *request.mutable_index());
    EXPECT_THAT(Decode(request), Fails(Code::INVALID_ARGUMENT, text));
  };
  using Asked = v1::DecodeRequest;
  expect_refusal("layer 0 has no index keys", [](Asked& call, v1::Index&) { call.set_layer(0); });
  expect_refusal("new_index_keys.data has 256 bytes, but 0 of", [](Asked& call, v1::Index&) {
    call.set_layer(0);
    call.clear_index();
  });
  expect_refusal("new_index_keys.data has 0 bytes, but 1 of",
                 [](Asked& call, v1::Index&) { call.clear_new_index_keys(); });
  expect_refusal("index.heads is 65", [](Asked&, v1::Index& index) { index.set_heads(65); });
  expect_refusal("index.top_k is 0", [](Asked&, v1::Index& index) { index.set_top_k(0); });
  expect_refusal("index.top_k is 4097", [](Asked&, v1::Index& index) { index.set_top_k(4097); });
  expect_refusal("index.weights.data has 8 bytes, expected 12",
                 [](Asked&, v1::Index& index) { index.set_heads(3); });
  expect_refusal("index.query.dtype is 5", [](Asked&, v1::Index& index) {
    index.mutable_query()->set_dtype(v1::DTYPE_MXFP4);
  });
  expect_refusal("items[0].listed_rows is 1",
                 [](Asked& call, v1::Index&) { ListRows(call, 0, {0}); });
  EXPECT_THAT(Write("a", 0, ZeroRows(2), 1), Fails(Code::INVALID_ARGUMENT, "(--index-keys)"));
  EXPECT_THAT(Write("a", 0, ZeroRows(0), 1), Succeeds());
  EXPECT_THAT(Get("a")->lengths(), ElementsAre(0, 0, 0));
}

}  // namespace
}  // namespace mla
