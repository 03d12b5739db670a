// The calls on page keys, and the flags of the tiers.
#include "server/cache/cache_layout.h"
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

class Keys : public WireTest {
 protected:
  static constexpr int kPageBytes = 8 * 1152;

  // Four pages of eight tokens.
  void StartWith(std::vector<std::string> flags) {
    flags.insert(flags.end(), {"--kv-format=bf16", "--layers=1", "--page-tokens=8",
                               absl::StrCat("--cache-bytes=", 4 * kPageBytes)});
    Start(flags);
  }

  template <typename Request>
  static Request Keyed(const std::string& id, const std::string& keys) {
    auto request = About<Request>(id);
    request.set_page_keys(keys);
    return request;
  }
  auto Publish(const std::string& id, const std::string& keys) {
    return Call(&Stub::PublishPages, Keyed<v1::PublishPagesRequest>(id, keys));
  }
  auto StartFrom(const std::string& id, const std::string& keys) {
    return Call(&Stub::CreateSequence, Keyed<v1::CreateSequenceRequest>(id, keys));
  }
  auto Find(const std::string& keys) {
    v1::FindPagesRequest request;
    request.set_page_keys(keys);
    return Call(&Stub::FindPages, request);
  }

  const std::string two_ = std::string(32, 'x') + std::string(32, 'y');
};

TEST_F(Keys, APrefixOutlivesItsSequence) {
  StartWith({"--prefix-cache"});
  EXPECT_THAT(Info()->features(), ::testing::Contains(v1::FEATURE_PREFIX_CACHE));
  Write("a", 0, FlatRows(std::vector<float>(12, 3)));
  EXPECT_EQ(Publish("a", two_)->pages(), 1);
  Release("a");
  EXPECT_EQ(Info()->cached_pages(), 1);
  EXPECT_EQ(Info()->free_pages(), 4);
  EXPECT_EQ(Find(two_)->free_pages(), 3);

  EXPECT_THAT(StartFrom("new", two_)->lengths(), ElementsAre(8));
  ExpectMeans(Decode(MeanRequest({{"new"}})), {3});
  EXPECT_EQ(Metric("mla_prefix_pages_asked_total"), 2);
  EXPECT_EQ(Metric("mla_prefix_pages_found_total"), 1);
}

TEST_F(Keys, AListingTellsWhatAReleaseWouldFree) {
  StartWith({});
  Write("a", 0, ZeroRows(20));
  Release("b");
  Fork("a", "b", 8);
  const auto listed = Call(&Stub::ListSequences, {});
  ASSERT_EQ(listed->sequences_size(), 2);
  EXPECT_EQ(listed->sequences(0).own_pages(), 2);
  EXPECT_EQ(listed->sequences(1).own_pages(), 0);
}

TEST_F(Keys, BadKeysAreRefusedByName) {
  StartWith({});
  const auto refused = Fails(Code::INVALID_ARGUMENT, "32 for each of at most 32768 keys");
  for (const int bytes : {33, 32 * (kMaxPageKeys + 1)}) {
    const std::string keys(bytes, 'x');
    EXPECT_THAT(Publish("a", keys), refused);
    EXPECT_THAT(Find(keys), refused);
    EXPECT_THAT(StartFrom("new", keys), refused);
  }
  EXPECT_THAT(Publish("none", two_), FailsFor(v1::ERROR_REASON_SEQUENCE_NOT_FOUND));
  EXPECT_THAT(Say(&Stub::KeyPages, "sequence_id: 'a' owner: 7"),
              FailsFor(v1::ERROR_REASON_NOT_OWNER));
  EXPECT_THAT(Say(&Stub::FetchSequences, "items {sequence_id: 'a'} items {sequence_id: 'none'}"),
              Fails(Code::NOT_FOUND, "items[1].sequence_id"));
}

TEST_F(Keys, AnIdleSequenceGoesToTheHostAndComesBack) {
  StartWith({absl::StrCat("--host-cache-bytes=", 8 * kPageBytes), "--park-after=10ms"});
  EXPECT_EQ(Info()->host_pages(), 8);
  Write("a", 0, FlatRows(std::vector<float>(32, 3)));
  ASSERT_TRUE(Eventually([&] { return Info()->free_pages() == 4; }));
  ASSERT_THAT(Write("b", 0, ZeroRows(32)), Succeeds());
  EXPECT_EQ(Info()->held_host_pages(), 4);
  Release("b");

  EXPECT_THAT(Say(&Stub::FetchSequences, "items {sequence_id: 'a'}"), Succeeds());
  EXPECT_EQ(Metric(R"(mla_host_tier_bytes_total{direction="in"})"), 4 * kPageBytes);
  ExpectMeans(Decode(MeanRequest({{"a"}})), {3});
}

TEST_F(Keys, AHostTierThatCannotWorkIsRefused) {
  ExpectNoStart({"--host-cache-bytes=100"}, 2, "--host-cache-bytes is 100, expected 2 to");
  ExpectNoStart({"--host-cache-bytes=1MiB", "--page-tokens=4"}, 2, "needs at least 8");
  ExpectNoStart({"--park-after=0"}, 2, "--park-after");
}

}  // namespace
}  // namespace mla
