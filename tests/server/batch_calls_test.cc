// The calls that take many sequences and layers at once.
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

class BatchCalls : public WireTest {
 protected:
  void SetUp() override { Start({"--layers=3", "--kv-format=bf16", "--page-tokens=2"}); }

  Reply<v1::WriteKvBatchResponse> WriteAll(const std::string& text,
                                           const std::vector<float>& levels) {
    auto request = FromText<v1::WriteKvBatchRequest>(text);
    *request.mutable_rows() = FlatRows(levels);
    return Call(&Stub::WriteKvBatch, request);
  }
};

TEST_F(BatchCalls, TakeSequencesThroughTheirLives) {
  EXPECT_THAT(Info()->features(), ::testing::Contains(v1::FEATURE_BATCH_CALLS));
  ASSERT_THAT(
      Say(&Stub::CreateSequences, "items {sequence_id: 'c' owner: 7} items {sequence_id: 'd'}"),
      Succeeds());
  ASSERT_THAT(WriteAll("items {sequence_id: 'c' count: 3 epoch: 2} items {sequence_id: 'a'}"
                       "items {sequence_id: 'd' count: 1} layers: [2, 0]",
                       {1, 2, 3, 4, 5, 6, 7, 8}),
              Succeeds());
  EXPECT_THAT(LevelsOf(Read("c", 0, 3, /*layer=*/0)->rows()), ElementsAre(5, 6, 7));
  EXPECT_EQ(Get("c")->epoch(), 2);

  ASSERT_THAT(
      Say(&Stub::ForkSequences,
          "items {parent_id: 'c' sequence_id: 'e'} items {parent_id: 'c' sequence_id: 'f'}"),
      Succeeds());
  ASSERT_THAT(Say(&Stub::TruncateSequences,
                  "items {sequence_id: 'e' layer_lengths: [1, 9, 2]}"
                  "items {sequence_id: 'f' length: 2}"),
              Succeeds());
  EXPECT_THAT(Get("e")->lengths(), ElementsAre(1, 0, 2));
  const auto read = Say(&Stub::ReadKvBatch,
                        "items {sequence_id: 'd' count: 1} layers: [0, 2] return_times: true "
                        "items {sequence_id: 'f' position: 1 count: 1}");
  EXPECT_THAT(LevelsOf(read->rows()), ElementsAre(8, 6, 4, 2));
  EXPECT_GT(read->times().server_seconds(), 0);

  const auto released = Say(&Stub::ReleaseSequences,
                            "items {sequence_id: 'nobody'} items {sequence_id: 'c' owner: 8}"
                            "items {sequence_id: 'e'} items {sequence_id: 'e'}");
  EXPECT_THAT(released->not_owned(), ElementsAre(1));
  EXPECT_THAT(Get("c"), Succeeds());
  EXPECT_THAT(Get("e"), FailsFor(v1::ERROR_REASON_SEQUENCE_NOT_FOUND));
  EXPECT_EQ(Calls("ReleaseSequences", "OK"), 1);
}

TEST_F(BatchCalls, RefusalsNameTheItemAndTheField) {
  const std::string a = "items {sequence_id: 'a'} ";
  const auto invalid = [](const char* text) { return Fails(Code::INVALID_ARGUMENT, text); };
  EXPECT_THAT(Say(&Stub::CreateSequences, ""), invalid("number of items is 0"));
  EXPECT_THAT(Say(&Stub::CreateSequences, a + a), invalid("is also in items[0]"));
  EXPECT_THAT(Say(&Stub::CreateSequences, "items {sequence_id: 'c'}" + a),
              Fails(Code::ALREADY_EXISTS, "items[1].sequence_id \"a\""));
  EXPECT_THAT(Say(&Stub::ForkSequences, a), invalid("items[0].parent_id has 0 bytes"));
  EXPECT_THAT(Say(&Stub::ReleaseSequences, a + "items {}"), invalid("items[1].sequence_id"));
  EXPECT_THAT(Say(&Stub::TruncateSequences, a + a), invalid("is also in items[0]"));
  EXPECT_THAT(Say(&Stub::TruncateSequence, "sequence_id: 'a' layer_lengths: [1]"),
              invalid("layer_lengths has 1 entries, expected 0 or 3"));
  EXPECT_THAT(Say(&Stub::TruncateSequence, "sequence_id: 'a' length: 1 layer_lengths: [1, 1, 1]"),
              invalid("length is 1, expected 0"));
  EXPECT_THAT(WriteAll(a, {}), invalid("number of layers is 0"));
  EXPECT_THAT(WriteAll(a + "layers: [0, 3]", {}), invalid("layers[1] is 3, expected 0 to 2"));
  EXPECT_THAT(WriteAll(a + "layers: [1, 1]", {}), invalid("layers[1] is 1 again"));
  EXPECT_THAT(WriteAll(a + a + "layers: 0", {}), invalid("is also in items[0]"));
  EXPECT_THAT(WriteAll("items {sequence_id: 'a' count: 1} layers: [0, 1]", {1}),
              invalid("rows.data has 1152 bytes, expected 2304"));
  EXPECT_THAT(Say(&Stub::ReadKvBatch, a + "items {sequence_id: 'b' count: 4294967295} layers: 1"),
              Fails(Code::OUT_OF_RANGE, "items[1].position + count"));

  v1::CreateSequencesRequest many;
  while (many.items_size() < 20'000) many.add_items();
  EXPECT_THAT(Call(&Stub::CreateSequences, many), invalid("20000, expected 1 to 1024 (max_items)"));
  EXPECT_EQ(Info()->sequences(), 2);
}

}  // namespace
}  // namespace mla
