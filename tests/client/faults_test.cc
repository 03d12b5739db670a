// mla::Decoder against the real server, with replies lost, calls delayed and the server killed.
#include "tests/client/relayed.h"

namespace mla {
namespace {

using testing::ElementsAre;

using ClientFaultTest = Relayed;

TEST_P(ClientFaultTest, ALostReplyIsRetriedAndCountsOnce) {
  const Decoder decoder = Patient();
  for (const char* method : {"Create", "Fork", "Decode", "Truncate", "Release"}) LoseReply(method);
  LoseReply("Write", 1);
  TrackedSequence a = Filled(decoder, {1, 2, 3, 4, 5});
  TrackedSequence b = a.Fork().value();
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}, {&b, 1, 1}}, {9, 3}), {{6, 4}, {6, 3}}));
  EXPECT_TRUE(b.Truncate(3).ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}}), {{6, 4}, {3, 2}}));
  EXPECT_TRUE(b.Release().ok());
  EXPECT_EQ(relay_->calls("Write"), 2 * 3 + 1);
  EXPECT_EQ(relay_->calls("Create") + relay_->calls("Fork") + relay_->calls("Release"), 6);
}

TEST_P(ClientFaultTest, ALateDuplicateUndoesNothing) {
  const Decoder decoder = Patient();
  for (const char* method : {"Create", "Write", "Decode", "Truncate"}) Delay(method);
  TrackedSequence a = Filled(decoder, {1, 3});
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}}, {50}), {{3, 18}}));
  ASSERT_TRUE(a.Truncate(1).ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 3}}, {5, 7, 11}), {{4, 6}}));
  ASSERT_EQ(late_.size(), 4);
  for (const Relay::Delivery& deliver : late_) EXPECT_FALSE(deliver().ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{4, 6}}));
}

TEST_P(ClientFaultTest, AnAbandonedCallCannotTouchTheNextOnesMemory) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = Filled(decoder, {1});
  TrackedSequence b = Filled(decoder, {7});
  Delay("Decode");
  EXPECT_EQ(KindOf(Attend(decoder, {{&a}}).status()), FailureKind::kUnreachable);
  relay_->Inject("Decode", [&](const Relay::Delivery& deliver) {
    absl::Status status = deliver();
    late_.at(0)().IgnoreError();
    return status;
  });
  EXPECT_TRUE(Saw(Attend(decoder, {{&b}}), {{1, 7}}));
}

TEST_P(ClientFaultTest, RowsThatWereNotConfirmedAreNeverSeen) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = Filled(decoder, {1, 3});
  LoseReply("Decode");
  EXPECT_FALSE(Attend(decoder, {{&a, 1, 1}}, {50}).ok());
  EXPECT_THAT(client_->GetSequence(a.id())->lengths(), ElementsAre(3, 2));
  TrackedSequence fork = a.Fork().value();
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&fork}}), {{2, 2}, {2, 2}}));
  EXPECT_THAT(Attend(decoder, {{&a, 1, 0, {}, 1}}, {}, 0, {2}).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "position is 2, expected -1 to 1"));

  Delay("Truncate");
  EXPECT_FALSE(a.Truncate(1).ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{1, 1}}));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}}, {9}), {{2, 5}}));
  EXPECT_TRUE(absl::IsAborted(late_.at(0)()));
}

TEST_P(ClientFaultTest, APrefillResumesWhereItFailed) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = Filled(decoder, {8});
  const std::vector<float> rows = Rows({1, 2, 3, 4, 5, 6, 7});
  LoseReply("Write", 2);
  EXPECT_FALSE(a.Prefill(0, TensorRef::F32(rows)).ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{1, 8}}));
  const int writes = relay_->calls("Write");
  EXPECT_TRUE(a.ResumePrefill(0, TensorRef::F32(rows)).ok());
  EXPECT_EQ(relay_->calls("Write") - writes, 2);
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{8, 4.5}}));

  // A write that fails may still have replaced the rows that had arrived.
  LoseReply("Write", 1);
  LoseReply("Decode");
  EXPECT_FALSE(a.Prefill(1, TensorRef::F32(rows)).ok());
  EXPECT_FALSE(Attend(decoder, {{&a, 1, 2}}, {50, 50}, 1).ok());
  EXPECT_TRUE(absl::IsFailedPrecondition(a.ResumePrefill(1, TensorRef::F32(rows))));
}

TEST_P(ClientFaultTest, OverloadIsRetriedUntilAStop) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  std::stop_source source;
  const auto overloaded = [](auto&) { return absl::ResourceExhaustedError("the queue is full"); };
  for (const int skipped : {0, 1, 2}) relay_->Inject("Decode", overloaded, skipped);
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1}}, {3}), {{2, 2}}));
  relay_->Inject("Truncate", [&](auto& call) { return source.request_stop(), overloaded(call); });
  EXPECT_EQ(KindOf(a.Truncate(1, {.stop = source.get_token()})), FailureKind::kStopped);
}

TEST_P(ClientFaultTest, WhatCouldNotBeReleasedIsReleasedLater) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = Filled(decoder, {1});
  LoseReply("Create");
  Delay("Release");
  EXPECT_FALSE(decoder.Create().ok());
  EXPECT_TRUE(Eventually([&] { return client_->GetInfo()->sequences() == 2; }));
  EXPECT_TRUE(Eventually(
      [&] { return Attend(decoder, {{&a}}).ok() && client_->GetInfo()->sequences() == 1; }));
}

TEST_P(ClientFaultTest, AKillInMidPrefillIsALoss) {
  const Decoder decoder = Patient();
  TrackedSequence a = decoder.Create().value();
  const std::vector<float> rows = Rows({1, 2, 3, 4, 5, 6, 7});
  KillDuring("Write", 1, [&] {
    EXPECT_THAT(LostSequences(a.Prefill(0, TensorRef::F32(rows))), ElementsAre(a.id()));
  });
  EXPECT_EQ(KindOf(a.ResumePrefill(0, TensorRef::F32(rows))), FailureKind::kSequenceLost);
  a = Filled(decoder, {2, 4});
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{2, 3}}));
}

TEST_P(ClientFaultTest, AKillInMidDecodeIsALossOfEachSequence) {
  const Decoder decoder = Patient();
  // This one's own connection, stream and region are idle when the server dies.
  const Decoder direct = Open(server_->address());
  TrackedSequence a = Filled(decoder, {1});
  TrackedSequence b = Filled(decoder, {2});
  TrackedSequence old = Filled(direct, {3});
  EXPECT_TRUE(Saw(Attend(direct, {{&old}}), {{1, 3}}));
  KillDuring("Decode", 0, [&] {
    const absl::Status status = Attend(decoder, {{&a, 1, 1}, {&b}}, {5}).status();
    EXPECT_THAT(LostSequences(status), ElementsAre(a.id(), b.id())) << status;
  });
  TrackedSequence fresh = Filled(direct, {4});
  EXPECT_THAT(LostSequences(Attend(direct, {{&fresh, 1, 1}, {&old}}, {50}).status()),
              ElementsAre(old.id()));
  EXPECT_TRUE(Saw(Attend(direct, {{&fresh, 1, 1}}, {6}), {{2, 5}}));
}

TEST_P(ClientFaultTest, APartialOrForeignCacheGivesNoAnswer) {
  const Decoder decoder = Open(server_->address());
  const std::function<absl::Status(TrackedSequence&)> uses[] = {
      [&](auto& s) { return Attend(decoder, {{&s}}).status(); },
      [&](auto& s) { return Attend(decoder, {{&s, 1, 1}}, {1}).status(); },
      [&](auto& s) { return s.Prefill(1, TensorRef::F32(Rows({1}))); },
      [&](auto& s) { return s.Fork().status(); }};
  for (const auto& use : uses) {
    // As after a restart, when a duplicate of the create comes late.
    TrackedSequence emptied = Filled(decoder, {1, 2});
    v1::CreateSequenceRequest duplicate;
    duplicate.set_sequence_id(emptied.id());
    duplicate.set_owner(client_->GetSequence(emptied.id())->owner());
    ASSERT_TRUE(client_->ReleaseSequence(emptied.id()).ok());
    ASSERT_TRUE(client_->CreateSequence(duplicate).ok());
    EXPECT_THAT(LostSequences(use(emptied)), ElementsAre(emptied.id()));
    EXPECT_TRUE(emptied.lost());
  }
  TrackedSequence taken = Filled(decoder, {1, 2});
  ASSERT_TRUE(client_->TruncateSequence(taken.id(), 2, /*revision=*/~uint64_t{0}).ok());
  EXPECT_EQ(KindOf(uses[1](taken)), FailureKind::kSequenceLost);
  EXPECT_EQ(KindOf(uses[0](taken)), FailureKind::kSequenceLost);
  EXPECT_TRUE(taken.taken_over());
  EXPECT_TRUE(taken.Release().ok());
  EXPECT_TRUE(client_->GetSequence(taken.id()).ok());
  EXPECT_TRUE(client_->ReleaseSequence(taken.id()).ok());
}

TEST_P(ClientFaultTest, ARestartMarksEveryOldSequenceAtOnceAndNoNewOne) {
  const Decoder decoder = Open(server_->address());
  TrackedSequence used = Filled(decoder, {1});
  const TrackedSequence idle = Filled(decoder, {2});
  StartServer();
  TrackedSequence fresh = Filled(decoder, {3});
  EXPECT_THAT(LostSequences(Attend(decoder, {{&used}}).status()), ElementsAre(used.id()));
  EXPECT_TRUE(idle.lost());
  EXPECT_FALSE(idle.taken_over());
  EXPECT_TRUE(Saw(Attend(decoder, {{&fresh}}), {{1, 3}}));
}

TEST_P(ClientFaultTest, AReasonOutranksTheWords) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = Filled(decoder, {1});
  const auto kind = [&](grpc::StatusCode code, const char* words, v1::ErrorReason reason) {
    relay_->Inject("Decode", [=](auto&) { return MakeStatus(code, words, reason); });
    return KindOf(Attend(decoder, {{&a}}).status());
  };
  constexpr auto kExhausted = grpc::RESOURCE_EXHAUSTED;
  EXPECT_EQ(kind(kExhausted, "the queue is full", v1::ERROR_REASON_CACHE_FULL),
            FailureKind::kCacheFull);
  EXPECT_EQ(kind(kExhausted, "the cache is full", v1::ERROR_REASON_OVERLOADED),
            FailureKind::kOverloaded);
  EXPECT_EQ(kind(grpc::UNAVAILABLE, "busy", v1::ERROR_REASON_OVERLOADED), FailureKind::kOverloaded);
  EXPECT_EQ(kind(grpc::FAILED_PRECONDITION, "no", v1::ERROR_REASON_DRAINING),
            FailureKind::kDraining);
  EXPECT_EQ(kind(kExhausted, "the cache is full", v1::ERROR_REASON_UNSPECIFIED),
            FailureKind::kCacheFull);
  EXPECT_FALSE(a.lost());
}

TEST_P(ClientFaultTest, ACreateThatArrivesAfterItsReleaseIsReleasedAgain) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = Filled(decoder, {1});
  Delay("Create");
  EXPECT_FALSE(decoder.Create().ok());
  ASSERT_TRUE(late_.at(0)().ok());
  EXPECT_TRUE(Eventually(
      [&] { return Attend(decoder, {{&a}}).ok() && client_->GetInfo()->sequences() == 1; }));
}

TEST_P(ClientFaultTest, OnlyAServerThatShowsNoSignOfLifeIsGivenUp) {
  const Decoder decoder =
      Decoder::Open(Client::Connect(relay_->address()).value(),
                    {.transport = GetParam(), .retry_time = {}, .give_up = true})
          .value();
  TrackedSequence a = Filled(decoder, {1});
  TrackedSequence b = Filled(decoder, {2});
  Delay("Decode");
  relay_->Inject("GetInfo", [](auto&) { return absl::ResourceExhaustedError("Buffers full"); });
  EXPECT_EQ(KindOf(Attend(decoder, {{&a}}).status()), FailureKind::kUnreachable);
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{1, 1}}));

  Delay("Decode");
  Delay("GetInfo");
  EXPECT_THAT(LostSequences(Attend(decoder, {{&a}}).status()), ElementsAre(a.id()));
  EXPECT_TRUE(Saw(Attend(decoder, {{&b}}), {{1, 2}}));
  EXPECT_TRUE(absl::IsNotFound(client_->GetSequence(a.id()).status()));
}

INSTANTIATE_TEST_SUITE_P(Each, ClientFaultTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
