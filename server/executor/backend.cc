#include "server/executor/backend.h"

#include <algorithm>
#include <array>
#include <deque>
#include <type_traits>

#include "kernels/base/status_macros.h"
#include "server/executor/host_tier.h"
#include "server/executor/pools.h"
#include "server/executor/staging.h"

namespace mla {
namespace {

// One's chunks run, one's wait behind them, and a third is being filled.
constexpr int kStagingBuffers = 3;
// So that two steps' pieces never wait for the host.
constexpr int kChunksInFlight = 2 * Stager::kMaxPieces;

size_t AlignedForBuffer(size_t bytes) { return (bytes + 255) / 256 * 256; }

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

// Each chunk is its copies in, its kernels, and its copies out. Copies that have no neighbour's
// kernels to run beside stay on their kernels' stream, since a change of streams costs time. That
// is the device's own, but for every other piece of a large step's attention.
class StreamBackend final : public Backend {
 public:
  StreamBackend(std::unique_ptr<Device> device, const BackendOptions& options)
      : device_(std::move(device)),
        copy_streams_(device_->copy_streams()),
        second_stream_(device_->second_stream().value_or(device_->stream())),
        options_(options),
        stager_(*device_, options),
        pools_(*device_, options),
        host_tier_(*device_, options) {}

  ~StreamBackend() override {
    // Queued work still uses the buffers. After a fault it may never finish.
    for (; fault_.ok() && retired_ < launched_; ++retired_) {
      fault_ = oldest().events[kCopiedOut]->Wait();
    }
    if (fault_.ok()) fault_ = host_tier_.WaitForStarted();
  }

  absl::Status Allocate();

  const DeviceInfo& info() const override { return device_->info(); }

  KernelModel Model(Precision precision, int32_t queries) const override {
    return device_->Model(options_.rows(), precision, queries);
  }

  absl::StatusOr<Buffer> Pin(std::span<uint8_t> memory) override { return device_->Pin(memory); }

  std::span<uint8_t> docks() override { return host_tier_.docks(); }

  void Prefetch(std::span<const uint8_t> queries) override {
    const bool idle = launched_ == retired_ && host_tier_.backlog().empty();
    if (fault_.ok() && copy_streams_ && idle) fault_ = StartPrefetch(queries);
  }

  absl::Status Submit(const Step& step) override {
    if (fault_.ok()) fault_ = Enqueue(step);
    return fault_;
  }

  absl::StatusOr<PageBacklog> MovePages() override {
    if (fault_.ok()) fault_ = host_tier_.Advance(retired_);
    MLA_RETURN_IF_ERROR(fault_);
    return host_tier_.backlog();
  }

  absl::StatusOr<std::optional<StepTimes>> Poll() override {
    if (fault_.ok()) fault_ = RetireFinished(/*all=*/false);
    MLA_RETURN_IF_ERROR(fault_);
    if (finished_.empty()) return std::nullopt;
    StepTimes times = finished_.front();
    times.tier_seconds = host_tier_.TakeSeconds();
    finished_.pop_front();
    return times;
  }

 private:
  enum Mark { kStarted, kPrefetched, kCopiedIn, kComputed, kCopiedOut, kMarks };

  // The pieces of one step share it, while they fit.
  struct Staging {
    Buffer input;
    Buffer output;
    uint8_t* device_input = nullptr;
    uint8_t* device_output = nullptr;
    uint64_t free_after = 0;  // So many chunks have been retired.
  };

  // Takes one chunk to the device and back.
  struct Carrier {
    uint8_t* input = nullptr;  // These four lie in a Staging.
    uint8_t* output = nullptr;
    uint8_t* device_input = nullptr;
    uint8_t* device_output = nullptr;
    std::array<std::unique_ptr<Event>, kMarks> events;
    Chunk chunk;
    bool ends_step = false;
    int32_t empty_steps = 0;       // That follow it, and have nothing but moves of pages.
    bool copies_in_apart = false;  // On a stream of their own, as opposed to the kernels'.
    bool copies_out_apart = false;
  };

  absl::Status StartPrefetch(std::span<const uint8_t> queries);
  absl::Status Enqueue(const Step& step);
  absl::Status QueuePages(const Step& step);
  absl::Status FinishTrips(HostTier::Trips trips);
  absl::Status Launch(const Step& step, const Carrier& carrier);
  absl::Status Order(Stream first, Stream then);
  absl::Status WaitUntilAtMost(uint64_t chunks_in_flight);
  absl::Status RetireFinished(bool all);  // Otherwise only until a step has finished.
  absl::Status RetireOldest();

  Staging& next_staging() { return staging_[stagings_used_ % kStagingBuffers]; }
  Carrier& oldest() { return carriers_[retired_ % kChunksInFlight]; }

  const std::unique_ptr<Device> device_;
  const std::optional<CopyStreams> copy_streams_;
  const Stream second_stream_;
  const BackendOptions options_;
  Stager stager_;

  Pools pools_;
  HostTier host_tier_;
  Buffer device_staging_;

  std::array<Staging, kStagingBuffers> staging_;
  uint64_t stagings_used_ = 0;
  std::array<Carrier, kChunksInFlight> carriers_;
  // The retired chunks' last events on their kernels' streams, and on that of the copies out.
  std::unique_ptr<Event> last_on_own_;
  std::unique_ptr<Event> last_on_out_;
  bool has_last_on_out_ = false;
  std::unique_ptr<Event> ordering_;
  std::vector<PinnedCopy> copies_;
  std::span<const uint8_t> prefetched_;  // For the next step.
  uint64_t launched_ = 0;                // Counts of chunks.
  uint64_t retired_ = 0;
  StepTimes times_;  // Of the retired chunks of the oldest unfinished step.
  std::deque<StepTimes> finished_;
  absl::Status fault_;
};

absl::Status StreamBackend::Allocate() {
  MLA_RETURN_IF_ERROR(pools_.Allocate(host_tier_));
  MLA_RETURN_IF_ERROR(host_tier_.Allocate());
  const size_t bytes = options_.staging_bytes;
  // On one stream, chunks can share the device's side of the staging.
  const size_t pairs = copy_streams_ ? kStagingBuffers : 1;
  const size_t stride = AlignedForBuffer(bytes);
  MLA_RETURN_IF_ERROR(
      AllocateInto(*device_, device_staging_, "staging", Memory::kDevice, 2 * pairs * stride));
  for (size_t i = 0; i < kStagingBuffers; ++i) {
    Staging& staging = staging_[i];
    staging.device_input = device_staging_.get() + i % pairs * 2 * stride;
    staging.device_output = staging.device_input + stride;
    MLA_RETURN_IF_ERROR(AllocateInto(*device_, staging.input, "staging", Memory::kPinned, bytes));
    MLA_RETURN_IF_ERROR(AllocateInto(*device_, staging.output, "staging", Memory::kPinned, bytes));
  }
  for (Carrier& carrier : carriers_) {
    for (std::unique_ptr<Event>& event : carrier.events) {
      MLA_ASSIGN_OR_RETURN(event, device_->CreateEvent());
    }
  }
  for (std::unique_ptr<Event>* event : {&last_on_own_, &last_on_out_, &ordering_}) {
    MLA_ASSIGN_OR_RETURN(*event, device_->CreateEvent());
  }
  return absl::OkStatus();
}

absl::Status StreamBackend::StartPrefetch(std::span<const uint8_t> queries) {
  const Carrier& carrier = carriers_[launched_ % kChunksInFlight];
  prefetched_ = queries.first(stager_.PrefetchBytes(queries.size()));
  const PinnedCopy copy = {next_staging().device_input, prefetched_.data(), prefetched_.size()};
  MLA_RETURN_IF_ERROR(carrier.events[kStarted]->Record(copy_streams_->in));
  MLA_RETURN_IF_ERROR(device_->CopyPinned(copy_streams_->in, Direction::kToDevice, {&copy, 1}));
  return carrier.events[kPrefetched]->Record(copy_streams_->in);
}

absl::Status StreamBackend::FinishTrips(HostTier::Trips trips) {
  while (!host_tier_.HasFinished(trips)) {
    MLA_RETURN_IF_ERROR(RetireFinished(/*all=*/true));
    MLA_RETURN_IF_ERROR(host_tier_.Advance(retired_));
  }
  return absl::OkStatus();
}

absl::Status StreamBackend::QueuePages(const Step& step) {
  for (const auto [from, to] : step.berth_copies) {
    MLA_RETURN_IF_ERROR(FinishTrips(host_tier_.queued()));
    std::ranges::copy(host_tier_.Berth(from), host_tier_.Berth(to).begin());
  }
  host_tier_.Queue(step, launched_);
  return FinishTrips(host_tier_.NeededBy(step));
}

absl::Status StreamBackend::Enqueue(const Step& step) {
  if (step.moves_pages() || !host_tier_.backlog().empty()) MLA_RETURN_IF_ERROR(QueuePages(step));
  if (step.moves_pages() && !step.has_kernels() && prefetched_.empty()) {
    if (launched_ == retired_) {
      finished_.emplace_back();
    } else {
      ++carriers_[(launched_ - 1) % kChunksInFlight].empty_steps;
    }
    return absl::OkStatus();
  }
  const bool was_busy = launched_ > retired_;
  stager_.Begin(step, std::exchange(prefetched_, {}), was_busy);
  const size_t bytes = options_.staging_bytes;
  Staging* staging = nullptr;
  size_t used = bytes;
  bool used_second_stream = false;
  do {
    if (used + std::max<size_t>(bytes / 2, kMinStagingBytes) > bytes) {
      staging = &next_staging();
      ++stagings_used_;
      used = 0;
      MLA_RETURN_IF_ERROR(WaitUntilAtMost(launched_ - staging->free_after));
    }
    MLA_RETURN_IF_ERROR(WaitUntilAtMost(kChunksInFlight - 1));
    Carrier& carrier = carriers_[launched_ % kChunksInFlight];
    carrier.input = staging->input.get() + used;
    carrier.output = staging->output.get() + used;
    carrier.device_input = staging->device_input + used;
    carrier.device_output = staging->device_output + used;
    used += AlignedForBuffer(stager_.StageNext(carrier.input, bytes - used, carrier.chunk));
    carrier.ends_step = stager_.done();
    if (!carrier.ends_step && carrier.chunk.input_bytes == 0) {
      return absl::InternalError("staging_bytes is too small for one item on this device");
    }
    carrier.copies_in_apart = copy_streams_ && launched_ > retired_;
    carrier.copies_out_apart = copy_streams_ && (was_busy || !carrier.ends_step);
    MLA_RETURN_IF_ERROR(Launch(step, carrier));
    staging->free_after = ++launched_;
    used_second_stream |= carrier.chunk.on_second_stream;
  } while (!stager_.done());
  // The next step may give these rows' pages a new use.
  return used_second_stream ? Order(second_stream_, device_->stream()) : absl::OkStatus();
}

absl::Status StreamBackend::Order(Stream first, Stream then) {
  MLA_RETURN_IF_ERROR(ordering_->Record(first));
  return ordering_->Precede(then);
}

absl::Status StreamBackend::Launch(const Step& step, const Carrier& carrier) {
  const Chunk& chunk = carrier.chunk;
  const Stream own = chunk.on_second_stream ? second_stream_ : device_->stream();
  const StagedChunk staged = {chunk, carrier.device_input, carrier.device_output, own};
  const bool prefetched = chunk.prefetched_bytes > 0;
  const Stream in = carrier.copies_in_apart ? copy_streams_->in : own;
  const Stream out = carrier.copies_out_apart ? copy_streams_->out : own;

  if (!prefetched) MLA_RETURN_IF_ERROR(carrier.events[kStarted]->Record(in));
  ListCopies<const uint8_t>(carrier.device_input, carrier.input, chunk.prefetched_bytes,
                            chunk.input_bytes, chunk.direct_inputs, copies_);
  MLA_RETURN_IF_ERROR(device_->CopyPinned(in, Direction::kToDevice, copies_));
  if (!prefetched) MLA_RETURN_IF_ERROR(carrier.events[kCopiedIn]->Record(in));
  if (carrier.copies_in_apart) MLA_RETURN_IF_ERROR(carrier.events[kCopiedIn]->Precede(own));
  MLA_RETURN_IF_ERROR(pools_.LaunchRowKernels(staged));
  if (chunk.starts_turns) MLA_RETURN_IF_ERROR(Order(own, second_stream_));
  if (prefetched) {  // The device was idle. Its row kernels run during the copy, and count as that.
    MLA_RETURN_IF_ERROR(carrier.events[kPrefetched]->Precede(own));
    MLA_RETURN_IF_ERROR(carrier.events[kCopiedIn]->Record(own));
  }
  MLA_RETURN_IF_ERROR(pools_.LaunchAttention(step, staged));
  MLA_RETURN_IF_ERROR(carrier.events[kComputed]->Record(own));
  if (carrier.copies_out_apart) MLA_RETURN_IF_ERROR(carrier.events[kComputed]->Precede(out));
  ListCopies(carrier.device_output, carrier.output, 0, chunk.output_bytes, chunk.direct_outputs,
             copies_);
  MLA_RETURN_IF_ERROR(device_->CopyPinned(out, Direction::kToHost, copies_));
  return carrier.events[kCopiedOut]->Record(out);
}

absl::Status StreamBackend::WaitUntilAtMost(uint64_t chunks_in_flight) {
  while (launched_ - retired_ > chunks_in_flight) {
    MLA_RETURN_IF_ERROR(oldest().events[kCopiedOut]->Wait());
    MLA_RETURN_IF_ERROR(RetireOldest());
  }
  return absl::OkStatus();
}

absl::Status StreamBackend::RetireFinished(bool all) {
  while ((all || finished_.empty()) && retired_ < launched_) {
    MLA_ASSIGN_OR_RETURN(const bool done, oldest().events[kCopiedOut]->Done());
    if (!done) break;
    MLA_RETURN_IF_ERROR(RetireOldest());
  }
  return absl::OkStatus();
}

absl::Status StreamBackend::RetireOldest() {
  Carrier& carrier = oldest();
  // A stage that has changed streams starts when both its chunk and that stream are ready.
  const auto add_time = [&](double& total, Mark from, Mark to, const Event* stream_ready) {
    MLA_ASSIGN_OR_RETURN(double seconds, carrier.events[to]->SecondsSince(*carrier.events[from]));
    if (stream_ready != nullptr) {
      MLA_ASSIGN_OR_RETURN(const double most, carrier.events[to]->SecondsSince(*stream_ready));
      seconds = std::min(seconds, std::max(most, 0.0));  // A piece may pass the one before.
    }
    total += seconds;
    return absl::OkStatus();
  };
  MLA_RETURN_IF_ERROR(add_time(times_.copy_in_seconds, kStarted, kCopiedIn, nullptr));
  MLA_RETURN_IF_ERROR(add_time(times_.kernel_seconds, kCopiedIn, kComputed,
                               carrier.copies_in_apart ? last_on_own_.get() : nullptr));
  MLA_RETURN_IF_ERROR(
      add_time(times_.copy_out_seconds, kComputed, kCopiedOut,
               carrier.copies_out_apart && has_last_on_out_ ? last_on_out_.get() : nullptr));
  if (carrier.copies_out_apart) {
    last_on_own_.swap(carrier.events[kComputed]);
    last_on_out_.swap(carrier.events[kCopiedOut]);
    has_last_on_out_ = true;
  } else {
    last_on_own_.swap(carrier.events[kCopiedOut]);
  }
  for (const Delivery& delivery : carrier.chunk.deliveries) {
    std::copy_n(carrier.output + delivery.offset, delivery.bytes, delivery.to);
  }
  if (carrier.ends_step) finished_.push_back(std::exchange(times_, {}));
  finished_.resize(finished_.size() + std::exchange(carrier.empty_steps, 0));
  ++retired_;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(std::unique_ptr<Device> device,
                                                       const BackendOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOptions(options));
  for (const PoolOptions& pool : options.pools()) {
    if (pool.attended)
      MLA_RETURN_IF_ERROR(CheckHasShape("a pool's row width", pool.rows, pool.rows.format));
  }
  auto backend = std::make_unique<StreamBackend>(std::move(device), options);
  MLA_RETURN_IF_ERROR(backend->Allocate());
  return backend;
}

}  // namespace mla
