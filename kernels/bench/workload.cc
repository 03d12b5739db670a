#include "kernels/bench/workload.h"

#include <atomic>
#include <numeric>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/device_memory.h"
#include "kernels/rows/judge.h"

namespace mla::bench {
namespace {

constexpr float kSoftmaxScale = 1.0f / 24;
constexpr int64_t kMaxCopies = 4096;

EncodedRows NormalRows(KvFormat format, RowShape shape, int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count * shape.key_width);
  for (float& value : values) value = normal(random);
  return EncodeRows(format, values, shape);
}

// The bank's row that stands at this place.
uint32_t Pick(uint64_t item, uint64_t row) {
  uint64_t hash = (item << 32 | row) * 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9;
  return (hash >> 32) % RowBank::kRows;
}

template <typename T>
absl::Status Keep(std::vector<Buffer>& buffers, T*& pointer, absl::StatusOr<Buffer> buffer) {
  MLA_RETURN_IF_ERROR(buffer.status());
  pointer = As<T>(buffers.emplace_back(*std::move(buffer)));
  return absl::OkStatus();
}

// Calls work(0) to work(count - 1) on all cores.
template <typename Work>
void InParallel(size_t count, Work work) {
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads;
  while (threads.size() < std::clamp<size_t>(std::thread::hardware_concurrency(), 1, count)) {
    threads.emplace_back([&] {
      for (size_t i = next++; i < count; i = next++) work(i);
    });
  }
}

}  // namespace

RowBank::RowBank(const RowLayout& layout)
    : layout(layout),
      stored(NormalRows(layout.format, layout, kRows, 1)),
      values(reference::Decode(stored.dtype, stored.data, stored.scales, layout)) {}

absl::StatusOr<std::unique_ptr<Workload>> Workload::Create(Device& device, const RowBank& bank,
                                                           const Shape& shape,
                                                           const WorkloadOptions& options) {
  std::unique_ptr<Workload> workload(new Workload(device, bank, shape));
  MLA_RETURN_IF_ERROR(workload->PlaceCache(options));
  MLA_RETURN_IF_ERROR(workload->PlaceStep(options));
  MLA_RETURN_IF_ERROR(workload->FillCopy(0));
  return workload;
}

absl::Status Workload::PlaceCache(const WorkloadOptions& options) {
  const RowLayout layout = bank_.layout.Paged(options.page_tokens);
  int32_t pages = 0;
  std::vector<RowTransfer> transfers;
  transfers.reserve(shape_.rows());
  for (const int32_t length : shape_.lengths) {
    const RowMap map = {pages, 0};
    for (int32_t row = 0; row < length; ++row) {
      const uint32_t pick = Pick(maps_.size(), row);
      transfers.push_back({map, row, ToDType(layout.format), pick * layout.data_bytes(),
                           RowBank::kRows * layout.data_bytes() + pick * layout.scale_bytes()});
    }
    maps_.push_back(map);
    pages += (length + options.page_tokens - 1) / options.page_tokens;
  }
  std::vector<int32_t> page_table(pages);
  std::iota(page_table.begin(), page_table.end(), 0);
  std::shuffle(page_table.begin(), page_table.end(), std::mt19937(pages));
  std::vector<uint8_t> bank = bank_.stored.data;
  bank.insert(bank.end(), bank_.stored.scales.begin(), bank_.stored.scales.end());

  copies_ = std::clamp<int64_t>((options.rotate_bytes - 1) / cache_bytes() + 1, 1, kMaxCopies);
  copy_slots_ = int64_t{pages} * options.page_tokens;
  const size_t slots = copies_ * copy_slots_;
  CacheView& cache = args_.cache;
  cache.layout = layout;
  MLA_RETURN_IF_ERROR(
      Keep(buffers_, cache.rows, device_.Allocate(Memory::kDevice, slots * layout.data_bytes())));
  MLA_RETURN_IF_ERROR(
      Keep(buffers_, cache.scales, AllocatePoisoned(device_, slots * layout.scale_bytes())));
  MLA_RETURN_IF_ERROR(Keep(buffers_, cache.page_table, Upload(device_, page_table)));
  MLA_RETURN_IF_ERROR(Keep(buffers_, fill_.transfers, Upload(device_, transfers)));
  fill_.count = static_cast<int32_t>(transfers.size());
  return Keep(buffers_, fill_.buffer, Upload(device_, bank));
}

absl::Status Workload::PlaceStep(const WorkloadOptions& options) {
  mode_ = options.mode;
  std::vector<int32_t> visible;
  for (int32_t i = 0; i < shape_.batch(); ++i) {
    for (int32_t later = shape_.query_tokens - 1; later >= 0; --later) {
      visible.push_back(shape_.lengths[i] - later);
    }
    AppendItems(maps_[i], std::span(visible).last(shape_.query_tokens), shape_.heads, mode_,
                items_);
  }
  model_ = options.model.value_or(
      device_.Model(args_.cache.layout, options.precision, MaxQueries(items_)));
  Replan();
  for (const Plan& plan : launches_) {
    MLA_ASSIGN_OR_RETURN(uploaded_.emplace_back(), UploadPlan(device_, plan, bank_.layout));
  }
  args_.output_type = options.output_type;
  args_.heads = shape_.heads;
  args_.softmax_scale = kSoftmaxScale;
  args_.precision = options.precision;

  query_ = NormalRows(KvFormat::kBf16, bank_.layout, queries(), 2);
  MLA_RETURN_IF_ERROR(Keep(buffers_, args_.query, Upload(device_, query_.data)));
  MLA_RETURN_IF_ERROR(Keep(buffers_, args_.visible, Upload(device_, visible)));
  MLA_RETURN_IF_ERROR(Keep(buffers_, args_.output, AllocatePoisoned(device_, output_bytes())));
  return Keep(buffers_, args_.lse, AllocatePoisoned(device_, queries() * sizeof(float)));
}

CacheView Workload::Copy(int32_t copy) const { return CacheFrom(args_.cache, copy * copy_slots_); }

absl::Status Workload::FillCopy(int32_t copy) {
  fill_.cache = Copy(copy);
  return device_.WriteRows(device_.stream(), fill_);
}

absl::Status Workload::Attend(int32_t copy) {
  AttendArgs args = args_;
  args.cache = Copy(copy);
  for (const UploadedPlan& plan : uploaded_) {
    args.plan = plan.view;
    MLA_RETURN_IF_ERROR(device_.Attend(device_.stream(), args));
  }
  return absl::OkStatus();
}

absl::Status Workload::StreamRead(int32_t copy) {
  return device_.StreamRead(device_.stream(), Copy(copy).rows,
                            shape_.rows() * bank_.layout.data_bytes());
}

void Workload::Replan() {
  if (mode_ == PlanMode::kBatchInvariant) return PlanInvariantSplits(items_, model_, launches_);
  launches_.resize(1);
  PlanSplits(items_, model_, launches_[0]);
}

absl::Status Workload::PoisonOutput() {
  return device_.Fill(device_.stream(), args_.output, 0xff, output_bytes());
}

absl::StatusOr<double> Workload::Check(int32_t stride) {
  const RowLayout& layout = bank_.layout;
  const size_t heads = shape_.heads;
  const size_t result_bytes = layout.output_bytes(args_.output_type);
  MLA_ASSIGN_OR_RETURN(const std::vector<uint8_t> output,
                       Download<uint8_t>(device_, args_.output, output_bytes()));
  MLA_ASSIGN_OR_RETURN(const std::vector<float> lse,
                       Download<float>(device_, args_.lse, queries()));

  std::vector<size_t> items;
  for (int32_t item = 0; item < shape_.batch(); ++item) {
    if (item % stride == 0 || item == shape_.batch() - 1) items.push_back(item);
  }
  const size_t token_values = heads * layout.value_width;
  const size_t tokens = items.size() * shape_.query_tokens;
  reference::Answer actual = {std::vector<double>(tokens * token_values),
                              std::vector<double>(tokens * heads)};
  reference::Answer expected = actual;
  InParallel(tokens, [&](size_t index) {
    const size_t item = items[index / shape_.query_tokens];
    const size_t token = index % shape_.query_tokens;
    const size_t first = (item * shape_.query_tokens + token) * heads;
    const size_t visible = shape_.lengths[item] - (shape_.query_tokens - 1 - token);
    const reference::Answer answer = reference::Attend(
        reference::Decode(DType::kBf16,
                          std::span(query_.data)
                              .subspan(first * layout.query_bytes(), heads * layout.query_bytes())),
        visible,
        [&](size_t row) { return &bank_.values[size_t{Pick(item, row)} * layout.key_width]; },
        kSoftmaxScale, layout);
    std::ranges::copy(answer.output, &expected.output[index * token_values]);
    std::ranges::copy(answer.lse, &expected.lse[index * heads]);
    std::ranges::copy(
        reference::Decode(ToDType(args_.output_type),
                          std::span(output).subspan(first * result_bytes, heads * result_bytes)),
        &actual.output[index * token_values]);
    std::copy_n(&lse[first], heads, &actual.lse[index * heads]);
  });
  const absl::Status verdict = reference::Judge(actual, expected, args_.precision, layout);
  if (!verdict.ok()) return absl::InternalError(absl::StrCat("wrong answer: ", verdict.message()));
  return reference::RelativeError(actual.output, expected.output);
}

}  // namespace mla::bench
