// mla::Decoder's calls on many sequences, with the current server and with one that lacks them.
#include "tests/client/relayed.h"

namespace mla {
namespace {

using testing::ElementsAre;

class ClientBatchTest : public Relayed {
 protected:
  // No test here fills one.
  Decoder WithLargeChunks() const {
    return Decoder::Open(Client::Connect(relay_->address()).value(), {.transport = GetParam()})
        .value();
  }

  std::vector<uint32_t> HeldLengths(const TrackedSequence& sequence) const {
    const v1::GetSequenceResponse held = client_->GetSequence(sequence.id()).value();
    return {held.lengths().begin(), held.lengths().end()};
  }
};

TEST_P(ClientBatchTest, EachStageOfABatchIsOneCall) {
  const Decoder decoder = WithLargeChunks();
  std::vector<TrackedSequence> made = decoder.Create(3, "chat").value();
  TrackedSequence &a = made[0], &b = made[1], &empty = made[2];
  ASSERT_EQ(decoder.Write({{&a, 2}, {&empty, 0}, {&b, 1}}, TensorRef::F32(Rows({1, 2, 3, 4, 5, 6})),
                          {1, 0}),
            absl::OkStatus());
  std::vector<TrackedSequence> forks = decoder.Fork({{&a}, {&a, 1}}).value();
  EXPECT_THAT(LevelsOf(decoder.Read({{&b, 0, 1}, {&forks[0], 1, 1}, {&forks[1], 0, 1}})),
              ElementsAre(6, 5, 4, 3, 2, 1));
  ASSERT_EQ(decoder.Truncate({{&a, {2, 1}}, {&b, {0}}}), absl::OkStatus());
  EXPECT_THAT(HeldLengths(a), ElementsAre(2, 1));
  EXPECT_THAT(HeldLengths(b), ElementsAre(0, 0));
  EXPECT_EQ(decoder.Release({&a, &b, &empty, &forks[0], &forks[1], &a}), absl::OkStatus());
  EXPECT_EQ(client_->GetInfo()->sequences(), 0);
  for (const char* method : {"Create", "Write", "Fork", "Read", "Truncate", "Release"}) {
    EXPECT_EQ(relay_->calls(method), 1) << method;
  }
}

TEST_P(ClientBatchTest, WritesAndReadsInChunksAtEachLayersOwnLength) {
  relay_->on_limits = [](v1::Limits& limits) { limits.set_max_items(2); };
  ForEachRelease([&] {
    for (const Decoder& decoder : {Patient(), WithLargeChunks()}) {
      std::vector<TrackedSequence> made = decoder.Create(3).value();
      TrackedSequence &a = made[0], &b = made[1], &c = made[2];
      ASSERT_EQ(decoder.Write({{&b, 1}}, TensorRef::F32(Rows({20})), {1}), absl::OkStatus());
      ASSERT_EQ(decoder.Write({{&a, 3}, {&b, 1}, {&c, 1}},
                              TensorRef::F32(Rows({1, 2, 3, 4, 5, 6, 7, 8, 9, 10}))),
                absl::OkStatus());
      ASSERT_EQ(decoder.Write({{&b, 1}}, TensorRef::F32(Rows({11, 12}))), absl::OkStatus());
      EXPECT_THAT(b.lengths(), ElementsAre(2, 3));
      std::vector<TrackedSequence> forks = decoder.Fork({{&a}, {&b}, {&c}}).value();
      EXPECT_THAT(LevelsOf(decoder.Read({{&forks[0], 0, 3}, {&forks[1], 0, 2}, {&forks[2], 0, 1}})),
                  ElementsAre(1, 2, 3, 4, 11, 5, 6, 7, 8, 20, 9, 10));
      ASSERT_EQ(decoder.Truncate({{&a, {1, 2}}, {&b, {3}}, {&c, {0}}}), absl::OkStatus());
      EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}, {&c}}), {{1, 1}, {2, 7.5}, {0, 0}}));
      EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}}, {}, 1), {{2, 6.5}, {3, 41.0f / 3}}));
      EXPECT_EQ(decoder.Release({&a, &b, &c}), absl::OkStatus());
      EXPECT_EQ(client_->GetInfo()->sequences(), 3);
    }
  });
}

TEST_P(ClientBatchTest, LostRepliesCountOnceAndLateDuplicatesUndoNothing) {
  const Decoder decoder = WithLargeChunks();
  for (const char* method : {"Create", "Fork", "Read", "Release"}) LoseReply(method);
  for (const char* method : {"Write", "Truncate"}) Delay(method);
  std::vector<TrackedSequence> made = decoder.Create(2).value();
  TrackedSequence &a = made[0], &b = made[1];
  ASSERT_TRUE(decoder.Write({{&a, 1}, {&b, 1}}, TensorRef::F32(Rows({50, 50, 50, 50}))).ok());
  ASSERT_TRUE(decoder.Truncate({{&a, {0}}, {&b, {0}}}).ok());
  ASSERT_TRUE(decoder.Write({{&a, 1}, {&b, 1}}, TensorRef::F32(Rows({1, 2, 3, 4}))).ok());
  ASSERT_EQ(late_.size(), 2);
  for (const Relay::Delivery& deliver : late_) EXPECT_FALSE(deliver().ok());
  std::vector<TrackedSequence> forks = decoder.Fork({{&a}, {&b}}).value();
  EXPECT_THAT(LevelsOf(decoder.Read({{&forks[0], 0, 1}, {&forks[1], 0, 1}})),
              ElementsAre(1, 2, 3, 4));
  const TrackedSequence taken = Patient().Attach(b.id()).value();
  EXPECT_EQ(decoder.Release({&a, &b}), absl::OkStatus());
  EXPECT_EQ(client_->GetInfo()->sequences(), 3);
}

TEST_P(ClientBatchTest, AFailureLeavesNothingBehind) {
  ForEachRelease([&] {
    const Decoder decoder = WithoutRetries();
    TrackedSequence a = Filled(decoder, {1});
    TrackedSequence b = decoder.Create().value();
    LoseReply("Create", relay_->imitates_first_release ? 1 : 0);
    EXPECT_FALSE(decoder.Create(3).ok());
    LoseReply("Fork", relay_->imitates_first_release ? 1 : 0);
    EXPECT_FALSE(decoder.Fork({{&a}, {&b}}).ok());
    EXPECT_EQ(client_->GetInfo()->sequences(), 2);

    // The cache has one free page, and the third chunk needs a second.
    TrackedSequence c = decoder.Create().value();
    ASSERT_TRUE(a.Reserve((client_->GetInfo()->total_pages() - 1) * 64).ok());
    EXPECT_EQ(KindOf(decoder.Write({{&a, 2}, {&b, 2}, {&c, 1}}, TensorRef::F32(Rows(Levels(5, 50))),
                                   {0})),
              FailureKind::kCacheFull);
    EXPECT_EQ(client_->GetInfo()->free_pages(), 1);
    EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}}), {{1, 1}, {0, 0}}));
  });
}

TEST_P(ClientBatchTest, AFailedStepReturnsEachLayerToItsOwnLength) {
  ForEachRelease([&] {
    const Decoder decoder = WithoutRetries();
    // Layer 1 is a draft layer: behind in `a`, and unused in `b`.
    TrackedSequence a = Filled(decoder, {1});
    TrackedSequence b = decoder.Create().value();
    ASSERT_TRUE(decoder.Write({{&a, 1}, {&b, 1}}, TensorRef::F32(Rows({3, 4})), {0}).ok());
    const auto step = [&](float level) {
      return decoder.Step({&a, &b}, [&] {
        const absl::Status first =
            Attend(decoder, {{&a, 1, 1}, {&b, 1, 1}}, {level, level}).status();
        return first.ok() ? Attend(decoder, {{&a, 1, 1}}, {level}, 1).status() : first;
      });
    };
    LoseReply("Decode", 1);
    EXPECT_EQ(KindOf(step(50)), FailureKind::kUnreachable);
    EXPECT_THAT(a.lengths(), ElementsAre(2, 1));
    EXPECT_THAT(HeldLengths(a), ElementsAre(2, relay_->imitates_first_release ? 2 : 1));
    EXPECT_THAT(HeldLengths(b), ElementsAre(1, 0));
    const auto throwing = [&] { return step(50).ok() ? throw std::bad_alloc() : absl::OkStatus(); };
    EXPECT_THROW(decoder.Step({&a, &b}, throwing).IgnoreError(), std::bad_alloc);
    EXPECT_EQ(step(5), absl::OkStatus());
    EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}}), {{3, 3}, {2, 4.5}}));
    EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}}, {}, 1), {{2, 3}, {0, 0}}));
  });
}

TEST_P(ClientBatchTest, AStepSparesTheRestWhenASequenceIsLostOrReplaced) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  TrackedSequence gone = Filled(decoder, {2});
  TrackedSequence replaced = Filled(decoder, {3});
  const absl::Status outcome = decoder.Step({&a, &gone, &replaced}, [&] {
    EXPECT_TRUE(Attend(decoder, {{&a, 1, 1}, {&gone, 1, 1}}, {50, 50}).ok());
    replaced = Filled(decoder, {4, 6});
    EXPECT_TRUE(client_->ReleaseSequence(gone.id()).ok());
    return Attend(decoder, {{&a, 1, 1}, {&gone, 1, 1}}, {50, 50}, 1).status();
  });
  EXPECT_THAT(LostSequences(outcome), ElementsAre(gone.id()));
  EXPECT_THAT(HeldLengths(a), ElementsAre(1, 1));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&replaced}}), {{1, 1}, {2, 5}}));
}

TEST_P(ClientBatchTest, NoticesThatAnOlderServerHasTakenOver) {
  const Decoder for_cuts = Patient();
  const Decoder for_trees = Patient();
  const Decoder for_creates = Patient();
  relay_->imitates_first_release = true;
  EXPECT_EQ(for_creates.Create(2)->size(), 2);
  TrackedSequence a = Filled(for_cuts, {1, 3});
  EXPECT_EQ(for_cuts.Truncate({{&a, {2, 1}}}), absl::OkStatus());
  EXPECT_TRUE(Saw(Attend(for_cuts, {{&a}}), {{2, 2}}));
  TrackedSequence b = Filled(for_trees, {1});
  EXPECT_THAT(Attend(for_trees, {{&b, 2, 2, {}, 0, {-1, -1}}}, {2, 3}).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "lacks FEATURE_DRAFT_TREES"));
}

TEST_P(ClientBatchTest, NothingGivesNothingAndMistakesChangeNothing) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1, 3});
  const int writes = relay_->calls("Write");
  EXPECT_TRUE(decoder.Create(0)->empty());
  EXPECT_TRUE(decoder.Fork({})->empty());
  EXPECT_TRUE(LevelsOf(decoder.Read({{&a, 2, 0}})).empty());
  EXPECT_TRUE(Saw(Attend(decoder, {}), {}));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 0}}), {}));
  for (const absl::Status& outcome :
       {decoder.Write({}, {}), decoder.Write({{&a, 0}}, {}), decoder.Truncate({}), decoder.Keep({}),
        decoder.Release({})}) {
    EXPECT_EQ(outcome, absl::OkStatus());
  }

  const std::vector<float> row = Rows({50});
  const std::pair<absl::Status, const char*> mistakes[] = {
      {decoder.Create(1 << 20).status(), "count is 1048576"},
      {decoder.Fork({{&a}, {&a, 3}}).status(), "items[1].length is 3, expected 0 to 2"},
      {decoder.Write({{&a, 1}}, TensorRef::F32(row)), "rows.data has 2304 bytes, expected 4608"},
      {decoder.Write({{&a, 1}, {&a, 0}}, TensorRef::F32(row), {0}), "appears twice"},
      {decoder.Write({{&a, 1}}, TensorRef::F32(row), {2}), "layer is 2"},
      {decoder.Read({{&a, 0, 1}}, {1, 1}).status(), "layers has 1 twice"},
      {decoder.Read({{&a, 1, ~0u}}).status(), "position + count is 4294967296"},
      {decoder.Truncate({{&a}}), "lengths has 0 entries, expected 1 or 2"},
      {decoder.Truncate({{&a, {0}}, {nullptr, {0}}}), "items[1].sequence is null"},
      {decoder.Keep({{&a, 0, {1, 1}}}), "tokens must rise"},
      {decoder.Keep({{&a, 1, {1}}}), "tokens' last is 1, expected 0 to 0"},
      {decoder.Keep({{&a, 3}}), "position is 3, expected 0 to 2"},
      {decoder.Release({&a, nullptr}), "is null"},
      {Attend(decoder, {{&a, 0, 1}}, {50}).status(), "use Write"},
      {Attend(decoder, {{&a, 1, 1}, {&a}}, {50}).status(), "may appear only once"},
      {Attend(decoder, {{&a, 2, 0, {1}}}).status(), "visible_rows has 1 entries"},
      {Attend(decoder, {{&a, 2, 0, {}, 0, {-1, -1}}}).status(), "a tree's last token must be new"},
      {Attend(decoder, {{&a, 2, 0, {}, 0, {-1}}}).status(), "the size of parents is 1"},
      {Attend(decoder, {{&a}}, {}, 0, {0}).status(), "listed_rows has 1 positions, expected 0"}};
  for (const auto& [status, words] : mistakes) {
    EXPECT_THAT(status, FailsWith(absl::StatusCode::kInvalidArgument, words)) << words;
  }
  EXPECT_EQ(relay_->calls("Write") - writes + relay_->calls("Decode") + relay_->calls("Truncate"),
            0);
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 0}, {&a}, {&a, 0}}), {{2, 2}}));
}

INSTANTIATE_TEST_SUITE_P(Each, ClientBatchTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
