// Runs an engine on a thread of its own.
#pragma once

#include <thread>

#include "server/engine/engine.h"

namespace mla {

// Polls while a request is unanswered and for `idle_spin` after, and sleeps otherwise.
class EngineThread {
 public:
  explicit EngineThread(Engine& engine, Clock::duration idle_spin = {});
  // Closes the engine, if need be, and waits for the last answer.
  ~EngineThread();

  EngineThread(const EngineThread&) = delete;
  EngineThread& operator=(const EngineThread&) = delete;

 private:
  Engine& engine_;
  std::thread thread_;
};

}  // namespace mla
