#include "tests/kernels/long_context.h"

namespace mla::test {
namespace {

constexpr int32_t kPageTokens = 64;
// A rotary column that alone decides the scores, but for a little noise.
constexpr int kScoreColumn = kRowValues - 1;

// Appends rows of unit noise around a mean of their own, whose score column is `score`.
void AddRows(std::vector<float>& rows, int32_t count, float score, uint32_t seed) {
  const std::vector<float> mean = Normal(1, seed, 2);
  std::vector<float> added = Normal(count, ~seed);
  for (size_t i = 0; i < added.size(); ++i) {
    const size_t column = i % kRowValues;
    added[i] = column == kScoreColumn ? score : added[i] + mean[column];
  }
  rows.insert(rows.end(), added.begin(), added.end());
}

// Queries whose score columns go evenly from `low` to `high`.
std::vector<float> Queries(int32_t count, float low, float high) {
  std::vector<float> queries = Normal(count, 9, 0.002f);
  for (int32_t i = 0; i < count; ++i) {
    queries[i * kRowValues + kScoreColumn] = low + (high - low) * i / (count - 1);
  }
  return queries;
}

Problem WithItem(KvFormat format, int32_t heads, Item item) {
  return {.format = format,
          .heads = heads,
          .items = {std::move(item)},
          .softmax_scale = 0.25f,
          .output_type = OutputType::kF32,
          .page_tokens = kPageTokens,
          .fixed_splits = 1};
}

}  // namespace

Problem SinkProblem(KvFormat format, int32_t heads, int32_t rows) {
  std::vector<float> values;
  AddRows(values, 1, 4, 1);
  AddRows(values, 2 * kPageTokens - 1, 0, 2);
  // The sink's score is 15 to 21 above the others'. Matrix instructions add many rows at once, and
  // so lose them at a wider gap than a loop over single rows does.
  Item item = {EncodeRows(format, values), Queries(heads, 15, 21), {rows}};
  item.page_order.assign((rows - 1) / kPageTokens + 1, 1);
  item.page_order[0] = 0;
  return WithItem(format, heads, std::move(item));
}

Problem UnevenLapsProblem(KvFormat format, int32_t heads_per_token) {
  constexpr int32_t kRows = 2 * kLapRows + 300;
  std::vector<float> values;
  for (const int page : {0, 1, 2, 3}) AddRows(values, kPageTokens, page, page);
  Item item = {
      EncodeRows(format, values), Queries(heads_per_token, -4, 30), {kLapRows + 999, kRows}};
  const std::vector<float> one_token = item.query;
  item.query.insert(item.query.end(), one_token.begin(), one_token.end());
  for (int32_t row = 0; row < kRows; row += kPageTokens) {
    // The last rise is to just two pages, so that the earlier laps still count beside them.
    item.page_order.push_back(row < 200 ? 0 : row < kLapRows + 500 ? 1 : row < kRows - 100 ? 2 : 3);
  }
  return WithItem(format, heads_per_token, std::move(item));
}

}  // namespace mla::test
