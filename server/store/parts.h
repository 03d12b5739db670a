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

// How many of `shelves`, from the first on, lie next to one another.
inline int32_t Adjacent(std::span<const int32_t> shelves) {
  int32_t count = 1;
  while (count < std::ssize(shelves) && shelves[count] == shelves[0] + count) ++count;
  return count;
}

// One thread's way into the cache, and the docks through which its pages pass.
struct Dock {
  int32_t pages() const { return static_cast<int32_t>(std::ssize(memory) / shelf_bytes); }
  std::span<uint8_t> Room(int64_t first, int64_t count) const {
    return memory.subspan(first * shelf_bytes, count * shelf_bytes);
  }
  std::span<uint8_t> Page(int64_t index) const { return Room(index, 1).first(page_bytes); }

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
  int64_t shelf_bytes;  // A page and its padding, here as in the file.
  int32_t first_berth;
};

}  // namespace mla
