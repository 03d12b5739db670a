#include "server/engine/engine_thread.h"

#include <pthread.h>

namespace mla {
namespace {

// Waking from a sleep takes longer than most steps, so the thread spins. A step that has run this
// long will not notice the delay, and a stuck device should not cost a core.
constexpr std::chrono::milliseconds kSpinTime(25);
constexpr std::chrono::microseconds kSleepTime(50);

bool ArrivesWithin(const Engine& engine, Clock::duration time) {
  for (const TimePoint end = Clock::now() + time; Clock::now() < end; std::this_thread::yield()) {
    if (engine.has_arrivals()) return true;
  }
  return false;
}

void Run(Engine& engine, Clock::duration idle_spin) {
  pthread_setname_np(pthread_self(), "mla-engine");
  while (ArrivesWithin(engine, idle_spin) || engine.WaitForRequests()) {
    for (TimePoint now = Clock::now(); engine.Poll(now); now = Clock::now()) {
      if (now - kSpinTime < engine.busy_since() && !engine.waits_for_store()) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kSleepTime);
      }
    }
  }
}

}  // namespace

EngineThread::EngineThread(Engine& engine, Clock::duration idle_spin)
    : engine_(engine), thread_(Run, std::ref(engine), idle_spin) {}

EngineThread::~EngineThread() {
  engine_.Close(TimePoint::max());
  engine_.CloseToStore();
  thread_.join();
}

}  // namespace mla
