// The decodes that wait for rows that another caller has still to write.
#pragma once

#include <cstdint>
#include <vector>

#include "server/cache/cache.h"
#include "server/engine/request.h"

namespace mla {

// They are in no sequence's line, so the writer's calls pass them. Engine thread only.
class WaitingReaders {
 public:
  // Each is looked at after every step, so their number bounds what they cost other callers.
  static constexpr size_t kMost = 4096;

  explicit WaitingReaders(const Cache& cache) : cache_(cache) {}

  static bool MayWait(const Request& request, TimePoint now) {
    return !request.cancelled && now < request.deadline &&
           now - request.arrival < OpOf(request).max_wait;
  }

  void Add(Request& request) { readers_.push_back({&request}); }

  // Takes out those whose rows have come or never will, and those that may wait no longer.
  std::vector<Request*> TakeDue(TimePoint now) {
    std::vector<Request*> due;
    size_t kept = 0;
    for (const Reader reader : readers_) {
      const auto item = cache_.FirstWaiting(OpOf(*reader.request), reader.item);
      if (item && MayWait(*reader.request, now)) {
        readers_[kept++] = {reader.request, *item};
      } else {
        due.push_back(reader.request);
      }
    }
    readers_.resize(kept);
    return due;
  }

  std::vector<Request*> TakeAll() { return TakeDue(TimePoint::max()); }

  template <typename Visit>
  void ForEach(Visit visit) const {
    for (const Reader& reader : readers_) visit(*reader.request);
  }

  size_t size() const { return readers_.size(); }

 private:
  struct Reader {
    Request* request = nullptr;
    int32_t item = 0;  // The rows of those before it have come.
  };

  static const DecodeOp& OpOf(const Request& request) {
    return std::get<DecodeOp>(request.operation);
  }

  const Cache& cache_;
  std::vector<Reader> readers_;  // The oldest first.
};

}  // namespace mla
