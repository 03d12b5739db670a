// Queries and results in a Decoder's own buffers.
#include "tests/client/relayed.h"

namespace mla {
namespace {

using testing::ElementsAre;
using testing::FloatNear;

class ClientBuffersTest : public Relayed {
 protected:
  std::vector<std::string> ServerFlags() const override {
    std::vector<std::string> flags = Relayed::ServerFlags();
    flags.insert(flags.end(), {"--shared-memory-bytes=8MiB", "--store-dir=store"});
    return flags;
  }

  static Decoder::Buffer Filling(const Decoder& decoder, size_t vectors, float value) {
    Decoder::Buffer buffer = decoder.Allocate(vectors * kRowValues * sizeof(float)).value();
    std::ranges::fill(buffer.as<float>(), value);
    return buffer;
  }

  static Decoder::Batch BatchOf(const std::vector<Decoder::Item>& items,
                                const Decoder::Buffer& query, const Decoder::Buffer& rows = {}) {
    return {.heads = 1,
            .softmax_scale = 1,
            .items = items,
            .query = TensorRef::F32(query.as<float>()),
            .new_rows = TensorRef::F32(rows.as<float>()),
            .return_lse = true,
            .output_dtype = v1::DTYPE_F32};
  }

  // Each token's level, to the nearest whole number.
  static Levels Outputs(std::span<const float> output) {
    Levels levels;
    for (size_t end = kLatentValues; end <= output.size(); end += kLatentValues) {
      levels.push_back(std::round(output[end - 1]));
    }
    return levels;
  }
  static Levels Outputs(const absl::StatusOr<Decoder::Results>& results) {
    return Outputs(results.value().output.as<float>());
  }

  // Whether the server sees a change to `query` that is made once the call has left. Over rows of 1
  // and 3, a query of zeros gives their mean, and one of ones the higher.
  bool IsReadInPlace(const Decoder& decoder, TrackedSequence& one_and_three,
                     const Decoder::Buffer& query) {
    std::ranges::fill(query.as<float>(), 0.0f);
    relay_->Inject("Decode", [&](const Relay::Delivery& deliver) {
      std::ranges::fill(query.as<float>(), 1.0f);
      return deliver();
    });
    const Levels output = Outputs(decoder.DecodeInPlace(BatchOf({{&one_and_three}}, query)));
    EXPECT_THAT(output, ElementsAre(testing::AnyOf(2, 3)));
    return output == Levels{3};
  }

  static bool shares() { return GetParam() == Transport::kShared; }
};

TEST_P(ClientBuffersTest, ResultsAreThoseOfDecodeHoweverTheCallIsCut) {
  for (const uint32_t most_tokens : {8, 1}) {
    relay_->on_limits = [=](v1::Limits& limits) {
      limits.set_max_query_tokens(most_tokens);
      limits.set_max_items(most_tokens);
    };
    const Decoder decoder = Patient();
    TrackedSequence a = Filled(decoder, {2, 4, 12});
    const Decoder::Buffer query = Filling(decoder, 3, 0);
    query.as<float>()[kRowValues] = 9;
    Decoder::Batch batch = BatchOf({{&a, 3}}, query);
    batch.return_times = true;
    const Decoder::Results results = decoder.DecodeInPlace(batch).value();
    EXPECT_THAT(Outputs(results), ElementsAre(2, 4, 6));
    const v1::DecodeResponse response = decoder.Decode(batch).value();
    EXPECT_THAT(ToFloats(response.lse()).value(),
                testing::ElementsAreArray(results.lse.as<float>()));
    EXPECT_TRUE(
        std::ranges::equal(ToFloats(response.output()).value(), results.output.as<float>()));
    EXPECT_TRUE(results.chosen_rows.bytes().empty());
    EXPECT_GT(results.times.server_seconds(), 0);

    EXPECT_THAT(Outputs(decoder.DecodeInPlace(BatchOf({}, {}))), ElementsAre());
    batch.output_to = results.output.bytes();
    EXPECT_THAT(decoder.DecodeInPlace(batch).status(),
                FailsWith(absl::StatusCode::kInvalidArgument, "output_to is set"));
  }
}

TEST_P(ClientBuffersTest, TheServerUsesQueriesAndResultsInPlaceButNotNewRows) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1, 3});
  const Decoder::Buffer query = Filling(decoder, 1, 0);
  EXPECT_EQ(IsReadInPlace(decoder, a, query), shares());

  std::ranges::fill(query.as<float>(), 0.0f);
  const Decoder::Buffer row = Filling(decoder, 1, 8);
  const auto decode = [&] { return decoder.DecodeInPlace(BatchOf({{&a}}, query)).value(); };
  const std::span<float> reused = decode().output.as<float>();  // The Decoder keeps its memory.
  ASSERT_EQ(decode().output.as<float>().data(), reused.data());
  relay_->Inject("Decode", [&](const Relay::Delivery& deliver) {
    std::ranges::fill(row.as<float>(), 50.0f);
    absl::Status outcome = deliver();
    EXPECT_THAT(Outputs(reused), ElementsAre(shares() ? 4 : 2));
    return outcome;
  });
  EXPECT_THAT(Outputs(decoder.DecodeInPlace(BatchOf({{&a, 1, 1}}, query, row))), ElementsAre(4));
}

TEST_P(ClientBuffersTest, AnAttemptThatWasGivenUpCannotReachTheResults) {
  relay_->on_limits = [](v1::Limits& limits) { limits.set_max_items(1); };
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {7});
  TrackedSequence b = Filled(decoder, {1, 3});
  const Decoder::Buffer query = Filling(decoder, 2, 0);
  Decoder::Batch batch = BatchOf({{&a}, {&b}}, query);
  Delay("Decode", 1);
  const Decoder::Results results = decoder.DecodeInPlace(batch).value();
  EXPECT_EQ(relay_->calls("Decode"), 3);

  const Decoder::Buffer output = decoder.Allocate(results.output.bytes().size()).value();
  batch.output_to = output.bytes();
  Delay("Decode", 1);
  ASSERT_EQ(decoder.Decode(batch).status(), absl::OkStatus());

  std::ranges::fill(query.as<float>(), 1.0f);
  ASSERT_EQ(late_.size(), 2);
  for (const Relay::Delivery& deliver : late_) deliver().IgnoreError();
  EXPECT_THAT(Outputs(results), ElementsAre(7, 2));
  EXPECT_THAT(results.lse.as<float>()[1], FloatNear(std::log(2.0f), 0.01));
  EXPECT_THAT(Outputs(output.as<float>()), ElementsAre(7, 2));
}

TEST_P(ClientBuffersTest, ACallerThatKeepsManyOrLargeOnesSparesTheServersRegions) {
  std::vector<Decoder::Results> kept;
  {
    const Decoder decoder = Patient();
    TrackedSequence a = Filled(decoder, {1, 3});
    EXPECT_EQ(decoder.Allocate(9 << 20)->bytes().size(), 9 << 20);
    const Decoder::Buffer query = Filling(decoder, 1, 0);
    for (uint32_t call = 0; call <= client_->limits().max_regions(); ++call) {
      query.as<float>()[0] = static_cast<float>(call % 2 * 9);
      kept.push_back(decoder.DecodeInPlace(BatchOf({{&a}}, query)).value());
    }
    EXPECT_FALSE(IsReadInPlace(decoder, a, Filling(decoder, 1, 0)));
    kept.erase(kept.begin(), kept.begin() + 2);
    EXPECT_EQ(IsReadInPlace(decoder, a, Filling(decoder, 1, 0)), shares());
  }
  for (size_t call = 0; call < kept.size(); ++call) {  // They outlive the Decoder.
    ASSERT_THAT(Outputs(kept[call]), ElementsAre(2 + call % 2));
  }
}

TEST_P(ClientBuffersTest, BuffersOutlastARestartAndALostSequence) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1, 3});
  TrackedSequence lost = Filled(decoder, {5});
  const Decoder::Buffer query = Filling(decoder, 1, 0);
  ASSERT_TRUE(client_->ReleaseSequence(lost.id()).ok());
  EXPECT_EQ(KindOf(decoder.DecodeInPlace(BatchOf({{&lost}}, query)).status()),
            FailureKind::kSequenceLost);
  EXPECT_EQ(IsReadInPlace(decoder, a, query), shares());

  SaveCache();
  StartServer();
  const Decoder::Batch batch = BatchOf({{&a}}, query);
  EXPECT_THAT(Outputs(decoder.DecodeInPlace(batch)), ElementsAre(3));
  EXPECT_EQ(IsReadInPlace(decoder, a, Filling(decoder, 1, 0)), shares());
}

INSTANTIATE_TEST_SUITE_P(Each, ClientBuffersTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
