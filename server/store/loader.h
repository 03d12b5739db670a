// The thread that reads the pages that the cache asks for.
#pragma once

#include <deque>
#include <thread>
#include <vector>

#include "server/store/parts.h"

namespace mla {

class Loader {
 public:
  Loader(StoreParts& parts, const Dock& dock) : parts_(parts), dock_(dock) {}
  ~Loader();

  // As in StoreLink.
  void Load(int32_t shelf);

 private:
  void Run();
  // Waits for some, and says in `ahead` which are to follow. None means stop.
  std::vector<int32_t> NextShelves(std::vector<int32_t>& ahead);
  absl::Status Read(int32_t shelf, std::span<uint8_t> page);

  StoreParts& parts_;
  const Dock dock_;
  Mutex mutex_;
  CondVar asked_;
  std::deque<int32_t> wanted_ ABSL_GUARDED_BY(mutex_);
  int64_t announced_ ABSL_GUARDED_BY(mutex_) = 0;  // How many of those the disk knows of.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_{&Loader::Run, this};
};

}  // namespace mla
