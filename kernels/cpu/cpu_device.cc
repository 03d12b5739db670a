#include "kernels/cpu/cpu_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/host_limits.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/merge.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/portable/host.h"
#include "kernels/portable/launch.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/shapes.h"

namespace mla::cpu {
namespace {

constexpr int kMaxThreads = 1024;

// Treats subnormal floats as zero while it lives: peaked scores make many of them, and Intel cores
// take over a hundred cycles for each.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(kMaskedAndFlushing); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr uint32_t kMaskedAndFlushing = 0x9fc0;
  const uint32_t saved_ = __builtin_ia32_stmxcsr();
#endif
};

class ClockEvent final : public Event {
 public:
  absl::Status Record(Stream /*stream*/) override {
    time_ = std::chrono::steady_clock::now();
    return absl::OkStatus();
  }
  absl::StatusOr<bool> Done() override { return true; }
  absl::Status Wait() override { return absl::OkStatus(); }
  absl::StatusOr<double> SecondsSince(const Event& earlier) override {
    return std::chrono::duration<double>(time_ - static_cast<const ClockEvent&>(earlier).time_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(const KernelSet& kernels, std::unique_ptr<ThreadPool> pool, size_t memory_bytes)
      : kernels_(kernels),
        float_kernels_(kernels.in_floats == nullptr ? kernels : *kernels.in_floats),
        scratch_bytes_(std::max(kernels.scratch_bytes, float_kernels_.scratch_bytes)),
        info_{.backend = "cpu",
              .device_name = ProcessorName(),
              .kernels = kernels.name,
              .capabilities = {.host_memory = true}},
        pool_(std::move(pool)),
        free_bytes_(memory_bytes),
        unclaimed_(pool_->threads()) {}

  absl::Status AllocateScratch() {
    MLA_ASSIGN_OR_RETURN(scratch_, Allocate(Memory::kDevice, pool_->threads() * scratch_bytes_));
    return absl::OkStatus();
  }

  const DeviceInfo& info() const override { return info_; }
  Stream stream() const override { return {}; }

  // row_ns was measured on Zen 3 (portable, AVX2), Zen 5 (AVX-512 BF16) and Emerald Rapids (AMX).
  // All other times are guesses.
  KernelModel Model(const RowLayout& layout, Precision /*precision*/,
                    int32_t max_queries) const override {
    constexpr int kTileRows = 32;
    constexpr float kMemoryBytesPerNs = 100;
    const int panels = std::clamp((max_queries + kPanelQueries - 1) / kPanelQueries, 1,
                                  kernels_.group_queries / kPanelQueries);
    return {
        .workers = pool_->threads(),
        .tile_rows = kTileRows,
        .group_queries = panels * kPanelQueries,
        .tile_ns = kTileRows * panels * kernels_.row_ns,
        .memory_tile_ns = static_cast<float>(kTileRows * layout.row_bytes()) / kMemoryBytesPerNs,
        .split_ns = 8000 * panels,
        .merge_ns = 3000,
        .partial_ns = 1000.0f * panels};
  }

  absl::StatusOr<size_t> FreeBytes() const override { return free_bytes_; }

  // Pages are committed when first touched, so the system would grant far more than it can keep.
  absl::StatusOr<Buffer> Allocate(Memory /*memory*/, size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1);
    void* address = bytes > free_bytes_ ? MAP_FAILED
                                        : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "cannot allocate ", bytes, " bytes of host memory: at most ", free_bytes_, " are left"));
    }
    madvise(address, bytes, MADV_HUGEPAGE);  // Only a hint.
    free_bytes_ -= bytes;
    return Buffer(static_cast<uint8_t*>(address), [this, bytes](uint8_t* data) {
      munmap(data, bytes);
      free_bytes_ += bytes;
    });
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<ClockEvent>();
  }

  absl::Status CopyToDevice(Stream /*stream*/, void* to, const void* from, size_t bytes) override {
    std::copy_n(static_cast<const uint8_t*>(from), bytes, static_cast<uint8_t*>(to));
    return absl::OkStatus();
  }
  absl::Status CopyToHost(Stream stream, void* to, const void* from, size_t bytes) override {
    return CopyToDevice(stream, to, from, bytes);
  }
  absl::Status Fill(Stream /*stream*/, void* to, uint8_t value, size_t bytes) override {
    std::fill_n(static_cast<uint8_t*>(to), bytes, value);
    return absl::OkStatus();
  }
  absl::Status Synchronize(Stream /*stream*/) override { return absl::OkStatus(); }

  absl::StatusOr<Buffer> Pin(std::span<uint8_t> memory) override {
    return Buffer(memory.data(), [](uint8_t* /*data*/) {});
  }
  size_t min_pinned_copy_bytes() const override { return 0; }

  absl::Status UpdateTable(Stream /*stream*/, const UpdateTableArgs& args) override {
    for (int i = 0; i < args.count; ++i) {
      args.page_table[args.updates[i].entry] = args.updates[i].page;
    }
    return absl::OkStatus();
  }

  absl::Status CopyPages(Stream /*stream*/, const CopyPagesArgs& args) override {
    const CacheView& cache = args.cache;
    const RowLayout& layout = cache.layout;
    ForEach(args.count * args.layers, /*grain=*/8, [&](int i) {
      const PageCopy copy = args.copies[i / args.layers];
      const int64_t layer_base = int64_t{i % args.layers} * args.layer_slots;
      const int64_t from = layer_base + SlotInPage(layout, copy.from, 0);
      const int64_t to = layer_base + SlotInPage(layout, copy.to, 0);
      const int rows = layout.page_tokens();
      std::copy_n(cache.DataOf(from), rows * layout.data_bytes(), cache.DataOf(to));
      std::copy_n(cache.ScalesOf(from), rows * layout.scale_bytes(), cache.ScalesOf(to));
    });
    return absl::OkStatus();
  }

  absl::Status WriteRows(Stream /*stream*/, const TransferArgs& args) override {
    ForEachRow(args, [&](const RowTransfer& transfer, uint8_t* data, uint8_t* scales) {
      StoreRow(args.cache.layout.format, data, scales, transfer.dtype,
               args.buffer + transfer.data_offset, args.buffer + transfer.scale_offset,
               args.cache.layout);
    });
    return absl::OkStatus();
  }

  absl::Status ReadRows(Stream /*stream*/, const TransferArgs& args) override {
    ForEachRow(args, [&](const RowTransfer& transfer, uint8_t* data, uint8_t* scales) {
      std::copy_n(data, args.cache.layout.data_bytes(), args.buffer + transfer.data_offset);
      std::copy_n(scales, args.cache.layout.scale_bytes(), args.buffer + transfer.scale_offset);
    });
    return absl::OkStatus();
  }

  absl::Status LocateRows(Stream /*stream*/, const LocateRowsArgs& args) override {
    ForEach(args.count, /*grain=*/16, [&](int i) {
      const RowList list = args.lists[i];
      for (int32_t& row : std::span(args.rows + list.first, list.count)) {
        row = static_cast<int32_t>(SlotOf(args.cache, {list.table_begin, 0}, row));
      }
    });
    return absl::OkStatus();
  }

  absl::Status Attend(Stream stream, const AttendArgs& args) override {
    return AttendForeign(stream, args, ForeignCache::kNone);
  }

  absl::Status AttendForeign(Stream /*stream*/, const AttendArgs& args,
                             ForeignCache rows) override {
    const int workers = args.plan.worker_count;
    if (std::ssize(unclaimed_) < workers) unclaimed_ = std::vector<std::atomic<int32_t>>(workers);
    for (int worker = 0; worker < workers; ++worker) unclaimed_[worker] = worker;
    // Cores differ in speed, by design or by their neighbours' load. So a thread that has finished
    // its worker's splits goes on to those that others have not begun.
    pool_->Run(workers, [&](int first, int thread) {
      for (int i = 0; i < workers; ++i) AttendSplits(args, rows, (first + i) % workers, thread);
    });
    ForEach(args.plan.merge_count * args.plan.group_queries, /*grain=*/8, [&](int i) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Merge& merge = args.plan.merges[i / args.plan.group_queries];
      const int query = i % args.plan.group_queries;
      if (query < merge.query_count) MergeQuery(args, merge, query);
    });
    return absl::OkStatus();
  }

  // Every thread can take a part of every token, so one long token keeps them all busy.
  absl::Status ChooseRows(Stream stream, const ChooseRowsArgs& args) override {
    const int threads = pool_->threads();
    const int32_t blocks = threads * std::clamp(args.tokens, 4, 256);
    return portable::ChooseRows(*this, stream, args, blocks, [&](const portable::ScoreArgs& score) {
      pool_->Run(score.blocks(), [&](int block, int thread) {
        const int32_t token = score.TokenOf(block);
        const portable::RowRange rows = score.RowsOf(block, args.visible[token]);
        if (rows.begin == rows.end) return;
        [[maybe_unused]] const FlushSubnormals flush;
        kernels_.score_keys(args, token, rows, ScratchOf(thread));
      });
      return absl::OkStatus();
    });
  }

  absl::Status RunPortable(Stream /*stream*/, PortableKernel kernel, int32_t blocks,
                           const void* args) override {
    portable::WithKernel(kernel, [&]<typename Kernel>() {
      const int grain = requires { Kernel::kLongBlocks; } ? 1 : 32;
      ForEach(blocks, grain, [&](int block) {
        portable::RunOnHost<Kernel>(block, *static_cast<const typename Kernel::Args*>(args));
      });
    });
    return absl::OkStatus();
  }

  // One load brings in a whole cache line.
  absl::Status StreamRead(Stream /*stream*/, const void* from, size_t bytes) override {
    constexpr size_t kLineBytes = 64;
    const int threads = pool_->threads();
    pool_->Run(threads, [&](int part, int /*thread*/) {
      const size_t end = bytes * (part + 1) / threads;
      for (size_t at = bytes * part / threads; at < end; at += kLineBytes) {
        static_cast<const volatile uint8_t*>(from)[at];
      }
    });
    return absl::OkStatus();
  }

 private:
  void* ScratchOf(int thread) const { return scratch_.get() + thread * scratch_bytes_; }

  void AttendSplits(const AttendArgs& args, ForeignCache rows, int worker, int thread) {
    std::atomic<int32_t>& unclaimed = unclaimed_[worker];
    for (int32_t split = unclaimed; split != kNoSplit; split = unclaimed) {
      if (!unclaimed.compare_exchange_weak(split, args.plan.splits[split].next)) continue;
      [[maybe_unused]] const FlushSubnormals flush;
      AttendInGroups(args, args.plan.splits[split], rows, ScratchOf(thread));
    }
  }

  // The plan's groups suit `kernels_`, and those of `float_kernels_` may be smaller.
  void AttendInGroups(const AttendArgs& args, const Split& split, ForeignCache rows,
                      void* scratch) const {
    const bool fits_bf16 =
        rows == ForeignCache::kNone && args.cache.layout.format != KvFormat::kFlashMla;
    const KernelSet& kernels = fits_bf16 ? kernels_ : float_kernels_;
    for (int first = 0; first < split.query_count; first += kernels.group_queries) {
      Split group = split;
      group.query_begin += first;
      group.query_count = std::min(split.query_count - first, kernels.group_queries);
      if (split.partial != kUnsplit) group.partial += first;
      kernels.attend(args, group, rows, scratch);
    }
  }

  // Calls `visit` with each of [0, count), giving a thread `grain` of them at a time.
  template <typename Visit>
  void ForEach(int count, int grain, const Visit& visit) {
    if (count == 0) return;
    pool_->Run((count - 1) / grain + 1, [&](int task, int /*thread*/) {
      for (int i = task * grain; i < std::min(count, (task + 1) * grain); ++i) visit(i);
    });
  }

  // Calls `visit` with each transfer and the place of its row in the cache.
  template <typename Visit>
  void ForEachRow(const TransferArgs& args, const Visit& visit) {
    const CacheView& cache = args.cache;
    ForEach(args.count, /*grain=*/64, [&](int i) {
      const RowTransfer& transfer = args.transfers[i];
      const int64_t slot = SlotOf(cache, transfer.map, transfer.row);
      visit(transfer, cache.DataOf(slot), cache.ScalesOf(slot));
    });
  }

  const KernelSet& kernels_;
  const KernelSet& float_kernels_;
  const size_t scratch_bytes_;  // Of a thread.
  const DeviceInfo info_;
  const std::unique_ptr<ThreadPool> pool_;
  size_t free_bytes_;
  Buffer scratch_;                               // [threads, scratch_bytes_]
  std::vector<std::atomic<int32_t>> unclaimed_;  // [workers]: the first split not yet begun.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenDeviceWith(const KernelSet& kernels, int32_t threads) {
  if (threads < 0 || threads > kMaxThreads) {
    return absl::InvalidArgumentError(
        absl::StrCat("cpu_threads is ", threads, ", expected 0 to ", kMaxThreads));
  }
  const HostLimits limits = ProcessLimits();
  if (threads == 0) threads = std::min<int64_t>(limits.cores, kMaxThreads);
  MLA_ASSIGN_OR_RETURN(auto pool, ThreadPool::Create(threads));
  auto device = std::make_unique<CpuDevice>(kernels, std::move(pool), limits.memory_bytes);
  MLA_RETURN_IF_ERROR(device->AllocateScratch());
  return device;
}

}  // namespace mla::cpu
