// What the store's threads share.
#pragma once

#include <functional>
#include <future>
#include <span>

#include "server/engine/engine.h"
#include "server/store/folder.h"
#include "server/store/observer.h"
#include "server/store/shelves.h"

namespace mla {

struct StoreParts {
  const Folder folder;
  const StoreObserver observer;
  Shelves shelves;
  StoreTotals totals;
};

// One thread's way into the cache, and the docks through which its pages pass.
struct Dock {
  std::span<uint8_t> Page(int32_t index) const {
    return memory.subspan(index * page_bytes, page_bytes);
  }
  int32_t pages() const { return static_cast<int32_t>(std::ssize(memory) / page_bytes); }

  // Runs a StoreOp, and waits for its step. After an error it may have run, but the step has not.
  absl::Status Run(std::function<void(Cache&)> run, SequenceId id = {}) const {
    const auto answer = std::make_shared<std::promise<absl::Status>>();
    std::future<absl::Status> status = answer->get_future();
    Request request = {
        .operation = StoreOp{id, std::move(run)},
        .on_done = [answer](absl::Status done) { answer->set_value(std::move(done)); }};
    engine.Submit(request, Clock::now());
    return status.get();
  }

  Engine& engine;
  std::span<uint8_t> memory;
  int64_t page_bytes;
  int32_t first_berth;
};

}  // namespace mla
