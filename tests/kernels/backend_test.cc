// Whole steps: the row writer, page copies, staging, and the small cases with known answers.
#include "server/executor/backend.h"

#include <cmath>
#include <deque>
#include <numeric>
#include <thread>

#include "kernels/device_memory.h"
#include "kernels/rows/codec.h"
#include "tests/kernels/devices.h"
#include "tests/kernels/problem.h"

namespace mla::test {
namespace {

using Bytes = std::vector<uint8_t>;

TensorView ViewOf(const EncodedRows& rows) {
  const bool one_scale = rows.dtype == DType::kFp8 && rows.scales.size() == sizeof(float);
  return {rows.dtype, std::span(rows.data), rows.scales.data(),
          one_scale ? 0 : ScaleBytes(rows.dtype)};
}

int32_t CountOf(const EncodedRows& rows) { return rows.data.size() / DataBytes(rows.dtype); }

std::vector<double> ValuesOf(const EncodedRows& rows) {
  return reference::Decode(rows.dtype, rows.data, rows.scales);
}

EncodedRows AsF32(const std::vector<float>& values) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  return {DType::kF32, Bytes(bytes, bytes + values.size() * sizeof(float))};
}

// The same values, more or less, in each type that a query can have.
std::vector<EncodedRows> InEveryType(const std::vector<float>& values) {
  EncodedRows one_scale = EncodeRows(KvFormat::kFp8, values);
  one_scale.scales.resize(sizeof(float));
  return {AsF32(values),
          EncodeF16(values),
          EncodeRows(KvFormat::kBf16, values),
          EncodeRows(KvFormat::kFp8, values),
          one_scale,
          EncodeRows(KvFormat::kMxfp4, values)};
}

// An item and the buffers that it points at.
struct Question {
  SequenceLayer where;
  std::vector<int32_t> visible;
  EncodedRows query;  // Empty for zeros.
  Bytes output;
  Bytes lse;
  Bytes query_room;
  OutputType output_type = OutputType::kBf16;
  std::vector<float> sinks;

  reference::Answer answer() const {
    return {reference::Decode(ToDType(output_type), output), reference::Decode(DType::kF32, lse)};
  }
};

class Steps : public DeviceTest {
 protected:
  static constexpr int32_t kExtent = 4096;  // Table entries of each of four sequences.

  static SequenceLayer At(int sequence, int layer = 0) { return {sequence * kExtent, layer}; }

  void Start(BackendOptions options = {.pages = 16}) {
    options.format = format();
    options.table_entries = 4 * kExtent;
    options.staging_bytes = 2 << 20;
    pools_ = options.pools();
    backend_.reset();
    absl::StatusOr<std::unique_ptr<Backend>> backend = CreateBackend(Open().value(), options);
    ASSERT_TRUE(backend.ok()) << backend.status();
    backend_ = *std::move(backend);
  }

  // These add to the next step.
  void Map(int sequence, const std::vector<int32_t>& pages) {
    int32_t entry = At(sequence).table_begin;
    for (const int32_t page : pages) step_.table_updates.push_back({entry++, page});
  }
  void Write(SequenceLayer where, int32_t position, EncodedRows rows) {
    const EncodedRows& kept = inputs_.emplace_back(std::move(rows));
    step_.writes.push_back({where, position, CountOf(kept), ViewOf(kept)});
  }
  void WriteConstants(SequenceLayer where, int32_t position, const std::vector<float>& values) {
    Write(where, position, AsF32(ConstantRows(values)));
  }
  void Read(SequenceLayer where, int32_t position, int32_t count, EncodedRows& to) {
    const RowLayout& rows = pools_[where.pool].rows;
    to = {ToDType(rows.format), Bytes(static_cast<size_t>(count) * rows.data_bytes()),
          Bytes(static_cast<size_t>(count) * rows.scale_bytes())};
    step_.reads.push_back({where, position, count, std::span(to.data), to.scales.data()});
  }
  void Ask(Question& question, int32_t heads) {
    const size_t queries = question.visible.size() * heads;
    if (question.query.data.empty())
      question.query = AsF32(std::vector<float>(queries * kRowValues));
    question.output.assign(queries * kDefaultShape.output_bytes(question.output_type), 0xff);
    question.lse.assign(queries * sizeof(float), 0xff);
    question.query_room.resize(QueryRoom(ViewOf(question.query)));
    step_.items.push_back(
        {.where = question.where,
         .query_tokens = static_cast<int32_t>(question.visible.size()),
         .first_token = static_cast<int32_t>(step_.visible.size()),
         .query = ToQueries(ViewOf(question.query), std::span(question.query_room)),
         .output = std::span(question.output),
         .lse = question.lse.data(),
         .sinks = question.sinks.data()});
    step_.visible.insert(step_.visible.end(), question.visible.begin(), question.visible.end());
    step_.output_type = question.output_type;
    step_.has_sinks = !question.sinks.empty();
    step_.heads = heads;
    step_.softmax_scale = kScale;
  }

  void Submit() {
    EXPECT_EQ(backend_->Submit(step_), absl::OkStatus());
    step_ = {};
    inputs_.clear();
  }
  StepTimes Await() {
    for (;; std::this_thread::yield()) {
      const absl::StatusOr<std::optional<StepTimes>> times = backend_->Poll();
      EXPECT_TRUE(times.ok()) << times.status();
      if (!times.ok() || times->has_value()) return times.ok() ? **times : StepTimes{};
    }
  }
  StepTimes RunStep() {
    Submit();
    return Await();
  }

  // Expects each token's output to be exactly its mean in every column, over `visible` rows.
  static void ExpectMeans(const Question& question, const std::vector<double>& means) {
    const reference::Answer answer = question.answer();
    const size_t heads = answer.lse.size() / means.size();
    for (size_t query = 0; query < answer.lse.size(); ++query) {
      const size_t token = query / heads;
      const auto output = std::span(answer.output).subspan(query * kLatentValues, kLatentValues);
      const double mean = Bf16ToFloat(FloatToBf16(static_cast<float>(means[token])));
      ASSERT_EQ(std::ranges::count(output, mean), kLatentValues)
          << "query " << query << " starts with " << output[0] << ", expected " << mean;
      ASSERT_TRUE(reference::LseMatches(answer.lse[query], std::log(question.visible[token])))
          << answer.lse[query];
    }
  }

  static double Stored(float value) {
    return ValuesOf(EncodeRows(format(), ConstantRows({value})))[0];
  }

  static constexpr float kScale = 0.135234f;
  std::unique_ptr<Backend> backend_;
  std::vector<PoolOptions> pools_;
  Step step_;
  std::vector<EncodedRows> inputs_;
};

// With every column alike, roundings do not average out, and a second one to bf16 would show.
TEST_P(Steps, EachItemHasItsOwnSinksAndIsRoundedOnce) {
  constexpr int32_t kHeads = 24;
  ASSERT_NO_FATAL_FAILURE(Start());
  Map(0, {3});
  WriteConstants(At(0), 0, {1, 1, 1, 1.015625f});
  const EncodedRows rows = EncodeRows(format(), ConstantRows({1, 1, 1, 1.015625f}));
  const std::vector<double> zeros(size_t{kHeads} * kRowValues);
  reference::Answer exact = reference::Attend(zeros, {}, kScale);
  const reference::Answer second = reference::Attend(zeros, ValuesOf(rows), kScale);
  std::ranges::copy(second.output, std::back_inserter(exact.output));
  std::ranges::copy(second.lse, std::back_inserter(exact.lse));
  // Attention may round its weights to float16, so the sinks are judged by what it gave them.
  Question bare{.where = At(0), .visible = {0, 4}, .output_type = OutputType::kF32};
  Ask(bare, kHeads);
  RunStep();
  const reference::Answer plain = bare.answer();
  ASSERT_TRUE(IsAccurate(plain, exact, 0x1p-11));

  for (const OutputType type : {OutputType::kBf16, OutputType::kF32}) {
    // Enough for two chunks, unless the device is slow.
    std::vector questions(Sized(2, 16, 16),
                          Question{.where = At(0), .visible = {0, 4}, .output_type = type});
    for (float sink = -7; Question& question : questions) {
      question.sinks = {-INFINITY};
      while (question.sinks.size() < kHeads) question.sinks.push_back(sink += 0.03f);
      Ask(question, kHeads);
    }
    RunStep();
    for (const Question& question : questions) {
      EXPECT_TRUE(IsAccurate(question.answer(), reference::WithSinks(plain, question.sinks),
                             type == OutputType::kBf16 ? 0.004 : 0.0001));
    }
  }
}

TEST_P(Steps, NothingPastTheLengthIsUsed) {
  ASSERT_NO_FATAL_FAILURE(Start());
  Map(0, {3});
  WriteConstants(At(0), 0, {1, NAN, INFINITY});
  Question question{At(0), {1}};
  Ask(question, 16);
  RunStep();
  ExpectMeans(question, {1});
}

TEST_P(Steps, AnEmptySequenceBesideAnother) {
  ASSERT_NO_FATAL_FAILURE(Start());
  Map(1, {0});
  WriteConstants(At(1), 0, {3});
  Question empty{At(0), {0}};
  Question other{At(1), {1}};
  Ask(empty, 16);
  Ask(other, 16);
  RunStep();
  ExpectMeans(empty, {0});
  ExpectMeans(other, {3});
}

TEST_P(Steps, SparseItemsSeeOnlyTheirListedRowsBesideADenseOne) {
  ASSERT_NO_FATAL_FAILURE(Start({.layers = 2, .page_tokens = 16, .pages = 16}));
  Map(1, {9, 2, 14, 5, 7, 0, 11, 3, 12, 6});
  std::vector<float> values = Normal(160, 1);
  std::fill_n(&values[77 * kRowValues], kRowValues, NAN);  // Never listed.
  const EncodedRows rows = EncodeRows(format(), values);
  Write(At(1, 1), 0, rows);

  const std::vector<int32_t> counts = {0, 1, 67, Sized(130, kMaxListedRows, kMaxListedRows), 5};
  std::vector<std::vector<int32_t>> lists;
  std::deque<Question> questions;
  for (const int32_t count : counts) {
    std::vector<int32_t>& list = lists.emplace_back(count + 3, 1 << 30);
    for (int32_t i = 0; i < count; ++i) list[i] = (78 + (i * 37 + count) % 159) % 160;
    Ask(questions.emplace_back(
            Question{At(1, 1), {count}, EncodeRows(KvFormat::kBf16, Normal(9, count))}),
        9);
    step_.items.back().listed = std::span(list);
  }
  step_.sparse_items = std::exchange(step_.items, {});
  Map(0, {1});
  WriteConstants(At(0), 0, {2, 4});
  Question dense{At(0), {2}};
  Ask(dense, 9);
  RunStep();

  ExpectMeans(dense, {(Stored(2) + Stored(4)) / 2});
  const std::vector<double> stored = ValuesOf(rows);
  for (size_t i = 0; i < counts.size(); ++i) {
    const auto row_at = [&](size_t n) { return &stored[lists[i][n] * kRowValues]; };
    EXPECT_TRUE(IsAccurate(questions[i].answer(), reference::Attend(ValuesOf(questions[i].query),
                                                                    counts[i], row_at, kScale)))
        << counts[i] << " rows";
  }
}

TEST_P(Steps, ShardsMergeByTheirLogSumExps) {
  ASSERT_NO_FATAL_FAILURE(Start());
  Map(0, {1});
  Map(1, {2});
  WriteConstants(At(0), 0, {0, 0});
  WriteConstants(At(1), 0, std::vector<float>(8, 1));
  Question first{At(0), {2}};
  Question second{At(1), {8}};
  Ask(first, 1);
  Ask(second, 1);
  RunStep();
  const reference::Answer a = first.answer();
  const reference::Answer b = second.answer();
  const double total = std::exp(a.lse[0]) + std::exp(b.lse[0]);
  EXPECT_NEAR(std::log(total), 2.3026, 0.01);
  EXPECT_NEAR((std::exp(a.lse[0]) * a.output[0] + std::exp(b.lse[0]) * b.output[0]) / total, 0.8,
              0.8 * reference::kDefaultBound);
}

TEST_P(Steps, RowsFarIntoThePool) {
  const int64_t page_bytes = int64_t{64} * DataBytes(format());
  const auto past_4_gib = static_cast<int32_t>((int64_t{4} << 30) / page_bytes + 1);
  // By page number in one layer, and by layer in three.
  for (const int32_t layers : {1, 3}) {
    ASSERT_NO_FATAL_FAILURE(
        Start({.layers = layers, .pages = layers == 1 ? 2 * past_4_gib + 2 : past_4_gib}));
    const std::array<SequenceLayer, 2> places = {At(0, layers / 2), At(1, layers - 1)};
    Map(0, {layers == 1 ? past_4_gib : 1});
    Map(1, {layers == 1 ? 2 * past_4_gib : 2});
    WriteConstants(places[0], 0, {7});
    WriteConstants(places[1], 0, {-3});
    RunStep();
    const int32_t last_page = layers == 1 ? 2 * past_4_gib + 1 : 3;
    step_.page_copies.push_back({layers == 1 ? 2 * past_4_gib : 2, last_page});
    Map(1, {last_page});
    for (const int32_t heads : {16, 32, 128}) {
      Question near{places[0], {1}};
      Question far{places[1], {1}};
      Ask(near, heads);
      Ask(far, heads);
      RunStep();
      ExpectMeans(near, {Stored(7)});
      ExpectMeans(far, {-3});
    }
  }
}

TEST_P(Steps, AnotherSequenceTakesTheNextPage) {
  for (int32_t page_tokens = 1; page_tokens <= kMaxPageTokens; page_tokens *= 2) {
    ASSERT_NO_FATAL_FAILURE(Start({.page_tokens = page_tokens, .pages = 70}));
    std::vector<int32_t> pages(std::max(64 / page_tokens, 1));
    std::iota(pages.begin(), pages.end(), 0);
    const auto taken = static_cast<int32_t>(pages.size());
    pages.push_back(taken + 1);
    Map(0, pages);
    Map(1, {taken});
    WriteConstants(At(0), 0, std::vector<float>(64, 0));
    WriteConstants(At(1), 0, {1000});
    WriteConstants(At(0), 64, {65});
    Question question{At(0), {65}};
    Ask(question, 16);
    RunStep();
    const reference::Answer mean = {std::vector<double>(16 * kLatentValues, Stored(65) / 65),
                                    std::vector<double>(16, std::log(65))};
    EXPECT_TRUE(IsAccurate(question.answer(), mean)) << "pages of " << page_tokens;
  }
}

TEST_P(Steps, ForcedSplitsOfSeventeenRows) {
  const Item item{EncodeRows(format(), ConstantRows(std::vector<float>(17, 1))),
                  std::vector<float>(16 * kRowValues),
                  {17}};
  for (const int32_t splits : {1, 8, 16, 32}) {
    const auto answer =
        Solve(*device_, {.format = format(), .items = {item}, .fixed_splits = splits});
    ASSERT_TRUE(answer.ok()) << answer.status();
    EXPECT_EQ(answer->output, std::vector<double>(16 * kLatentValues, 1)) << splits << " splits";
  }
}

TEST_P(Steps, EachTokenSeesItsOwnPrefix) {
  ASSERT_NO_FATAL_FAILURE(Start());
  Map(0, {5});
  Map(1, {4});
  Map(2, {6});
  WriteConstants(At(0), 0, {0, 2});
  WriteConstants(At(1), 0, {4, 8});
  WriteConstants(At(2), 0, {1, 1, 1, 1, 1});
  Question first{At(0), {1, 2}};
  Question second{At(1), {1, 2}};
  Question third{At(2), {1, 2, 3, 4, 5}};
  for (Question* question : {&first, &second, &third}) Ask(*question, 9);
  RunStep();
  ExpectMeans(first, {0, 1});
  ExpectMeans(second, {4, 6});
  ExpectMeans(third, {1, 1, 1, 1, 1});
}

TEST_P(Steps, TheWriterStoresTheSameBytesAsTheHost) {
  std::vector<float> values = Normal(12, 1);
  for (int i = 0; i < kRowValues; ++i) {
    values[1 * kRowValues + i] = 0;
    values[2 * kRowValues + i] *= 1e-39f;  // Subnormal.
    values[3 * kRowValues + i] *= 7e37f;
    values[4 * kRowValues + i] = (i % 57 - 28) * 0.25f;  // Ties of E2M1.
    values[5 * kRowValues + i] = std::min(i, 448);       // Ties of E4M3.
    values[6 * kRowValues + i] = 256 + i;                // Ties of bf16.
    values[7 * kRowValues + i] *= std::exp2(i % 40 - 20);
  }
  values[8 * kRowValues + 40] = NAN;
  values[9 * kRowValues + 100] = -INFINITY;
  values[10 * kRowValues] = -0.0f;
  ASSERT_NO_FATAL_FAILURE(Start({.layers = 2, .page_tokens = 8, .pages = 4}));
  Map(0, {2, 0, 3});
  std::vector<EncodedRows> sources = InEveryType(values);
  sources.push_back(EncodeRows(KvFormat::kFlashMla, values));
  for (const EncodedRows& rows : sources) {
    EncodedRows stored;
    Write(At(0, 1), 5, rows);
    Read(At(0, 1), 5, 12, stored);
    RunStep();
    EncodedRows expected = EncodeRows(format(), Normal(12, 0));
    for (int row = 0; row < 12; ++row) {
      const TensorView from = ViewOf(rows).From(row);
      StoreRow(format(), &expected.data[row * DataBytes(format())],
               expected.scales.data() + row * ScaleBytes(format()), from.dtype, from.data.data(),
               from.scales);
    }
    EXPECT_TRUE(stored.data == expected.data) << "from type " << static_cast<int>(rows.dtype);
    EXPECT_EQ(stored.scales, expected.scales) << "from type " << static_cast<int>(rows.dtype);
  }
}

TEST_P(Steps, APageCopyTakesEveryLayerAndPrecedesTheWrites) {
  for (const int32_t page_tokens : {1, 4, 256}) {
    ASSERT_NO_FATAL_FAILURE(Start({.layers = 3, .page_tokens = page_tokens, .pages = 4}));
    const EncodedRows rows = EncodeRows(format(), Normal(page_tokens, 1));
    const EncodedRows other = EncodeRows(format(), Normal(page_tokens, 2));
    Map(0, {3});
    for (int layer = 0; layer < 3; ++layer) Write(At(0, layer), 0, layer == 2 ? other : rows);
    RunStep();
    Map(1, {1});
    step_.page_copies.push_back({3, 1});
    Write(At(1, 1), 0, other);
    std::array<EncodedRows, 4> read;
    for (int layer = 0; layer < 3; ++layer) Read(At(1, layer), 0, page_tokens, read[layer]);
    Read(At(0, 1), 0, page_tokens, read[3]);
    RunStep();
    for (int i = 0; i < 4; ++i) {
      EXPECT_TRUE(ValuesOf(read[i]) == ValuesOf(i % 3 == 0 ? rows : other)) << i;
    }
  }
}

TEST_P(Steps, SeveralPoolsShareOnePageTableAndItsCopies) {
  const KvFormat other = format() == KvFormat::kFp8 ? KvFormat::kMxfp4 : KvFormat::kFp8;
  // In pool 1 a row stands for four tokens.
  ASSERT_NO_FATAL_FAILURE(
      Start({.page_tokens = 16, .pages = 5, .more_pools = {{PackedLayout(other).Paged(4), 2}}}));
  const std::array<EncodedRows, 2> rows = {EncodeRows(format(), Normal(32, 1)),
                                           EncodeRows(other, Normal(8, 2))};
  const auto in_pool = [](int pool, int sequence) {
    return SequenceLayer{At(sequence).table_begin, /*layer=*/pool, pool};
  };
  Map(0, {3, 1});
  for (int pool = 0; pool < 2; ++pool) Write(in_pool(pool, 0), 0, rows[pool]);
  RunStep();

  Map(1, {3, 4});
  step_.page_copies.push_back({1, 4});
  WriteConstants(in_pool(0, 0), 31, {7});
  WriteConstants(in_pool(1, 0), 7, {7});
  std::array<EncodedRows, 2> read;
  std::array<Question, 2> questions;
  for (int pool = 0; pool < 2; ++pool) {
    Read(in_pool(pool, 1), 0, CountOf(rows[pool]), read[pool]);
    questions[pool] = {
        in_pool(pool, 1), {CountOf(rows[pool])}, EncodeRows(KvFormat::kBf16, Normal(3, 3))};
    Ask(questions[pool], 3);
  }
  RunStep();
  for (int pool = 0; pool < 2; ++pool) {
    EXPECT_TRUE(read[pool].data == rows[pool].data && read[pool].scales == rows[pool].scales)
        << pool;
    EXPECT_TRUE(IsAccurate(
        questions[pool].answer(),
        reference::Attend(ValuesOf(questions[pool].query), ValuesOf(rows[pool]), kScale)))
        << pool;
  }
}

TEST_P(Steps, Float32OutputsPassInSeveralChunks) {
  ASSERT_NO_FATAL_FAILURE(Start());
  Map(0, {2});
  WriteConstants(At(0), 0, {1, 0, 0});
  std::vector<Question> questions(
      9, {.where = At(0), .visible = {3}, .output_type = OutputType::kF32});
  for (Question& question : questions) Ask(question, 128);
  RunStep();
  const double mean = Stored(1) / 3;
  for (const Question& question : questions) {
    for (const double value : question.answer().output) ASSERT_NEAR(value, mean, 1e-5);
  }
}

TEST_P(Steps, ItemsOfEveryQueryTypeAndLayerShareAStep) {
  ASSERT_NO_FATAL_FAILURE(Start({.layers = 3, .pages = 4}));
  Map(0, {2, 1});
  std::vector<EncodedRows> layers;
  for (int layer = 0; layer < 3; ++layer) {
    Write(At(0, layer), 0, layers.emplace_back(EncodeRows(format(), Normal(70, layer))));
  }
  // Values that every type but fp8 holds exactly, so that bf16 loses nothing.
  const std::vector<double> exact = ValuesOf(EncodeRows(KvFormat::kMxfp4, Normal(5, 9, 2)));
  std::vector<Question> questions;
  for (const EncodedRows& query : InEveryType({exact.begin(), exact.end()})) {
    questions.push_back({At(0, 2 - questions.size() % 2), {70}, query});
  }
  for (Question& question : questions) Ask(question, 5);
  const StepTimes times = RunStep();
  for (const Question& question : questions) {
    EXPECT_TRUE(IsAccurate(question.answer(),
                           reference::Attend(ValuesOf(question.query),
                                             ValuesOf(layers[question.where.layer]), kScale)))
        << "type " << static_cast<int>(question.query.dtype);
  }
  EXPECT_GT(times.kernel_seconds, 0);
  EXPECT_LT(times.copy_in_seconds + times.kernel_seconds + times.copy_out_seconds, 60);
}

TEST_P(Steps, AStepLargerThanStagingPassesInPieces) {
  const int32_t length = Sized(2000, 9000, 9000);
  ASSERT_NO_FATAL_FAILURE(Start({.page_tokens = 4, .pages = length / 4}));
  std::vector<int32_t> pages(length / 4);
  std::iota(pages.rbegin(), pages.rend(), 0);
  Map(0, pages);
  const std::vector<float> values = Normal(length, 1);
  Write(At(0), 0, AsF32(values));
  EncodedRows stored;
  Read(At(0), 0, length, stored);
  std::vector<Question> questions(Sized(15, 40, 40));
  for (size_t i = 0; i < questions.size(); ++i) {
    questions[i] = {At(0), {static_cast<int32_t>(i)}, EncodeRows(KvFormat::kBf16, Normal(128, i))};
    Ask(questions[i], 128);
  }
  RunStep();
  const std::vector<double> rows = ValuesOf(EncodeRows(format(), values));
  EXPECT_TRUE(ValuesOf(stored) == rows);
  for (size_t i = 0; i < questions.size(); ++i) {
    EXPECT_TRUE(IsAccurate(questions[i].answer(),
                           reference::Attend(ValuesOf(questions[i].query),
                                             std::span(rows).first(i * kRowValues), kScale)));
  }
}

TEST_P(Steps, StepsInFlightRunAndReportInOrder) {
  ASSERT_NO_FATAL_FAILURE(Start());
  Map(0, {0});
  std::vector<Question> questions(7, {At(0), {1}});
  for (int i = 0; i < 7; ++i) {
    WriteConstants(At(0), 0, {std::exp2f(i)});
    Ask(questions[i], 2);
    Submit();
  }
  Submit();  // An empty step is reported too.
  for (int i = 0; i < 7; ++i) {
    Await();
    ExpectMeans(questions[i], {std::exp2(i)});
  }
  Await();
  EXPECT_FALSE(backend_->Poll().value().has_value());
}

MLA_ON_EVERY_TARGET(Steps);

TEST(CreateBackend, NamesABadOption) {
  const auto message = [](const BackendOptions& options) {
    return std::string(
        CreateBackend(OpenDevice({.backend = "cpu"}).value(), options).status().message());
  };
  EXPECT_EQ(message({.page_tokens = 48, .pages = 1, .table_entries = 1}),
            "page_tokens is 48, expected a power of two");
  EXPECT_EQ(message({.layers = 64, .pages = 1 << 19, .table_entries = 1}),
            "pages is 524288, expected 1 to 524287");
}

TEST(OpenDevice, RefusesAnUnknownNameAndSaysWhatAutoSkipped) {
  EXPECT_TRUE(absl::IsInvalidArgument(OpenDevice({.backend = "tpu"}).status()));
  std::vector<std::string> skipped;
  const auto device = OpenDevice(
      {.on_skip = [&](const std::string& name, const absl::Status&) { skipped.push_back(name); }});
  ASSERT_TRUE(device.ok()) << device.status();
  EXPECT_EQ(std::ranges::count(skipped, "cuda"), (*device)->info().backend == "cpu" ? 1 : 0);
  for (const std::string& name : skipped) EXPECT_FALSE(OpenDevice({.backend = name}).ok());
}

}  // namespace
}  // namespace mla::test
