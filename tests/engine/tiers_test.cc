// Page keys, the prefix cache and the host tier.
#include <numeric>

#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

// Four pages of eight tokens on the device. Sequences hold at most `host_pages` - 1 on the host.
class TiersTest : public EngineTest {
 protected:
  TiersTest(int32_t host_pages, bool prefix_cache)
      : EngineTest({.format = KvFormat::kBf16,
                    .layers = 2,
                    .page_tokens = 8,
                    .pages = 4,
                    .table_entries = 256,
                    .staging_bytes = 2 << 20,
                    .host_pages = host_pages},
                   {.park_after = seconds(host_pages > 0), .prefix_cache = prefix_cache}) {}

  static std::vector<float> Ramp(int first, int count) {
    std::vector<float> values(count);
    std::iota(values.begin(), values.end(), static_cast<float>(first));
    return values;
  }
  void Fill(SequenceId id, int first, int count) {
    for (const int layer : {0, 1}) Do(WriteOp{id, layer, Rows(0, Ramp(first, count))});
  }
  void Idle() {
    Drain();
    now_ += seconds(2);
    Drain();
  }

  static std::vector<PageKey> Keys(uint8_t name) {
    return {{{name, 0}}, {{name, 1}}, {{name, 2}}, {{name, 3}}};
  }
  int Publish(SequenceId id, const std::vector<PageKey>& keys) {
    int pages = -1;
    Do(PublishOp{.id = id, .keys = keys, .on_pages = [&](int32_t count) { pages = count; }});
    return pages;
  }
  int Find(const std::vector<PageKey>& keys) {
    int pages = -1;
    Do(FindOp{keys, [&](int32_t count, int32_t) { pages = count; }});
    return pages;
  }
  std::array<uint32_t, 2> Start(SequenceId id, const std::vector<PageKey>& keys) {
    return Finish(CreateOp{.id = id, .keys = keys}).lengths;
  }
  std::vector<PageKey> KeysOf(SequenceId id) {
    std::vector<PageKey> keys;
    Do(KeyPagesOp{.id = id, .on_keys = [&](std::span<const PageKey> given, const SequenceState&) {
                    keys.assign(given.begin(), given.end());
                  }});
    return keys;
  }
};

class PageKeysTest : public TiersTest {
 protected:
  PageKeysTest() : TiersTest(0, false) {}
};

TEST_F(PageKeysTest, WithoutThePrefixCacheAKeyLastsAsLongAsItsPageIsHeld) {
  Fill("a", 1, 16);
  EXPECT_EQ(Publish("a", Keys(1)), 2);
  EXPECT_EQ(Find(Keys(1)), 2);
  Do(ReleaseOp{"a"});
  EXPECT_EQ(Find(Keys(1)), 0);
}

TEST_F(PageKeysTest, ForksHaveTheSameKeysUntilOneWrites) {
  Fill("a", 1, 12);
  Do(ForkOp{"a", "fork"});
  const std::vector<PageKey> keys = KeysOf("a");
  EXPECT_EQ(KeysOf("fork"), keys);
  Do(WriteOp{"fork", 0, Rows(12, {0})});
  EXPECT_THAT(KeysOf("fork"), ElementsAre(keys[0], ::testing::Ne(keys[1])));
  Do(WriteOp{"a", 0, Rows(11, {0})});
  EXPECT_EQ(Find(keys), 1);
}

TEST_F(PageKeysTest, AMovesKeyFindsEachLayersOwnRows) {
  Do(WriteOp{"a", 0, Rows(0, Ramp(1, 12))});
  Do(WriteOp{"a", 1, Rows(0, Ramp(1, 3))});
  EXPECT_THAT(Start("new", KeysOf("a")), ElementsAre(12, 3));
  EXPECT_EQ(Values("new"), Ramp(1, 12));
}

class PrefixTest : public TiersTest {
 protected:
  PrefixTest() : TiersTest(0, true) {}
};

TEST_F(PrefixTest, OnlyPagesThatEveryLayerHasFilledArePublished) {
  Do(WriteOp{"a", 0, Rows(0, Ramp(1, 24))});
  Do(WriteOp{"a", 1, Rows(0, Ramp(1, 15))});
  EXPECT_EQ(Publish("a", Keys(1)), 1);
  EXPECT_THAT(Start("new", Keys(1)), ElementsAre(8, 8));
  EXPECT_THAT(Start("other", Keys(2)), ElementsAre(0, 0));
}

TEST_F(PrefixTest, ALateCallCannotPublishNewerRows) {
  Fill("a", 1, 16);
  Do(WriteOp{"a", 1, Rows(0, Ramp(21, 16), /*revision=*/1)});
  const std::vector<PageKey> keys = Keys(1);
  EXPECT_EQ(Finish(PublishOp{.id = "a", .keys = keys}).reason, Reason::kStaleRevision);
  EXPECT_EQ(Find(keys), 0);
}

TEST_F(PrefixTest, APublishedPageNeverChanges) {
  Fill("a", 1, 16);
  Publish("a", Keys(1));
  Do(WriteOp{"a", 0, Rows(10, {0})});
  Start("new", Keys(1));
  EXPECT_EQ(Values("new"), Ramp(1, 16));
}

TEST_F(PrefixTest, AWriteWithNoPageToSpareTakesTheKeyAway) {
  Fill("a", 1, 32);
  Publish("a", Keys(1));
  Do(WriteOp{"a", 0, Rows(30, {0})});
  EXPECT_EQ(Find(Keys(1)), 3);
}

TEST_F(PrefixTest, TheLeastRecentlyUsedGiveWayFromTheirEnds) {
  Fill("a", 1, 16);
  Fill("b", 21, 16);
  Publish("a", Keys(1));
  Publish("b", Keys(2));
  Do(ReleaseOp{"a"});
  Do(ReleaseOp{"b"});
  EXPECT_EQ(engine_.stats().free_pages, 4);
  Start("again", Keys(1));
  Do(ReleaseOp{"again"});

  Fill("c", 41, 8);
  EXPECT_EQ(Find(Keys(1)), 2);
  EXPECT_EQ(Find(Keys(2)), 1);
  Fill("c", 41, 32);
  EXPECT_EQ(Find(Keys(1)), 0);
  EXPECT_EQ(engine_.stats().tiers.evicted_pages, 4);
}

class HostTierTest : public TiersTest {
 protected:
  HostTierTest() : TiersTest(5, true) {}
};

TEST_F(HostTierTest, PagesMoveOnlyWhenThePoolIsShort) {
  Fill("a", 1, 16);
  Idle();
  Fill("b", 21, 16);
  EXPECT_EQ(Values("a"), Ramp(1, 16));
  EXPECT_TRUE(std::ranges::none_of(backend_.steps, &Step::moves_pages));
}

TEST_F(HostTierTest, TwoFullTiersChangePlacesAndKeepSharing) {
  Fill("a", 1, 32);
  Do(ForkOp{"a", "fork"});
  Idle();
  Fill("b", 41, 32);
  EXPECT_EQ(engine_.stats().tiers.host_held_pages, 4);
  Idle();
  EXPECT_EQ(Finish(WriteOp{"c", 0, Rows(0, {1})}).code, StatusCode::kResourceExhausted);

  EXPECT_EQ(Values("a", 1), Ramp(1, 32));
  EXPECT_EQ(Values("fork"), Ramp(1, 32));
  EXPECT_EQ(engine_.stats().shared_pages, 4);
  Idle();
  EXPECT_FLOAT_EQ(Mean("b"), 56.5);
}

TEST_F(HostTierTest, RunningAndReservedSequencesStay) {
  Fill("a", 1, 16);
  Do(ReserveOp{"a", 16});
  Idle();
  Fill("b", 21, 16);
  EXPECT_EQ(Finish(WriteOp{"c", 0, Rows(0, {1})}).reason, Reason::kCacheFull);
}

TEST_F(HostTierTest, ThrashingIsRefusedAndLosesNothing) {
  Fill("a", 1, 24);
  Idle();
  Fill("b", 41, 24);
  EXPECT_EQ(Finish(FetchOp{"a"}).reason, Reason::kCacheFull);
  Do(ReserveOp{"a", 0});
  EXPECT_EQ(engine_.stats().totals.refused_wakes, 1);
  Idle();
  Do(FetchOp{"a"});
  EXPECT_EQ(Values("a"), Ramp(1, 24));
}

TEST_F(HostTierTest, OtherCallsPassOneThatWaitsForItsPages) {
  Fill("a", 1, 24);
  Idle();
  Fill("b", 41, 32);
  Do(TruncateOp{"b", 8});
  backend_.allowed = 0;
  const Call& waits = Submit(Decode({{"a"}}));
  const Call& passes = Submit(Decode({{"b"}}));
  RunSteps(1);
  EXPECT_FALSE(waits.code);
  EXPECT_EQ(passes.code, StatusCode::kOk);
  Drain();
  EXPECT_FLOAT_EQ(waits.Mean(), 12.5);
}

TEST_F(HostTierTest, NoStepWaitsForPagesThatAreStillMoving) {
  Fill("a", 1, 24);
  Idle();
  Fill("b", 41, 32);
  Do(TruncateOp{"b", 8});
  const Call& waits = Submit(Decode({{"a"}}));
  const auto bring_back = [&](PageBacklog backlog) {
    backend_.backlog = backlog;
    engine_.Poll(now_);
    backend_.steps.clear();
    const Call& passes = Submit(Decode({{"b"}}));
    RunSteps(10);
    EXPECT_EQ(passes.code, StatusCode::kOk);
    EXPECT_FALSE(waits.code);
    size_t pages = 0;
    for (const Step& step : backend_.steps) {
      pages += step.pages_in.size();
      EXPECT_TRUE(step.table_updates.empty());
    }
    return pages;
  };
  EXPECT_EQ(bring_back({.in = 2}), 0);
  EXPECT_EQ(engine_.busy_since(), now_);  // So that the watchdog sees a move that never ends.
  EXPECT_EQ(bring_back({.in = 1}), 2);
  backend_.backlog = {};
  Drain();
  EXPECT_FLOAT_EQ(waits.Mean(), 12.5);
  EXPECT_EQ(engine_.busy_since(), TimePoint::max());
}

TEST_F(HostTierTest, PagesLeaveAFewAtATimeAndNotForARefusedCall) {
  Fill("a", 1, 32);
  Idle();
  EXPECT_NE(Finish(WriteOp{"b", 0, Rows(1, Ramp(41, 31))}).code, StatusCode::kOk);
  EXPECT_EQ(Finish(ReserveOp{"b", 33}).reason, Reason::kCacheFull);
  EXPECT_TRUE(std::ranges::none_of(backend_.steps, &Step::moves_pages));
  Fill("b", 41, 16);
  Do(ReserveOp{"c", 16});
  EXPECT_EQ(engine_.stats().tiers.host_held_pages, 4);
  for (const Step& step : backend_.steps) EXPECT_LE(step.pages_out.size(), 1);
}

TEST_F(HostTierTest, APrefixComesBackFromTheHost) {
  Fill("a", 1, 24);
  Publish("a", Keys(1));
  Do(ReleaseOp{"a"});
  Fill("b", 41, 32);
  EXPECT_EQ(engine_.stats().tiers.host_cached_pages, 3);
  Do(ReleaseOp{"b"});
  EXPECT_THAT(Start("new", Keys(1)), ElementsAre(24, 24));
  EXPECT_EQ(Values("new", 1), Ramp(1, 24));
}

}  // namespace
}  // namespace mla
