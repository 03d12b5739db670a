#include "forks.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>

#include "kernels/base/mutex.h"

namespace mla {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

std::atomic<bool> is_forked_child = false;

class SharedMappings {
 public:
  static SharedMappings& Get() {
    static auto* const mappings = new SharedMappings;  // Never destroyed: buffers may outlive main.
    return *mappings;
  }

  // Null if it fails.
  void* Map(int file, size_t bytes) {
    const MutexLock lock(mutex_);
    const int kept = fcntl(file, F_DUPFD_CLOEXEC, 0);
    if (kept < 0) return nullptr;
    void* address = mmap(nullptr, bytes, kReadWrite, MAP_SHARED | MAP_POPULATE, kept, 0);
    if (address == MAP_FAILED) {
      close(kept);
      return nullptr;
    }
    mappings_[address] = {kept, bytes};
    return address;
  }

  void Unmap(void* address) {
    const MutexLock lock(mutex_);
    const Mapping mapping = mappings_.extract(address).mapped();
    munmap(address, mapping.bytes);
    close(mapping.file);
  }

  // The lock is held across fork(), so that the child finds the list whole.
  void BeforeFork() ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex_) { mutex_.Lock(); }
  void AfterFork(bool in_child) ABSL_UNLOCK_FUNCTION(mutex_) {
    if (in_child) {
      is_forked_child = true;
      for (const auto& [address, mapping] : mappings_) MakePrivate(address, mapping);
    }
    mutex_.Unlock();
  }

 private:
  struct Mapping {
    int file;
    size_t bytes;
  };

  static void MakePrivate(void* address, const Mapping& mapping) {
    constexpr int kFlags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(address, mapping.bytes, kReadWrite, kFlags, mapping.file, 0) == MAP_FAILED) {
      mprotect(address, mapping.bytes, PROT_READ);
    }
  }

  Mutex mutex_;
  std::map<void*, Mapping> mappings_ ABSL_GUARDED_BY(mutex_);
};

// The analysis cannot follow a lock from one handler to the next.
void PrepareFork() ABSL_NO_THREAD_SAFETY_ANALYSIS { SharedMappings::Get().BeforeFork(); }
void ResumeParent() ABSL_NO_THREAD_SAFETY_ANALYSIS { SharedMappings::Get().AfterFork(false); }
void ResumeChild() ABSL_NO_THREAD_SAFETY_ANALYSIS { SharedMappings::Get().AfterFork(true); }

}  // namespace

void WatchForForks() {
  static std::once_flag once;
  std::call_once(once, pthread_atfork, PrepareFork, ResumeParent, ResumeChild);
}

bool InForkedChild() { return is_forked_child.load(std::memory_order_relaxed); }

absl::Status CheckNotForked() {
  if (!InForkedChild()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked from one that had used the mla client, and gRPC does not survive "
      "that: fork before the first Connect, or exec in the child");
}

std::shared_ptr<uint8_t> MapForThisProcess(int file, size_t bytes) {
  void* address = SharedMappings::Get().Map(file, bytes);
  if (address == nullptr) return nullptr;
  return {static_cast<uint8_t*>(address),
          [](uint8_t* mapped) { SharedMappings::Get().Unmap(mapped); }};
}

}  // namespace mla
