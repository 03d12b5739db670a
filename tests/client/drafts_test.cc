// mla::Decoder's draft trees, and the readers that follow a writer.
#include "mla/merge.h"
#include "tests/client/relayed.h"

namespace mla {
namespace {

using std::chrono_literals::operator""ms;
using testing::ElementsAre;

class ClientDraftTest : public Relayed {
 protected:
  // Tokens 1 and 2 are children of 0, and 3 of 2.
  static absl::StatusOr<v1::DecodeResponse> AttendTree(const Decoder& decoder,
                                                       TrackedSequence& sequence,
                                                       uint32_t layer = 0) {
    return Attend(decoder, {{&sequence, 4, 4, {}, 0, {-1, 0, 0, 2}}}, {3, 50, 8, 12}, layer);
  }

  static TrackedSequence Follow(const Decoder& decoder, const TrackedSequence& writer) {
    return std::move(decoder.Readers({writer.Share().value()}).value()[0]);
  }

  // The reader's call is on its way before `write` begins.
  absl::StatusOr<v1::DecodeResponse> ReadAhead(
      const std::function<absl::StatusOr<v1::DecodeResponse>()>& read,
      const std::function<void()>& write) {
    const int calls = relay_->calls("Decode");
    auto reading = std::async(std::launch::async, read);
    EXPECT_TRUE(Eventually([&] { return relay_->calls("Decode") > calls; }));
    EXPECT_EQ(reading.wait_for(20ms), std::future_status::timeout);
    write();
    return reading.get();
  }

  static std::vector<Seen> SeenInTreeAfterLevel1() { return {{2, 2}, {3, 18}, {3, 4}, {4, 6}}; }
};

TEST_P(ClientDraftTest, ATreesAcceptedPathIsKeptInEachLayerThatHoldsIt) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  TrackedSequence b = a.Fork().value();
  EXPECT_TRUE(Saw(AttendTree(decoder, a), SeenInTreeAfterLevel1()));
  // This layer's tree grows over two calls, and stops short.
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 2, 2, {}, 0, {-1, 0}}}, {3, 50}, 1), {{2, 2}, {3, 18}}));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 1, 1, {}, 0, {-1, 0, 0}}}, {8}, 1), {{3, 4}}));
  EXPECT_TRUE(Saw(AttendTree(decoder, b), SeenInTreeAfterLevel1()));
  LoseReply("Keep");
  ASSERT_EQ(decoder.Keep({{&a, 1, {0, 2, 3}}, {&b, 1, {0}}}), absl::OkStatus());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}}), {{4, 6}, {2, 2}}));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b}}, {}, 1), {{3, 4}, {1, 1}}));
  ASSERT_EQ(decoder.Keep({{&a, 1, {1}}}, {1}), absl::OkStatus());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{4, 6}}));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}, {}, 1), {{2, 4.5}}));
}

TEST_P(ClientDraftTest, NoTokenSeesTheOtherBranchesOfATree) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  ASSERT_TRUE(AttendTree(decoder, a).ok());
  TrackedSequence fork = a.Fork().value();
  ASSERT_TRUE(fork.Truncate(4).ok());
  const std::vector<float> row = Rows({50});
  for (const absl::Status& outcome :
       {Attend(decoder, {{&a}}).status(), Attend(decoder, {{&fork, 1, 1}}, {50}).status(),
        AttendTree(decoder, a).status(), a.Prefill(0, TensorRef::F32(row)),
        decoder.Write({{&a, 1}}, TensorRef::F32(row), {0}), a.Share().status()}) {
    EXPECT_THAT(outcome, FailsWith(absl::StatusCode::kInvalidArgument, "ends with a draft tree"));
  }
  for (const Decoder::Path& path :
       {Decoder::Path{&a, 1, {0, 1, 2}}, {&a, 1, {0, 3}}, {&a, 1, {2}}, {&a, 3, {0}}}) {
    EXPECT_THAT(decoder.Keep({path}), FailsWith(absl::StatusCode::kInvalidArgument, "from a root"));
  }
  ASSERT_TRUE(decoder.Keep({{&a, 2, {1, 2}}}).ok() && fork.Truncate(3).ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&fork}}), {{4, 6}, {3, 18}}));
}

TEST_P(ClientDraftTest, AKeepWithNoAnswerHidesTheTreeUntilItIsRepeated) {
  const Decoder decoder = WithoutRetries();
  for (const bool arrives : {true, false}) {
    TrackedSequence a = Filled(decoder, {1});
    ASSERT_TRUE(AttendTree(decoder, a).ok());
    relay_->Inject("Keep", [](auto&) { return absl::ResourceExhaustedError("the cache is full"); });
    EXPECT_EQ(KindOf(decoder.Keep({{&a, 1, {0, 2, 3}}})), FailureKind::kCacheFull);
    EXPECT_THAT(a.lengths(), ElementsAre(5, 1));
    arrives ? LoseReply("Keep") : Delay("Keep");
    EXPECT_EQ(KindOf(decoder.Keep({{&a, 1, {0, 2, 3}}})), FailureKind::kUnreachable);
    EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{1, 1}}));
    EXPECT_FALSE(decoder.Keep({{&a, 1, {0, 1}}}).ok());
    ASSERT_EQ(decoder.Keep({{&a, 1, {0, 2, 3}}}), absl::OkStatus());
    if (!arrives) late_.at(0)().IgnoreError();
    EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{4, 6}}));
  }
}

TEST_P(ClientDraftTest, AnOlderServerTakesChainsAndRefusesTheRestByName) {
  relay_->imitates_first_release = true;
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1});
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_THAT(AttendTree(decoder, a).status(), FailsWith(kInvalid, "FEATURE_DRAFT_TREES"));
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, 2, 2, {}, 0, {-1, 0}}}, {3, 50}), {{2, 2}, {3, 18}}));
  EXPECT_THAT(decoder.Keep({{&a, 1, {1}}}), FailsWith(kInvalid, "FEATURE_KEEP_PATHS"));
  EXPECT_THAT(decoder.Readers({a.Share().value()}).status(),
              FailsWith(kInvalid, "FEATURE_READERS"));
  EXPECT_EQ(decoder.Keep({{&a, 1, {0}}}), absl::OkStatus());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{2, 2}}));
}

TEST_P(ClientDraftTest, SinksCountOnceInAMergeAndAnOlderServerIsNotGivenThem) {
  const auto sunk = [](const Decoder& decoder, TrackedSequence& sequence) {
    const std::vector<uint16_t> query(kRowValues);
    const float sink = std::log(3.0f);  // As three rows of zeros.
    return decoder.Decode({.heads = 1,
                           .softmax_scale = 1,
                           .items = {{&sequence}},
                           .query = TensorRef::Bf16(query),
                           .return_lse = true,
                           .sinks = {&sink, 1}});
  };
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {2, 8});
  const std::array shards = {sunk(decoder, a).value(), Attend(decoder, {{&a}}).value()};
  EXPECT_TRUE(Saw(shards[0], {{5, 2}}));
  EXPECT_TRUE(Saw(MergeShards(shards), {{7, 20.0f / 7}}));

  relay_->imitates_first_release = true;
  TrackedSequence b = Filled(decoder, {1});
  EXPECT_THAT(sunk(decoder, b).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "FEATURE_SINKS"));
}

TEST_P(ClientDraftTest, AReaderWaitsForItsRowsThroughRetries) {
  const Decoder writing = Patient();
  const Decoder reading = Patient();
  TrackedSequence writer = Filled(writing, {1});
  TrackedSequence reader = Follow(reading, writer);
  const auto race = [&](const auto& step, const std::vector<Seen>& seen) {
    const auto write = [&] {
      LoseReply("Decode");
      EXPECT_TRUE(Saw(step(writing, writer), seen));
    };
    EXPECT_TRUE(Saw(ReadAhead([&] { return step(reading, reader); }, write), seen));
    EXPECT_EQ(reader.lengths(), writer.lengths());
  };
  const auto append = [](auto& decoder, auto& sequence) {
    return Attend(decoder, {{&sequence, 1, 1}}, {4});
  };
  race([](auto& decoder, auto& sequence) { return AttendTree(decoder, sequence); },
       SeenInTreeAfterLevel1());
  ASSERT_EQ(writing.Keep({{&writer, 1, {0, 2}}}), absl::OkStatus());
  EXPECT_THAT(append(reading, reader).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "expected a new share"));
  reader = Follow(reading, writer);
  race(append, {{4, 4}});
  race(append, {{5, 4}});

  // A reader that is behind sees no later row, and its end frees nothing.
  ASSERT_TRUE(Attend(writing, {{&writer, 1, 1}}, {52}).ok());
  EXPECT_TRUE(Saw(Attend(reading, {{&reader}}), {{5, 4}}));
  EXPECT_EQ(reader.Release(), absl::OkStatus());
  Follow(reading, writer);
  EXPECT_TRUE(Saw(Attend(writing, {{&writer}}), {{6, 12}}));
}

TEST_P(ClientDraftTest, AReaderNeverSeesRowsThatAFailedCallHasLeft) {
  const Decoder writing = WithoutRetries();
  const Decoder reading = Patient();
  const std::vector<float> row = Rows({50});
  const std::pair<const char*, std::function<absl::Status(TrackedSequence&)>> failures[] = {
      {"Decode", [&](auto& it) { return Attend(writing, {{&it, 1, 1}}, {50}).status(); }},
      {"Write", [&](auto& it) { return it.Prefill(0, TensorRef::F32(row)); }},
      {"Write", [&](auto& it) { return writing.Write({{&it, 1}}, TensorRef::F32(row), {0}); }},
      {"Keep", [&](auto& it) {
         EXPECT_TRUE(AttendTree(writing, it).ok());
         return writing.Keep({{&it, 2, {0, 2}}});
       }}};
  for (const auto& [method, fail] : failures) {
    TrackedSequence parent = Filled(writing, {1});
    ASSERT_TRUE(Attend(writing, {{&parent, 1, 1}}, {3}).ok());  // Its layers now differ.
    LoseReply(method);
    ASSERT_FALSE(fail(parent).ok()) << method;
    TrackedSequence fork = parent.Fork().value();
    for (TrackedSequence* writer : {&fork, &parent}) {
      TrackedSequence reader = Follow(reading, *writer);
      const auto read = [&] { return Attend(reading, {{&reader, 1, 1}}); };
      const auto write = [&] { EXPECT_TRUE(Attend(writing, {{writer, 1, 1}}, {5}).ok()); };
      EXPECT_TRUE(Saw(ReadAhead(read, write), {{3, 3}})) << method;
    }
  }
}

TEST_P(ClientDraftTest, AReaderIsToldWhenItsRowsAreLateReplacedOrAnothers) {
  const Decoder decoder = WithoutRetries();
  const Decoder reading = Patient();
  TrackedSequence writer = Filled(decoder, {1});
  TrackedSequence reader = Follow(reading, writer);
  const auto append = [&](int ms) {
    return Attend(reading, {{&reader, 1, 1}}, {}, 0, {}, {std::chrono::milliseconds(ms)});
  };
  const absl::Status late = append(1'000).status();
  EXPECT_EQ(ErrorReasonOf(late), v1::ERROR_REASON_ROWS_NOT_WRITTEN) << late;
  EXPECT_EQ(KindOf(late), FailureKind::kOverloaded);

  const std::vector<float> row = Rows({50});
  const std::function<absl::Status()> changes[] = {
      [&] { return writer.Prefill(0, TensorRef::F32(row)); },
      [&] { return decoder.Write({{&writer, 1}}, TensorRef::F32(row), {0}); },
      [&] { return writer.Truncate(1); }};
  for (const auto& change : changes) {
    reader = Follow(reading, writer);
    ASSERT_TRUE(change().ok() && Attend(decoder, {{&writer, 1, 1}}, {5}).ok());
    EXPECT_EQ(ErrorReasonOf(reading.Step({&reader}, [&] { return append(60'000).status(); })),
              v1::ERROR_REASON_ROWS_REPLACED);
  }
  EXPECT_THAT(append(60'000).status(),
              FailsWith(absl::StatusCode::kFailedPrecondition, "open another"));
  reader = Follow(reading, writer);
  EXPECT_TRUE(Saw(Attend(reading, {{&reader}}), {{2, 3}}));

  TrackedSequence next = decoder.Attach(writer.id()).value();
  EXPECT_EQ(KindOf(Attend(reading, {{&reader}}).status()), FailureKind::kSequenceLost);
  EXPECT_TRUE(reader.taken_over());
  reader = Follow(reading, next);
  EXPECT_TRUE(Saw(Attend(reading, {{&reader}}), {{2, 3}}));
  ASSERT_TRUE(next.Release().ok());
  EXPECT_THAT(LostSequences(append(60'000).status()), ElementsAre(writer.id()));
}

TEST_P(ClientDraftTest, AReaderChangesNothing) {
  const Decoder decoder =
      Decoder::Open(Client::Connect(relay_->address()).value(),
                    {.transport = GetParam(), .retry_time = {}, .give_up = true})
          .value();
  TrackedSequence writer = Filled(decoder, {1});
  TrackedSequence reader = Follow(decoder, writer);
  const std::vector<float> row = Rows({50});
  for (const absl::Status& outcome :
       {reader.Prefill(0, TensorRef::F32(row)), reader.Reserve(1), reader.Fork().status(),
        reader.Truncate(0), decoder.Keep({{&reader, 0}}), reader.Share().status(),
        decoder.Write({{&reader, 1}}, TensorRef::F32(row), {0}),
        decoder.Read({{&reader, 0, 1}}).status(),
        Attend(decoder, {{&reader}, {&writer, 1, 1}}, {50}).status()}) {
    EXPECT_THAT(outcome, FailsWith(absl::StatusCode::kInvalidArgument, "reader"));
  }
  for (const char* text : {"", "chat", "1 0 1 id", "1 0 1,x id", "1 -1 1,1 id"}) {
    EXPECT_THAT(decoder.Readers({text}).status(),
                FailsWith(absl::StatusCode::kInvalidArgument, "share is not"));
  }
  EXPECT_TRUE(Saw(Attend(decoder, {{&reader}}), {{1, 1}}));
  Delay("Decode");
  Delay("GetInfo");
  EXPECT_EQ(KindOf(Attend(decoder, {{&reader}}).status()), FailureKind::kSequenceLost);
  EXPECT_TRUE(Saw(Attend(decoder, {{&writer}}), {{1, 1}}));
  EXPECT_EQ(relay_->calls("Release") + relay_->calls("Truncate"), 0);
}

INSTANTIATE_TEST_SUITE_P(Each, ClientDraftTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
