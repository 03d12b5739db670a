// The simulated card's streams. Work runs as late as it may: only when the host asks about it, or
// about work that waits for it. So host code that forgets to wait reads stale bytes, as it could on
// a card.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <utility>

namespace mla::gfx950::model {

class WorkQueue {
 public:
  // All that had been queued at some time. By default, nothing.
  struct Point {
    WorkQueue* queue = nullptr;
    int64_t count = 0;

    void Reach() const {
      while (queue != nullptr && queue->started_ < count) {
        const std::function<void()> work = std::move(queue->pending_.front());
        queue->pending_.pop_front();
        ++queue->started_;
        work();
      }
    }
  };

  void Add(std::function<void()> work) { pending_.push_back(std::move(work)); }
  Point End() { return {this, started_ + std::ssize(pending_)}; }

 private:
  std::deque<std::function<void()>> pending_;
  int64_t started_ = 0;
};

class Streams {
 public:
  // Lives as long as this object, since points may outlive a stream.
  WorkQueue* Create() { return &queues_.emplace_back(); }

  void FinishAll() {
    for (WorkQueue& queue : queues_) queue.End().Reach();
  }

 private:
  std::list<WorkQueue> queues_;
};

}  // namespace mla::gfx950::model
