// mla::Decoder's draft trees, and the readers that follow a writer through its rollbacks.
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
  EXPECT_THAT(decoder.Reader(a.Share().value()).status(), FailsWith(kInvalid, "FEATURE_READERS"));
  EXPECT_EQ(decoder.Keep({{&a, 1, {0}}}), absl::OkStatus());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}}), {{2, 2}}));
}

TEST_P(ClientDraftTest, AReaderWaitsForItsRowsThroughRollbacksAndRetries) {
  const Decoder writing = Patient();
  const Decoder reading = Patient();
  TrackedSequence writer = Filled(writing, {1});
  TrackedSequence reader = reading.Reader(writer.Share().value()).value();
  // The reader's call is on its way before the writer does anything.
  const auto race =
      [&](const std::function<absl::StatusOr<v1::DecodeResponse>(const Decoder&, TrackedSequence&)>&
              step,
          const std::vector<Seen>& seen) {
        const int calls = relay_->calls("Decode");
        auto read = std::async(std::launch::async, [&] { return step(reading, reader); });
        ASSERT_TRUE(Eventually([&] { return relay_->calls("Decode") > calls; }));
        EXPECT_EQ(read.wait_for(20ms), std::future_status::timeout);
        LoseReply("Decode");
        EXPECT_TRUE(Saw(step(writing, writer), seen));
        EXPECT_TRUE(Saw(read.get(), seen));
        EXPECT_EQ(reader.lengths(), writer.lengths());
      };
  race([](auto& decoder, auto& sequence) { return AttendTree(decoder, sequence); },
       SeenInTreeAfterLevel1());
  race(
      [](auto& decoder, auto& sequence) {
        EXPECT_EQ(decoder.Keep({{&sequence, 1, {0, 2}}}), absl::OkStatus());
        return Attend(decoder, {{&sequence, 1, 1}}, {4});
      },
      {{4, 4}});
  race(
      [](auto& decoder, auto& sequence) {
        EXPECT_EQ(sequence.Truncate(2), absl::OkStatus());
        return Attend(decoder, {{&sequence, 1, 1}}, {5});
      },
      {{3, 3}});

  // A reader that is behind sees no later row, and its end frees nothing.
  ASSERT_TRUE(Attend(writing, {{&writer, 1, 1}}, {50}).ok());
  EXPECT_TRUE(Saw(Attend(reading, {{&reader}}), {{3, 3}}));
  EXPECT_EQ(reader.Release(), absl::OkStatus());
  reading.Reader(writer.Share().value()).IgnoreError();
  EXPECT_TRUE(Saw(Attend(writing, {{&writer}}), {{4, 14.75}}));
}

TEST_P(ClientDraftTest, AReaderIsToldWhenItsRowsAreLateReplacedOrAnothers) {
  const Decoder decoder = WithoutRetries();
  const Decoder reading = Patient();
  TrackedSequence writer = Filled(decoder, {1, 50});
  TrackedSequence reader = reading.Reader(writer.Share().value()).value();
  const auto append = [&](int ms) {
    return Attend(reading, {{&reader, 1, 1}}, {}, 0, {}, {std::chrono::milliseconds(ms)});
  };
  // The writer repeats a cut that failed, and the reader makes it once.
  LoseReply("Truncate");
  EXPECT_FALSE(writer.Truncate(1).ok());
  ASSERT_TRUE(writer.Truncate(1).ok() && reader.Truncate(1).ok());
  ASSERT_TRUE(Attend(decoder, {{&writer, 1, 1}}, {50}).ok() && append(60'000).ok());
  ASSERT_TRUE(reader.Truncate(1).ok());
  const absl::Status late = append(1'000).status();
  EXPECT_EQ(ErrorReasonOf(late), v1::ERROR_REASON_ROWS_NOT_WRITTEN) << late;
  EXPECT_EQ(KindOf(late), FailureKind::kOverloaded);
  ASSERT_TRUE(writer.Truncate(1).ok() && Attend(decoder, {{&writer, 1, 1}}, {3}).ok());
  EXPECT_TRUE(Saw(append(60'000), {{2, 2}}));

  ASSERT_TRUE(writer.Truncate(1).ok() && Attend(decoder, {{&writer, 1, 1}}, {5}).ok());
  EXPECT_EQ(ErrorReasonOf(reading.Step({&reader}, [&] { return append(60'000).status(); })),
            v1::ERROR_REASON_ROWS_REPLACED);
  EXPECT_THAT(append(60'000).status(),
              FailsWith(absl::StatusCode::kFailedPrecondition, "open another"));
  reader = reading.Reader(writer.Share().value()).value();
  EXPECT_TRUE(Saw(Attend(reading, {{&reader}}), {{2, 3}}));

  TrackedSequence next = decoder.Attach(writer.id()).value();
  EXPECT_EQ(KindOf(Attend(reading, {{&reader}}).status()), FailureKind::kSequenceLost);
  EXPECT_TRUE(reader.taken_over());
  reader = reading.Reader(next.Share().value()).value();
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
  const std::string share = writer.Share().value();
  TrackedSequence reader = decoder.Reader(share).value();
  const std::vector<float> row = Rows({50});
  for (const absl::Status& outcome :
       {reader.Prefill(0, TensorRef::F32(row)), reader.Reserve(1), reader.Fork().status(),
        decoder.Write({{&reader, 1}}, TensorRef::F32(row), {0}),
        decoder.Read({{&reader, 0, 1}}).status(),
        Attend(decoder, {{&reader}, {&writer, 1, 1}}, {50}).status()}) {
    EXPECT_THAT(outcome, FailsWith(absl::StatusCode::kInvalidArgument, "reader"));
  }
  for (const char* text : {"", "chat", "1 0 1 id", "1 0 1,x id", "1 -1 1,1 id"}) {
    EXPECT_THAT(decoder.Reader(text).status(),
                FailsWith(absl::StatusCode::kInvalidArgument, "share is not"));
  }
  EXPECT_TRUE(Saw(Attend(decoder, {{&reader}}), {{1, 1}}));
  Delay("Decode");
  Delay("GetInfo");
  EXPECT_EQ(KindOf(Attend(decoder, {{&reader}}).status()), FailureKind::kSequenceLost);
  EXPECT_TRUE(decoder.Reader(share)->Truncate(0).ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&writer}}), {{1, 1}}));
  EXPECT_EQ(relay_->calls("Release") + relay_->calls("Truncate"), 0);
}

INSTANTIATE_TEST_SUITE_P(Each, ClientDraftTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
