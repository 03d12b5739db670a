// The C++ client against the real server.
#include <grpcpp/generic/async_generic_service.h>

#include "kernels/rows/format.h"
#include "mla/client.h"
#include "mla/decoder.h"
#include "tests/client/served.h"

namespace mla {
namespace {

using std::chrono_literals::operator""ms;
using LibraryTest = Served;
using absl::StatusCode;
using testing::Each;
using testing::ElementsAre;

v1::WriteKvRequest WriteOf(const std::string& id, uint32_t position, int rows, float value) {
  v1::WriteKvRequest request;
  request.set_sequence_id(id);
  request.set_position(position);
  *request.mutable_rows() = MakeTensor(std::vector<float>(rows * kRowValues, value));
  return request;
}

// With a query of zeros, whose output is the mean of the rows.
v1::DecodeRequest MeanOf(const std::string& id, int items = 1, int heads = 1) {
  v1::DecodeRequest request;
  request.set_heads(heads);
  request.set_softmax_scale(1);
  request.set_return_lse(true);
  for (int i = 0; i < items; ++i) {
    v1::DecodeItem& item = *request.add_items();
    item.set_sequence_id(id);
    item.set_query_tokens(1);
  }
  *request.mutable_query() = MakeTensor(std::vector<float>(items * heads * kRowValues));
  return request;
}

TEST_F(LibraryTest, MakesEveryCall) {
  const Client& client = *client_;
  EXPECT_EQ(client.GetInfo()->backend(), TestBackend());
  ASSERT_TRUE(client.CreateSequence("a").ok());
  EXPECT_TRUE(absl::IsAlreadyExists(client.CreateSequence("a")));
  EXPECT_EQ(client.WriteKv(std::make_shared<v1::WriteKvRequest>(WriteOf("a", 0, 3, 1)))->length(),
            3);
  EXPECT_EQ(client.WriteKv(WriteOf("a", 3, 1, 5))->length(), 4);

  ASSERT_TRUE(client.ForkSequence("a", "whole").ok());
  ASSERT_TRUE(client.ForkSequence("a", "none", 0).ok());
  ASSERT_TRUE(client.TruncateSequence("a", 2, /*revision=*/7).ok());
  EXPECT_TRUE(absl::IsAborted(client.TruncateSequence("a", 1, /*revision=*/6)));
  EXPECT_THAT(client.GetSequence("a")->lengths(), ElementsAre(2));
  EXPECT_THAT(client.GetSequence("none")->lengths(), ElementsAre(0));

  const v1::DecodeResponse answer = client.Decode(MeanOf("whole")).value();
  EXPECT_EQ(ToFloats(answer.output()).value(), std::vector<float>(kLatentValues, 2));
  EXPECT_THAT(ToFloats(answer.lse()).value(), ElementsAre(testing::FloatNear(1.386f, 0.01f)));

  v1::ReadKvRequest read;
  read.set_sequence_id("whole");
  read.set_position(3);
  read.set_count(1);
  EXPECT_EQ(ToFloats(client.ReadKv(read)->rows()).value(), std::vector<float>(kRowValues, 5));

  for (const char* id : {"a", "whole", "none"}) EXPECT_TRUE(client.ReleaseSequence(id).ok());
  EXPECT_TRUE(absl::IsNotFound(client.GetSequence("a").status()));
}

TEST_F(LibraryTest, CarriesMessagesAboveGrpcsDefaultLimit) {
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  ASSERT_TRUE(client_->WriteKv(WriteOf("a", 0, 1, 3)).ok());
  const auto answer = client_->Decode(MeanOf("a", 40, 128));
  ASSERT_TRUE(answer.ok()) << answer.status();
  EXPECT_GT(answer->ByteSizeLong(), 4 << 20);
  EXPECT_THAT(ToFloats(answer->output()).value(), Each(3));
  EXPECT_TRUE(client_->ReleaseSequence("a").ok());
}

TEST_F(LibraryTest, RefusesAMessageAboveTheServersLimit) {
  Relay relay(*client_);
  relay.on_limits = [](v1::Limits& limits) { limits.set_max_message_bytes(2000); };
  EXPECT_THAT(Client::Connect(relay.address())->WriteKv(WriteOf("a", 0, 1, 0)).status(),
              FailsWith(StatusCode::kResourceExhausted, "max_message_bytes of 2000"));
}

TEST_F(LibraryTest, SendsNoListedRowsToAServerThatWouldIgnoreThem) {
  Relay relay(*client_);
  relay.on_limits = [](v1::Limits& limits) { limits.clear_max_listed_rows(); };
  const Client client = Client::Connect(relay.address()).value();
  const auto request = std::make_shared<v1::DecodeRequest>(MeanOf("a"));
  request->mutable_listed_rows()->set_dtype(v1::DTYPE_I32);
  for (const auto& response :
       {client.Decode(request), client.Decode(*request), client.OpenStream().Decode(request)}) {
    EXPECT_THAT(response.status(), FailsWith(StatusCode::kInvalidArgument, "max_listed_rows is 0"));
  }
}

TEST_F(LibraryTest, AsksNothingOfAnOlderServerThatItWouldIgnore) {
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  Relay relay(*client_);
  const Client misled = Client::Connect(relay.address()).value();
  relay.imitates_first_release = true;
  const Client client = Client::Connect(relay.address()).value();
  v1::DecodeRequest coarse = MeanOf("a");
  coarse.set_precision(v1::PRECISION_BF16);
  EXPECT_THAT(client.Decode(coarse).status(),
              FailsWith(StatusCode::kInvalidArgument, "lacks FEATURE_PRECISION_BF16"));
  v1::DecodeRequest wide = MeanOf("a");
  wide.set_output_dtype(v1::DTYPE_F32);
  for (const Client& caller : {client, misled}) {
    for (const auto& response : {caller.Decode(wide), caller.OpenStream().Decode(wide)}) {
      EXPECT_THAT(response.status(),
                  FailsWith(StatusCode::kInvalidArgument, "lacks FEATURE_F32_OUTPUT"));
    }
  }
  EXPECT_EQ(relay.calls("Decode"), 2);
}

TEST_F(LibraryTest, GivesTheServersReasons) {
  EXPECT_EQ(ErrorReasonOf(client_->Decode(MeanOf("a")).status()),
            v1::ERROR_REASON_SEQUENCE_NOT_FOUND);
  EXPECT_EQ(ErrorReasonOf(client_->OpenStream().Decode(MeanOf("a")).status()),
            v1::ERROR_REASON_SEQUENCE_NOT_FOUND);
  EXPECT_EQ(ErrorReasonOf(client_->CreateSequence("")), v1::ERROR_REASON_INVALID_REQUEST);
}

TEST_F(LibraryTest, DialsAgainWhenItsConnectionHasGoneSilent) {
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  Relay relay(*client_);
  const Client client = Client::Connect(relay.address(), {.connect_timeout = 2'000ms}).value();
  const Decoder decoder = Decoder::Open(Client::Connect(relay.address()).value()).value();
  TrackedSequence tracked = decoder.Create().value();
  relay.ForgetConnections();
  EXPECT_TRUE(tracked.Reserve(1, {.timeout = 300ms}).ok());
  EXPECT_TRUE(absl::IsDeadlineExceeded(client.Decode(MeanOf("a"), {.timeout = 50ms}).status()));
  EXPECT_TRUE(Eventually([&] { return client.Decode(MeanOf("a"), {.timeout = 500ms}).ok(); }));
}

TEST_F(LibraryTest, RefusesCallsThatWouldBeLateAndKeepsTheirLeases) {
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  Relay relay(*client_);
  relay.on_info = [](v1::GetInfoResponse& info) { info.set_idle_lease_seconds(3600); };
  const Client client = Client::Connect(relay.address()).value();
  DecodeStream stream = client.OpenStream();
  const CallOptions urgent = {.reply_within = 1ms};
  const auto send = [&](int count) {
    for (int i = 0; i < count; ++i)
      ASSERT_EQ(stream.Send(i, MeanOf("a"), urgent), absl::OkStatus());
  };
  const auto receive = [&](int count) {
    for (int i = 0; i < count; ++i) ASSERT_TRUE(stream.Receive()->response.ok());
  };
  send(20);  // No deadline has been missed yet.
  std::this_thread::sleep_for(2ms);
  receive(20);

  send(4);
  for (const absl::Status& refusal :
       {stream.Send(4, MeanOf("a"), urgent), client.Decode(MeanOf("a"), {1ms}).status()}) {
    EXPECT_THAT(refusal, FailsWith(StatusCode::kResourceExhausted, "the queue is full"));
    EXPECT_EQ(ErrorReasonOf(refusal), v1::ERROR_REASON_OVERLOADED);
  }
  EXPECT_TRUE(client.Decode(MeanOf("a")).ok());
  receive(4);
  EXPECT_EQ(relay.calls("Decode"), 25);
  EXPECT_TRUE(Eventually([&] { return relay.calls("Renew") == 1; }));

  // A stream that ends gives its places back.
  send(4);
  stream = client.OpenStream();
  send(4);
}

TEST_F(LibraryTest, EndsACallAtItsDeadlineOrWhenStopped) {
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  std::stop_source source;
  Relay relay(*client_);
  relay.on_decode = [&](grpc::ServerContext& context, auto&) {
    if (context.deadline() > std::chrono::system_clock::now() + 10'000ms) source.request_stop();
    return Relay::HoldUntilCancelled(context);
  };
  const Client client = Client::Connect(relay.address(), {.call_timeout = 20ms}).value();
  EXPECT_EQ(client.Decode(MeanOf("a")).status().code(), StatusCode::kDeadlineExceeded);
  const CallOptions endless = {std::chrono::milliseconds::max(), source.get_token()};
  EXPECT_EQ(client.Decode(MeanOf("a"), endless).status().code(), StatusCode::kCancelled);
}

TEST_F(LibraryTest, GivesUpOnAServerThatDoesNotAnswer) {
  FreezeServer();
  EXPECT_THAT(Client::Connect(server_->address(), {.connect_timeout = 50ms}).status(),
              FailsWith(StatusCode::kUnavailable, server_->address() + ": no answer in 50 ms"));
  server_->Signal(SIGCONT);
}

TEST(LostReplyTest, AnOkWithoutItsMessageIsNoAnswer) {
  class Mute final : public grpc::CallbackGenericService, grpc::ServerGenericBidiReactor {
    grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext*) override {
      Finish(grpc::Status::OK);
      return this;
    }
    void OnDone() override {}
  } mute;
  int port = 0;
  const std::unique_ptr<grpc::Server> server =
      grpc::ServerBuilder()
          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
          .RegisterCallbackGenericService(&mute)
          .BuildAndStart();
  EXPECT_THAT(Client::Connect("127.0.0.1:" + std::to_string(port)).status(),
              FailsWith(StatusCode::kUnavailable, "its reply was lost"));
}

TEST(TensorTest, ToFloatsRefusesWhatItCannotRead) {
  v1::Tensor tensor = MakeTensor(std::vector<float>{1.5f});
  tensor.mutable_data()->pop_back();
  EXPECT_THAT(ToFloats(tensor).status(), FailsWith(StatusCode::kInvalidArgument, "3 bytes"));
  tensor.set_dtype(v1::DTYPE_MXFP4);
  EXPECT_THAT(ToFloats(tensor).status(), FailsWith(StatusCode::kInvalidArgument, "DTYPE_MXFP4"));
}

}  // namespace
}  // namespace mla
