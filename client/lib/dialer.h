// The gRPC channel to one server, which is replaced when it goes silent.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/security/credentials.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "kernels/base/mutex.h"
#include "mla/options.h"

namespace mla {

// A NAT or a firewall can forget a connection without closing it. The server then seems dead,
// though a new connection would reach it. Any thread may call.
class Dialer {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNever = Clock::time_point::min();

  // A call keeps the line that it began on, even after that is replaced.
  struct Line {
    void NoteAnswer() { answered_at.store(Clock::now(), std::memory_order_relaxed); }

    std::shared_ptr<grpc::Channel> channel;
    Clock::time_point dialled_at = Clock::now();
    std::atomic<Clock::time_point> answered_at = kNever;
  };

  // Nothing is sent until the first call.
  Dialer(std::string target, std::shared_ptr<grpc::ChannelCredentials> credentials,
         const ClientOptions& options);

  std::shared_ptr<Line> line() const;

  // A call that began on `line` at `begin` has timed out. Dials again once calls have gone
  // unanswered for the connect timeout.
  void NoteTimeout(const Line& line, Clock::time_point begin);
  // Dials again, unless the line was dialled or has had an answer since `since`.
  void RedialIfSilent(Clock::time_point since);
  // It is on at first. A server without FEATURE_KEEPALIVE would cut us off for the pings.
  void SetKeepalive(bool on);

 private:
  void Dial() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string target_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  const std::string tls_server_name_;
  const std::chrono::milliseconds connect_timeout_;

  mutable Mutex mutex_;
  std::shared_ptr<Line> line_ ABSL_GUARDED_BY(mutex_);
  bool keepalive_ ABSL_GUARDED_BY(mutex_) = true;
  // When the first call began that timed out after the line's last answer.
  Clock::time_point silent_since_ ABSL_GUARDED_BY(mutex_) = kNever;
};

}  // namespace mla
