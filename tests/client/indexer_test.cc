// Index keys and the indexer, through a Decoder and through mla-client.
#include <numeric>

#include "absl/strings/str_cat.h"
#include "kernels/rows/reference.h"
#include "tests/client/relayed.h"

namespace mla {
namespace {

// Only layer 1 has index keys. A key's first value is its *rank* and the rest are zeros, so a query
// that is 1 there prefers high ranks under a positive weight, and low ones under a negative.
class ClientIndexTest : public Relayed {
 protected:
  using Positions = std::vector<int32_t>;
  static constexpr size_t kWidth = 128;

  std::vector<std::string> ServerFlags() const override {
    std::vector<std::string> flags = Relayed::ServerFlags();
    flags.push_back(index_flag_);
    return flags;
  }

  static std::vector<float> Keys(const Levels& ranks) {
    std::vector<float> keys(ranks.size() * kWidth);
    for (size_t i = 0; i < ranks.size(); ++i) keys[i * kWidth] = ranks[i];
    return keys;
  }

  static Levels RanksOf(const v1::Tensor& keys) {
    const auto bytes = [](const std::string& text) {
      return std::span(reinterpret_cast<const uint8_t*>(text.data()), text.size());
    };
    const std::vector<double> values =
        reference::Decode(static_cast<DType>(keys.dtype()), bytes(keys.data()),
                          bytes(keys.scales()), {kWidth, kWidth});
    Levels ranks;
    for (size_t at = 0; at < values.size(); at += kWidth)
      ranks.push_back(std::round(static_cast<float>(values[at])));
    return ranks;
  }

  // Each row's rank is its level.
  static TrackedSequence Indexed(const Decoder& decoder, const Levels& levels) {
    TrackedSequence sequence = decoder.Create().value();
    EXPECT_EQ(sequence.Prefill(1, {TensorRef::F32(Rows(levels)), TensorRef::F32(Keys(levels))}),
              absl::OkStatus());
    return sequence;
  }

  // Each token has two index heads. Only the second has a weight, and its query is the token's own.
  static absl::StatusOr<v1::DecodeResponse> Choose(
      const Decoder& decoder, const std::vector<Decoder::Item>& items, const Levels& new_levels,
      const Levels& queries, const Levels& weights, uint32_t top_k,
      const std::function<void(Decoder::Batch&)>& change = [](auto&) {}) {
    Levels both_queries;
    Levels both_weights;
    for (size_t token = 0; token < weights.size(); ++token) {
      both_queries.insert(both_queries.end(), {1, queries[token]});
      both_weights.insert(both_weights.end(), {0, weights[token]});
    }
    const std::vector<float> index_query = Keys(both_queries);
    const std::vector<float> query = Rows(Levels(weights.size()));
    const std::vector<float> rows = Rows(new_levels);
    const std::vector<float> keys = Keys(new_levels);
    Decoder::Batch batch = {
        .layer = 1,
        .heads = 1,
        .softmax_scale = 1,
        .items = items,
        .query = TensorRef::F32(query),
        .new_rows = TensorRef::F32(rows),
        .return_lse = true,
        .new_index_keys = TensorRef::F32(keys),
        .index = Decoder::Index{2, top_k, TensorRef::F32(index_query), both_weights, true}};
    change(batch);
    return decoder.Decode(batch);
  }

  std::string index_flag_ = "--index-keys=1";
};

TEST_P(ClientIndexTest, KeysAreWrittenAndReadWithTheirRows) {
  // In the first, a call has less than a layer's rows. In the second it has both layers.
  for (const Decoder& decoder : {Patient(), Decoder::Open(*client_, {GetParam()}).value()}) {
    for (const std::vector<uint32_t>& layers : {std::vector<uint32_t>{0, 1}, {1, 0}}) {
      std::vector<TrackedSequence> made = decoder.Create(2).value();
      ASSERT_EQ(
          decoder.Write({{&made[0], 1}, {&made[1], 2}},
                        {TensorRef::F32(Rows({1, 2, 3, 4, 5, 6})), TensorRef::F32(Keys({7, 8, 9}))},
                        layers),
          absl::OkStatus());
      const auto read = decoder.ReadIndexed({{&made[1], 0, 2}, {&made[0], 0, 1}}, layers).value();
      EXPECT_EQ(LevelsOf(read.rows()), Levels({2, 3, 1, 5, 6, 4}));
      EXPECT_EQ(RanksOf(read.index_keys()), Levels({8, 9, 7}));
      EXPECT_EQ(decoder.ReadIndexed({{&made[0], 0, 1}}, {0})->index_keys().data(), "");

      // What was read goes back bit for bit, with a scale for each key.
      const auto ref = [](const v1::Tensor& tensor) {
        return TensorRef{tensor.dtype(), std::as_bytes(std::span(tensor.data())),
                         std::as_bytes(std::span(tensor.scales()))};
      };
      TrackedSequence copy = decoder.Create().value();
      ASSERT_EQ(decoder.Write({{&copy, 3}}, {ref(read.rows()), ref(read.index_keys())}, layers),
                absl::OkStatus());
      EXPECT_TRUE(decoder.ReadIndexed({{&copy, 0, 3}}, layers)->SerializeAsString() ==
                  read.SerializeAsString());
    }
  }
}

TEST_P(ClientIndexTest, AResumedPrefillKeepsKeysInStep) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = decoder.Create().value();
  const std::vector<float> rows = Rows({1, 2, 3});
  const std::vector<float> keys = Keys({7, 8, 9});
  Delay("Write", 1);
  ASSERT_FALSE(a.Prefill(1, {TensorRef::F32(rows), TensorRef::F32(keys)}).ok());
  ASSERT_EQ(a.ResumePrefill(1, {TensorRef::F32(rows), TensorRef::F32(keys)}), absl::OkStatus());
  EXPECT_EQ(RanksOf(decoder.ReadIndexed({{&a, 0, 3}}, {1})->index_keys()), Levels({7, 8, 9}));
}

TEST_P(ClientIndexTest, EachTokenAttendsOverItsChoiceHoweverTheCallIsCut) {
  std::function<void(v1::Limits&)> limit;
  relay_->on_limits = [&](v1::Limits& limits) { limit(limits); };
  const std::vector<std::pair<decltype(limit), int>> cuts = {
      {[](v1::Limits&) {}, 1},
      {[](v1::Limits& limits) { limits.set_max_items(1); }, 2},
      {[](v1::Limits& limits) { limits.set_max_query_tokens(1); }, 3},
      {[](v1::Limits& limits) { limits.set_max_message_bytes(24'000); }, 3}};
  for (const auto& [next, calls] : cuts) {
    limit = next;
    const Decoder decoder = Patient();
    TrackedSequence a = Indexed(decoder, {5, 1, 7});
    TrackedSequence b = Indexed(decoder, {});
    const int calls_before = relay_->calls("Decode");
    LoseReply("Decode", calls - 1);
    // The fourth token's query makes every score 0, so it takes the first rows.
    const auto reply = Choose(decoder, {{&a, 4, 4}, {&b, 1, 1}}, {3, 9, 2, 20, 6}, {1, 1, 1, -1, 1},
                              {1, 1, -1, 1, 1}, 2);
    ASSERT_TRUE(Saw(reply, {{2, 6}, {2, 8}, {2, 1.5}, {2, 3}, {1, 6}}));
    EXPECT_EQ(ToPositions(reply->chosen_rows()).value(),
              Positions({0, 2, 2, 4, 1, 5, 0, 1, 0, -1}));
    EXPECT_EQ(relay_->calls("Decode") - calls_before, calls + 1);
    EXPECT_EQ(RanksOf(decoder.ReadIndexed({{&a, 3, 4}, {&b, 0, 1}}, {1})->index_keys()),
              Levels({3, 9, 2, 20, 6}));
  }
}

TEST_P(ClientIndexTest, TheLongestListComesBackAndServesAgain) {
  const Decoder decoder = Patient();
  TrackedSequence a = Indexed(decoder, {2, 4});
  const uint32_t most = client_->limits().max_listed_rows();
  ASSERT_EQ(most, 4096);
  const Positions chosen =
      ToPositions(Choose(decoder, {{&a}}, {}, {1}, {1}, most).value().chosen_rows()).value();
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 0, {}, most}}, {}, 1, chosen), {{2, 3}}));
  const auto unreturned = Choose(decoder, {{&a}}, {}, {1}, {1}, 1,
                                 [](Decoder::Batch& batch) { batch.index->return_rows = false; });
  ASSERT_TRUE(Saw(unreturned, {{1, 4}}));
  EXPECT_FALSE(unreturned->has_chosen_rows());
}

TEST_P(ClientIndexTest, AReaderChoosesAmongItsWritersRows) {
  const Decoder decoder = Patient();
  TrackedSequence a = Indexed(decoder, {2, 4});
  std::vector<TrackedSequence> readers = decoder.Readers({a.Share().value()}).value();
  EXPECT_TRUE(Saw(Choose(decoder, {{&a, 1, 1}}, {8}, {1}, {-1}, 1), {{1, 2}}));
  EXPECT_TRUE(Saw(Choose(decoder, {{&readers[0], 1, 1}}, {8}, {1}, {1}, 1), {{1, 8}}));
}

TEST_P(ClientIndexTest, MistakesAreNamedAndNotSent) {
  const Decoder decoder = Patient();
  TrackedSequence a = Indexed(decoder, {1});
  const auto refused = [](const char* text) {
    return FailsWith(absl::StatusCode::kInvalidArgument, text);
  };
  const std::vector<float> row = Rows({1});
  const std::vector<float> keys = Keys({1, 2});
  EXPECT_THAT(a.Prefill(1, TensorRef::F32(row)), refused("index_keys is empty"));
  EXPECT_THAT(a.Prefill(0, {TensorRef::F32(row), TensorRef::F32(keys)}),
              refused("index_keys is set"));
  EXPECT_THAT(decoder.Write({{&a, 1}}, {TensorRef::F32(row), TensorRef::F32(keys)}, {1}),
              refused("index_keys.data has 1024 bytes, expected 512"));
  const auto with = [&](const std::function<void(Decoder::Batch&)>& change) {
    return Choose(decoder, {{&a, 1, 1}}, {2}, {1}, {1}, 1, change).status();
  };
  EXPECT_THAT(with([](auto& batch) { batch.new_index_keys = {}; }),
              refused("new_index_keys is empty"));
  EXPECT_THAT(with([](auto& batch) {
                batch.layer = 0;
                batch.new_index_keys = {};
              }),
              refused("layer 0 is not one of"));
  EXPECT_THAT(with([](auto& batch) { batch.index->top_k = 4097; }), refused("max_listed_rows"));
  EXPECT_THAT(with([](auto& batch) { batch.index->heads = 0; }), refused("max_index_heads"));
  EXPECT_THAT(with([](auto& batch) { batch.index->weights = {}; }), refused("index.weights has 0"));
  EXPECT_THAT(with([&](auto& batch) {
                batch.index->query = TensorRef::F32(std::span(keys).first(kWidth));
              }),
              refused("index.query.data has 512"));
  EXPECT_EQ(relay_->calls("Write") + relay_->calls("Decode"), 1);
}

// It would skip the index, and attend over every row.
TEST_P(ClientIndexTest, AnOlderServerIsNotSentAnIndex) {
  const Decoder decoder = Patient();
  relay_->imitates_first_release = true;
  TrackedSequence a = decoder.Create().value();
  EXPECT_THAT(Choose(decoder, {{&a}}, {}, {1}, {1}, 1).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "FEATURE_INDEXER"));
  EXPECT_THAT(a.Prefill(1, {TensorRef::F32(Rows({1})), TensorRef::F32(Keys({1}))}),
              FailsWith(absl::StatusCode::kInvalidArgument, "FEATURE_INDEXER"));
  EXPECT_EQ(relay_->calls("Write") + relay_->calls("Decode"), 0);
}

TEST_P(ClientIndexTest, BenchChecksAndTimesAnIndexedCall) {
  const auto bench = [&](const std::string& target, std::vector<std::string> words) {
    words.insert(words.begin(),
                 {"bench", "--transport=" + NameOfTransport({GetParam(), 0}), "--batch=2",
                  "--kv-len=90", "--query-tokens=2", "--tokens=1", "--warmup-calls=0", "--json"});
    const Outcome outcome = Finish(Spawn(Command(target, words)));
    return outcome.exit_code == 0 ? outcome.out : outcome.err;
  };
  using testing::HasSubstr;
  EXPECT_THAT(bench(server_->address(), {}), HasSubstr(R"("top_k":0,)"));
  EXPECT_THAT(bench(server_->address(), {"--top-k=9"}), HasSubstr("needs index keys in layer 0"));
  index_flag_ = "--index-keys";
  StartServer();
  for (const char* way : {"--connections=0", "--connections=1"}) {
    EXPECT_THAT(bench(server_->address(), {"--top-k=9", way}),
                HasSubstr(R"("top_k":9,"index_heads":64,)"));
  }
  Relay liar(*client_, Socket("liar"));
  std::filesystem::create_symlink("server.shm", "liar.shm");
  liar.on_decode = [](auto&, v1::DecodeResponse& response) {
    Positions first(9);
    std::iota(first.begin(), first.end(), 0);
    response.mutable_chosen_rows()->set_data(first.data(), first.size() * sizeof(int32_t));
    return grpc::Status::OK;
  };
  EXPECT_THAT(bench(liar.address(), {"--top-k=9"}), HasSubstr("the server's choice is wrong"));
}

TEST_P(ClientIndexTest, TheCommandShowsIndexLayersAndDecodesInOne) {
  index_flag_ = "--index-keys";
  StartServer();
  const auto call = [&](const std::vector<std::string>& words) {
    return Finish(Spawn(Command(server_->address(), words)));
  };
  EXPECT_THAT(call({"info", "--json"}).out, testing::HasSubstr(R"("index_layers":[0,1],)"));
  ASSERT_TRUE(Python("np.save('q', np.zeros((1, 576)))\nnp.save('rows', np.full((3, 576), 2.0))"));
  EXPECT_EQ(
      call({"decode", "--query=q.npy", "--rows=rows.npy", "--output=out.npy", "--softmax-scale=1"})
          .err,
      "");
  EXPECT_TRUE(Python("assert (np.load('out.npy') == 2).all()"));
}

INSTANTIATE_TEST_SUITE_P(Each, ClientIndexTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
