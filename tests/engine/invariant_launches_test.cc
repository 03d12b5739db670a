// A batch-invariant step whose partials do not fit the scratch at once. Through the engine, only a
// GPU's steps are that long.
#include <gtest/gtest.h>

#include <random>

#include "kernels/rows/host_rows.h"
#include "tests/engine/held_backend.h"

namespace mla {
namespace {

TEST(InvariantLaunches, GiveEveryTokenTheBitsThatItGetsAlone) {
  constexpr int32_t kHeads = 128;
  constexpr int32_t kTokens = kInvariantPartials / (2 * kHeads) + 1;
  BackendOptions layout = {KvFormat::kBf16, 1, 256, 8, 8, 64 << 20};
  layout.plan_mode = PlanMode::kBatchInvariant;
  HeldBackend backend(layout);
  const int32_t rows = backend.Model(Precision::kBf16, kHeads).invariant_rows + 1;  // Two splits.
  std::mt19937 random(1);
  std::vector<float> values(rows * kRowValues);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  const EncodedRows data = EncodeRows(KvFormat::kBf16, values);

  const auto attend = [&](int32_t tokens) {
    Step step = {.heads = kHeads, .softmax_scale = 0.002F, .precision = Precision::kBf16};
    for (int32_t page = 0; page < layout.pages; ++page) step.table_updates.push_back({page, page});
    step.writes.push_back({{0, 0}, 0, rows, {.data = std::span(data.data)}});
    step.visible.assign(tokens, rows);
    const size_t bytes = kHeads * kDefaultShape.output_bytes(step.output_type);
    std::vector outputs(tokens, std::vector<uint8_t>(bytes));
    for (int32_t i = 0; i < tokens; ++i) {
      step.items.push_back({{0, 0}, 1, i, {.data = std::span(data.data)}, std::span(outputs[i])});
    }
    EXPECT_TRUE(backend.Submit(step).ok() && backend.Poll().value().has_value());
    return outputs;
  };
  const std::vector<uint8_t> alone = attend(1).front();
  EXPECT_LT(std::ranges::count(alone, 0), std::ssize(alone) / 10);
  EXPECT_EQ(std::ranges::count(attend(kTokens), alone), kTokens);
}

}  // namespace
}  // namespace mla
