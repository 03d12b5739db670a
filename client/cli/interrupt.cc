#include "client/cli/interrupt.h"

#include <atomic>
#include <csignal>
#include <thread>

namespace mla::cli {
namespace {

std::atomic<int> first_signal = 0;

void DieOf(int signal) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, signal);
  std::signal(signal, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  std::raise(signal);
}

}  // namespace

std::stop_token StopOnInterrupt() {
  // A closed pipe or a file size limit must fail a write, not end the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  // Under nohup, SIGHUP stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) {
    std::signal(SIGHUP, SIG_DFL);
    sigaddset(&signals, SIGHUP);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  std::stop_source source;
  std::thread([signals, source]() mutable {
    int signal = 0;
    sigwait(&signals, &signal);
    first_signal = signal;
    source.request_stop();
    // Supervisors and timeout(1) may send SIGTERM twice, which must not cut the clean-up short.
    do {
      sigwait(&signals, &signal);
    } while (signal != SIGINT);
    DieOf(signal);
  }).detach();
  return source.get_token();
}

void DieIfInterrupted() {
  if (const int signal = first_signal) DieOf(signal);
}

}  // namespace mla::cli
