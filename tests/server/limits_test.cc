// Reaches each advertised limit and goes one past it. These are too slow for a simulated device:
// leave them out with --gtest_filter=-Large.*.
#include "tests/server/stream_fixture.h"

namespace mla {
namespace {

class Large : public WireTest {};

TEST_F(Large, TheLongestItemAttendsCausallyOverItsHistory) {
  Start({"--kv-format=bf16"});
  ASSERT_THAT(Write("a", 0, FlatRows({100})), Succeeds());
  std::vector<float> levels(8192);
  std::vector<double> means(levels.size());
  double sum = 100;
  for (size_t i = 0; i < levels.size(); ++i) {
    levels[i] = static_cast<float>(i * i % 7 + (i >> 6));
    sum += levels[i];
    means[i] = sum / static_cast<double>(i + 2);
  }
  ExpectMeans(Decode(MeanRequest({{"a", 8192, levels, 1}})), means);
}

TEST_F(Large, TheMostItems) {
  Start({"--page-tokens=8"});
  std::vector<ItemSpec> items;
  std::vector<double> means;
  for (uint32_t i = 0; i < Info()->limits().max_items(); ++i) {
    const int tokens = 1 + static_cast<int>(i % 8);
    items.push_back({std::to_string(i), tokens, std::vector<float>(tokens, i % 251)});
    means.insert(means.end(), tokens, i % 251);
    ASSERT_THAT(Create(items.back().id), Succeeds());
  }
  ExpectMeans(Decode(MeanRequest(items, 3)), means, 3);
}

TEST_F(Large, TheLongestSequence) {
  Start({"--kv-format=mxfp4", "--cache-bytes=320MiB"});
  const uint32_t longest = Info()->limits().max_sequence_tokens();
  const uint32_t part = longest / 16;
  const v1::Tensor zeros = ZeroRows(part, DType::kMxfp4);
  for (uint32_t position = 0; position < longest; position += part) {
    ASSERT_THAT(Write("a", position, zeros), Succeeds());
  }
  ExpectMeans(Decode(MeanRequest({{"a", 1, {static_cast<float>(longest)}, longest - 1}})), {1});
  const auto refused = Fails(Code::INVALID_ARGUMENT, "1048577, above max_sequence_tokens, 1048576");
  EXPECT_THAT(Write("a", longest, ZeroRows(1)), refused);
  EXPECT_THAT(Decode(MeanRequest({{"a", 1, {1, 1}, longest - 1}})), refused);
  EXPECT_THAT(Read("a", 0, longest), Fails(Code::INVALID_ARGUMENT, "max_message_bytes"));
}

TEST_F(Large, TheLargestMessageEachWay) {
  Start({"--kv-format=bf16", "--cache-bytes=300MiB"});
  const size_t largest = Info()->limits().max_message_bytes();
  const uint32_t rows = largest / 1152;
  auto request = About<v1::WriteKvRequest>("a");
  *request.mutable_rows() = ZeroRows(rows);
  request.mutable_rows()->mutable_data()->back() = 1;
  // A field that the server does not know makes up the last few bytes.
  std::string padding;
  const auto pad = [&] {
    google::protobuf::UnknownFieldSet& unknown =
        *request.GetReflection()->MutableUnknownFields(&request);
    unknown.Clear();
    unknown.AddLengthDelimited(99, padding += ' ');
  };
  while (request.ByteSizeLong() < largest) pad();
  ASSERT_EQ(request.ByteSizeLong(), largest);
  EXPECT_EQ(Call(&Stub::WriteKv, request)->length(), rows);
  EXPECT_TRUE(Read("a", 0, rows)->rows().data() == request.rows().data());

  pad();
  EXPECT_THAT(Call(&Stub::WriteKv, request),
              ::testing::AllOf(Fails(Code::RESOURCE_EXHAUSTED, "268435456"),
                               FailsFor(v1::ERROR_REASON_MESSAGE_TOO_LARGE)));
  ASSERT_THAT(Write("a", rows, ZeroRows(1)), Succeeds());
  EXPECT_THAT(Read("a", 0, rows + 1), Fails(Code::INVALID_ARGUMENT, "max_message_bytes"));
}

TEST_F(Large, AnOversizeMessageEndsItsStreamAfterTheRepliesThatAreOwed) {
  Start();
  v1::DecodeStreamRequest oversize;
  *oversize.mutable_request()->mutable_query() = ZeroRows(240'000);
  BareStream stream(*stub_);
  ASSERT_TRUE(stream.Send(1, MeanRequest({{"a", 1, {3}}})));
  stream.Send(oversize);
  ExpectMeans(stream.Receive(1), {3});
  const Reply<v1::DecodeResponse> end = stream.Receive(2);
  EXPECT_THAT(end, Fails(Code::RESOURCE_EXHAUSTED, "larger than max"));
  EXPECT_THAT(end, FailsFor(v1::ERROR_REASON_MESSAGE_TOO_LARGE));
}

TEST_F(Large, ADecodeWhoseReplyCouldNotBeSentIsRefusedBeforeItWrites) {
  Start();
  std::vector<ItemSpec> items(256, {"b", 8});
  items[0] = {"a", 8, {1}};
  EXPECT_THAT(Decode(MeanRequest(items, 128, DType::kMxfp4)),
              Fails(Code::INVALID_ARGUMENT, "max_message_bytes"));
  EXPECT_THAT(Get("a")->lengths(), ElementsAre(0));
}

TEST_F(Large, RowsPastFourAndEightGibibytes) {
  auto server = ServerProcess::Start({"--cache-bytes=9GiB", "--layers=61"});
  if (!server.ok()) {
    ASSERT_THAT(server.status().ToString(), HasSubstr("no room"));
    GTEST_SKIP() << "this machine has no room for a cache of 9 GiB";
  }
  Connect(*std::move(server));
  for (const auto& [layer, heads] : {std::pair(30, 16), std::pair(60, 128)}) {
    v1::DecodeRequest request = MeanRequest({{"a", 1, {7}}}, heads);
    request.set_layer(layer);
    ExpectMeans(Decode(request), {7}, heads);
  }
}

}  // namespace
}  // namespace mla
