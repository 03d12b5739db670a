#include "server/executor/backend.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "kernels/base/status_macros.h"
#include "server/executor/host_tier.h"
#include "server/executor/launcher.h"
#include "server/executor/pools.h"
#include "server/executor/staging.h"

namespace mla {
namespace {

// One's chunks run, one's wait behind them, and a third is being filled.
constexpr int kStagingBuffers = 3;
// So that two steps' pieces never wait for the host.
constexpr int kChunksInFlight = 2 * Stager::kMaxPieces;

size_t AlignedForBuffer(size_t bytes) { return (bytes + 255) / 256 * 256; }

class StreamBackend final : public Backend {
 public:
  StreamBackend(std::unique_ptr<Device> device, const BackendOptions& options)
      : device_(std::move(device)),
        has_copy_streams_(device_->copy_streams().has_value()),
        options_(options),
        stager_(*device_, options),
        pools_(*device_, options),
        launcher_(*device_, pools_),
        host_tier_(*device_, options) {}

  ~StreamBackend() override {
    // Queued work still uses the buffers. After a fault it may never finish.
    for (; fault_.ok() && retired_ < launched_; ++retired_) {
      fault_ = oldest().marks[ChunkMarks::kCopiedOut].Wait();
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
    const bool has_room =
        next_staging().free_after <= retired_ && launched_ - retired_ < kChunksInFlight;
    if (fault_.ok() && has_copy_streams_ && has_room && host_tier_.backlog().empty()) {
      fault_ = StartPrefetch(queries);
    }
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
  // The pieces of one step share it, while they fit.
  struct Staging {
    Buffer input;
    Buffer output;
    uint8_t* device_input = nullptr;
    uint8_t* device_output = nullptr;
    uint64_t free_after = 0;  // So many chunks have been retired.
  };

  struct Carrier : Flight {
    bool ends_step = false;
    int32_t empty_steps = 0;  // That follow it, and have nothing but moves of pages.
  };

  absl::Status StartPrefetch(std::span<const uint8_t> queries);
  absl::Status Enqueue(const Step& step);
  absl::Status QueuePages(const Step& step);
  absl::Status FinishTrips(HostTier::Trips trips);
  Load LoadFor(bool spares_last_attention) const;
  absl::Status WaitUntilAtMost(uint64_t chunks_in_flight);
  absl::Status RetireFinished(bool all);  // Otherwise only until a step has finished.
  absl::Status ReadMarks();
  absl::Status RetireOldest();

  Staging& next_staging() { return staging_[stagings_used_ % kStagingBuffers]; }
  Carrier& carrier_of(uint64_t chunk) { return carriers_[chunk % carriers_.size()]; }
  Carrier& oldest() { return carrier_of(retired_); }

  const std::unique_ptr<Device> device_;
  const bool has_copy_streams_;
  const BackendOptions options_;
  Stager stager_;

  Pools pools_;
  Launcher launcher_;
  HostTier host_tier_;
  Buffer device_staging_;

  std::array<Staging, kStagingBuffers> staging_;
  uint64_t stagings_used_ = 0;
  // The last retired chunk's marks are kept, since the next one's are read against them.
  std::array<Carrier, kChunksInFlight + 1> carriers_;
  StageClock clock_;
  std::span<const uint8_t> prefetched_;  // For the next step.
  uint64_t launched_ = 0;                // Counts of chunks.
  uint64_t read_ = 0;                    // Whose marks have been read to kComputed.
  uint64_t retired_ = 0;
  uint64_t before_last_step_ = 0;
  bool last_step_spared_ = false;  // A prefetch goes by it, since the layers of a token are alike.
  StepTimes times_;                // Of the retired chunks of the oldest unfinished step.
  std::deque<StepTimes> finished_;
  absl::Status fault_;
};

absl::Status StreamBackend::Allocate() {
  MLA_RETURN_IF_ERROR(pools_.Allocate(host_tier_));
  MLA_RETURN_IF_ERROR(host_tier_.Allocate());
  const size_t bytes = options_.staging_bytes;
  // On one stream, chunks can share the device's side of the staging.
  const size_t pairs = has_copy_streams_ ? kStagingBuffers : 1;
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
  for (Carrier& carrier : carriers_) MLA_RETURN_IF_ERROR(carrier.marks.Create(*device_));
  return launcher_.Allocate();
}

// A step spares only the last one's attention, so all before that must have finished.
Load StreamBackend::LoadFor(bool spares_last_attention) const {
  if (launched_ == retired_) return Load::kIdle;
  return spares_last_attention && retired_ >= before_last_step_ ? Load::kBusyApart : Load::kBusy;
}

absl::Status StreamBackend::StartPrefetch(std::span<const uint8_t> queries) {
  prefetched_ = queries.first(stager_.PrefetchBytes(queries.size(), LoadFor(last_step_spared_)));
  if (prefetched_.empty()) return absl::OkStatus();
  return launcher_.Prefetch({next_staging().device_input, prefetched_.data(), prefetched_.size()},
                            carrier_of(launched_).marks);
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
      ++carrier_of(launched_ - 1).empty_steps;
    }
    return absl::OkStatus();
  }
  const bool was_busy = launched_ > retired_;
  stager_.Begin(step, std::exchange(prefetched_, {}), LoadFor(step.spares_last_attention));
  MLA_RETURN_IF_ERROR(launcher_.BeginStep(/*waits=*/was_busy && !stager_.overlaps()));
  before_last_step_ = launched_;
  last_step_spared_ = step.spares_last_attention;
  const size_t bytes = options_.staging_bytes;
  Staging* staging = nullptr;
  size_t used = bytes;
  do {
    if (used + std::max<size_t>(bytes / 2, kMinStagingBytes) > bytes) {
      staging = &next_staging();
      ++stagings_used_;
      used = 0;
      MLA_RETURN_IF_ERROR(WaitUntilAtMost(launched_ - staging->free_after));
    }
    MLA_RETURN_IF_ERROR(WaitUntilAtMost(kChunksInFlight - 1));
    Carrier& carrier = carrier_of(launched_);
    carrier.input = staging->input.get() + used;
    carrier.output = staging->output.get() + used;
    carrier.device_input = staging->device_input + used;
    carrier.device_output = staging->device_output + used;
    used += AlignedForBuffer(stager_.StageNext(carrier.input, bytes - used, carrier.chunk));
    carrier.ends_step = stager_.done();
    if (!carrier.ends_step && carrier.chunk.input_bytes == 0) {
      return absl::InternalError("staging_bytes is too small for one item on this device");
    }
    carrier.marks.follows_another = launched_ > retired_;
    carrier.marks.copies_out_apart = has_copy_streams_ && (was_busy || !carrier.ends_step);
    MLA_RETURN_IF_ERROR(launcher_.Launch(step, carrier));
    staging->free_after = ++launched_;
  } while (!stager_.done());
  return absl::OkStatus();
}

absl::Status StreamBackend::WaitUntilAtMost(uint64_t chunks_in_flight) {
  while (launched_ - retired_ > chunks_in_flight) {
    MLA_RETURN_IF_ERROR(oldest().marks[ChunkMarks::kCopiedOut].Wait());
    MLA_RETURN_IF_ERROR(RetireOldest());
  }
  return absl::OkStatus();
}

absl::Status StreamBackend::RetireFinished(bool all) {
  while ((all || finished_.empty()) && retired_ < launched_) {
    MLA_ASSIGN_OR_RETURN(const bool done, oldest().marks[ChunkMarks::kCopiedOut].Done());
    if (done) {
      MLA_RETURN_IF_ERROR(RetireOldest());
      continue;
    }
    if (read_ == launched_) break;
    MLA_ASSIGN_OR_RETURN(const bool computed,
                         carrier_of(read_).marks[ChunkMarks::kComputed].Done());
    if (!computed) break;
    MLA_RETURN_IF_ERROR(ReadMarks());
  }
  return absl::OkStatus();
}

absl::Status StreamBackend::ReadMarks() {
  const ChunkMarks& previous = carrier_of(read_ + kChunksInFlight).marks;
  return carrier_of(read_++).marks.ReadToComputed(previous);
}

absl::Status StreamBackend::RetireOldest() {
  Carrier& carrier = oldest();
  if (read_ == retired_) {
    // Those copies wait for the kernels, but not for the mark after them.
    if (carrier.marks.copies_out_apart)
      MLA_RETURN_IF_ERROR(carrier.marks[ChunkMarks::kComputed].Wait());
    MLA_RETURN_IF_ERROR(ReadMarks());
  }
  MLA_RETURN_IF_ERROR(clock_.AddTimes(carrier.marks, times_));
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
