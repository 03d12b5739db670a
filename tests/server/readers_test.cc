// Decodes that wait for another caller's rows, over the wire.
#include "tests/server/stream_fixture.h"

namespace mla {
namespace {

class Reader : public WireTest {
 protected:
  void SetUp() override { Start({"--kv-format=bf16"}); }

  static v1::DecodeRequest Following(uint32_t length, uint32_t epoch = 0, double max_wait = 0) {
    v1::DecodeRequest request = MeanRequest({{"a"}});
    request.mutable_items(0)->set_wait_for_length(length);
    request.mutable_items(0)->set_epoch(epoch);
    request.set_max_wait_seconds(max_wait);
    return request;
  }

  bool Waiting(int readers) {
    return Eventually([&] { return Metric("mla_waiting_readers") == readers; });
  }
};

TEST_F(Reader, IsPassedByItsWriterEvenOnTheSameStream) {
  ASSERT_THAT(Write("a", 0, FlatRows({1, 100})), Succeeds());
  BareStream stream(*stub_);
  v1::DecodeRequest write = MeanRequest({{"a", 1, {3}, 1}});
  write.mutable_items(0)->set_epoch(1);
  ASSERT_TRUE(stream.Send(1, Following(2, 1)));
  ASSERT_TRUE(Waiting(1));
  ASSERT_TRUE(stream.Send(2, MeanRequest({{"b"}})));
  ExpectMeans(stream.Receive(2), {0});
  ExpectMeans(Decode(write), {2});
  ExpectMeans(stream.Receive(1), {2});
  EXPECT_THAT(Decode(Following(2, 0)), FailsFor(v1::ERROR_REASON_ROWS_REPLACED));
}

TEST_F(Reader, EndsWithItsPatienceItsCallerOrTheServer) {
  EXPECT_THAT(Decode(Following(1, 0, 0.02)), FailsFor(v1::ERROR_REASON_ROWS_NOT_WRITTEN));
  grpc::ClientContext context;
  auto cancelled = DecodeLater(Following(1), &context);
  auto stopped = DecodeLater(Following(1));
  EXPECT_TRUE(Waiting(2));
  context.TryCancel();
  EXPECT_EQ(cancelled.get().status.error_code(), Code::CANCELLED);
  EXPECT_TRUE(Waiting(1));
  server_->Signal(SIGTERM);
  EXPECT_THAT(stopped.get(), FailsFor(v1::ERROR_REASON_NOT_SERVING));
  EXPECT_EQ(server_->Wait(std::chrono::seconds(30)), 0);
}

TEST_F(Reader, RefusalsNameTheField) {
  const auto invalid = [](const char* text) { return Fails(Code::INVALID_ARGUMENT, text); };
  EXPECT_THAT(Decode(Following(1 << 21)), invalid("items[0].wait_for_length is 2097152"));
  EXPECT_THAT(Decode(Following(1, 0, -1)), invalid("max_wait_seconds is -1"));
  EXPECT_THAT(Decode(Following(1, 0, NAN)), invalid("max_wait_seconds is nan"));
  v1::DecodeRequest mixed = MeanRequest({{"a"}, {"b", 1, {1}}});
  mixed.mutable_items(0)->set_wait_for_length(0);
  EXPECT_THAT(Decode(mixed), invalid("expected 0 when an item has wait_for_length"));
}

}  // namespace
}  // namespace mla
