// What a server keeps for later: prefixes that are published by their tokens, and idle sequences.
#include <numeric>

#include "absl/strings/escaping.h"
#include "tests/client/relayed.h"

namespace mla {
namespace {

// The expected keys are from Python's hashlib.
TEST(PageKeysTest, AreAChainOverFullPages) {
  const std::vector<uint32_t> tokens = {1, 2, 70'000, UINT32_MAX, 5};
  EXPECT_EQ(absl::BytesToHexString(PageKeysOf({tokens, "model/ténant"}, 2).value()),
            "18087e16fb1efe741c96247129e7950ebc2c4cd1cdf3ab48c97f855fc89225df"
            "60f253926f94d36715fc3176f21db4ec0327675ee9ed12e3a1edf69b94dfa930");
  EXPECT_EQ(PageKeysOf({tokens}, 8).value(), "");
  EXPECT_THAT(PageKeysOf({tokens}, 0).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "page_tokens is 0"));
}

class ClientPrefixTest : public Relayed {
 protected:
  using Lengths = std::vector<uint32_t>;

  std::vector<std::string> ServerFlags() const override {
    std::vector<std::string> flags = Relayed::ServerFlags();
    flags.insert(flags.end(), own_flags_.begin(), own_flags_.end());
    return flags;
  }

  void Restart(const std::vector<std::string>& flags) {
    own_flags_ = flags;
    StartServer();
    ASSERT_TRUE(Eventually([&] { return Client::Connect(relay_->address()).ok(); }));
  }

  static Lengths Found(const Decoder& decoder, const Prompt& prompt) {
    return decoder.CreateFrom({prompt}).value().at(0).lengths();
  }

  std::vector<std::string> own_flags_ = {"--prefix-cache", "--page-tokens=2"};
  const std::vector<uint32_t> tokens_ = {11, 12, 13, 14, 15, 16, 17};
  const Prompt prompt_ = {tokens_, "model"};
};

TEST_P(ClientPrefixTest, ANewSequenceHoldsTheLongestPublishedPrefix) {
  const Decoder decoder = Patient();
  EXPECT_EQ(Found(decoder, prompt_), Lengths({0, 0}));
  EXPECT_EQ(Filled(decoder, {1, 2, 3, 4, 5, 6, 7}).Publish(prompt_).value(), 6);
  EXPECT_EQ(client_->GetInfo()->cached_pages(), 3);

  const std::vector<uint32_t> other = {11, 12, 13, 99, 15, 16};
  const std::vector<Prompt> prompts = {prompt_, {other, "model"}, {tokens_, "tenant"}, {}};
  for (const bool loses_reply : {false, true}) {
    if (loses_reply) LoseReply("Create");
    std::vector<TrackedSequence> made = decoder.CreateFrom(prompts).value();
    EXPECT_EQ(made[0].lengths(), Lengths({6, 6}));
    EXPECT_EQ(made[1].lengths(), Lengths({2, 2}));
    EXPECT_EQ(made[2].lengths(), Lengths({0, 0}));
    EXPECT_EQ(made[3].lengths(), Lengths({0, 0}));
    ASSERT_EQ(made[0].Truncate(5), absl::OkStatus());
    EXPECT_EQ(LevelsOf(decoder.Read({{&made[0], 0, 5}}, {1})), Levels({1, 2, 3, 4, 5}));
    EXPECT_TRUE(
        Saw(Attend(decoder, {{&made[0], 1, 1}, {&made[1], 1, 1}}, {45, 9}), {{6, 10}, {3, 4}}));
  }
  EXPECT_EQ(LevelsOf(decoder.Read({{&decoder.CreateFrom({prompt_})->at(0), 4, 2}})),
            Levels({5, 6, 5, 6}));
}

TEST_P(ClientPrefixTest, OnlyRecordedRowsBeforeATreeArePublished) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = Filled(decoder, {1, 2, 3});
  for (const uint32_t layer : {0, 1}) {
    LoseReply("Write");
    ASSERT_FALSE(a.Prefill(layer, TensorRef::F32(Rows({50}))).ok());
  }
  EXPECT_EQ(a.Publish(prompt_).value(), 2);
  for (const uint32_t layer : {0, 1}) {
    ASSERT_TRUE(Attend(decoder, {{&a, 3, 3, {}, 0, {-1, -1, 1}}}, {60, 4, 5}, layer).ok());
  }
  EXPECT_EQ(a.Publish(prompt_).value(), 2);
  ASSERT_EQ(decoder.Keep({{&a, 3, {1, 2}}}), absl::OkStatus());
  EXPECT_EQ(a.Publish({std::span(tokens_).first(3), "model"}).value(), 2);
  EXPECT_EQ(a.Publish(prompt_).value(), 4);
  EXPECT_EQ(LevelsOf(decoder.Read({{&decoder.CreateFrom({prompt_})->at(0), 0, 4}}, {0})),
            Levels({1, 2, 3, 4}));
}

TEST_P(ClientPrefixTest, ALatePublishCannotNameRowsThatWereWrittenSince) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = Filled(decoder, {1, 2});
  Delay("Publish");
  EXPECT_EQ(KindOf(a.Publish(prompt_).status()), FailureKind::kUnreachable);
  ASSERT_EQ(a.Truncate(0), absl::OkStatus());
  ASSERT_EQ(decoder.Write({{&a, 2}}, TensorRef::F32(Rows({8, 9, 8, 9}))), absl::OkStatus());
  EXPECT_EQ(ErrorReasonOf(late_.at(0)()), v1::ERROR_REASON_STALE_REVISION);
  EXPECT_EQ(Found(decoder, prompt_), Lengths({0, 0}));
}

TEST_P(ClientPrefixTest, NoRequestHasMoreKeysThanTheServerTakes) {
  relay_->on_limits = [](v1::Limits& limits) { limits.set_max_page_keys(2); };
  const Decoder decoder = Patient();
  EXPECT_EQ(Filled(decoder, {1, 2, 3, 4, 5, 6}).Publish(prompt_).value(), 4);
  const Prompt page = {std::span(tokens_).first(2), "model"};
  const int calls_before = relay_->calls("Create");
  const std::vector<TrackedSequence> made =
      decoder.CreateFrom({page, prompt_, {}, page, page, page}).value();
  EXPECT_EQ(relay_->calls("Create") - calls_before, 4);
  Lengths found;
  for (const TrackedSequence& sequence : made) found.push_back(sequence.lengths()[1]);
  EXPECT_EQ(found, Lengths({2, 4, 0, 2, 2, 2}));
}

TEST_P(ClientPrefixTest, FetchBringsSequencesBackFromTheHost) {
  Restart({"--host-cache-bytes=8MiB", "--park-after=1ms"});
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1, 2});
  TrackedSequence b = Filled(decoder, {3});
  TrackedSequence hog = decoder.Create().value();
  const v1::GetInfoResponse info = client_->GetInfo().value();
  ASSERT_TRUE(
      Eventually([&] { return hog.Reserve(info.total_pages() * info.page_tokens()).ok(); }));
  EXPECT_THAT(Finish(Spawn(Command(server_->address(), {"info", "--json"}))).out,
              testing::HasSubstr(R"("host_pages":56,"held_host_pages":2,)"));
  EXPECT_EQ(KindOf(decoder.Fetch({&a})), FailureKind::kCacheFull);

  ASSERT_EQ(hog.Release(), absl::OkStatus());
  LoseReply("Fetch");
  EXPECT_EQ(decoder.Fetch({&a, &b, &a}), absl::OkStatus());
  EXPECT_EQ(client_->GetInfo()->held_host_pages(), 0);
  EXPECT_EQ(LevelsOf(decoder.Read({{&a, 0, 2}, {&b, 0, 1}}, {1})), Levels({1, 2, 3}));

  EXPECT_EQ(KindOf(decoder.Fetch({&a, &hog})), FailureKind::kBadRequest);
  ASSERT_EQ(client_->ReleaseSequence(b.id()), absl::OkStatus());
  EXPECT_THAT(LostSequences(decoder.Fetch({&a, &b})), testing::ElementsAre(b.id()));
}

TEST_P(ClientPrefixTest, KeysFollowTheServersPagesThroughARestart) {
  const Decoder decoder = Patient();
  Restart({"--prefix-cache", "--page-tokens=4"});
  EXPECT_EQ(Filled(decoder, {1, 2, 3, 4, 5}).Publish(prompt_).value(), 4);
  EXPECT_EQ(Found(Patient(), prompt_), Lengths({4, 4}));
}

TEST_P(ClientPrefixTest, WithoutTheCacheNothingIsFoundAndNothingFails) {
  const Decoder from_before = Patient();
  Restart({"--page-tokens=2"});
  ForEachRelease([&] {
    for (const Decoder& decoder : {from_before, Patient()}) {
      EXPECT_EQ(Found(decoder, prompt_), Lengths({0, 0}));
      TrackedSequence a = Filled(decoder, {1, 2});
      EXPECT_EQ(decoder.Fetch({&a}), absl::OkStatus());
      EXPECT_EQ(a.Publish(prompt_).value(), 0);
      EXPECT_EQ(Found(decoder, prompt_), Lengths({0, 0}));
    }
  });
  EXPECT_EQ(relay_->calls("Publish"), 0);
  EXPECT_THAT(Client::Connect(relay_->address())->FindPages({}).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "FEATURE_PAGE_KEYS"));
}

TEST_P(ClientPrefixTest, ThePlainCallsAndTheCommandShowSharing) {
  const Decoder decoder = Patient();
  ASSERT_EQ(Filled(decoder, {1, 2}).Publish(prompt_).value(), 2);
  const TrackedSequence a = Filled(decoder, {1, 2, 3, 4, 5});
  v1::KeyPagesRequest key;
  key.set_sequence_id(a.id());
  const std::string keys = client_->KeyPages(key).value().page_keys();
  v1::FindPagesRequest find;
  find.set_page_keys(keys);
  EXPECT_EQ(client_->FindPages(find).value().pages(), 3);
  v1::CreateSequenceRequest create;
  create.set_sequence_id("b");
  create.set_page_keys(keys.substr(0, 2 * kPageKeyBytes));
  EXPECT_THAT(client_->CreateFromPages(create).value().lengths(), testing::ElementsAre(4, 4));

  const auto call = [&](const std::vector<std::string>& words) {
    return Finish(Spawn(Command(relay_->address(), words))).out;
  };
  EXPECT_THAT(call({"list", "--json"}), testing::HasSubstr(R"("pages":3,"own_pages":1,)"));
  EXPECT_THAT(call({"info", "--json"}), testing::HasSubstr(R"("cached_pages":1,)"));
  relay_->imitates_first_release = true;
  EXPECT_THAT(call({"list", "--json"}), testing::HasSubstr(R"("pages":3,"own_pages":null,)"));
  EXPECT_EQ(client_->ReleaseSequence("b"), absl::OkStatus());
}

INSTANTIATE_TEST_SUITE_P(One, ClientPrefixTest, testing::Values(Transport::kStream),
                         NameOfTransport);

}  // namespace
}  // namespace mla
