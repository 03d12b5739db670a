// Direct streams, opened by hand as decode.proto describes them.
#include <csignal>

#include "tests/server/region_fixture.h"
#include "tests/server/stream_fixture.h"

namespace mla {
namespace {

class DirectStream : public SharedMemory {
 protected:
  using Link = std::unique_ptr<TestRegion>;

  Link Open(uint64_t key, const std::vector<int>& files = {}, const std::string& token = "") {
    v1::RegisterRegionRequest request;
    request.set_direct_stream_key(key);
    request.set_token(token);
    return Offer(files, request);
  }
  Link Open() { return Open(Info()->direct_stream_key()); }

  static void Send(const Link& link, const std::string& packet) {
    EXPECT_EQ(send(link->connection, packet.data(), packet.size(), 0), packet.size());
  }
  static void Send(const Link& link, uint64_t tag, const v1::DecodeRequest& request) {
    Send(link, Wrap(tag, request).SerializeAsString());
  }

  static Reply<v1::DecodeResponse> Receive(const Link& link, uint64_t tag) {
    std::array<char, 4096> packet;
    const ssize_t size = recv(link->connection, packet.data(), packet.size(), 0);
    if (size <= 0) return {{Code::UNAVAILABLE, "hung up"}};
    v1::DecodeStreamResponse reply;
    EXPECT_TRUE(reply.ParseFromArray(packet.data(), static_cast<int>(size)));
    return Unwrap(tag, reply);
  }
};

TEST_F(DirectStream, AnswersEachRequestAndOutlastsBadOnes) {
  Start({kAllow});
  const Link region = Register();
  const Link link = Open();
  ASSERT_TRUE(link->status.ok()) << link->status.error_message();
  const auto call = [&](const v1::DecodeRequest& request) {
    Send(link, 7, request);
    return Receive(link, 7);
  };
  const v1::DecodeRequest good = region->Share(MeanRequest({{"a", 2, {1, 3}}, {"b", 1, {5}}}));
  ExpectMeans(region->Unshare(call(good)), {1, 2, 5});

  EXPECT_THAT(call(region->Share(MeanRequest({{"c", 1, {1}}}))), Fails(Code::NOT_FOUND, "\"c\""));
  v1::DecodeRequest bad = good;
  bad.mutable_index()->set_return_rows(true);
  EXPECT_THAT(call(bad), Fails(Code::INVALID_ARGUMENT, "index.rows_to is not set"));
  bad.clear_lse_to();
  EXPECT_THAT(call(bad), Fails(Code::INVALID_ARGUMENT, "lse_to is not set"));
  bad.clear_output_to();
  EXPECT_THAT(call(bad), Fails(Code::INVALID_ARGUMENT, "output_to is not set"));
  Send(link, "\xff\xff");
  EXPECT_THAT(Receive(link, 0), Fails(Code::INVALID_ARGUMENT, "is not a valid"));
  Send(link, std::string(100'000, '\0'));
  EXPECT_THAT(Receive(link, 0), Fails(Code::RESOURCE_EXHAUSTED, "at most 65536 bytes"));

  // Nothing is left of the earlier requests, and inputs may be inline.
  v1::DecodeRequest mixed = region->Share(MeanRequest({{"a", 1, {8}, 2}}));
  *mixed.mutable_new_rows() = FlatRows({11});
  ExpectMeans(region->Unshare(call(mixed)), {5});
  EXPECT_EQ(Calls("DecodeStream", "OK"), 2);
  EXPECT_EQ(Metric("mla_queue_bytes"), 0);
}

TEST_F(DirectStream, NeedsThisStartSKey) {
  Start();
  EXPECT_EQ(Info()->direct_stream_key(), 0);
  Start({kAllow});
  const uint64_t earlier = Info()->direct_stream_key();
  Start({kAllow});
  const Link refused = Open(earlier);
  EXPECT_EQ(refused->status.error_code(), Code::UNAUTHENTICATED);
  EXPECT_THAT(Receive(refused, 0), Fails(Code::UNAVAILABLE, "hung up"));
  const uint64_t key = Info()->direct_stream_key();
  EXPECT_EQ(Open(key, {MakeMemfd(4096)})->status.error_code(), Code::INVALID_ARGUMENT);
  EXPECT_THAT(server_->Log(), ::testing::Not(HasSubstr(std::to_string(key))));
}

TEST_F(DirectStream, NeedsTheTokenToo) {
  const std::string token(32, 't');
  std::ofstream(gate_) << token;
  server_ = ServerProcess::Start({kAllow, "--token-file=" + gate_}).value();
  Dial(server_->address());
  grpc::ClientContext context;
  context.AddMetadata("authorization", "Bearer " + token);
  const uint64_t key = Call(&Stub::GetInfo, {}, &context)->direct_stream_key();
  EXPECT_EQ(Open(key)->status.error_code(), Code::UNAUTHENTICATED);
  EXPECT_TRUE(Open(key, {}, token)->status.ok());
}

TEST_F(DirectStream, HangingUpOrNotWaitingDropsWhatIsStillQueued) {
  for (const bool hangs_up : {true, false}) {
    StartGated({kAllow, "--rpc-threads=1"});
    const Link region = Register();
    const v1::DecodeRequest request = region->Share(MeanRequest({{"b", 1, {5}}}));
    const Link link = Open();
    [[maybe_unused]] const Pending first = Stall();
    AwaitAccepted([&] { Send(link, 1, request); });
    hangs_up ? link->Close() : Send(link, 2, request);
    const Link later = Open();  // The one thread comes to its request after that.
    Send(later, 3, {});
    EXPECT_THAT(Receive(later, 3), Fails(Code::INVALID_ARGUMENT, ""));
    SetGate("open");
    EXPECT_TRUE(Eventually([&] { return Calls("DecodeStream", "CANCELLED") == 1; }));
    EXPECT_THAT(Get("b")->lengths(), ElementsAre(0));
    EXPECT_TRUE(Eventually([&] { return Metric("mla_queue_bytes") == 0; }));
  }
}

TEST_F(DirectStream, AreLimitedAndLeaveNothingBehind) {
  Start({kAllow});
  const int64_t files = OpenFiles();
  std::vector<Link> links(128);
  for (Link& link : links) ASSERT_TRUE((link = Open())->status.ok());
  EXPECT_THAT(Open()->status.error_message(), HasSubstr("limit of 128 direct streams"));
  links.clear();
  EXPECT_TRUE(Eventually([&] { return OpenFiles() <= files; }));
  EXPECT_TRUE(Open()->status.ok());
}

TEST_F(DirectStream, ManyCallersEachGetTheirOwnAnswers) {
  for (const char* spin : {"--spin-us=0", "--spin-us=200"}) {
    Start({kAllow, spin, "--rpc-threads=4"});
    std::vector<std::jthread> callers;
    for (const char* id : {"c", "d", "e", "f", "g", "h"}) {
      ASSERT_THAT(Create(id), Succeeds());
      callers.emplace_back([id, region = Register(), link = Open()] {
        for (int tag = 0; tag < 100; ++tag) {
          const auto level = static_cast<float>(id[0] + tag);
          Send(link, tag, region->Share(MeanRequest({{id, 1, {level}}})));
          ExpectMeans(region->Unshare(Receive(link, tag)), {level});
        }
      });
    }
  }
}

TEST_F(DirectStream, SigtermAnswersWhatWasAcceptedAndThenHangsUp) {
  StartGated({kAllow});
  const Link region = Register();
  const Link idle = Open();
  const Link busy = Open();
  [[maybe_unused]] const Pending first = Stall();
  AwaitAccepted([&] { Send(busy, 1, region->Share(MeanRequest({{"b", 1, {5}}}))); });
  server_->Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return Health() == "NOT_SERVING"; }));
  SetGate("open");
  ExpectMeans(region->Unshare(Receive(busy, 1)), {5});
  EXPECT_EQ(server_->Wait(std::chrono::seconds(30)), 0);
  EXPECT_THAT(Receive(idle, 0), Fails(Code::UNAVAILABLE, "hung up"));
}

}  // namespace
}  // namespace mla
