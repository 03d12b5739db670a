// Only a sequence's owner, or a caller that gives none, can use it.
#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

constexpr Owner kOld{1};
constexpr Owner kNew{2};
constexpr Owner kThird{3};

class Owners : public EngineTest {
 protected:
  Owners() {
    Do(CreateOp{"s", kOld});
    Do(WriteOp{"s", 0, Rows(0, {2, 4}, 5), kOld});
  }

  Owner OwnerOf(SequenceId id) { return Finish(GetOp{id}).owner; }
};

TEST_F(Owners, EveryLateCallOfTheOldOwnerIsRefusedAndChangesNothing) {
  Call& earlier = Submit(WriteOp{"s", 1, Rows(0, {7}), kOld});
  EXPECT_THAT(Finish(AttachOp{"s", kNew, kOld}).lengths, ElementsAre(2, 1));
  EXPECT_EQ(earlier.code, StatusCode::kOk);
  const CacheStats before = engine_.stats();
  for (const Operation& late : std::vector<Operation>{
           ReleaseOp{"s", kOld}, TruncateOp{"s", 0, 99, kOld}, ReserveOp{"s", 16, kOld},
           WriteOp{"s", 0, Rows(0, {9}, 99), kOld}, ReadOp{{.id = "s", .owner = kOld}, 0},
           ForkOp{"s", "d", {}, kOld, kOld}, Decode({{.id = "s", .owner = kOld}}),
           Decode(
               {{"a", 1, Rows(0, {1})}, {.id = "s", .write = Rows(2, {9}, 99), .owner = kOld}})}) {
    const Call& call = Finish(late);
    EXPECT_EQ(call.code, StatusCode::kAborted) << late.index();
    EXPECT_EQ(call.reason, Reason::kNotOwner) << late.index();
    EXPECT_EQ(engine_.stats(), before);
  }
  EXPECT_EQ(Finish(Decode({{.id = "s", .write = Rows(2, {6}, 5), .owner = kNew}})).Mean(), 4);
  Do(ReleaseOp{"s", kNew});
  Do(ReleaseOp{"s", kOld});
}

TEST_F(Owners, AttachingCanBeRetriedButNotReplayed) {
  Do(AttachOp{"s", kNew, kOld});
  Do(AttachOp{"s", kNew, kOld});
  Do(AttachOp{"s", kThird, kNew});
  EXPECT_EQ(Finish(AttachOp{"s", kNew, kOld}).reason, Reason::kNotOwner);
  EXPECT_EQ(OwnerOf("s"), kThird);
  Do(AttachOp{"a", kNew, Owner::kNone});
  EXPECT_EQ(Finish(AttachOp{"nobody", kNew}).reason, Reason::kSequenceNotFound);
}

TEST_F(Owners, AForkHasItsOwn) {
  Do(ForkOp{"s", "d", {}, kNew, kOld});
  Do(ForkOp{"s", "e"});
  EXPECT_THAT((std::array{OwnerOf("s"), OwnerOf("d"), OwnerOf("e")}),
              ElementsAre(kOld, kNew, Owner::kNone));
}

TEST_F(Owners, ACallerThatGivesNoneTakesOverOnlyByRaisingARevision) {
  EXPECT_EQ(Finish(Decode({{"s", 1, Rows(2, {6}, 5)}})).Mean(), 4);
  EXPECT_EQ(Finish(WriteOp{"s", 0, Rows(9, {}, 6)}).reason, Reason::kPastLength);
  EXPECT_EQ(OwnerOf("s"), kOld);
  Do(TruncateOp{"s", 9, 6});
  EXPECT_EQ(OwnerOf("s"), Owner::kNone);
  EXPECT_EQ(Finish(ReleaseOp{"s", kOld}).reason, Reason::kNotOwner);
  Do(AttachOp{"s", kNew, Owner::kNone});
  Do(ReleaseOp{"s"});
  EXPECT_EQ(Finish(GetOp{"s"}).code, StatusCode::kNotFound);
}

}  // namespace
}  // namespace mla
