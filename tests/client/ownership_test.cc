// mla::Decoder's owners and leases, with the current server and with one that has neither feature.
#include "tests/client/relayed.h"

namespace mla {
namespace {

using ClientOwnerTest = Relayed;

TEST_P(ClientOwnerTest, AttachingEndsTheOldOwnersHold) {
  ForEachRelease([&] {
    const Decoder before = Patient();
    const Decoder after = Patient();
    TrackedSequence old = Filled(before, {1, 3, 50});
    TrackedSequence taken = after.Attach(old.id()).value();
    EXPECT_THAT(taken.lengths(), testing::ElementsAre(3, 3));
    ASSERT_TRUE(taken.Truncate(2).ok());

    const absl::Status refusal = Attend(before, {{&old, 1, 1}}, {50}).status();
    EXPECT_EQ(KindOf(refusal), FailureKind::kSequenceLost);
    EXPECT_THAT(refusal, FailsWith(absl::StatusCode::kDataLoss, "taken over"));
    EXPECT_TRUE(old.taken_over());
    EXPECT_TRUE(old.Release().ok());
    EXPECT_TRUE(Saw(Attend(after, {{&taken, 1, 1}}, {5}), {{3, 3}}));
  });
}

TEST_P(ClientOwnerTest, AnOldOwnerThatNeverNoticedFreesNothing) {
  ForEachRelease([&] {
    const Decoder after = Patient();
    std::vector<TrackedSequence> taken;
    {
      const Decoder before = WithoutRetries();
      const TrackedSequence dropped_later = Filled(before, {1});
      TrackedSequence release_deferred = Filled(before, {2});
      const std::string deferred_id = release_deferred.id();
      Delay("Release");
      release_deferred = before.Create().value();
      taken.push_back(after.Attach(dropped_later.id()).value());
      taken.push_back(after.Attach(deferred_id).value());
    }
    // Only a server with owners can refuse a release that was already on its way.
    if (!relay_->imitates_first_release) {
      EXPECT_EQ(ErrorReasonOf(late_.at(0)()), v1::ERROR_REASON_NOT_OWNER);
    }
    EXPECT_TRUE(Saw(Attend(after, {{&taken[0]}, {&taken[1]}}), {{1, 1}, {1, 2}}));
  });
}

TEST_P(ClientOwnerTest, ADetachedSequenceOutlivesAFailedAttach) {
  const Decoder decoder = WithoutRetries();
  TrackedSequence first = Filled(decoder, {4});
  first.Detach();
  LoseReply("Attach");
  EXPECT_EQ(KindOf(decoder.Attach(first.id()).status()), FailureKind::kUnreachable);
  LoseReply("Attach");
  const Decoder patient = Patient();
  TrackedSequence second = patient.Attach(first.id()).value();
  TrackedSequence fork = second.Fork().value();
  EXPECT_TRUE(Saw(Attend(patient, {{&second}, {&fork}}), {{1, 4}, {1, 4}}));
  EXPECT_THAT(LostSequences(decoder.Attach("nobody").status()), testing::ElementsAre("nobody"));
}

TEST_P(ClientOwnerTest, APrefillKeepsTheOtherSequencesLeases) {
  // So short that a renewal is due before each chunk. The real server has no lease to run out.
  relay_->on_info = [](v1::GetInfoResponse& info) { info.set_idle_lease_seconds(1e-6); };
  const auto idle_seconds = [&](const TrackedSequence& sequence) {
    v1::ListSequencesRequest request;
    request.set_prefix(sequence.id());
    return client_->ListSequences(request)->sequences(0).idle_seconds();
  };
  ForEachRelease([&] {
    const Decoder decoder = Patient();
    const TrackedSequence paused = decoder.Create().value();
    TrackedSequence busy = decoder.Create().value();
    for (const auto& operation : std::vector<std::function<absl::Status()>>{
             [&] { return busy.Prefill(0, TensorRef::F32(Rows({1, 2, 3}))); },
             [&] { return decoder.RenewLeases(); }}) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      const auto begin = std::chrono::steady_clock::now();
      ASSERT_EQ(operation(), absl::OkStatus());
      const double idle = idle_seconds(paused);
      EXPECT_LE(idle,
                std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count());
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Each, ClientOwnerTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
