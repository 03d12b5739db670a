// A connection that is refused, and told why. gRPC's clients do not pass on the reason in a GOAWAY,
// so this speaks just enough HTTP/2 to fail the first call with a status.
#pragma once

#include <grpcpp/support/status.h>

#include <chrono>
#include <string>

#include "server/net/socket.h"

namespace mla {

// Never waits. Closes the connection when it is destroyed.
class Refusal {
 public:
  // How long to keep it: for the call to come, and so that no reset overtakes the answer.
  static constexpr std::chrono::milliseconds kTime{500};

  // `error` must outlive it. Its message is printable ASCII, with no percent sign.
  Refusal(File socket, const grpc::Status& error);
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
  const grpc::Status& error_;
  const std::chrono::steady_clock::time_point until_ = std::chrono::steady_clock::now() + kTime;
  std::string received_;
  bool answered_ = false;
};

}  // namespace mla
