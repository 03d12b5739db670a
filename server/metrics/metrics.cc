#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>

#include "kernels/base/mutex.h"
#include "kernels/rows/names.h"
#include "server/log.h"

namespace mla {
namespace {

using absl::StatusCode;
using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;
using Buckets = Histogram::BucketBoundaries;

Buckets SecondsBuckets() {
  return {5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3,
          0.01, 0.02, 0.05, 0.1,  0.2,  0.5,  1,    2,    5,    10};
}

Buckets SizeBuckets() { return {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096}; }

void RaiseTo(Counter& counter, auto total) {
  counter.Increment(static_cast<double>(total) - counter.Value());
}

}  // namespace

struct Metrics::Series {
  Family<Counter>& Counters(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }
  Family<Histogram>& Histograms(const char* name, const char* help) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
  }
  Gauge& AddGauge(const char* name, const char* help, const prometheus::Labels& labels = {}) {
    return prometheus::BuildGauge().Name(name).Help(help).Register(registry).Add(labels);
  }

  prometheus::Registry registry;

  Family<Counter>& calls = Counters("mla_calls_total", "Calls answered, by method and status.");
  Family<Histogram>& call_duration = Histograms(
      "mla_call_duration_seconds", "From the receipt of a whole request to its serialised reply.");
  Family<Histogram>& queue_wait =
      Histograms("mla_queue_wait_seconds", "How long a call waited to join a step.");

  Family<Histogram>& copy_duration = Histograms(
      "mla_copy_duration_seconds", "A step's copies into and out of the device, on its clock.");
  Histogram& copy_in = copy_duration.Add({{"direction", "in"}}, SecondsBuckets());
  Histogram& copy_out = copy_duration.Add({{"direction", "out"}}, SecondsBuckets());
  Histogram& kernel_duration =
      Histograms("mla_kernel_duration_seconds", "A step's kernels, on the device's clock.")
          .Add({}, SecondsBuckets());
  Histogram& batch_size =
      Histograms("mla_batch_size", "Decode items in a step that has any.").Add({}, SizeBuckets());
  Histogram& batch_calls =
      Histograms("mla_batch_calls", "Decode calls in a step that has any.").Add({}, SizeBuckets());
  Counter& rows_read =
      Counters("mla_rows_read_total", "Cache rows that attention read, once for each item.")
          .Add({});
  Counter& rows_written = Counters("mla_rows_written_total", "Cache rows written.").Add({});
  Counter& accepted = Counters("mla_calls_accepted_total", "Calls that joined the queue.").Add({});
  Counter& rows_moved =
      Counters("mla_rows_moved_total", "Cache rows that KeepPaths moved.").Add({});
  Counter& keys_scored =
      Counters("mla_index_keys_scored_total", "Index keys scored, once for each token.").Add({});
  Family<Counter>& tier_bytes =
      Counters("mla_host_tier_bytes_total", "Pages moved out of the device and back into it.");
  Counter& bytes_out = tier_bytes.Add({{"direction", "out"}});
  Counter& bytes_in = tier_bytes.Add({{"direction", "in"}});
  Counter& tier_seconds =
      Counters("mla_host_tier_seconds_total", "How long they were moving.").Add({});
  double page_bytes = 0;
  Gauge& streams = AddGauge("mla_streams", "Open DecodeStream calls.");
  Gauge& connections = AddGauge("mla_connections", "Open gRPC connections.");
  Counter& connections_refused =
      Counters("mla_connections_refused_total", "Connections refused for being too many.").Add({});
  Counter& expired =
      Counters("mla_sequences_expired_total", "Sequences released by the idle lease.").Add({});
  Gauge& shared_regions = AddGauge("mla_shared_regions", "Regions of shared memory in use.");
  Gauge& shared_bytes = AddGauge("mla_shared_bytes", "The size of those regions.");

  Mutex render_mutex;  // Keeps one scrape's gauges consistent with one another.
  Counter& log_lines_dropped =
      Counters("mla_log_lines_dropped_total", "Log lines that stderr did not take in time.")
          .Add({});
  Gauge& pages_free = AddGauge("mla_pages_free", "Pages that a call could take.");
  Gauge& pages_used = AddGauge("mla_pages_used", "The rest of the device's pages.");
  Gauge& pages_shared = AddGauge("mla_pages_shared", "Used pages that several sequences hold.");
  Family<Gauge>& resting =
      prometheus::BuildGauge()
          .Name("mla_resting_pages")
          .Help("Pages that no running sequence uses, by tier and by why they are kept.")
          .Register(registry);
  Gauge& device_cached = resting.Add({{"tier", "device"}, {"kind", "published"}});
  Gauge& device_idle = resting.Add({{"tier", "device"}, {"kind", "held"}});
  Gauge& host_cached = resting.Add({{"tier", "host"}, {"kind", "published"}});
  Gauge& host_held = resting.Add({{"tier", "host"}, {"kind", "held"}});
  Gauge& disk_cached = resting.Add({{"tier", "disk"}, {"kind", "published"}});
  Gauge& disk_held = resting.Add({{"tier", "disk"}, {"kind", "held"}});
  Gauge& store_pages = AddGauge("mla_store_pages", "Pages in the store.");
  Gauge& store_limit = AddGauge("mla_store_limit_pages", "The most that it may hold.");
  Gauge& restored = AddGauge("mla_store_restored_sequences", "Sequences that it had at the start.");
  Family<Counter>& store_bytes = Counters("mla_store_bytes_total", "Pages saved and loaded.");
  Counter& bytes_saved = store_bytes.Add({{"direction", "out"}});
  Counter& bytes_loaded = store_bytes.Add({{"direction", "in"}});
  Family<Counter>& store_seconds = Counters("mla_store_seconds_total", "The time that this took.");
  Counter& save_seconds = store_seconds.Add({{"direction", "out"}});
  Counter& load_seconds = store_seconds.Add({{"direction", "in"}});
  Family<Counter>& store_errors =
      Counters("mla_store_errors_total", "Failed writes, and damage found.");
  Counter& write_errors = store_errors.Add({{"kind", "write"}});
  Counter& damages = store_errors.Add({{"kind", "damage"}});
  Counter& asked =
      Counters("mla_prefix_pages_asked_total", "Published pages that new sequences asked for.")
          .Add({});
  Counter& found = Counters("mla_prefix_pages_found_total", "Those that they got.").Add({});
  Counter& evicted =
      Counters("mla_prefix_pages_evicted_total", "Published pages dropped to make room.").Add({});
  Counter& refused_wakes =
      Counters("mla_host_tier_refusals_total", "Calls whose pages had no room to come back.")
          .Add({});
  Gauge& entries_free = AddGauge("mla_page_table_entries_free", "Unused page table entries.");
  Gauge& sequences = AddGauge("mla_sequences", "Live sequences.");
  Gauge& queue_bytes = AddGauge("mla_queue_bytes", "Memory charged to waiting and running calls.");
  Gauge& queue_limit = AddGauge("mla_queue_limit_bytes", "The bound on mla_queue_bytes.");
  Gauge& readers = AddGauge("mla_waiting_readers", "Decodes that wait for rows to be written.");
  Gauge& serving = AddGauge("mla_serving", "1, or 0 after a device fault and during shutdown.");
  Gauge& accepting = AddGauge("mla_accepting", "1, or 0 while it drains or does not serve.");
  Gauge& step_running =
      AddGauge("mla_step_running_seconds", "How long the device has had a step and finished none.");
};

void MethodMetrics::Record(StatusCode code, Clock::duration duration,
                           std::optional<Clock::duration> queue_wait) const {
  calls_by_code_[static_cast<int>(code)]->Increment();
  duration_->Observe(Seconds(duration));
  if (queue_wait) queue_wait_->Observe(Seconds(*queue_wait));
}

Metrics::Metrics(const DeviceInfo& device, const BackendOptions& layout)
    : series_(std::make_unique<Series>()) {
  series_->AddGauge("mla_build_info", "The server's version.", {{"version", MLA_VERSION}}).Set(1);
  series_
      ->AddGauge("mla_backend_info", "What the server runs on, and its cache's format.",
                 {{"backend", device.backend},
                  {"device", device.device_name},
                  {"kernels", device.kernels},
                  {"kv_format", NameOf(layout.format)}})
      .Set(1);
  series_->AddGauge("mla_kernel_fallback", "1 if the fast kernels failed the self-test, or 0.")
      .Set(device.fallback_reason.empty() ? 0 : 1);
  series_->AddGauge("mla_row_bytes", "The size of a cache row.").Set(layout.rows().row_bytes());
  series_->page_bytes = static_cast<double>(layout.page_bytes());
  series_->AddGauge("mla_page_bytes", "The size of a page.").Set(series_->page_bytes);
  series_->AddGauge("mla_host_pages", "The size of the host tier.").Set(layout.host_pages);
  series_->AddGauge("mla_start_time_seconds", "When the server started, as Unix time.")
      .SetToCurrentTime();
}

Metrics::~Metrics() = default;

MethodMetrics Metrics::AddMethod(const std::string& name) {
  const auto calls = [&](StatusCode code) {
    return &series_->calls.Add({{"method", name}, {"status", absl::StatusCodeToString(code)}});
  };
  MethodMetrics method;
  method.calls_by_code_.fill(calls(StatusCode::kInternal));
  for (const StatusCode code :
       {StatusCode::kOk, StatusCode::kCancelled, StatusCode::kInvalidArgument,
        StatusCode::kDeadlineExceeded, StatusCode::kNotFound, StatusCode::kAlreadyExists,
        StatusCode::kResourceExhausted, StatusCode::kFailedPrecondition, StatusCode::kAborted,
        StatusCode::kOutOfRange, StatusCode::kUnimplemented, StatusCode::kUnavailable,
        StatusCode::kUnauthenticated}) {
    method.calls_by_code_[static_cast<int>(code)] = calls(code);
  }
  method.duration_ = &series_->call_duration.Add({{"method", name}}, SecondsBuckets());
  method.queue_wait_ = &series_->queue_wait.Add({{"method", name}}, SecondsBuckets());
  return method;
}

void Metrics::RecordStep(const StepReport& step) {
  series_->copy_in.Observe(step.times.copy_in_seconds);
  series_->kernel_duration.Observe(step.times.kernel_seconds);
  series_->copy_out.Observe(step.times.copy_out_seconds);
  if (step.items > 0) {
    series_->batch_size.Observe(step.items);
    series_->batch_calls.Observe(step.decode_calls);
  }
  series_->rows_read.Increment(static_cast<double>(step.rows_read));
  series_->rows_written.Increment(static_cast<double>(step.rows_written));
  series_->rows_moved.Increment(static_cast<double>(step.rows_moved));
  if (step.keys_scored > 0) series_->keys_scored.Increment(static_cast<double>(step.keys_scored));
  if (step.times.tier_seconds > 0) series_->tier_seconds.Increment(step.times.tier_seconds);
  if (step.pages_out + step.pages_in == 0) return;
  series_->bytes_out.Increment(static_cast<double>(step.pages_out) * series_->page_bytes);
  series_->bytes_in.Increment(static_cast<double>(step.pages_in) * series_->page_bytes);
}

void Metrics::CountStreams(int change) { series_->streams.Increment(change); }

void Metrics::CountConnections(int change) { series_->connections.Increment(change); }

void Metrics::CountRefusedConnection() { series_->connections_refused.Increment(); }

void Metrics::CountExpired(int64_t sequences) {
  series_->expired.Increment(static_cast<double>(sequences));
}

void Metrics::SetSharedMemory(int64_t regions, int64_t bytes) {
  series_->shared_regions.Set(static_cast<double>(regions));
  series_->shared_bytes.Set(static_cast<double>(bytes));
}

std::string Metrics::Render(const Engine& engine, const QueueBudget& queue, const Store* store) {
  const MutexLock lock(series_->render_mutex);
  RaiseTo(series_->log_lines_dropped, DroppedLogLines());
  const CacheStats cache = engine.stats();
  RaiseTo(series_->accepted, engine.accepted());
  RaiseTo(series_->asked, cache.totals.prefix_pages_asked);
  RaiseTo(series_->found, cache.totals.prefix_pages_found);
  RaiseTo(series_->refused_wakes, cache.totals.refused_wakes);
  RaiseTo(series_->evicted, cache.tiers.evicted_pages);
  series_->device_cached.Set(cache.tiers.cached_pages);
  series_->device_idle.Set(cache.tiers.idle_pages);
  series_->host_cached.Set(cache.tiers.host_cached_pages);
  series_->host_held.Set(cache.tiers.host_held_pages);
  series_->disk_cached.Set(cache.tiers.disk_cached_pages);
  series_->disk_held.Set(cache.tiers.disk_held_pages);
  if (store != nullptr) {
    const StoreTotals& totals = store->totals();
    series_->store_pages.Set(store->shelves().used());
    series_->store_limit.Set(store->shelves().limit());
    series_->restored.Set(static_cast<double>(totals.restored_sequences));
    RaiseTo(series_->bytes_saved, totals.bytes_written.load());
    RaiseTo(series_->bytes_loaded, totals.bytes_read.load());
    RaiseTo(series_->save_seconds, totals.write_seconds.load());
    RaiseTo(series_->load_seconds, totals.read_seconds.load());
    RaiseTo(series_->write_errors, totals.write_errors.load());
    RaiseTo(series_->damages, totals.damages.load());
  }
  series_->pages_free.Set(cache.free_pages);
  series_->pages_used.Set(cache.total_pages - cache.free_pages);
  series_->pages_shared.Set(cache.shared_pages);
  series_->entries_free.Set(cache.free_table_entries);
  series_->sequences.Set(cache.sequences);
  series_->queue_bytes.Set(static_cast<double>(queue.used_bytes()));
  series_->queue_limit.Set(static_cast<double>(queue.limit_bytes()));
  series_->readers.Set(engine.waiting_readers());
  const bool serving = engine.serving().ok();
  series_->serving.Set(serving ? 1 : 0);
  series_->accepting.Set(serving && !cache.draining ? 1 : 0);
  const TimePoint now = Clock::now();
  series_->step_running.Set(Seconds(now - std::min(now, engine.busy_since())));
  return prometheus::TextSerializer().Serialize(series_->registry.Collect());
}

}  // namespace mla
