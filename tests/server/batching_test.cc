// The queue and the batcher through the wire, with the backend's steps held at a gate.
#include "tests/server/gated_fixture.h"

namespace mla {
namespace {

TEST_F(Gated, SixtyFourCallersShareStepsAndABadOneHarmsNobody) {
  StartGated();
  for (int i = 0; i < 64; ++i) ASSERT_THAT(Create(std::to_string(i)), Succeeds());
  [[maybe_unused]] const Pending first = Stall();
  std::vector<Pending> callers;
  callers.reserve(64);
  for (int i = 0; i < 64; ++i) {
    const uint32_t position = i == 30 ? 1 : 0;
    callers.push_back(
        Enqueue(MeanRequest({{std::to_string(i), 1, {static_cast<float>(i)}, position}}, 16)));
  }
  SetGate("open");
  for (int i = 0; i < 64; ++i) {
    if (i == 30) {
      EXPECT_THAT(callers[i].get(), Fails(Code::FAILED_PRECONDITION, "items[0].position"));
    } else {
      ExpectMeans(callers[i].get(), {static_cast<double>(i)}, 16);
    }
  }
  EXPECT_EQ(Metric("mla_batch_calls_sum"), 64);
  EXPECT_LE(Metric("mla_batch_calls_count"), 4);
}

TEST_F(Gated, AFullQueueRefusesAtOnceAndRecovers) {
  StartGated({"--queue-bytes=100KiB"});
  Pending first = Stall();
  const v1::DecodeRequest big = MeanRequest({{"b", 1, {2}}}, 64);
  EXPECT_THAT(Decode(big), Fails(Code::RESOURCE_EXHAUSTED, "--queue-bytes=102400"));
  EXPECT_THAT(Info(), Succeeds());
  SetGate("open");
  ExpectMeans(first.get(), {1});
  EXPECT_THAT(Get("b")->lengths(), ElementsAre(0));
  ExpectMeans(Decode(big), {2}, 64);
}

TEST_F(Gated, RefusedCallsAndRenewalsKeepTheirLeasesBehindAFullQueue) {
  StartGated({"--queue-bytes=100KiB", "--idle-lease=4s"});
  for (const char* id : {"invalid", "renewed", "idle"}) ASSERT_THAT(Create(id), Succeeds());
  Pending first = Stall();
  v1::RenewLeasesRequest renewal;
  for (const char* id : {"nobody", "renewed"}) renewal.add_sequence_ids(id);
  EXPECT_TRUE(Eventually([&] {
    EXPECT_THAT(Decode(MeanRequest({{"b"}}, 64)), FailsFor(v1::ERROR_REASON_OVERLOADED));
    EXPECT_THAT(Write("invalid", 0, ZeroRows(1), /*layer=*/9),
                FailsFor(v1::ERROR_REASON_INVALID_REQUEST));
    EXPECT_THAT(Call(&Stub::RenewLeases, renewal), Succeeds());
    return Metric("mla_sequences_expired_total") > 0;
  }));
  SetGate("open");
  ExpectMeans(first.get(), {1});
  EXPECT_THAT(Get("idle"), Fails(Code::NOT_FOUND, ""));
  for (const char* id : {"b", "invalid", "renewed"}) EXPECT_THAT(Get(id), Succeeds()) << id;
}

TEST_F(Gated, ExpiredAndCancelledCallsChangeNothing) {
  StartGated();
  [[maybe_unused]] const Pending first = Stall();
  [[maybe_unused]] const Pending second = Enqueue(MeanRequest({{"b"}}, 128));
  [[maybe_unused]] const Pending third =
      Enqueue(MeanRequest({{"b"}}, 128));  // Now two steps are running.
  grpc::ClientContext impatient;
  grpc::ClientContext fickle;
  Pending cancelled = Enqueue(MeanRequest({{"b", 1, {5}}}), &fickle);
  fickle.TryCancel();
  impatient.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(1));
  EXPECT_THAT(Enqueue(MeanRequest({{"b", 1, {5}}}), &impatient).get(),
              Fails(Code::DEADLINE_EXCEEDED, ""));
  EXPECT_THAT(cancelled.get(), Fails(Code::CANCELLED, ""));
  // The client's deadline passes first; these two round trips follow its cancellation.
  EXPECT_THAT(Info(), Succeeds());
  EXPECT_THAT(Info(), Succeeds());
  SetGate("open");
  EXPECT_THAT(Get("b")->lengths(), ElementsAre(0));
  EXPECT_TRUE(Eventually(
      [&] { return Calls("Decode", "CANCELLED") + Calls("Decode", "DEADLINE_EXCEEDED") == 2; }));
}

}  // namespace
}  // namespace mla
