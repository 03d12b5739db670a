// How many calls with short deadlines a connection may have in flight.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <optional>

namespace mla {

// A server cannot refuse what still waits in its sockets, so under a flood of small calls it spends
// its time on calls that have expired. This holds the excess back in the caller.
//
// There is no limit until a deadline is missed. A miss sets it to half of what the connection
// answered while that call waited, and answers that come in time raise it again. The limit is kept
// as a rate, so that a call with twice the timeout may queue behind twice as many.
//
// It has no clock and no lock of its own.
class CallLimit {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  // So many calls are admitted whatever has happened. Their answers are what raises the limit.
  static constexpr double kLeastRoom = 4;
  static constexpr std::chrono::seconds kLongestTimeout{10};
  // The limit is lifted after so long with neither a miss nor a refusal.
  static constexpr std::chrono::seconds kMemory{10};

  struct Ticket {
    Clock::time_point begin;
    Seconds timeout;
    int64_t answered_before = 0;
  };
  enum class Ending { kAnswered, kTimedOut, kDropped };

  // Other calls are neither counted nor refused.
  static bool Covers(std::chrono::milliseconds timeout) {
    return timeout.count() > 0 && timeout <= kLongestTimeout;
  }

  // Nothing if the call is refused. Each ticket must be given to Finish once.
  std::optional<Ticket> Admit(Seconds timeout, Clock::time_point now);
  void Finish(const Ticket& ticket, Ending ending, Clock::time_point now);

  int64_t in_flight() const { return in_flight_; }

 private:
  static constexpr double kUnlimited = std::numeric_limits<double>::infinity();

  double Room(Seconds timeout) const;

  double calls_per_second_ = kUnlimited;
  int64_t in_flight_ = 0;
  int64_t answered_ = 0;         // In time.
  Clock::time_point needed_at_;  // The last miss or refusal.
};

}  // namespace mla
