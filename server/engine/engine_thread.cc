#include "server/engine/engine_thread.h"

#include <pthread.h>

namespace mla {
namespace {

// Waking from a sleep takes longer than most steps, so the thread spins. A step that has run this
// long will not notice the delay, and a stuck device should not cost a core.
constexpr std::chrono::milliseconds kSpinTime(5);
constexpr std::chrono::microseconds kSleepTime(50);

void Run(Engine& engine) {
  pthread_setname_np(pthread_self(), "mla-engine");
  while (engine.WaitForRequests()) {
    for (TimePoint now = Clock::now(); engine.Poll(now); now = Clock::now()) {
      if (now - engine.last_progress() < kSpinTime) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kSleepTime);
      }
    }
  }
}

}  // namespace

EngineThread::EngineThread(Engine& engine) : engine_(engine), thread_(Run, std::ref(engine)) {}

EngineThread::~EngineThread() {
  engine_.Close(TimePoint::max());
  thread_.join();
}

}  // namespace mla
