// The regions of shared memory that callers have registered.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "server/memory/host_bytes.h"
#include "server/memory/mapping.h"

namespace mla {

// A region stays mapped and pinned until it is unregistered and no call holds any of it. Its seal
// keeps the mapping valid whatever its owner does.
//
// Any thread may call Find and drop its result. The other methods are for one thread, which does
// all the slow work. Must outlive what Find returns.
class Regions {
 public:
  static constexpr int kMaxRegions = 512;

  struct Usage {
    int64_t regions = 0;
    int64_t bytes = 0;
  };

  // `on_unused` is called, on any thread, when FreeUnused has something new to do.
  Regions(Backend& backend, int64_t limit_bytes, std::function<void()> on_unused)
      : backend_(backend), limit_bytes_(limit_bytes), on_unused_(std::move(on_unused)) {}

  // Maps all of `file`, which the caller may then close, and returns the region's id.
  absl::StatusOr<uint64_t> Register(int file);
  void Unregister(uint64_t id);
  void FreeUnused();

  // An error's message starts with the name of a field of RegionSpan.
  absl::StatusOr<HostBytes> Find(uint64_t id, uint64_t offset, uint64_t bytes) const;

  Usage usage() const { return usage_; }  // Of all that are mapped, registered or not.

 private:
  Backend& backend_;
  const int64_t limit_bytes_;
  const std::function<void()> on_unused_;
  Usage usage_;

  mutable Mutex mutex_;
  std::vector<std::unique_ptr<Mapping>> unused_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, std::shared_ptr<Mapping>> registered_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
