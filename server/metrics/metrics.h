// The server's Prometheus metrics; docs/metrics.md lists them. Any thread may call.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "server/engine/engine.h"
#include "server/engine/queue_budget.h"
#include "server/executor/backend.h"
#include "server/store/store.h"

namespace prometheus {
class Counter;
class Histogram;
}  // namespace prometheus

namespace mla {

// The series of one method. Must not outlive the Metrics that made it.
class MethodMetrics {
 public:
  void Record(absl::StatusCode code, Clock::duration duration,
              std::optional<Clock::duration> queue_wait) const;

 private:
  friend class Metrics;

  std::array<prometheus::Counter*, 17> calls_by_code_ = {};
  prometheus::Histogram* duration_ = nullptr;
  prometheus::Histogram* queue_wait_ = nullptr;
};

class Metrics {
 public:
  Metrics(const DeviceInfo& device, const BackendOptions& layout);
  ~Metrics();

  // Its series exist from now on, at zero, so that a rate sees the first error.
  MethodMetrics AddMethod(const std::string& name);

  void RecordStep(const StepReport& step);
  void CountStreams(int change);
  void CountConnections(int change);
  void CountRefusedConnection();
  void CountExpired(int64_t sequences);
  void SetSharedMemory(int64_t regions, int64_t bytes);

  // The page that Prometheus scrapes. `store` may be null.
  std::string Render(const Engine& engine, const QueueBudget& queue, const Store* store);

 private:
  struct Series;
  const std::unique_ptr<Series> series_;
};

}  // namespace mla
