// Replies that are being sent. They hold their share of the queue until their callers read them.
#pragma once

#include <grpcpp/server_context.h>

#include <list>

#include "kernels/base/mutex.h"
#include "server/base/clock.h"

namespace mla {

// Any thread may call.
class SendWatch {
  struct Sending {
    grpc::ServerContext* context;
    TimePoint since;
    bool cancelled = false;
  };

 public:
  using Handle = std::list<Sending>::iterator;

  // `context` must stay valid until End.
  Handle Begin(grpc::ServerContext& context) {
    const MutexLock lock(mutex_);
    return sending_.insert(sending_.end(), {&context, Clock::now()});
  }

  void End(Handle handle) {
    const MutexLock lock(mutex_);
    sending_.erase(handle);
  }

  struct Stalled {
    int64_t cancelled = 0;
    bool outlasted = false;  // One that was cancelled before is still there.
  };

  // Cancels the calls whose reply began before `cutoff`.
  Stalled CancelBefore(TimePoint cutoff) {
    const MutexLock lock(mutex_);
    Stalled stalled;
    for (Sending& sending : sending_) {
      if (sending.since >= cutoff) break;
      if (std::exchange(sending.cancelled, true)) {
        stalled.outlasted = true;
      } else {
        sending.context->TryCancel();
        ++stalled.cancelled;
      }
    }
    return stalled;
  }

 private:
  Mutex mutex_;
  std::list<Sending> sending_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
};

}  // namespace mla
