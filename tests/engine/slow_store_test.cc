// Which answers wait for a store whose notes do not yet last.
#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

struct SlowStore : StoreLink {
  void Hold(int32_t) override {}
  void LetGo(int32_t) override {}
  bool IsWritten(int32_t) const override { return true; }
  void Load(int32_t) override {}
  void Note(SequenceId, const Standing*) override { ++noted; }
  uint64_t notes() const override { return noted; }
  uint64_t lasting_notes() const override { return lasting; }

  uint64_t noted = 0;
  uint64_t lasting = 0;
};

// "a" has been saved, and "b" has not.
class SlowStoreTest : public SlowStore, public EngineTest {
 protected:
  SlowStoreTest() : EngineTest({.store = this}) {
    Do(StoreOp{"a", [](Cache& cache) {
                 Outgoing none;
                 cache.ExportSequence("a", none, [](const StoredSequence&) {});
               }});
    Do(WriteOp{"b", 0, Rows(0, {2})});
  }

  const Call& Run(Operation operation) {
    const Call& call = Submit(std::move(operation));
    RunSteps(4);
    return call;
  }

  void Sync() {
    lasting = noted;
    Drain();
  }
};

TEST_F(SlowStoreTest, OnlyCallsThatCouldTellOfAChangeWaitForIt) {
  const Call* waiting[] = {&Run(WriteOp{"a", 0, Rows(0, {1})}), &Run(Decode({{"b"}, {"a"}})),
                           &Run(GetOp{"a"})};
  EXPECT_EQ(Run(Decode({{"b"}})).code, StatusCode::kOk);
  EXPECT_TRUE(engine_.waits_for_store());
  EXPECT_EQ(engine_.busy_since(), TimePoint::max());  // A slow disk is no fault of the device.
  for (const Call* call : waiting) EXPECT_FALSE(call->code);
  Sync();
  for (const Call* call : waiting) EXPECT_EQ(call->code, StatusCode::kOk);
}

TEST_F(SlowStoreTest, ANewSequenceWaitsForTheReleaseOfItsId) {
  Run(ReleaseOp{"a"});
  const Call& refused = Run(Decode({{"a"}}));
  Run(CreateOp{"a"});
  const Call& write = Run(WriteOp{"a", 0, Rows(0, {1})});
  EXPECT_FALSE(refused.code || write.code);
  Sync();
  EXPECT_EQ(refused.code, StatusCode::kNotFound);
  EXPECT_EQ(write.code, StatusCode::kOk);
}

TEST_F(SlowStoreTest, AFaultFailsTheCallsThatWait) {
  const Call& write = Run(WriteOp{"a", 0, Rows(0, {1})});
  engine_.Abandon(absl::InternalError("planted"));
  Drain();
  EXPECT_EQ(write.code, StatusCode::kUnavailable);
}

}  // namespace
}  // namespace mla
