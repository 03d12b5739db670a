// A connection that is refused, and told why. gRPC's clients do not pass on the reason in a GOAWAY,
// so this speaks just enough HTTP/2 to fail the first call with a status.
#pragma once

#include <chrono>
#include <string>

#include "server/net/socket.h"

namespace mla {

// Never waits. Closes the connection when it is destroyed.
class Refusal {
 public:
  // How long to keep it: for the call to come, and so that no reset overtakes the answer.
  static constexpr std::chrono::milliseconds kTime{500};

  // `reason` is a short line of ASCII.
  Refusal(File socket, std::string reason);
  Refusal(const Refusal&) = delete;
  Refusal& operator=(const Refusal&) = delete;
  ~Refusal();

  int descriptor() const { return socket_.get(); }
  std::chrono::steady_clock::time_point until() const { return until_; }

  // For when the caller has sent more.
  void Read();

 private:
  void Send(const std::string& frames) const;

  const File socket_;
  const std::string reason_;
  const std::chrono::steady_clock::time_point until_ = std::chrono::steady_clock::now() + kTime;
  std::string received_;
  bool answered_ = false;
};

}  // namespace mla
