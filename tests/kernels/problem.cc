#include "tests/kernels/problem.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "tests/kernels/guarded.h"

namespace mla::test {
namespace {

// The cache as the host lays it out.
struct CacheImage {
  std::vector<uint8_t> rows;
  std::vector<uint8_t> scales;
  std::vector<int32_t> page_table = {kWildPage};
  std::vector<RowMap> maps;
  RowLayout layout;
};

CacheImage LayOut(const Problem& problem) {
  const bool paged = problem.page_tokens > 0;
  const int32_t page_tokens = std::max(problem.page_tokens, 1);
  const RowLayout packed = PackedLayout(problem.format, problem.shape);
  const size_t data_bytes = packed.data_bytes();
  const size_t scale_bytes = packed.scale_bytes();
  const auto length = [&](const Item& item) -> int32_t {
    return item.rows.data.size() / data_bytes;
  };
  int32_t pages = 3;
  for (const Item& item : problem.items) pages += length(item) / page_tokens + 1;
  std::vector<int32_t> free_pages(pages - 1);
  std::iota(free_pages.rbegin(), free_pages.rend(), 1);
  if (paged) std::shuffle(free_pages.begin(), free_pages.end(), std::mt19937(pages));

  CacheImage image = {.layout = packed.Paged(page_tokens)};
  RowLayout& layout = image.layout;
  layout.row_stride += problem.row_padding;
  layout.page_stride += problem.page_padding;
  layout.scale_stride = problem.one_scale ? 0 : layout.scale_stride + problem.scale_padding;
  const size_t slots = static_cast<size_t>(pages) * layout.page_stride;
  image.rows.assign(slots * layout.row_stride, kPoison);
  image.scales.assign((slots - 1) * layout.scale_stride + scale_bytes, kPoison);
  for (const Item& item : problem.items) {
    image.maps.push_back(paged ? RowMap{static_cast<int32_t>(image.page_table.size()), 0}
                               : RowMap{0, free_pages.back()});
    for (int32_t row = 0; row < length(item); ++row) {
      if (row % page_tokens == 0) {
        image.page_table.push_back(free_pages.back());
        free_pages.pop_back();
      }
      const size_t slot = image.page_table.back() * layout.page_stride + row % page_tokens;
      std::copy_n(&item.rows.data[row * data_bytes], data_bytes,
                  &image.rows[slot * layout.row_stride]);
      std::copy_n(item.rows.scales.data() + (problem.one_scale ? 0 : row * scale_bytes),
                  scale_bytes, image.scales.data() + slot * layout.scale_stride);
    }
    if (!item.page_order.empty()) {
      const auto first = image.page_table.begin() + image.maps.back().table_begin;
      const std::vector<int32_t> own(first, image.page_table.end());
      image.page_table.erase(first, image.page_table.end());
      for (const int32_t page : item.page_order) image.page_table.push_back(own[page]);
    }
    image.page_table.push_back(kWildPage);
  }
  return image;
}

template <typename T>
void Extend(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

EncodedRows EncodeQuery(const Problem& problem, std::span<const float> query) {
  if (problem.foreign == ForeignCache::kF16) return EncodeF16(query);
  return EncodeRows(KvFormat::kBf16, query, problem.shape);
}

std::vector<Plan> PlanLaunches(const Problem& problem, std::span<const PlanItem> items,
                               KernelModel model) {
  std::vector<Plan> launches(1);
  if (problem.mode == PlanMode::kBatchInvariant) {
    if (problem.invariant_rows > 0) model.invariant_rows = problem.invariant_rows;
    PlanInvariantSplits(items, model, launches, problem.max_partials);
  } else if (problem.fixed_splits > 0) {
    PlanFixedSplits(items, model, problem.fixed_splits, launches[0]);
  } else {
    PlanSplits(items, model, launches[0]);
  }
  if (problem.split_hint > 0) launches[0].max_split_count = problem.split_hint;
  return launches;
}

absl::Status Launch(Device& device, const Plan& plan, AttendArgs args, ForeignCache foreign) {
  MLA_ASSIGN_OR_RETURN(const Buffer splits, Upload(device, plan.splits));
  MLA_ASSIGN_OR_RETURN(const Buffer merges, Upload(device, plan.merges));
  Guarded scratch;
  MLA_RETURN_IF_ERROR(scratch.Allocate(device, ScratchBytes(args.cache.layout, plan)));
  args.plan = {plan, As<Split>(splits), As<Merge>(merges), scratch.data<float>()};
  MLA_RETURN_IF_ERROR(foreign == ForeignCache::kNone
                          ? device.Attend(device.stream(), args)
                          : device.AttendForeign(device.stream(), args, foreign));
  return scratch.Read(device).status();
}

// Attention over the first `visible` rows of an item with a page order. Each page is attended once,
// and then weighed by how often it is seen.
reference::Answer AttendRepeatedPages(const Problem& problem, const Item& item, int32_t visible,
                                      std::span<const double> queries,
                                      std::span<const double> rows) {
  std::map<std::pair<size_t, size_t>, int> times;  // By first row and row count.
  const int32_t page_tokens = problem.page_tokens;
  for (int32_t row = 0; row < visible; row += page_tokens) {
    ++times[{item.page_order[row / page_tokens] * page_tokens,
             std::min(page_tokens, visible - row)}];
  }
  reference::Answer all =
      reference::Attend(queries, rows.first(0), problem.softmax_scale, problem.shape);
  const auto [keys, values] = problem.shape;
  for (const auto& [run, count] : times) {
    const reference::Answer page =
        reference::Attend(queries, rows.subspan(run.first * keys, run.second * keys),
                          problem.softmax_scale, problem.shape);
    for (size_t query = 0; query < all.lse.size(); ++query) {
      const double earlier = std::exp(all.lse[query] - page.lse[query]);
      for (size_t i = query * values; i < (query + 1) * values; ++i) {
        all.output[i] = (earlier * all.output[i] + count * page.output[i]) / (earlier + count);
      }
      all.lse[query] = page.lse[query] + std::log(earlier + count);
    }
  }
  return all;
}

}  // namespace

std::vector<float> Normal(int64_t rows, uint32_t seed, float deviation, RowShape shape) {
  // Drawing from a table is many times quicker, and as good for these tests.
  static const std::vector<float> table = [] {
    std::mt19937 random(0);
    std::normal_distribution<float> normal;
    std::vector<float> values(1 << 16);
    for (float& value : values) value = normal(random);
    return values;
  }();
  std::mt19937_64 random(seed);
  std::vector<float> values(rows * shape.key_width);
  for (size_t i = 0; i < values.size(); i += 4) {
    const uint64_t bits = random();
    for (int j = 0; j < 4; ++j) values[i + j] = deviation * table[(bits >> 16 * j) & 0xffff];
  }
  return values;
}

std::vector<float> ConstantRows(const std::vector<float>& values, RowShape shape) {
  std::vector<float> rows(values.size() * shape.key_width);
  for (size_t i = 0; i < values.size(); ++i) {
    std::fill_n(&rows[i * shape.key_width], shape.value_width, values[i]);
  }
  return rows;
}

Item NormalItem(KvFormat format, int32_t length, int32_t heads, int32_t tokens, uint32_t seed,
                RowShape shape) {
  Item item{EncodeRows(format, Normal(length, seed, 1, shape), shape),
            Normal(tokens * heads, ~seed, 1, shape)};
  for (int32_t later = tokens - 1; later >= 0; --later) {
    item.visible.push_back(std::max(length - later, 0));
  }
  return item;
}

Problem InFloat16(Problem problem) {
  problem.foreign = ForeignCache::kF16;
  for (Item& item : problem.items) {
    std::vector<float> values;
    for (const double value : reference::Decode(DType::kBf16, item.rows.data)) {
      values.push_back(static_cast<float>(1.01 * value));
    }
    item.rows = EncodeF16(values);
  }
  return problem;
}

absl::StatusOr<reference::Answer> Solve(Device& device, const Problem& problem) {
  const CacheImage image = LayOut(problem);
  std::vector<PlanItem> items;
  std::vector<float> query;
  std::vector<int32_t> visible;
  std::vector<uint64_t> hidden;
  bool hides = false;
  for (size_t i = 0; i < problem.items.size(); ++i) {
    const Item& item = problem.items[i];
    AppendItems(image.maps[i], item.visible, problem.heads, problem.mode, items);
    Extend(query, item.query);
    Extend(visible, item.visible);
    Extend(hidden, item.hidden);
    hidden.resize(visible.size());
    hides = hides || !item.hidden.empty();
  }
  const std::vector<Plan> launches = PlanLaunches(
      problem, items, device.Model(image.layout, problem.precision, MaxQueries(items)));

  MLA_ASSIGN_OR_RETURN(const Buffer rows, Upload(device, image.rows));
  MLA_ASSIGN_OR_RETURN(const Buffer scales, Upload(device, image.scales));
  MLA_ASSIGN_OR_RETURN(const Buffer page_table, Upload(device, image.page_table));
  MLA_ASSIGN_OR_RETURN(const Buffer queries, Upload(device, EncodeQuery(problem, query).data));
  MLA_ASSIGN_OR_RETURN(const Buffer query_scales, Upload(device, problem.query_scales));
  MLA_ASSIGN_OR_RETURN(const Buffer visible_rows, Upload(device, visible));
  MLA_ASSIGN_OR_RETURN(const Buffer hidden_rows, Upload(device, hidden));
  const size_t count = query.size() / problem.shape.key_width;
  Guarded output, lse;
  MLA_RETURN_IF_ERROR(
      output.Allocate(device, count * image.layout.output_bytes(problem.output_type)));
  MLA_RETURN_IF_ERROR(lse.Allocate(device, count * sizeof(float)));

  const bool paged = problem.page_tokens > 0;
  const AttendArgs args = {
      .cache = {rows.get(), scales.get(), paged ? As<int32_t>(page_table) : nullptr, image.layout},
      .query = As<uint16_t>(queries),
      .query_scales = problem.query_scales.empty() ? nullptr : As<float>(query_scales),
      .visible = As<int32_t>(visible_rows),
      .output = output.data<void>(),
      .lse = lse.data<float>(),
      .output_type = problem.output_type,
      .heads = problem.heads,
      .softmax_scale = problem.softmax_scale,
      .precision = problem.precision,
      .hidden = hides ? As<uint64_t>(hidden_rows) : nullptr};
  for (const Plan& plan : launches)
    MLA_RETURN_IF_ERROR(Launch(device, plan, args, problem.foreign));
  MLA_ASSIGN_OR_RETURN(const std::vector<uint8_t> output_bytes, output.Read(device));
  MLA_ASSIGN_OR_RETURN(const std::vector<uint8_t> lse_bytes, lse.Read(device));
  return reference::Answer{reference::Decode(ToDType(problem.output_type), output_bytes),
                           reference::Decode(DType::kF32, lse_bytes)};
}

reference::Answer Expected(const Problem& problem) {
  const RowShape shape = problem.shape;
  reference::Answer all;
  for (const Item& item : problem.items) {
    const std::span<const uint8_t> scales = item.rows.scales;
    const std::vector<double> rows = reference::Decode(
        item.rows.dtype, item.rows.data, problem.one_scale ? scales.first(4) : scales, shape);
    const EncodedRows rounded = EncodeQuery(problem, item.query);
    std::vector<double> query = reference::Decode(rounded.dtype, rounded.data);
    for (size_t i = 0; i < query.size() && !problem.query_scales.empty(); ++i) {
      query[i] *= problem.query_scales[all.lse.size() + i / shape.key_width];
    }
    const size_t token_values = static_cast<size_t>(problem.heads) * shape.key_width;
    for (size_t token = 0; token < item.visible.size(); ++token) {
      const auto queries = std::span(query).subspan(token * token_values, token_values);
      const size_t visible = item.visible[token];
      const reference::Answer answer =
          item.page_order.empty()
              ? reference::AttendUnhidden(queries, std::span(rows).first(visible * shape.key_width),
                                          item.hidden.empty() ? 0 : item.hidden[token],
                                          problem.softmax_scale, shape)
              : AttendRepeatedPages(problem, item, item.visible[token], queries, rows);
      Extend(all.output, answer.output);
      Extend(all.lse, answer.lse);
    }
  }
  return all;
}

::testing::AssertionResult IsAccurate(const reference::Answer& actual,
                                      const reference::Answer& expected, double bound) {
  if (actual.lse.size() != expected.lse.size() || actual.output.size() != expected.output.size()) {
    return ::testing::AssertionFailure() << "the sizes differ";
  }
  for (size_t query = 0; query < expected.lse.size(); ++query) {
    const size_t width = expected.output.size() / expected.lse.size();
    const double error =
        reference::RelativeError(std::span(actual.output).subspan(query * width, width),
                                 std::span(expected.output).subspan(query * width, width));
    if (error > bound || !reference::LseMatches(actual.lse[query], expected.lse[query])) {
      return ::testing::AssertionFailure()
             << "query " << query << " has error " << error << " and log-sum-exp "
             << actual.lse[query] << ", expected " << expected.lse[query];
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult SolvesAccurately(Device& device, const Problem& problem, double bound) {
  const absl::StatusOr<reference::Answer> actual = Solve(device, problem);
  if (!actual.ok()) return ::testing::AssertionFailure() << actual.status();
  return IsAccurate(*actual, Expected(problem), bound);
}

}  // namespace mla::test
