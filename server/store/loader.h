// The threads that read the pages that the cache asks for.
#pragma once

#include <deque>
#include <thread>
#include <vector>

#include "server/store/parts.h"

namespace mla {

class Loader {
 public:
  // With a thread for each dock, so that some read while others check and copy.
  Loader(StoreParts& parts, const std::vector<Dock>& docks);
  ~Loader();

  // As in StoreLink.
  void Load(int32_t shelf);

 private:
  void Run(const Dock& dock, double time_share);
  // Waits for some. None means stop.
  std::vector<int32_t> NextShelves(int32_t most);
  std::vector<Incoming> Read(std::span<const int32_t> shelves, const Dock& dock);

  StoreParts& parts_;
  Mutex mutex_;
  CondVar asked_;
  std::deque<int32_t> wanted_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace mla
