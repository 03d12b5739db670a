// Listing, reserving, the idle lease and draining, and that no sequence can see another's rows.
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

class Sequences : public WireTest {
 protected:
  Reply<v1::ListSequencesResponse> List(uint32_t size, const std::string& token = "",
                                        const std::string& prefix = "") {
    v1::ListSequencesRequest request;
    request.set_page_size(size);
    request.set_page_token(token);
    request.set_prefix(prefix);
    return Call(&Stub::ListSequences, request);
  }

  static std::vector<std::string> Ids(const Reply<v1::ListSequencesResponse>& reply) {
    std::vector<std::string> ids;
    for (const auto& sequence : reply->sequences()) ids.push_back(sequence.sequence_id());
    return ids;
  }

  Reply<v1::ReservePagesResponse> Reserve(const std::string& id, uint32_t tokens) {
    auto request = About<v1::ReservePagesRequest>(id);
    request.set_tokens(tokens);
    return Call(&Stub::ReservePages, request);
  }

  Reply<v1::DrainResponse> Drain(bool resume = false) {
    v1::DrainRequest request;
    request.set_resume(resume);
    return Call(&Stub::Drain, request);
  }
};

TEST_F(Sequences, AreListedAPageAtATimeWhileOthersComeAndGo) {
  Start();
  for (const char* id : {"u/2", "u/1", "v", "u/3"}) ASSERT_THAT(Create(id), Succeeds());
  ASSERT_THAT(Write("b", 0, ZeroRows(65), 0, /*revision=*/7), Succeeds());
  EXPECT_EQ(Get("b")->revision(), 7);
  const auto first = List(2);
  EXPECT_THAT(Ids(first), ElementsAre("a", "b"));
  EXPECT_EQ(first->sequences(1).length(), 65);
  EXPECT_EQ(first->sequences(1).pages(), 2);
  EXPECT_GT(first->sequences(0).idle_seconds(), first->sequences(1).idle_seconds());
  ASSERT_THAT(Release("b"), Succeeds());
  ASSERT_THAT(Create("0"), Succeeds());
  const auto rest = List(4, first->next_page_token());
  EXPECT_THAT(Ids(rest), ElementsAre("u/1", "u/2", "u/3", "v"));
  EXPECT_EQ(rest->next_page_token(), "");

  const auto some = List(2, "", "u/");
  EXPECT_THAT(Ids(some), ElementsAre("u/1", "u/2"));
  EXPECT_THAT(Ids(List(0, some->next_page_token(), "u/")), ElementsAre("u/3"));
  EXPECT_THAT(Ids(List(1, "", "v")), ElementsAre("v"));
  EXPECT_THAT(Ids(List(1, "v", "v")), ElementsAre());
  EXPECT_THAT(List(1001), Fails(Code::INVALID_ARGUMENT, "page_size is 1001, expected 0 to 1000"));
}

TEST_F(Sequences, ReserveTheirPages) {
  Start({"--cache-bytes=371200"});
  ASSERT_THAT(Reserve("a", 577), Succeeds());
  EXPECT_EQ(Info()->free_pages(), 0);
  EXPECT_THAT(Reserve("b", 1), Fails(Code::RESOURCE_EXHAUSTED, "the cache is full"));
  EXPECT_THAT(Reserve("b", UINT32_MAX), Fails(Code::INVALID_ARGUMENT, "max_sequence_tokens"));
  EXPECT_THAT(Reserve("nobody", 1), Fails(Code::NOT_FOUND, "nobody"));
  EXPECT_THAT(Write("a", 0, ZeroRows(640)), Succeeds());
}

TEST_F(Sequences, ADeadCallersPagesComeBackAndAreCounted) {
  Start({"--idle-lease=2s"});
  EXPECT_EQ(Info()->idle_lease_seconds(), 2);
  for (const char* id : {"a", "b"}) ASSERT_THAT(Write(id, 0, ZeroRows(1)), Succeeds());
  EXPECT_TRUE(Eventually([&] { return Get("b").status.ok() && Info()->sequences() == 1; }));
  EXPECT_THAT(Get("a"), Fails(Code::NOT_FOUND, ""));
  EXPECT_EQ(Metric("mla_sequences_expired_total"), 1);
  EXPECT_TRUE(Eventually([&] { return Metric("mla_pages_used") == 0; })) << "with no calls at all";
  EXPECT_THAT(server_->Log(), HasSubstr(R"("sequences":1,"first_id":"a")"));
}

TEST_F(Sequences, AreTakenOverByAttaching) {
  Start();
  EXPECT_THAT(Info()->features(), ::testing::Contains(v1::FEATURE_OWNERS));
  ASSERT_THAT(Write("a", 0, ZeroRows(3), 0, /*revision=*/7), Succeeds());
  auto attach = About<v1::AttachSequenceRequest>("a");
  EXPECT_THAT(Call(&Stub::AttachSequence, attach), Fails(Code::INVALID_ARGUMENT, "owner is 0"));
  attach.set_owner(5);
  const auto attached = Call(&Stub::AttachSequence, attach);
  EXPECT_THAT(attached->lengths(), ElementsAre(3));
  EXPECT_EQ(attached->revision(), 7);
  EXPECT_EQ(Get("a")->owner(), 5);

  v1::DecodeRequest late = MeanRequest({{"b"}, {"a"}});
  late.mutable_items(1)->set_owner(4);
  EXPECT_THAT(
      Decode(late),
      ::testing::AllOf(
          FailsFor(v1::ERROR_REASON_NOT_OWNER),
          Fails(Code::ABORTED, R"(items[1].owner is 4, but sequence "a" has another owner)")));
}

TEST_F(Sequences, ADrainingServerServesButDoesNotAccept) {
  Start();
  EXPECT_EQ(Health("accepting"), "SERVING");
  EXPECT_EQ(Drain()->sequences(), 2);
  EXPECT_TRUE(Info()->draining());
  EXPECT_EQ(Health("accepting"), "NOT_SERVING");
  for (const char* service : {"", "serving", "mla.v1.DecodeService"}) {
    EXPECT_EQ(Health(service), "SERVING");
  }
  EXPECT_EQ(Metric("mla_accepting"), 0);
  EXPECT_EQ(Metric("mla_serving"), 1);
  EXPECT_THAT(Create("c"), Fails(Code::FAILED_PRECONDITION, "the server is draining"));
  ExpectMeans(Decode(MeanRequest({{"a", 1, {2}}})), {2});
  EXPECT_THAT(Drain(/*resume=*/true), Succeeds());
  EXPECT_EQ(Health("accepting"), "SERVING");
  EXPECT_THAT(Create("c"), Succeeds());
}

// One caller fills the whole cache with NaN, reads it back through staging, and leaves. Whatever
// reached another's answer would show, even times zero.
TEST_F(Sequences, NoCallSeesWhatAnotherLeftBehind) {
  for (const std::string format : {"bf16", "fp8", "mxfp4"}) {
    Start({"--kv-format=" + format, "--layers=2", "--page-tokens=16", "--cache-bytes=200KB"});
    const uint32_t tokens = Info()->total_pages() * 16;
    for (uint32_t layer = 0; layer < 2; ++layer) {
      ASSERT_THAT(Write("b", 0, FlatRows(std::vector<float>(tokens, NAN)), layer), Succeeds());
      ASSERT_THAT(Read("b", 0, tokens, layer), Succeeds());
    }
    ASSERT_THAT(Decode(MeanRequest({{"b", 8}}, 4)), Succeeds());
    ASSERT_THAT(Release("b"), Succeeds());

    ASSERT_THAT(Reserve("a", tokens - 32), Succeeds());
    ExpectMeans(Decode(MeanRequest({{"a", 8}}, 4)), std::vector<double>(8, 0), 4);
    ExpectMeans(Decode(MeanRequest({{"a", 2, {2}}}, 4)), {0, 2}, 4);
    EXPECT_LE(reference::RelativeError(ValuesOf(Read("a", 0, 1)->rows()), ValuesOf(FlatRows({2}))),
              1e-6);
    ASSERT_THAT(Fork("a", "c"), Succeeds());
    ExpectMeans(Decode(MeanRequest({{"c", 1, {4}, 1}})), {3});

    // Each of these asks for a row that is in a page of "a", but that it has not written.
    EXPECT_THAT(Read("a", 1, 1), Fails(Code::OUT_OF_RANGE, ""));
    EXPECT_THAT(Read("a", 0, 1, /*layer=*/1), Fails(Code::OUT_OF_RANGE, ""));
    EXPECT_THAT(Read("a", UINT32_MAX, 2), Fails(Code::OUT_OF_RANGE, ""));
    EXPECT_THAT(Write("a", 2, ZeroRows(0)), Fails(Code::FAILED_PRECONDITION, ""));
    EXPECT_THAT(Fork("a", "d", 1), Fails(Code::OUT_OF_RANGE, "layer 1"));
    ASSERT_THAT(Truncate("a", 9), Succeeds());
    EXPECT_THAT(Get("a")->lengths(), ElementsAre(1, 0));
    v1::DecodeRequest visible = MeanRequest({{"a"}});
    v1::DecodeRequest listed = visible;
    visible.mutable_items(0)->add_visible_rows(2);
    ListRows(listed, 0, {0, 1});
    EXPECT_THAT(Decode(visible), Fails(Code::OUT_OF_RANGE, ""));
    EXPECT_THAT(Decode(listed), Fails(Code::OUT_OF_RANGE, ""));
  }
}

}  // namespace
}  // namespace mla
