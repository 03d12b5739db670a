#include "tests/kernels/index_problem.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels/rows/codec.h"
#include "kernels/rows/index_reference.h"
#include "kernels/rows/reference.h"
#include "tests/kernels/guarded.h"

namespace mla::test {
namespace {

constexpr int32_t kListGap = 3;  // Entries between two tokens' lists.

template <typename Draw>
std::vector<float> Drawn(size_t count, const Draw& draw) {
  std::vector<float> values(count);
  std::ranges::generate(values, draw);
  return values;
}

int32_t RowsOf(const IndexProblem& problem, int32_t visible) {
  return visible <= problem.max_visible ? std::max(visible, 0) : 0;
}

// The keys as the host lays them out, in the second of two layers unless pages hold their scales.
struct KeyImage {
  explicit KeyImage(const IndexProblem& problem)
      : layout(kIndexKeyRows.Paged(problem.page_tokens)) {
    const int32_t page_tokens = problem.page_tokens;
    int32_t pages = 2;
    for (const int32_t visible : problem.visible)
      pages += RowsOf(problem, visible) / page_tokens + 1;
    std::vector<int32_t> free_pages(pages - 1);
    std::iota(free_pages.begin(), free_pages.end(), 1);
    std::shuffle(free_pages.begin(), free_pages.end(), std::mt19937(pages));

    const int32_t slot_base = problem.scales_in_pages ? 0 : pages * page_tokens;
    const size_t slots = slot_base + pages * page_tokens;
    bytes.assign(slots * layout.row_bytes(), kPoison);
    first_scale = (problem.scales_in_pages ? page_tokens : slots) * kIndexKeyWidth;
    if (problem.scales_in_pages) {
      key_page_gap = page_tokens * sizeof(float);
      scale_page_gap = int64_t{page_tokens} * kIndexKeyWidth;
    }
    for (const int32_t visible : problem.visible) {
      maps.push_back({static_cast<int32_t>(page_table.size()), slot_base});
      for (int32_t row = 0; row < RowsOf(problem, visible); ++row) {
        if (row % page_tokens == 0) {
          page_table.push_back(free_pages.back());
          free_pages.pop_back();
        }
        const size_t page = page_table.back();
        const size_t slot = slot_base + page * page_tokens + row % page_tokens;
        std::copy_n(&problem.keys.data[row * kIndexKeyWidth], kIndexKeyWidth,
                    &bytes[slot * kIndexKeyWidth + page * key_page_gap]);
        std::copy_n(&problem.keys.scales[row * sizeof(float)], sizeof(float),
                    &bytes[first_scale + slot * sizeof(float) + page * scale_page_gap]);
      }
      page_table.push_back(kWildPage);
    }
  }

  RowLayout layout;
  std::vector<uint8_t> bytes;
  size_t first_scale;
  int64_t key_page_gap = 0;
  int64_t scale_page_gap = 0;
  std::vector<int32_t> page_table = {kWildPage};
  std::vector<RowMap> maps;
};

absl::Status JudgePositions(const IndexProblem& problem, size_t token,
                            std::span<const double> queries, std::span<const double> keys,
                            std::span<const int32_t> list) {
  const int32_t rows = problem.visible[token];
  std::vector<int32_t> expected(problem.top_k, kWrongRow);
  if (rows == RowsOf(problem, rows)) {
    const size_t heads = problem.heads;
    const auto own = [&](const std::vector<float>& factors) {
      return factors.empty() ? std::span(factors)
                             : std::span(factors).subspan(token * heads, heads);
    };
    const auto scores = reference::ScoreKeys(
        queries.subspan(token * heads * kIndexKeyWidth, heads * kIndexKeyWidth),
        own(problem.query_scales), own(problem.weights), keys.first(rows * kIndexKeyWidth));
    const uint64_t hidden = problem.hidden.empty() ? 0 : problem.hidden[token];
    if (!problem.exact) return reference::JudgeChoice(list, scores, hidden);
    expected = reference::ChooseRows(scores, problem.top_k, hidden);
  }
  const auto [got, wanted] = std::ranges::mismatch(list, expected);
  if (got == list.end()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("entry ", got - list.begin(), " is ", *got, ", expected ", *wanted));
}

// Each span has a list, and the gap after it.
absl::Status JudgeSlots(const KeyImage& image, size_t token, std::span<const int32_t> positions,
                        std::span<const int32_t> slots) {
  const int32_t page_tokens = image.layout.page_tokens();
  const int32_t* pages = &image.page_table[image.maps[token].table_begin];
  for (size_t i = 0; i < slots.size(); ++i) {
    const int32_t row = positions[i];
    if (i + kListGap >= slots.size() && row != -1) return absl::InternalError("the list overruns");
    if (slots[i] != (row < 0 ? row : pages[row / page_tokens] * page_tokens + row % page_tokens)) {
      return absl::InternalError(absl::StrCat("entry ", i, " has the wrong slot"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

IndexProblem NormalKeys(int32_t heads, int32_t top_k, const std::vector<int32_t>& visible) {
  std::mt19937 random(heads + top_k);
  std::normal_distribution<float> normal;
  const auto draw = [&] { return normal(random); };
  const size_t queries = visible.size() * heads;
  const int32_t rows = std::ranges::max(visible);
  return {.heads = heads,
          .top_k = top_k,
          .visible = visible,
          .keys = EncodeRows(KvFormat::kFp8, Drawn(rows * kIndexKeyWidth, draw), kIndexKeyRows),
          .query = Drawn(queries * kIndexKeyWidth, draw),
          .weights = Drawn(queries, draw),
          .max_visible = rows};
}

IndexProblem WholeKeys(int32_t heads, int32_t top_k, const std::vector<int32_t>& visible) {
  std::mt19937 random(heads + top_k);
  const auto draw = [&] { return static_cast<float>(random() % 5) - 2; };
  const size_t queries = visible.size() * heads;
  const int32_t rows = std::ranges::max(visible);
  EncodedRows keys = {DType::kFp8, {}, std::vector<uint8_t>(rows * sizeof(float))};
  for (const float value : Drawn(rows * kIndexKeyWidth, draw))
    keys.data.push_back(FloatToFp8(value));
  const auto scales = Drawn(rows, [&] { return random() % 2 == 0 ? 0.5f : 1; });
  std::memcpy(keys.scales.data(), scales.data(), keys.scales.size());
  return {.heads = heads,
          .top_k = top_k,
          .visible = visible,
          .keys = keys,
          .query = Drawn(queries * kIndexKeyWidth, draw),
          .weights = Drawn(queries, [&] { return draw() + 0.5f; }),
          .query_scales = Drawn(queries, [&] { return draw() - 0.5f; }),
          .exact = true,
          .max_visible = rows};
}

absl::Status Choose(Device& device, const IndexProblem& problem) {
  const KeyImage image(problem);
  const auto tokens = static_cast<int32_t>(problem.visible.size());
  const int32_t stride = problem.top_k + kListGap;
  const size_t entries = static_cast<size_t>(tokens) * stride;
  const auto codes = EncodeRows(KvFormat::kBf16, problem.query, kIndexKeyRows).data;
  MLA_ASSIGN_OR_RETURN(const Buffer bytes, Upload(device, image.bytes));
  MLA_ASSIGN_OR_RETURN(const Buffer table, Upload(device, image.page_table));
  MLA_ASSIGN_OR_RETURN(const Buffer maps, Upload(device, image.maps));
  MLA_ASSIGN_OR_RETURN(const Buffer visible, Upload(device, problem.visible));
  MLA_ASSIGN_OR_RETURN(const Buffer hidden, Upload(device, problem.hidden));
  MLA_ASSIGN_OR_RETURN(const Buffer query, Upload(device, codes));
  MLA_ASSIGN_OR_RETURN(const Buffer scales, Upload(device, problem.query_scales));
  MLA_ASSIGN_OR_RETURN(const Buffer weights, Upload(device, problem.weights));
  Guarded lists, scratch;
  MLA_RETURN_IF_ERROR(lists.Allocate(device, 2 * entries * sizeof(int32_t)));
  MLA_RETURN_IF_ERROR(scratch.Allocate(device, ChooseScratchBytes(tokens, problem.max_visible)));
  MLA_RETURN_IF_ERROR(device.ChooseRows(
      device.stream(),
      {.keys = {bytes.get(), bytes.get() + image.first_scale, As<int32_t>(table), image.layout},
       .maps = As<RowMap>(maps),
       .visible = As<int32_t>(visible),
       .hidden = problem.hidden.empty() ? nullptr : As<uint64_t>(hidden),
       .query = As<uint16_t>(query),
       .query_scales = problem.query_scales.empty() ? nullptr : As<float>(scales),
       .weights = As<float>(weights),
       .tokens = tokens,
       .heads = problem.heads,
       .top_k = problem.top_k,
       .max_visible = problem.max_visible,
       .positions = lists.data<int32_t>(),
       .slots = lists.data<int32_t>() + entries,
       .list_stride = stride,
       .scratch = scratch.data<void>(),
       .key_page_gap = image.key_page_gap,
       .scale_page_gap = image.scale_page_gap}));
  MLA_RETURN_IF_ERROR(scratch.Read(device).status());
  MLA_RETURN_IF_ERROR(lists.Read(device).status());
  MLA_ASSIGN_OR_RETURN(const auto all, Download<int32_t>(device, lists.data<void>(), 2 * entries));

  const auto queries = reference::Decode(DType::kBf16, codes);
  const auto keys =
      reference::Decode(DType::kFp8, problem.keys.data, problem.keys.scales, kIndexKeyRows);
  for (int32_t token = 0; token < tokens; ++token) {
    const auto positions = std::span(all).subspan(token * stride, stride);
    const auto slots = std::span(all).subspan(entries + token * stride, stride);
    absl::Status verdict =
        JudgePositions(problem, token, queries, keys, positions.first(problem.top_k));
    if (verdict.ok()) verdict = JudgeSlots(image, token, positions, slots);
    if (!verdict.ok()) {
      return absl::DataLossError(absl::StrCat("token ", token, ": ", verdict.message()));
    }
  }
  return absl::OkStatus();
}

}  // namespace mla::test
