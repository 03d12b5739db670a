// Decodes that mla::Decoder cuts into several calls: extends, and large inline batches.
#include <numeric>
#include <random>

#include "tests/client/relayed.h"

namespace mla {
namespace {

using ClientPiecesTest = Relayed;

TEST_P(ClientPiecesTest, AnExtendIsCutToFitAndStaysCausal) {
  struct Limit {
    uint32_t query_tokens;
    uint64_t message_bytes;
  };
  Levels levels(40);
  std::iota(levels.begin(), levels.end(), 2.0f);
  levels.push_back(9);
  std::vector<Seen> seen = {{1, 7}};
  for (int rows = 2; rows <= 41; ++rows) seen.push_back({rows, static_cast<float>(rows + 1) / 2});
  seen.insert(seen.end(), {{0, 0}, {1, 7}, {2, 5}});
  Limit limit = {};
  relay_->on_limits = [&](v1::Limits& limits) {
    limits.set_max_query_tokens(std::min(limits.max_query_tokens(), limit.query_tokens));
    limits.set_max_message_bytes(limit.message_bytes);
    limits.set_max_items(3);
  };
  for (const Limit next : {Limit{8192, 1 << 20}, {8, 1 << 20}, {1, 1 << 20}, {8192, 130'000}}) {
    limit = next;
    const Decoder decoder = Patient();
    TrackedSequence a = Filled(decoder, {1});
    TrackedSequence idle = Filled(decoder, {7});
    TrackedSequence b = Filled(decoder, {1});
    LoseReply("Decode", 1);
    EXPECT_TRUE(
        Saw(Attend(decoder, {{&idle}, {&a, 40, 40}, {&idle, 2}, {&b, 1, 1}}, levels), seen));
    EXPECT_TRUE(
        Saw(Attend(decoder, {{&a, 3, 1, {42, 0, 3}}, {&b, 2, 0, {}, 2}}, {42}, 0, {1, -1, 0, 1}),
            {{42, 21.5}, {0, 0}, {3, 2}, {1, 9}, {2, 5}}));
  }
}

TEST_P(ClientPiecesTest, AnItemMayHaveMoreTokensThanTheServerTakes) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {1, 3});
  const uint32_t tokens = client_->limits().max_query_tokens() + 1;
  std::vector<Seen> seen(tokens - 2, {0, 0});
  seen.insert(seen.end(), {{1, 1}, {2, 2}});
  EXPECT_TRUE(Saw(Attend(decoder, {{&a, tokens}}), seen));
}

TEST_P(ClientPiecesTest, PutsTheOutputWhereItIsAskedTo) {
  const Decoder decoder = Patient();
  TrackedSequence a = Filled(decoder, {3});
  const std::vector<uint16_t> query(kRowValues);
  std::vector<float> output(kLatentValues);
  Decoder::Batch batch = {.heads = 1,
                          .softmax_scale = 1,
                          .items = {{&a}},
                          .query = TensorRef::Bf16(query),
                          .output_to = std::as_writable_bytes(std::span(output))};
  EXPECT_THAT(decoder.Decode(batch).status(), FailsWith(absl::StatusCode::kInvalidArgument,
                                                        "output_to has 2048 bytes, expected 1024"));
  batch.output_dtype = v1::DTYPE_F32;
  EXPECT_EQ(decoder.Decode(batch)->output().data(), "");
  EXPECT_THAT(output, testing::Each(testing::FloatNear(3, 0.01)));
}

TEST_P(ClientPiecesTest, AFailedPieceGrowsNoSequence) {
  relay_->on_limits = [](v1::Limits& limits) { limits.set_max_items(1); };
  const Decoder decoder = WithoutRetries();
  TrackedSequence a = decoder.Create().value();
  TrackedSequence b = decoder.Create().value();
  TrackedSequence hog = decoder.Create().value();
  ASSERT_TRUE(hog.Reserve((client_->GetInfo()->total_pages() - 1) * 64).ok());
  EXPECT_EQ(KindOf(Attend(decoder, {{&a, 1, 1}, {&b, 1, 1}}, {50, 50}).status()),
            FailureKind::kCacheFull);
  EXPECT_EQ(client_->GetInfo()->free_pages(), 1);
  ASSERT_TRUE(hog.Release().ok());
  Delay("Decode", 1);
  EXPECT_FALSE(Attend(decoder, {{&a, 1, 1}, {&b, 1, 1}}, {50, 50}).ok());
  EXPECT_TRUE(Saw(Attend(decoder, {{&a}, {&b, 1, 1}}, {2}), {{0, 0}, {1, 2}}));
  EXPECT_FALSE(late_.at(0)().ok());
}

// 16 sequences of 128 heads, which is 4.5 MB in and out.
class ClientLanesTest : public Decoding {
 protected:
  static constexpr uint32_t kHeads = 128;
  static constexpr size_t kItems = 16;

  // The output's bytes, and then the log-sum-exp's.
  absl::StatusOr<std::string> DecodeOnce(DecoderOptions options, bool in_place = false) {
    options.transport = GetParam();
    options.retry_time = {};
    const Decoder decoder =
        Decoder::Open(Client::Connect(tcp_->address()).value(), options).value();
    std::mt19937 generator(1);
    const auto draw = [&](size_t vectors) {
      std::vector<uint16_t> codes(vectors * kRowValues);
      for (uint16_t& code : codes) code = 0x3f00 | (generator() & 0x80ff);
      return codes;
    };
    std::vector<TrackedSequence> sequences = decoder.Create(kItems).value();
    const std::vector<uint16_t> query = draw(kItems * kHeads);
    const std::vector<uint16_t> rows = draw(kItems * 2);
    std::string output(in_place ? kItems * kHeads * kLatentValues * 2 : 0, '\0');
    Decoder::Batch batch = {.heads = kHeads,
                            .softmax_scale = 0.1f,
                            .query = TensorRef::Bf16(query),
                            .new_rows = TensorRef::Bf16(rows),
                            .return_lse = true,
                            .output_to = std::as_writable_bytes(std::span(output))};
    for (TrackedSequence& sequence : sequences) batch.items.push_back({&sequence, 1, 2});
    const absl::StatusOr<v1::DecodeResponse> response = decoder.Decode(batch);
    for (const TrackedSequence& sequence : sequences) {
      EXPECT_EQ(sequence.lengths()[0], response.ok() ? 2 : 0);
    }
    if (!response.ok()) return response.status();
    return output + response->output().data() + response->lse().data();
  }

  void SetUp() override {
    Decoding::SetUp();
    tcp_.emplace(client_.value());
  }

  std::optional<Relay> tcp_;  // Only over TCP can it tell connections apart.
};

TEST_P(ClientLanesTest, PiecesGoSideBySideAndGiveTheSameBytes) {
  const std::string whole = DecodeOnce({.connections = 1}).value();
  EXPECT_EQ(tcp_->calls("Decode"), 1);
  EXPECT_TRUE(DecodeOnce({.connections = 1}, /*in_place=*/true).value() == whole);

  // No piece is answered until four have arrived, each over its own connection.
  std::mutex mutex;
  std::set<std::string> peers;
  const auto count_peers = [&](const std::string& peer) {
    const std::lock_guard lock(mutex);
    peers.insert(peer);
    return peers.size();
  };
  tcp_->on_decode = [&](grpc::ServerContext& context, auto&) {
    EXPECT_TRUE(Eventually([&] { return count_peers(context.peer()) >= 4; }));
    return grpc::Status::OK;
  };
  EXPECT_TRUE(DecodeOnce({}).value() == whole);
  EXPECT_TRUE(DecodeOnce({.connections = 2}, /*in_place=*/true).value() == whole);
  EXPECT_EQ(peers.size(), 4 + 2);
  EXPECT_EQ(tcp_->calls("Decode"), 2 + 6 + 6);
}

TEST_P(ClientLanesTest, OneConnectionTakesALongExtendInPiecesOf8MiB) {
  const Decoder decoder = Decoder::Open(Client::Connect(tcp_->address()).value(),
                                        {.transport = GetParam(), .connections = 1})
                              .value();
  constexpr uint32_t kTokens = 128;  // 34 MiB.
  TrackedSequence a = decoder.Create().value();
  Levels levels(kTokens);
  std::iota(levels.begin(), levels.end(), 1.0f);
  std::vector<Seen> seen;
  for (int rows = 1; rows <= int{kTokens}; ++rows) {
    seen.insert(seen.end(), kHeads, {rows, static_cast<float>(rows + 1) / 2});
  }
  const std::vector<uint16_t> query(kTokens * kHeads * kRowValues);
  EXPECT_TRUE(Saw(decoder.Decode({.heads = kHeads,
                                  .softmax_scale = 1,
                                  .items = {{&a, kTokens, kTokens}},
                                  .query = TensorRef::Bf16(query),
                                  .new_rows = TensorRef::F32(Rows(levels)),
                                  .return_lse = true}),
                  seen));
  EXPECT_EQ(tcp_->calls("Decode"), 5);
}

TEST_P(ClientLanesTest, TheFirstConnectionStandsInForOthersThatFail) {
  const std::string whole = DecodeOnce({.connections = 1}).value();
  tcp_->on_decode = [&](grpc::ServerContext& context, auto&) {
    return tcp_->HasAskedForInfo(context.peer())
               ? grpc::Status::OK
               : grpc::Status(grpc::UNAVAILABLE, "max_connections");
  };
  EXPECT_TRUE(DecodeOnce({}).value() == whole);
  tcp_->on_decode = [&](grpc::ServerContext& context, auto&) {
    return tcp_->HasAskedForInfo(context.peer()) ? grpc::Status(grpc::UNAVAILABLE, "lost")
                                                 : grpc::Status::OK;
  };
  EXPECT_EQ(KindOf(DecodeOnce({}).status()), FailureKind::kUnreachable);
}

INSTANTIATE_TEST_SUITE_P(Each, ClientPiecesTest, EachTransport(), NameOfTransport);
INSTANTIATE_TEST_SUITE_P(Inline, ClientLanesTest,
                         testing::Values(Transport::kUnary, Transport::kStream), NameOfTransport);

}  // namespace
}  // namespace mla
