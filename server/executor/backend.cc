#include "server/executor/backend.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <limits>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/executor/staging.h"

namespace mla {
namespace {

// One chunk runs, one waits behind it, and a third is being filled.
constexpr int kSlots = 3;
constexpr int64_t kMinStagingBytes = int64_t{2} << 20;
constexpr int64_t kMaxStagingBytes = int64_t{1} << 30;

absl::Status CheckRange(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", value, ", expected ", low, " to ", high));
}

absl::Status CheckOptions(const BackendOptions& options) {
  constexpr int64_t kMaxSlots = std::numeric_limits<int32_t>::max();
  MLA_RETURN_IF_ERROR(CheckRange("page_tokens", options.page_tokens, 1, kMaxPageTokens));
  if (!std::has_single_bit(static_cast<uint32_t>(options.page_tokens))) {
    return absl::InvalidArgumentError(
        absl::StrCat("page_tokens is ", options.page_tokens, ", expected a power of two"));
  }
  MLA_RETURN_IF_ERROR(CheckRange("layers", options.layers, 1, kMaxSlots));
  MLA_RETURN_IF_ERROR(
      CheckRange("pages", options.pages, 1, kMaxSlots / options.layers / options.page_tokens));
  MLA_RETURN_IF_ERROR(CheckRange("table_entries", options.table_entries, 1, kMaxSlots));
  return CheckRange("staging_bytes", options.staging_bytes, kMinStagingBytes, kMaxStagingBytes);
}

// Lists the copies that move bytes [begin, limit) of a device buffer: the direct ranges, and
// through `staging` all that lies between them.
template <typename Byte>
void ListCopies(uint8_t* device, Byte* staging, size_t begin, size_t limit,
                const std::vector<DirectRange<Byte>>& direct, std::vector<PinnedCopy>& copies) {
  copies.clear();
  size_t end = begin;
  const auto add = [&](Byte* host, size_t count) {
    if (count == 0) return;
    if constexpr (std::is_const_v<Byte>) {
      copies.push_back({device + end, host, count});
    } else {
      copies.push_back({host, device + end, count});
    }
    end += count;
  };
  for (const DirectRange<Byte>& range : direct) {
    add(staging + end, range.offset - end);
    add(range.host, range.bytes);
  }
  add(staging + end, limit - end);
}

// Each chunk is its copies in, its kernels, and its copies out. All kernels run on one stream. So
// do copies that have no neighbour's kernels to run beside, since a change of streams costs time.
class StreamBackend final : public Backend {
 public:
  StreamBackend(std::unique_ptr<Device> device, const BackendOptions& options)
      : device_(std::move(device)),
        copy_streams_(device_->copy_streams()),
        options_(options),
        stager_(*device_, options) {}

  ~StreamBackend() override {
    // Queued work still uses the buffers. After a fault it may never finish.
    for (; fault_.ok() && retired_ < launched_; ++retired_) {
      fault_ = oldest().events[kCopiedOut]->Wait();
    }
  }

  absl::Status Allocate();

  const DeviceInfo& info() const override { return device_->info(); }

  KernelModel Model(Precision precision, int32_t queries) const override {
    return device_->Model(cache_.layout, precision, queries);
  }

  absl::StatusOr<Buffer> Pin(std::span<uint8_t> memory) override { return device_->Pin(memory); }

  void Prefetch(std::span<const uint8_t> queries) override {
    if (fault_.ok() && copy_streams_ && launched_ == retired_) fault_ = StartPrefetch(queries);
  }

  absl::Status Submit(const Step& step) override {
    if (fault_.ok()) fault_ = Enqueue(step);
    return fault_;
  }

  absl::StatusOr<std::optional<StepTimes>> Poll() override {
    if (fault_.ok()) fault_ = RetireFinished();
    MLA_RETURN_IF_ERROR(fault_);
    if (finished_.empty()) return std::nullopt;
    const StepTimes times = finished_.front();
    finished_.pop_front();
    return times;
  }

 private:
  // kPrefetched, kKernelsStarted and kCopyOutStarted are recorded only at a change of streams.
  enum Mark {
    kStarted,
    kPrefetched,
    kCopiedIn,
    kKernelsStarted,
    kComputed,
    kCopyOutStarted,
    kCopiedOut,
    kMarks
  };

  struct Slot {
    Buffer input;
    Buffer output;
    uint8_t* device_input = nullptr;
    uint8_t* device_output = nullptr;
    std::array<std::unique_ptr<Event>, kMarks> events;
    Chunk chunk;
    bool ends_step = false;
    bool copies_in_apart = false;  // On a stream of their own, as opposed to the kernels'.
    bool copies_out_apart = false;
  };

  absl::Status StartPrefetch(std::span<const uint8_t> queries);
  absl::Status Enqueue(const Step& step);
  absl::Status Launch(const Step& step, const Slot& slot);
  absl::Status LaunchKernels(const Step& step, const Slot& slot);
  absl::Status RetireFinished();
  absl::Status RetireOldest();

  Slot& oldest() { return slots_[retired_ % kSlots]; }
  int32_t layer_slots() const { return options_.pages * options_.page_tokens; }

  template <typename Record>
  static const Record* InInput(const Slot& slot, Section section) {
    if (section.count == 0) return nullptr;
    return reinterpret_cast<const Record*>(slot.device_input + section.offset);
  }

  const std::unique_ptr<Device> device_;
  const std::optional<CopyStreams> copy_streams_;
  const BackendOptions options_;
  Stager stager_;

  Buffer rows_;
  Buffer scales_;
  Buffer page_table_;
  Buffer scratch_;
  Buffer device_staging_;
  CacheView cache_ = {};

  std::array<Slot, kSlots> slots_;
  std::vector<PinnedCopy> copies_;
  std::span<const uint8_t> prefetched_;  // For the next step.
  uint64_t launched_ = 0;                // Counts of chunks.
  uint64_t retired_ = 0;
  StepTimes times_;  // Of the retired chunks of the oldest unfinished step.
  std::deque<StepTimes> finished_;
  absl::Status fault_;
};

absl::Status StreamBackend::Allocate() {
  const auto allocate = [&](Buffer& buffer, const char* what, Memory memory, size_t bytes) {
    absl::StatusOr<Buffer> result = device_->Allocate(memory, std::max<size_t>(bytes, 1));
    if (!result.ok()) {
      return absl::Status(result.status().code(),
                          absl::StrCat("no room for ", what, ": ", result.status().message()));
    }
    buffer = *std::move(result);
    return absl::OkStatus();
  };
  const RowLayout layout = PackedLayout(options_.format).Paged(options_.page_tokens);
  const size_t slots = static_cast<size_t>(layer_slots()) * options_.layers;
  const size_t staging = options_.staging_bytes;
  size_t scratch_bytes = 0;
  for (const Precision precision : kPrecisions) {
    const KernelModel widest = device_->Model(layout, precision, kMaxQueryTokens * kMaxHeads);
    scratch_bytes = std::max<size_t>(scratch_bytes, MaxScratchBytes(layout, widest));
  }
  constexpr Memory kDevice = Memory::kDevice;
  MLA_RETURN_IF_ERROR(allocate(rows_, "the cache", kDevice, slots * layout.data_bytes()));
  MLA_RETURN_IF_ERROR(
      allocate(scales_, "the cache's scales", kDevice, slots * layout.scale_bytes()));
  MLA_RETURN_IF_ERROR(
      allocate(page_table_, "the page table", kDevice, options_.table_entries * sizeof(int32_t)));
  MLA_RETURN_IF_ERROR(allocate(scratch_, "scratch", kDevice, scratch_bytes));
  // On one stream, chunks can share the device's side of the staging.
  const size_t pairs = copy_streams_ ? kSlots : 1;
  const size_t stride = (staging + 255) / 256 * 256;
  MLA_RETURN_IF_ERROR(allocate(device_staging_, "staging", kDevice, 2 * pairs * stride));
  for (size_t i = 0; i < kSlots; ++i) {
    Slot& slot = slots_[i];
    slot.device_input = device_staging_.get() + i % pairs * 2 * stride;
    slot.device_output = slot.device_input + stride;
    MLA_RETURN_IF_ERROR(allocate(slot.input, "staging", Memory::kPinned, staging));
    MLA_RETURN_IF_ERROR(allocate(slot.output, "staging", Memory::kPinned, staging));
    for (std::unique_ptr<Event>& event : slot.events) {
      MLA_ASSIGN_OR_RETURN(event, device_->CreateEvent());
    }
  }
  cache_ = {.rows = rows_.get(),
            .scales = scales_.get(),
            .page_table = reinterpret_cast<int32_t*>(page_table_.get()),
            .layout = layout};
  return absl::OkStatus();
}

absl::Status StreamBackend::StartPrefetch(std::span<const uint8_t> queries) {
  const Slot& slot = slots_[launched_ % kSlots];
  prefetched_ = queries.first(stager_.PrefetchBytes(queries.size()));
  const PinnedCopy copy = {slot.device_input, prefetched_.data(), prefetched_.size()};
  MLA_RETURN_IF_ERROR(slot.events[kStarted]->Record(copy_streams_->in));
  MLA_RETURN_IF_ERROR(device_->CopyPinned(copy_streams_->in, Direction::kToDevice, {&copy, 1}));
  return slot.events[kPrefetched]->Record(copy_streams_->in);
}

absl::Status StreamBackend::Enqueue(const Step& step) {
  stager_.Begin(step, std::exchange(prefetched_, {}));
  do {
    if (launched_ - retired_ == kSlots) {
      MLA_RETURN_IF_ERROR(oldest().events[kCopiedOut]->Wait());
      MLA_RETURN_IF_ERROR(RetireOldest());
    }
    Slot& slot = slots_[launched_ % kSlots];
    stager_.StageNext(slot.input.get(), slot.chunk);
    slot.ends_step = stager_.done();
    if (!slot.ends_step && slot.chunk.input_bytes == 0) {
      return absl::InternalError("staging_bytes is too small for one item on this device");
    }
    slot.copies_in_apart = copy_streams_ && launched_ > retired_;
    slot.copies_out_apart = copy_streams_ && (launched_ > retired_ || !slot.ends_step);
    MLA_RETURN_IF_ERROR(Launch(step, slot));
    ++launched_;
  } while (!stager_.done());
  return absl::OkStatus();
}

absl::Status StreamBackend::Launch(const Step& step, const Slot& slot) {
  const Chunk& chunk = slot.chunk;
  const Stream own = device_->stream();
  const bool prefetched = chunk.prefetched_bytes > 0;
  const Stream in = slot.copies_in_apart ? copy_streams_->in : own;
  const Stream out = slot.copies_out_apart ? copy_streams_->out : own;
  const auto hand_over = [&](Mark ended, Mark started, Stream to) -> absl::Status {
    MLA_RETURN_IF_ERROR(slot.events[ended]->Precede(to));
    return slot.events[started]->Record(to);
  };

  if (!prefetched) MLA_RETURN_IF_ERROR(slot.events[kStarted]->Record(in));
  ListCopies<const uint8_t>(slot.device_input, slot.input.get(), chunk.prefetched_bytes,
                            chunk.input_bytes, chunk.direct_inputs, copies_);
  MLA_RETURN_IF_ERROR(device_->CopyPinned(in, Direction::kToDevice, copies_));
  if (prefetched) MLA_RETURN_IF_ERROR(slot.events[kPrefetched]->Precede(in));
  MLA_RETURN_IF_ERROR(slot.events[kCopiedIn]->Record(in));
  if (slot.copies_in_apart) MLA_RETURN_IF_ERROR(hand_over(kCopiedIn, kKernelsStarted, own));
  MLA_RETURN_IF_ERROR(LaunchKernels(step, slot));
  MLA_RETURN_IF_ERROR(slot.events[kComputed]->Record(own));
  if (slot.copies_out_apart) MLA_RETURN_IF_ERROR(hand_over(kComputed, kCopyOutStarted, out));
  ListCopies(slot.device_output, slot.output.get(), 0, chunk.output_bytes, chunk.direct_outputs,
             copies_);
  MLA_RETURN_IF_ERROR(device_->CopyPinned(out, Direction::kToHost, copies_));
  return slot.events[kCopiedOut]->Record(out);
}

absl::Status StreamBackend::LaunchKernels(const Step& step, const Slot& slot) {
  const Chunk& chunk = slot.chunk;
  const Stream stream = device_->stream();
  if (const Section updates = chunk.table_updates; updates.count > 0) {
    MLA_RETURN_IF_ERROR(device_->UpdateTable(
        stream, {cache_.page_table, InInput<TableUpdate>(slot, updates), updates.count}));
  }
  if (const Section copies = chunk.page_copies; copies.count > 0) {
    MLA_RETURN_IF_ERROR(device_->CopyPages(stream, {cache_, InInput<PageCopy>(slot, copies),
                                                    copies.count, options_.layers, layer_slots()}));
  }
  if (const Section writes = chunk.writes; writes.count > 0) {
    MLA_RETURN_IF_ERROR(device_->WriteRows(
        stream, {cache_, InInput<RowTransfer>(slot, writes), slot.device_input, writes.count}));
  }
  if (const Section reads = chunk.reads; reads.count > 0) {
    MLA_RETURN_IF_ERROR(device_->ReadRows(
        stream, {cache_, InInput<RowTransfer>(slot, reads), slot.device_output, reads.count}));
  }
  if (chunk.splits.count == 0) return absl::OkStatus();
  CacheView cache = CacheFrom(cache_, int64_t{chunk.base_layer} * layer_slots());
  if (const Section lists = chunk.row_lists; lists.count > 0) {
    cache.page_table = reinterpret_cast<int32_t*>(slot.device_input + chunk.listed_rows_offset);
    cache.layout = cache.layout.Paged(1);
    MLA_RETURN_IF_ERROR(device_->LocateRows(
        stream, {cache_, InInput<RowList>(slot, lists), cache.page_table, lists.count}));
  }
  return device_->Attend(
      stream,
      {.cache = cache,
       .plan = {chunk.plan, InInput<Split>(slot, chunk.splits), InInput<Merge>(slot, chunk.merges),
                reinterpret_cast<float*>(scratch_.get())},
       .query = InInput<uint16_t>(slot, chunk.query),
       .query_scales = InInput<float>(slot, chunk.query_scales),
       .visible = InInput<int32_t>(slot, chunk.visible),
       .output = slot.device_output + chunk.output_offset,
       .lse = reinterpret_cast<float*>(slot.device_output + chunk.lse_offset),
       .output_type = OutputType::kBf16,
       .heads = step.heads,
       .softmax_scale = step.softmax_scale,
       .precision = step.precision});
}

absl::Status StreamBackend::RetireFinished() {
  while (finished_.empty() && retired_ < launched_) {
    MLA_ASSIGN_OR_RETURN(const bool done, oldest().events[kCopiedOut]->Done());
    if (!done) break;
    MLA_RETURN_IF_ERROR(RetireOldest());
  }
  return absl::OkStatus();
}

absl::Status StreamBackend::RetireOldest() {
  Slot& slot = oldest();
  const auto add_time = [&](double& total, Mark from, Mark to) -> absl::Status {
    MLA_ASSIGN_OR_RETURN(const double seconds, slot.events[to]->SecondsSince(*slot.events[from]));
    total += seconds;
    return absl::OkStatus();
  };
  MLA_RETURN_IF_ERROR(add_time(times_.copy_in_seconds, kStarted, kCopiedIn));
  MLA_RETURN_IF_ERROR(add_time(times_.kernel_seconds,
                               slot.copies_in_apart ? kKernelsStarted : kCopiedIn, kComputed));
  MLA_RETURN_IF_ERROR(add_time(times_.copy_out_seconds,
                               slot.copies_out_apart ? kCopyOutStarted : kComputed, kCopiedOut));
  for (const Delivery& delivery : slot.chunk.deliveries) {
    std::copy_n(slot.output.get() + delivery.offset, delivery.bytes, delivery.to);
  }
  if (slot.ends_step) finished_.push_back(std::exchange(times_, {}));
  ++retired_;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(std::unique_ptr<Device> device,
                                                       const BackendOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOptions(options));
  auto backend = std::make_unique<StreamBackend>(std::move(device), options);
  MLA_RETURN_IF_ERROR(backend->Allocate());
  return backend;
}

}  // namespace mla
