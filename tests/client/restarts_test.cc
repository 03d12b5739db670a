// mla::Decoder through restarts of a server that has a store.
#include <fstream>

#include "tests/client/relayed.h"

namespace mla {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

class ClientRestartTest : public Relayed {
 protected:
  std::vector<std::string> ServerFlags() const override {
    std::vector<std::string> flags = Relayed::ServerFlags();
    flags.insert(flags.end(), {"--store-dir=store", "--page-tokens=8"});
    return flags;
  }

  void Terminate() {
    server_->Signal(SIGTERM);
    ASSERT_EQ(server_->Wait(std::chrono::minutes(1)), 0);
  }

  static absl::Status WriteLevels(const Decoder& decoder, TrackedSequence& sequence,
                                  const Levels& levels) {
    Levels both = levels;
    both.insert(both.end(), levels.begin(), levels.end());
    return decoder.Write({{&sequence, static_cast<uint32_t>(levels.size())}},
                         TensorRef::F32(Rows(both)));
  }

  static void ExpectHolds(const Decoder& decoder, TrackedSequence& sequence, const Levels& levels) {
    const auto count = static_cast<uint32_t>(levels.size());
    ASSERT_THAT(sequence.lengths(), ElementsAre(count, count));
    for (const uint32_t layer : {0, 1}) {
      EXPECT_EQ(LevelsOf(decoder.Read({{&sequence, 0, count}}, {layer})), levels);
    }
  }

  static void ExpectGoodRows(const absl::Status& outcome, const TrackedSequence& sequence,
                             uint32_t good) {
    EXPECT_EQ(KindOf(outcome), FailureKind::kSequenceLost) << outcome;
    EXPECT_THAT(GoodLengths(outcome), ElementsAre(Pair(sequence.id(), ElementsAre(good, good))));
  }

  static absl::Status GrowTree(const Decoder& decoder, TrackedSequence& sequence) {
    absl::Status outcome;
    for (const uint32_t layer : {0, 1}) {
      outcome.Update(
          Attend(decoder, {{&sequence, 3, 3, {}, 0, {-1, 0, 0}}}, {3, 50, 8}, layer).status());
    }
    return outcome;
  }
};

TEST_P(ClientRestartTest, ACallWaitsThroughAnUpgradeAndOneThatGivesUpLosesNothing) {
  const Decoder patient = Open(server_->address());
  const Decoder hasty = Decoder::Open(Client::Connect(server_->address()).value(),
                                      {.transport = GetParam(), .retry_time = {}, .give_up = true})
                            .value();
  TrackedSequence a = Filled(patient, {1, 2, 3});
  TrackedSequence fork = a.Fork().value();
  TrackedSequence b = Filled(hasty, {7});
  ASSERT_EQ(a.Reserve(80), absl::OkStatus());
  Terminate();

  auto waiting =
      std::async(std::launch::async, [&] { return Attend(patient, {{&a, 1, 1}, {&fork}}, {6}); });
  EXPECT_EQ(KindOf(Attend(hasty, {{&b, 1, 1}}, {50}).status()), FailureKind::kUnreachable);
  EXPECT_FALSE(b.lost());
  StartServer();
  EXPECT_TRUE(Saw(waiting.get(), {{4, 3}, {3, 2}}));
  EXPECT_TRUE(Eventually([&] { return Saw(Attend(hasty, {{&b, 1, 1}}, {9}), {{2, 8}}); }));
  v1::ListSequencesRequest reserved;
  reserved.set_prefix(a.id());
  EXPECT_EQ(client_->ListSequences(reserved).value().sequences(0).pages(), 10);
}

TEST_P(ClientRestartTest, RowsRewrittenToTheSameLengthAreLostUntilATruncation) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence whole = Filled(decoder, {5});
  TrackedSequence a = Filled(decoder, {1, 2, 50, 50});
  SaveCache();
  TrackedSequence unsaved = Filled(decoder, {9});
  ASSERT_TRUE(a.Truncate(2).ok() && WriteLevels(decoder, a, {3, 6}).ok());
  StartServer();

  const absl::Status first = Attend(decoder, {{&whole}, {&a}, {&unsaved}}).status();
  EXPECT_THAT(LostSequences(first), ElementsAre(a.id(), unsaved.id()));
  EXPECT_THAT(first, FailsWith(absl::StatusCode::kDataLoss, "its 2 good rows"));
  const auto attend = [&] { return Attend(decoder, {{&a}}).status(); };
  for (const absl::Status& outcome :
       {first, attend(), a.Prefill(0, TensorRef::F32(Rows({50}))), WriteLevels(decoder, a, {50}),
        decoder.Read({{&a, 0, 1}}).status(), a.Fork(1).status(), a.Share().status(), a.Reserve(9),
        a.Publish({}).status(), decoder.Fetch({&a}), decoder.Keep({{&a, 1, {0}}}),
        decoder.Step({&a}, attend), a.Truncate(3)}) {
    ExpectGoodRows(outcome, a, 2);
  }
  EXPECT_TRUE(a.lost() && unsaved.lost() && !whole.lost());
  EXPECT_EQ(KindOf(unsaved.Truncate(0)), FailureKind::kSequenceLost);

  ASSERT_EQ(a.Truncate(2), absl::OkStatus());
  EXPECT_FALSE(a.lost());
  ASSERT_EQ(WriteLevels(decoder, a, {3, 6}), absl::OkStatus());
  EXPECT_TRUE(Saw(Attend(decoder, {{&whole}, {&a}}), {{1, 5}, {4, 3}}));
}

TEST_P(ClientRestartTest, ACallWhoseOwnRowsWereLostWritesThemAgain) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  SaveCache();
  KillDuring("Decode", 0, [&] { EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}}, {3}), {{2, 2}})); });
  ASSERT_EQ(a.Truncate(1), absl::OkStatus());
  SaveCache();
  // Each of these has had a chunk confirmed by then.
  KillDuring("Write", 2, [&] { EXPECT_EQ(WriteLevels(decoder, a, {2, 3, 4}), absl::OkStatus()); });
  ASSERT_EQ(a.Prefill(1, TensorRef::F32(Rows({5, 6, 7}))), absl::OkStatus());
  SaveCache();
  KillDuring("Write", 1,
             [&] { EXPECT_EQ(a.Prefill(0, TensorRef::F32(Rows({5, 6, 7}))), absl::OkStatus()); });
  ExpectHolds(decoder, a, {1, 2, 3, 4, 5, 6, 7});
}

TEST_P(ClientRestartTest, ADecodeInPiecesSendsThemAllAgain) {
  relay_->on_limits = [](v1::Limits& limits) { limits.set_max_items(1); };
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  TrackedSequence b = Filled(decoder, {5});
  SaveCache();
  KillDuring("Decode", 1, [&] {
    EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}, {&b, 1, 1}}, {3, 7}), {{2, 2}, {2, 6}}));
  });
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}}), {{2, 2}, {2, 6}}));
}

TEST_P(ClientRestartTest, AStepThatLostOnlyItsOwnRowsCanBeRepeated) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence a = Filled(decoder, {1});
  SaveCache();
  const absl::Status outcome = decoder.Step({&a}, [&] {
    EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}}, {50}), {{2, 25.5}}));
    StartServer();
    return Attend(decoder, {{&a, 1, 1}}, {50}, 1).status();
  });
  ExpectGoodRows(outcome, a, 1);
  EXPECT_FALSE(a.lost());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}}, {3}), {{2, 2}}));
}

TEST_P(ClientRestartTest, AKeepGoesOnIfItWasSavedAndOtherwiseLosesItsTree) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  ASSERT_EQ(GrowTree(decoder, a), absl::OkStatus());
  SaveCache();
  KillDuring("Keep", 0, [&] { ExpectGoodRows(decoder.Keep({{&a, 1, {0, 2}}}), a, 1); });
  ExpectGoodRows(decoder.Keep({{&a, 1, {0, 2}}}), a, 1);
  ExpectGoodRows(decoder.Step({&a}, [&] { return GrowTree(decoder, a); }), a, 1);
  EXPECT_TRUE(a.lost());

  const Decoder hasty = WithoutRetries();
  TrackedSequence b = Filled(hasty, {1});
  ASSERT_EQ(GrowTree(hasty, b), absl::OkStatus());
  LoseReply("Keep");
  EXPECT_EQ(KindOf(hasty.Keep({{&b, 1, {0, 2}}})), FailureKind::kUnreachable);
  Terminate();
  StartServer();
  EXPECT_TRUE(Eventually([&] { return hasty.Keep({{&b, 1, {0, 2}}}).ok(); }));
  ExpectHolds(hasty, b, {1, 3, 8});
}

TEST_P(ClientRestartTest, LateCallsAndLostRepliesDuringAResumeChangeNoRow) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  SaveCache();
  Delay("Write");
  ASSERT_EQ(WriteLevels(decoder, a, {50}), absl::OkStatus());
  ASSERT_TRUE(a.Truncate(1).ok());
  StartServer();
  relay_->Inject("Resume", [&](const Relay::Delivery& deliver) {
    EXPECT_TRUE(deliver().ok());
    EXPECT_FALSE(late_[0]().ok());
    return absl::UnavailableError("the reply is lost");
  });
  Delay("Truncate");
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}}, {3}), {{2, 2}}));
  EXPECT_EQ(late_.at(1)().code(), absl::StatusCode::kAborted);
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{2, 2}}));
}

TEST_P(ClientRestartTest, ADamagedPageIsReportedWhenItIsFound) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence a = Filled(decoder, Levels(16, 2));
  Terminate();
  std::fstream(std::filesystem::path("store/mla-pages"))
      .seekp(static_cast<std::streamoff>(std::filesystem::file_size("store/mla-pages") / 2))
      .put('x');
  StartServer();
  ExpectGoodRows(Attend(decoder, {{&a}}).status(), a, 8);
  ASSERT_EQ(a.Truncate(8), absl::OkStatus());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{8, 2}}));
}

TEST_P(ClientRestartTest, AnOldCopyOfTheStoreLosesWhatHasChangedSince) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence a = Filled(decoder, {50});
  TrackedSequence whole = Filled(decoder, {5});
  SaveCache();
  std::filesystem::copy("store", "copy");
  ASSERT_TRUE(a.Truncate(0).ok() && WriteLevels(decoder, a, {1}).ok());
  server_.reset();
  std::filesystem::remove_all("store");
  std::filesystem::rename("copy", "store");
  StartServer();
  ASSERT_EQ(decoder.RenewLeases(), absl::OkStatus());
  const absl::Status outcome = Attend(decoder, {{&whole}, {&a}}).status();
  EXPECT_THAT(LostSequences(outcome), ElementsAre(a.id()));
  EXPECT_THAT(GoodLengths(outcome), IsEmpty());
}

TEST_P(ClientRestartTest, TakeoversReleasesAndReadersOutlastAKill) {
  const Decoder decoder = Open(server_->address());
  const Decoder other = Open(server_->address());
  TrackedSequence taken = Filled(decoder, {1});
  TrackedSequence released = Filled(decoder, {2});
  TrackedSequence writer = Filled(decoder, {3});
  TrackedSequence reader = std::move(other.Readers({writer.Share().value()}).value()[0]);
  SaveCache();
  TrackedSequence taker = other.Attach(taken.id()).value();
  const std::string released_id = released.id();
  ASSERT_EQ(released.Release(), absl::OkStatus());
  StartServer();

  EXPECT_EQ(KindOf(Attend(decoder, {{&taken}}).status()), FailureKind::kSequenceLost);
  EXPECT_TRUE(taken.taken_over());
  EXPECT_TRUE(Saw(Attend(other, {{&taker}}), {{1, 1}}));
  EXPECT_EQ(KindOf(other.Attach(released_id).status()), FailureKind::kSequenceLost);
  EXPECT_TRUE(Saw(Attend(decoder, {{&writer, 1, 1}}, {5}), {{2, 4}}));
  EXPECT_TRUE(Saw(Attend(other, {{&reader, 1, 1}}), {{2, 4}}));
}

INSTANTIATE_TEST_SUITE_P(Each, ClientRestartTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
