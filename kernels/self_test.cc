#include "kernels/self_test.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/device_memory.h"
#include "kernels/portable/launch.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/index_reference.h"
#include "kernels/rows/judge.h"
#include "kernels/rows/names.h"

namespace mla {
namespace {

constexpr int32_t kRows = 768;
constexpr int32_t kFewRows = 40;
constexpr int32_t kTokens = 2;
constexpr int32_t kMaxQueries = 128;
// Of each token's last 64 rows, about half are hidden where the case asks for it.
constexpr uint64_t kHidden[kTokens] = {0xc3a5'96f0'0ff1'5a6c, 0x9e37'79b9'7f4a'7c16};

struct Case {
  Precision precision;
  int32_t queries;
  int32_t rows;
  int32_t splits;
  int32_t items;  // All alike, so that one reference serves.
  OutputType output_type = OutputType::kBf16;
  bool hides = false;
};

std::vector<float> NormalRows(int32_t rows, RowShape shape) {
  std::mt19937 random(rows);
  std::normal_distribution<float> normal;
  std::vector<float> values(static_cast<size_t>(rows) * shape.key_width);
  for (float& value : values) value = normal(random);
  return values;
}

template <typename T>
std::vector<T> Repeated(std::span<const T> values, int32_t times) {
  std::vector<T> all;
  for (int32_t i = 0; i < times; ++i) all.insert(all.end(), values.begin(), values.end());
  return all;
}

// The coarser precisions' bounds are stated for the standard shapes' scale.
float SoftmaxScale(Precision precision) {
  return AllowsRoundedQuery(precision) ? 1.0f / 24 : 0.135234f;
}

// One sequence in a small cache of its own, on pages in reverse order.
class Trial {
 public:
  Trial(Device& device, const RowLayout& layout, ForeignCache foreign = ForeignCache::kNone)
      : device_(device),
        layout_(layout),
        f16_(foreign == ForeignCache::kF16),
        pages_(kRows / layout.page_tokens()),
        values_(NormalRows(kRows, layout)),
        stored_(Encode(layout.format, values_)),
        rows_(reference::Decode(stored_.dtype, stored_.data, stored_.scales, layout)),
        query_(Encode(KvFormat::kBf16, NormalRows(kMaxQueries, layout)).data) {}

  absl::Status FillCache() {
    const size_t slots = static_cast<size_t>(pages_ + 1) * layout_.page_stride;
    MLA_ASSIGN_OR_RETURN(data_, AllocatePoisoned(device_, slots * layout_.row_stride));
    MLA_ASSIGN_OR_RETURN(scales_, AllocatePoisoned(device_, slots * layout_.scale_stride));
    MLA_ASSIGN_OR_RETURN(table_, AllocatePoisoned(device_, pages_ * sizeof(int32_t)));
    cache_ = {data_.get(), scales_.get(), As<int32_t>(table_), layout_};

    std::vector<TableUpdate> updates(pages_);
    for (int32_t entry = 0; entry < pages_; ++entry) updates[entry] = {entry, pages_ - entry};
    MLA_RETURN_IF_ERROR(UpdateTable(updates));
    MLA_RETURN_IF_ERROR(WriteRows());
    // The first page moves to page 0.
    MLA_ASSIGN_OR_RETURN(const Buffer copy, Upload<PageCopy>(device_, {{pages_, 0}}));
    MLA_RETURN_IF_ERROR(device_.CopyPages(
        device_.stream(), {cache_, As<PageCopy>(copy), 1, 1, static_cast<int32_t>(slots)}));
    MLA_RETURN_IF_ERROR(UpdateTable({{0, 0}}));
    MLA_RETURN_IF_ERROR(CheckRows());
    return CheckListedRows();
  }

  absl::Status Attend(const Case& test) {
    const int32_t heads = test.queries / kTokens;
    const std::vector<int32_t> visible = {test.rows - 37, test.rows};
    MLA_ASSIGN_OR_RETURN(const Results results, Launch(test, visible));

    reference::Answer expected;
    for (int32_t token = 0; token < kTokens; ++token) {
      const size_t token_bytes = static_cast<size_t>(heads) * layout_.query_bytes();
      const reference::Answer answer = reference::AttendUnhidden(
          reference::Decode(f16_ ? DType::kF16 : DType::kBf16,
                            std::span(query_).subspan(token * token_bytes, token_bytes)),
          std::span(rows_).first(static_cast<size_t>(visible[token]) * layout_.key_width),
          test.hides ? kHidden[token] : 0, SoftmaxScale(test.precision), layout_);
      expected.output.insert(expected.output.end(), answer.output.begin(), answer.output.end());
      expected.lse.insert(expected.lse.end(), answer.lse.begin(), answer.lse.end());
    }
    const auto share = [&](const std::vector<uint8_t>& all, int32_t item) {
      return std::span(all).subspan(all.size() / test.items * item, all.size() / test.items);
    };
    for (int32_t item = 0; item < test.items; ++item) {
      const auto output = share(results.output, item);
      const auto lse = share(results.lse, item);
      if (item > 0 && std::ranges::equal(output, share(results.output, 0)) &&
          std::ranges::equal(lse, share(results.lse, 0))) {
        continue;
      }
      MLA_RETURN_IF_ERROR(reference::Judge({reference::Decode(ToDType(test.output_type), output),
                                            reference::Decode(DType::kF32, lse)},
                                           expected, test.precision, layout_));
    }
    return absl::OkStatus();
  }

  // For a cache of index keys. The first token sees the cache's pages over and over, so its rows
  // tie, and are enough for heats if `laps` is large.
  absl::Status Choose(int32_t heads, int32_t laps) {
    constexpr int32_t kTopK = 100;
    const std::vector<int32_t> visible = {laps * kRows - 37, kRows / 2 + 5};
    MLA_ASSIGN_OR_RETURN(const auto pages, Download<int32_t>(device_, table_.get(), pages_));
    const std::vector<int32_t> entries = Repeated<int32_t>(pages, laps);
    const std::vector<float> factors = NormalRows(2 * kTokens, {heads, heads});
    const auto weights = std::span(factors).first(factors.size() / 2);
    const auto scales = std::span(factors).last(factors.size() / 2);
    MLA_ASSIGN_OR_RETURN(const Buffer table, Upload(device_, entries));
    MLA_ASSIGN_OR_RETURN(const Buffer maps, Upload(device_, std::vector<RowMap>(kTokens)));
    MLA_ASSIGN_OR_RETURN(const Buffer seen, Upload(device_, visible));
    MLA_ASSIGN_OR_RETURN(const Buffer hidden, Upload(device_, Repeated<uint64_t>(kHidden, 1)));
    MLA_ASSIGN_OR_RETURN(const Buffer query, Upload(device_, query_));
    MLA_ASSIGN_OR_RETURN(const Buffer uploaded, Upload(device_, factors));
    constexpr size_t kEntries = size_t{kTokens} * kTopK;
    MLA_ASSIGN_OR_RETURN(const Buffer lists,
                         AllocatePoisoned(device_, 2 * kEntries * sizeof(int32_t)));
    MLA_ASSIGN_OR_RETURN(const Buffer scratch,
                         AllocatePoisoned(device_, ChooseScratchBytes(kTokens, visible[0])));
    MLA_RETURN_IF_ERROR(device_.ChooseRows(
        device_.stream(), {.keys = {cache_.rows, cache_.scales, As<int32_t>(table), layout_},
                           .maps = As<RowMap>(maps),
                           .visible = As<int32_t>(seen),
                           .hidden = As<uint64_t>(hidden),
                           .query = As<uint16_t>(query),
                           .query_scales = As<float>(uploaded) + weights.size(),
                           .weights = As<float>(uploaded),
                           .tokens = kTokens,
                           .heads = heads,
                           .top_k = kTopK,
                           .max_visible = visible[0],
                           .positions = As<int32_t>(lists),
                           .slots = As<int32_t>(lists) + kEntries,
                           .list_stride = kTopK,
                           .scratch = scratch.get()}));
    MLA_ASSIGN_OR_RETURN(const auto actual, Download<int32_t>(device_, lists.get(), 2 * kEntries));

    const std::vector<double> queries = reference::Decode(DType::kBf16, query_);
    for (size_t token = 0; token < kTokens; ++token) {
      const size_t width = static_cast<size_t>(heads) * kIndexKeyWidth;
      const auto lap = reference::ScoreKeys(std::span(queries).subspan(token * width, width),
                                            scales.subspan(token * heads, heads),
                                            weights.subspan(token * heads, heads), rows_);
      MLA_RETURN_IF_ERROR(reference::JudgeChoice(
          std::span(actual).subspan(token * kTopK, kTopK),
          std::span<const reference::IndexScore>(Repeated<reference::IndexScore>(lap, laps))
              .first(visible[token]),
          kHidden[token]));
    }
    for (size_t i = 0; i < kEntries; ++i) {
      const int32_t page = entries[PageIndexOf(layout_, actual[i])];
      if (actual[kEntries + i] != SlotInPage(layout_, page, actual[i])) {
        return absl::InternalError("chosen rows were given the wrong slots");
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Results {
    std::vector<uint8_t> output;
    std::vector<uint8_t> lse;
  };

  EncodedRows Encode(KvFormat format, std::span<const float> values) const {
    return f16_ ? EncodeF16(values) : EncodeRows(format, values, layout_);
  }

  absl::Status UpdateTable(const std::vector<TableUpdate>& updates) {
    MLA_ASSIGN_OR_RETURN(const Buffer buffer, Upload(device_, updates));
    MLA_RETURN_IF_ERROR(device_.UpdateTable(
        device_.stream(),
        {cache_.page_table, As<TableUpdate>(buffer), static_cast<int32_t>(updates.size())}));
    return device_.Synchronize(device_.stream());
  }

  // All the rows, in a buffer that has their scales after their data.
  absl::StatusOr<Buffer> UploadTransfers(DType dtype) {
    const uint32_t data_bytes = DataBytes(dtype, layout_.key_width);
    const uint32_t scale_bytes = ScaleBytes(dtype, layout_.key_width);
    std::vector<RowTransfer> transfers(kRows);
    for (int32_t row = 0; row < kRows; ++row) {
      transfers[row] = {{}, row, dtype, row * data_bytes, kRows * data_bytes + row * scale_bytes};
    }
    return Upload(device_, transfers);
  }

  // No writer makes float16 rows, so those pass through it as bf16, which keeps their bits.
  absl::Status WriteRows() {
    MLA_ASSIGN_OR_RETURN(const Buffer transfers,
                         UploadTransfers(f16_ ? DType::kBf16 : DType::kF32));
    MLA_ASSIGN_OR_RETURN(const Buffer values,
                         f16_ ? Upload(device_, stored_.data) : Upload(device_, values_));
    MLA_RETURN_IF_ERROR(device_.WriteRows(
        device_.stream(), {cache_, As<RowTransfer>(transfers), values.get(), kRows}));
    return device_.Synchronize(device_.stream());
  }

  absl::Status CheckRows() {
    std::vector<uint8_t> expected = stored_.data;
    expected.insert(expected.end(), stored_.scales.begin(), stored_.scales.end());
    MLA_ASSIGN_OR_RETURN(const Buffer transfers, UploadTransfers(ToDType(layout_.format)));
    MLA_ASSIGN_OR_RETURN(const Buffer buffer, AllocatePoisoned(device_, expected.size()));
    MLA_RETURN_IF_ERROR(device_.ReadRows(
        device_.stream(), {cache_, As<RowTransfer>(transfers), buffer.get(), kRows}));
    MLA_ASSIGN_OR_RETURN(const auto actual,
                         Download<uint8_t>(device_, buffer.get(), expected.size()));
    return actual == expected ? absl::OkStatus()
                              : absl::InternalError("other bytes came back than the host stores");
  }

  absl::Status CheckListedRows() {
    const int32_t page_tokens = layout_.page_tokens();
    std::vector<int32_t> rows(kRows);
    std::vector<int32_t> expected(kRows);
    for (int32_t i = 0; i < kRows; ++i) {
      rows[i] = i * 5 % kRows;
      const int32_t entry = rows[i] / page_tokens;
      expected[i] = (entry == 0 ? 0 : pages_ - entry) * page_tokens + rows[i] % page_tokens;
    }
    MLA_ASSIGN_OR_RETURN(const Buffer lists,
                         Upload<RowList>(device_, {{0, 0, 1}, {0, 1, kRows - 1}}));
    MLA_ASSIGN_OR_RETURN(const Buffer buffer, Upload(device_, rows));
    MLA_RETURN_IF_ERROR(
        device_.LocateRows(device_.stream(), {cache_, As<RowList>(lists), As<int32_t>(buffer), 2}));
    MLA_ASSIGN_OR_RETURN(const auto actual, Download<int32_t>(device_, buffer.get(), kRows));
    return actual == expected ? absl::OkStatus()
                              : absl::InternalError("listed rows were given the wrong slots");
  }

  absl::StatusOr<Results> Launch(const Case& test, std::span<const int32_t> visible) {
    const KernelModel model = device_.Model(layout_, test.precision, test.queries);
    Plan plan;
    PlanFixedSplits(std::vector<PlanItem>(test.items, {{}, test.rows, test.queries}), model,
                    test.splits, plan);
    const size_t queries = static_cast<size_t>(test.items) * test.queries;
    const size_t output_bytes = queries * layout_.output_bytes(test.output_type);
    const size_t lse_bytes = queries * sizeof(float);
    const auto own_query = std::span<const uint8_t>(query_).first(
        static_cast<size_t>(test.queries) * layout_.query_bytes());
    MLA_ASSIGN_OR_RETURN(const UploadedPlan uploaded, UploadPlan(device_, plan, layout_));
    MLA_ASSIGN_OR_RETURN(const Buffer query, Upload(device_, Repeated(own_query, test.items)));
    MLA_ASSIGN_OR_RETURN(const Buffer seen, Upload(device_, Repeated(visible, test.items)));
    MLA_ASSIGN_OR_RETURN(const Buffer hidden,
                         Upload(device_, Repeated<uint64_t>(kHidden, test.items)));
    MLA_ASSIGN_OR_RETURN(const Buffer output, AllocatePoisoned(device_, output_bytes));
    MLA_ASSIGN_OR_RETURN(const Buffer lse, AllocatePoisoned(device_, lse_bytes));
    const AttendArgs args = {.cache = cache_,
                             .plan = uploaded.view,
                             .query = As<uint16_t>(query),
                             .visible = As<int32_t>(seen),
                             .output = output.get(),
                             .lse = As<float>(lse),
                             .output_type = test.output_type,
                             .heads = test.queries / kTokens,
                             .softmax_scale = SoftmaxScale(test.precision),
                             .precision = test.precision,
                             .hidden = test.hides ? As<uint64_t>(hidden) : nullptr};
    MLA_RETURN_IF_ERROR(f16_ ? device_.AttendForeign(device_.stream(), args, ForeignCache::kF16)
                             : device_.Attend(device_.stream(), args));
    Results results;
    MLA_ASSIGN_OR_RETURN(results.output, Download<uint8_t>(device_, output.get(), output_bytes));
    MLA_ASSIGN_OR_RETURN(results.lse, Download<uint8_t>(device_, lse.get(), lse_bytes));
    return results;
  }

  Device& device_;
  const RowLayout layout_;
  const bool f16_;
  const int32_t pages_;
  CacheView cache_ = {.layout = layout_};
  const std::vector<float> values_;
  const EncodedRows stored_;
  const std::vector<double> rows_;  // As stored.
  const std::vector<uint8_t> query_;
  Buffer data_;
  Buffer scales_;
  Buffer table_;
};

// One pass of each kernel, long enough to wrap its ring of tiles, with hidden rows if the device
// has them. At the default precision also one split run of each, and two short ones with float32
// outputs.
std::vector<Case> CasesFor(const Device& device, const RowLayout& layout, Precision precision) {
  std::vector<Case> cases;
  std::optional<KernelModel> last;
  for (int32_t queries = 8; queries <= kMaxQueries; queries *= 2) {
    const KernelModel model = device.Model(layout, precision, queries);
    // A kernel is tested with the most queries that select it, up to one group's worth.
    const bool grows = queries < std::min(model.group_queries, kMaxQueries) &&
                       device.Model(layout, precision, 2 * queries) == model;
    if (grows || model == last) continue;
    last = model;
    const int32_t rows = std::clamp(5 * model.tile_rows - 3, 125, kRows);
    // Races show only when the whole GPU is busy. The model finds them by other means, and slowly.
    const int32_t items = device.info().capabilities.simulated ? 1 : model.workers + 1;
    cases.push_back({precision, queries, rows, 1, items, OutputType::kBf16, /*hides=*/true});
    if (precision != Precision::kDefault) continue;
    cases.push_back({precision, queries, rows / 2, 3, 1});
    for (const int32_t splits : {1, 2}) {
      cases.push_back({precision, queries, kFewRows, splits, 1, OutputType::kF32});
    }
  }
  return cases;
}

// Two sets of rows and a sink for each head, against one softmax over them all. The last block of
// queries is short.
absl::Status JoinWithSinks(Device& device) {
  constexpr RowShape kShape = kDefaultShape;
  constexpr int32_t kQueries = 2 * 5;
  constexpr double kScale = 0.05;
  const std::vector<float> sinks = {-INFINITY, -30, 1, 4, 40};
  const std::vector<float> values = NormalRows(kQueries + kFewRows, kShape);
  const std::vector<double> all(values.begin(), values.end());
  const auto query = std::span(all).first(size_t{kQueries} * kShape.key_width);
  const auto rows = std::span(all).subspan(query.size());
  const auto upload = [&](std::span<const double> part) {
    const reference::Answer answer = reference::Attend(query, part, kScale);
    std::vector<float> result(answer.output.begin(), answer.output.end());
    result.insert(result.end(), answer.lse.begin(), answer.lse.end());
    return Upload(device, result);
  };
  constexpr size_t kValues = size_t{kQueries} * kShape.value_width;
  MLA_ASSIGN_OR_RETURN(const Buffer own, upload(rows.first(rows.size() / 4)));
  MLA_ASSIGN_OR_RETURN(const Buffer prior, upload(rows.subspan(rows.size() / 4)));
  MLA_ASSIGN_OR_RETURN(const Buffer logits, Upload(device, sinks));
  MLA_ASSIGN_OR_RETURN(const Buffer output, AllocatePoisoned(device, kValues * sizeof(uint16_t)));

  const auto heads = static_cast<int32_t>(sinks.size());
  AttendArgs attend = {.cache = {.layout = kBf16Rows},
                       .output = output.get(),
                       .lse = As<float>(own) + kValues,
                       .output_type = OutputType::kBf16,
                       .heads = heads};
  auto join = portable::JoinAfter(attend, kQueries, own.get(), As<float>(logits), heads);
  join.prior_output = As<portable::Values>(prior);
  join.prior_lse = As<float>(prior) + kValues;
  MLA_RETURN_IF_ERROR(portable::LaunchOverQueries(device, device.stream(), join));
  MLA_ASSIGN_OR_RETURN(const auto codes,
                       Download<uint8_t>(device, output.get(), kValues * sizeof(uint16_t)));
  MLA_ASSIGN_OR_RETURN(const auto lse, Download<float>(device, As<float>(own) + kValues, kQueries));
  return reference::Judge({reference::Decode(DType::kBf16, codes), {lse.begin(), lse.end()}},
                          reference::WithSinks(reference::Attend(query, rows, kScale), sinks),
                          Precision::kDefault, kShape);
}

absl::Status Explain(const absl::Status& status, const std::string& kernels,
                     const std::string& what) {
  if (status.ok()) return status;
  return {absl::IsResourceExhausted(status) ? status.code() : absl::StatusCode::kInternal,
          absl::StrFormat("the %s kernels failed the self-test, %s: %s", kernels, what,
                          status.message())};
}

}  // namespace

absl::Status SelfTest(Device& device, const RowLayout& layout, ForeignCache foreign) {
  const std::string& kernels = device.info().kernels;
  const char* const rows = foreign == ForeignCache::kF16 ? "float16" : NameOf(layout.format);
  Trial trial(device, layout, foreign);
  MLA_RETURN_IF_ERROR(
      Explain(trial.FillCache(), kernels, absl::StrFormat("storing %s rows", rows)));
  for (const Precision precision : kPrecisions) {
    for (const Case& test : CasesFor(device, layout, precision)) {
      MLA_RETURN_IF_ERROR(
          Explain(trial.Attend(test), kernels,
                  absl::StrFormat("with %d queries over %d %s rows%s at %s precision", test.queries,
                                  test.rows, rows, test.splits > 1 ? " in splits" : "",
                                  NameOf(precision))));
    }
  }
  return absl::OkStatus();
}

absl::Status SelfTestSinks(Device& device) {
  return Explain(JoinWithSinks(device), device.info().kernels, "applying sinks");
}

absl::Status SelfTestIndexer(Device& device) {
  const std::string& kernels = device.info().kernels;
  Trial trial(device, kIndexKeyRows.Paged(16));
  MLA_RETURN_IF_ERROR(Explain(trial.FillCache(), kernels, "storing index keys"));
  for (const auto& [heads, laps] : {std::pair{13, 11}, {32, 1}, {kMaxIndexHeads, 1}}) {
    MLA_RETURN_IF_ERROR(Explain(trial.Choose(heads, laps), kernels,
                                absl::StrFormat("choosing rows with %d index heads", heads)));
  }
  return absl::OkStatus();
}

absl::Status SelfTestOrFallBack(Device& device, const RowLayout& layout) {
  absl::Status first = SelfTest(device, layout);
  // Lack of memory says nothing against the kernels.
  if (!absl::IsInternal(first) || !device.FallBack(std::string(first.message()))) return first;
  absl::Status second = SelfTest(device, layout);
  if (second.ok()) return second;
  return {second.code(), absl::StrFormat("%s; then %s", first.message(), second.message())};
}

}  // namespace mla
