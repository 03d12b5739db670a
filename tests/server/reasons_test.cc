// The reasons of the errors that arise before a call reaches the engine. The fixtures check that
// every other error has one.
#include "tests/server/stream_fixture.h"

namespace mla {
namespace {

class Reasons : public WireTest {};

TEST_F(Reasons, TravelAsAnErrorInfo) {
  Start();
  const rpc::ErrorInfo info = ErrorInfoOf(Get("nobody").status);
  EXPECT_EQ(info.reason(), "SEQUENCE_NOT_FOUND");
  EXPECT_EQ(info.domain(), "mla-serve");
  EXPECT_EQ(info.metadata().at("instance_id"), Info()->instance_id());
  EXPECT_THAT(RawCall("/mla.v1.DecodeService/Decode", "\x0a"),
              FailsFor(v1::ERROR_REASON_INVALID_REQUEST));
}

TEST_F(Reasons, AreOnAStreamsRepliesAndOnAStreamThatIsRefused) {
  Start({"--max-streams=1"});
  BareStream stream(*stub_);
  ASSERT_TRUE(stream.Send(1, MeanRequest({{"nobody"}})));
  EXPECT_THAT(stream.Receive(1), FailsFor(v1::ERROR_REASON_SEQUENCE_NOT_FOUND));
  EXPECT_THAT(BareStream(*stub_).Receive(1), FailsFor(v1::ERROR_REASON_OVERLOADED));
}

TEST_F(Reasons, AConnectionTooManyIsOverload) {
  Start({"--max-connections=1"});
  const std::shared_ptr<grpc::Channel> keep_open = channel_;
  // A slow caller can miss the moment in which it is told why.
  EXPECT_TRUE(Eventually([&] {
    Dial(server_->address());
    const auto reply = Get("a");
    EXPECT_EQ(reply.status.error_code(), Code::UNAVAILABLE);
    return reply.reason == v1::ERROR_REASON_OVERLOADED;
  }));
}

}  // namespace
}  // namespace mla
