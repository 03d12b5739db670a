#include "server/start_backend.h"

#include <sys/resource.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/measure_costs.h"
#include "kernels/self_test.h"
#include "server/cache/cache_layout.h"
#include "server/memory/call_memory.h"
#include "server/store/store.h"

namespace mla {
namespace {

// Before any kernel runs, so that even a fault in the self-test is an error and no dump.
void PrepareHost(const DeviceInfo& device, const Flags& flags) {
  if (device.capabilities.aborts_to_dump_core && !flags.allow_core_dumps) {
    rlimit core = {};
    getrlimit(RLIMIT_CORE, &core);
    core.rlim_cur = 0;
    setrlimit(RLIMIT_CORE, &core);
  }
  if (!device.host_warning.empty()) {
    Log(LogLevel::kWarning, "the host will slow the device", {{"advice", device.host_warning}});
  }
}

absl::Status MeasureDevice(Device& device, const Flags& flags) {
  absl::Status status = AdoptMeasuredCosts(device, PackedLayout(flags.kv_format, flags.row_shape));
  if (status.ok() || absl::IsInternal(status)) return status;
  Log(LogLevel::kWarning, "planning with guessed costs",
      {{"reason", std::string(status.message())}});
  return absl::OkStatus();
}

absl::Status TestDevice(Device& device, const Flags& flags) {
  if (!device.info().capabilities.needs_self_test) return absl::OkStatus();
  // Like a backend, a kernel set that was asked for by name is never replaced.
  const bool fallback = flags.self_test_fallback && flags.device.kernels.empty();
  const RowLayout rows = PackedLayout(flags.kv_format, flags.row_shape).Paged(flags.page_tokens);
  MLA_RETURN_IF_ERROR(fallback ? SelfTestOrFallBack(device, rows) : SelfTest(device, rows));
  MLA_RETURN_IF_ERROR(SelfTestSinks(device));
  if (!flags.index_layers.empty()) MLA_RETURN_IF_ERROR(SelfTestIndexer(device));
  if (const DeviceInfo& info = device.info(); !info.fallback_reason.empty()) {
    Log(LogLevel::kWarning, "fell back to slow kernels",
        {{"kernels", info.kernels}, {"reason", info.fallback_reason}});
  }
  return absl::OkStatus();
}

// The rest of a GPU is for the page table, staging and the driver. The rest of the host is for
// calls.
absl::StatusOr<int64_t> AutomaticCacheBytes(const Device& device, const Flags& flags) {
  MLA_ASSIGN_OR_RETURN(const size_t free, device.FreeBytes());
  const int64_t mappable = std::max<int64_t>(MemoryUsage::Now().MappableBytes() - kBufferBytes, 0);
  const int64_t share = device.info().capabilities.host_memory
                            ? (std::min<int64_t>(free, mappable) - flags.host_cache_bytes) / 2
                            : free / 10 * 9;
  return std::clamp<int64_t>(share, 0, MaxCacheBytes(PagesOf(flags)));
}

}  // namespace

BackendOptions PagesOf(const Flags& flags) {
  return {.format = flags.kv_format,
          .layers = flags.layers,
          .page_tokens = flags.page_tokens,
          .plan_mode = flags.batch_invariant ? PlanMode::kBatchInvariant : PlanMode::kFastest,
          .shape = flags.row_shape,
          .index_layers = flags.index_layers};
}

absl::StatusOr<StartedBackend> StartBackend(const Flags& flags, const DeviceWrapper& wrap) {
  const auto lay_out = [&](int64_t bytes) {
    return LayOutCache(PagesOf(flags), bytes, flags.host_cache_bytes);
  };
  if (flags.cache_bytes) MLA_RETURN_IF_ERROR(lay_out(*flags.cache_bytes).status());  // Quickly.
  DeviceOptions options = flags.device;
  options.on_skip = [](const std::string& backend, const absl::Status& reason) {
    Log(LogLevel::kInfo, "skipped a backend",
        {{"backend", backend}, {"reason", std::string(reason.message())}});
  };
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenDevice(options));
  MLA_RETURN_IF_ERROR(CheckHasShape("--row-width", flags.row_shape, flags.kv_format));
  PrepareHost(device->info(), flags);
  MLA_RETURN_IF_ERROR(TestDevice(*device, flags));
  MLA_RETURN_IF_ERROR(MeasureDevice(*device, flags));
  if (wrap) device = wrap(std::move(device));

  MLA_ASSIGN_OR_RETURN(const int64_t bytes, flags.cache_bytes
                                                ? *flags.cache_bytes
                                                : AutomaticCacheBytes(*device, flags));
  MLA_ASSIGN_OR_RETURN(BackendOptions layout, lay_out(bytes));
  if (!flags.store_dir.empty()) layout.docks = DocksFor(layout);
  absl::StatusOr<std::unique_ptr<Backend>> backend = CreateBackend(std::move(device), layout);
  if (absl::IsResourceExhausted(backend.status())) {
    const std::string host = layout.host_pages > 0
                                 ? absl::StrCat(" and --host-cache-bytes ", flags.host_cache_bytes)
                                 : "";
    return absl::ResourceExhaustedError(
        absl::StrCat("--cache-bytes is ", bytes, host, ": ", backend.status().message()));
  }
  MLA_RETURN_IF_ERROR(backend.status());
  return StartedBackend{*std::move(backend), layout};
}

}  // namespace mla
