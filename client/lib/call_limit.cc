#include "call_limit.h"

#include <algorithm>

namespace mla {

double CallLimit::Room(Seconds timeout) const {
  return std::max(kLeastRoom, calls_per_second_ * timeout.count());
}

std::optional<CallLimit::Ticket> CallLimit::Admit(Seconds timeout, Clock::time_point now) {
  if (now - needed_at_ > kMemory) calls_per_second_ = kUnlimited;
  if (static_cast<double>(in_flight_) >= Room(timeout)) {
    needed_at_ = now;
    return std::nullopt;
  }
  ++in_flight_;
  return Ticket{now, timeout, answered_};
}

void CallLimit::Finish(const Ticket& ticket, Ending ending, Clock::time_point now) {
  --in_flight_;
  if (ending == Ending::kDropped) return;
  const Seconds took = now - ticket.begin;
  if (ending == Ending::kTimedOut || took > ticket.timeout) {
    needed_at_ = now;
    const auto answered_meanwhile = static_cast<double>(answered_ - ticket.answered_before);
    const double room = std::max(kLeastRoom, answered_meanwhile / 2);
    calls_per_second_ = std::min(calls_per_second_, room / ticket.timeout.count());
    return;
  }
  ++answered_;
  // In each round trip the room grows by a quarter while answers are quick, and then by one call.
  const double growth = took <= ticket.timeout / 2 ? 0.25 : 1 / Room(ticket.timeout);
  calls_per_second_ += growth / ticket.timeout.count();
}

}  // namespace mla
