// With --batch-invariant, nothing but a token's query, rows and settings changes its output's bits.
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

class Invariance : public WireTest {
 protected:
  static constexpr int kHistory = 1100;  // Several splits.
  static constexpr int kTokens = 6;
  static constexpr int kHeads = 5;

  static v1::Tensor Normal(int rows, uint32_t seed) {
    std::mt19937 random(seed);
    std::vector<float> values(rows * kRowValues);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    return Encode(KvFormat::kBf16, values);
  }

  // Tokens [first, first + count) of `id`'s last ones, behind the items of `request`.
  v1::DecodeRequest Asking(const std::string& id, int first, int count,
                           v1::DecodeRequest request = MeanRequest({}, kHeads)) const {
    v1::DecodeItem& item = *request.add_items();
    item.set_sequence_id(id);
    item.set_query_tokens(count);
    for (int i = 0; i < count; ++i) item.add_visible_rows(kHistory + first + i + 1);
    const size_t bytes = kHeads * kDefaultShape.query_bytes();
    request.mutable_query()->mutable_data()->append(queries_.data(), first * bytes, count * bytes);
    request.set_output_dtype(v1::DTYPE_F32);
    request.set_softmax_scale(0.135234F);
    request.mutable_sinks()->Assign(sinks_.begin(), sinks_.end());
    return request;
  }

  // The output and the log-sum-exp of each of the reply's last `count` tokens.
  static std::vector<std::string> Bits(const Reply<v1::DecodeResponse>& reply, int count) {
    EXPECT_THAT(reply, Succeeds());
    const auto from_end = [](const std::string& all, size_t token, size_t bytes) {
      return all.substr(all.size() - token * bytes, bytes);
    };
    std::vector<std::string> bits;
    for (; count > 0; --count) {
      bits.push_back(from_end(reply->output().data(), count, kHeads * kLatentValues * 4) +
                     from_end(reply->lse().data(), count, kHeads * 4));
    }
    return bits;
  }

  // The ways of asking that give other bits than asking for all the tokens alone.
  std::vector<std::string> Differences(const std::vector<std::string>& flags) {
    Start(flags);
    const v1::Tensor rows = Normal(kHistory + kTokens, 1);
    for (const char* id : {"a", "b"}) EXPECT_THAT(Write(id, 0, rows), Succeeds());
    const std::vector<std::string> alone = Bits(Decode(Asking("a", 0, kTokens)), kTokens);
    std::vector<std::string> differences;
    const auto compare = [&](const char* way, const std::vector<std::string>& bits) {
      if (bits != alone) differences.emplace_back(way);
    };
    compare("other pages", Bits(Decode(Asking("b", 0, kTokens)), kTokens));

    std::vector<std::string> one_by_one(kTokens);
    for (int i = 0; i < kTokens; ++i) one_by_one[i] = Bits(Decode(Asking("a", i, 1)), 1)[0];
    compare("a token at a time", one_by_one);

    v1::DecodeRequest mates = MeanRequest({{"b", 2}, {"b", 9}, {"a", 1}}, kHeads);
    for (int i = 0; i < 2; ++i) mates.mutable_items(0)->add_parents(-1);
    ListRows(mates, 2, {5, 1});
    compare("batch mates", Bits(Decode(Asking("a", 0, kTokens, mates)), kTokens));

    auto load = DecodeLater(Asking("b", 0, 1, mates));
    compare("load", Bits(Decode(Asking("a", 0, kTokens)), kTokens));
    EXPECT_THAT(load.get(), Succeeds());
    return differences;
  }

  const v1::Tensor queries_ = Normal(kTokens * kHeads, 2);
  std::vector<float> sinks_;
};

TEST_F(Invariance, HoldsWithTheFlag) {
  EXPECT_THAT(Differences({"--batch-invariant", "--cpu-threads=3"}), ElementsAre());
  EXPECT_TRUE(Info()->batch_invariant());
}

TEST_F(Invariance, HoldsWithSinks) {
  sinks_.assign(kHeads, 12);
  EXPECT_THAT(Differences({"--batch-invariant", "--cpu-threads=3"}), ElementsAre());
}

TEST_F(Invariance, DoesNotHoldWithoutIt) {
  EXPECT_THAT(Differences({"--cpu-threads=3"}), ::testing::Not(::testing::IsEmpty()));
  EXPECT_FALSE(Info()->batch_invariant());
}

}  // namespace
}  // namespace mla
