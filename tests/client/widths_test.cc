// The library against a server whose rows are 320 wide.
#include "mla/merge.h"
#include "tests/client/relayed.h"

namespace mla {
namespace {

class ClientWidthTest : public Relayed {
 protected:
  static constexpr RowShape kShape = {320, 256};

  std::vector<std::string> ServerFlags() const override {
    std::vector<std::string> flags = Relayed::ServerFlags();
    flags.emplace_back("--row-width=320");
    return flags;
  }

  static std::vector<float> NarrowRows(const Levels& levels) {
    std::vector<float> rows;
    for (const float level : levels) rows.insert(rows.end(), kShape.key_width, level);
    return rows;
  }
};

TEST_P(ClientWidthTest, ADecoderWritesReadsDecodesAndMerges) {
  const Decoder decoder = Patient();
  TrackedSequence a = decoder.Create().value();
  ASSERT_EQ(decoder.Write({{&a, 1}}, TensorRef::F32(NarrowRows({1, 9}))), absl::OkStatus());
  ASSERT_EQ(a.Prefill(0, TensorRef::F32(NarrowRows({2, 3, 4, 5, 6}))), absl::OkStatus());
  EXPECT_THAT(a.Prefill(0, TensorRef::F32(Rows({1}))),
              FailsWith(absl::StatusCode::kInvalidArgument, "a multiple of 1280"));
  EXPECT_EQ(ToFloats(decoder.Read({{&a, 0, 1}}).value()).value(), NarrowRows({1, 9}));
  EXPECT_EQ(ToFloats(decoder.Read({{&a, 5, 1}}, {0}).value()).value(), NarrowRows({6}));

  const auto answer = decoder.Decode({.heads = 2,
                                      .softmax_scale = 1,
                                      .items = {{&a, 1, 1}},
                                      .query = TensorRef::F32(NarrowRows({0, 0})),
                                      .new_rows = TensorRef::F32(NarrowRows({7})),
                                      .return_lse = true});
  ASSERT_EQ(answer.status(), absl::OkStatus());
  const auto merged = MergeShards(std::array{*answer, *answer});
  ASSERT_EQ(merged.status(), absl::OkStatus());
  EXPECT_EQ(ToFloats(merged->output()).value(), std::vector<float>(2 * kShape.value_width, 4));
}

TEST_P(ClientWidthTest, AnOlderServerIsNotSentAWidth) {
  relay_->imitates_first_release = true;
  v1::WriteKvRequest request;
  request.set_row_width(kShape.key_width);
  EXPECT_THAT(Client::Connect(relay_->address())->WriteKv(request).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "FEATURE_ROW_WIDTHS"));
}

INSTANTIATE_TEST_SUITE_P(Each, ClientWidthTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
