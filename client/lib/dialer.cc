#include "dialer.h"

#include <grpcpp/create_channel.h>

#include <utility>

namespace mla {

Dialer::Dialer(std::string target, std::shared_ptr<grpc::ChannelCredentials> credentials,
               const ClientOptions& options)
    : target_(std::move(target)),
      credentials_(std::move(credentials)),
      tls_server_name_(options.tls ? options.tls->server_name : ""),
      connect_timeout_(options.connect_timeout) {
  const MutexLock lock(mutex_);
  Dial();
}

std::shared_ptr<Dialer::Line> Dialer::line() const {
  const MutexLock lock(mutex_);
  return line_;
}

void Dialer::NoteTimeout(const Line& line, Clock::time_point begin) {
  const MutexLock lock(mutex_);
  const Clock::time_point answered_at = line.answered_at;
  if (&line != line_.get() || answered_at >= begin) return;
  if (silent_since_ <= answered_at) silent_since_ = begin;
  const auto silence = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - silent_since_);
  if (silence >= connect_timeout_) Dial();
}

void Dialer::RedialIfSilent(Clock::time_point since) {
  const MutexLock lock(mutex_);
  if (line_->dialled_at < since && line_->answered_at.load() < since) Dial();
}

void Dialer::SetKeepalive(bool on) {
  const MutexLock lock(mutex_);
  if (std::exchange(keepalive_, on) != on) Dial();
}

void Dialer::Dial() {
  grpc::ChannelArguments arguments;
  if (!tls_server_name_.empty()) arguments.SetSslTargetNameOverride(tls_server_name_);
  // The server's own limit bounds the replies; gRPC's default of 4 MiB is far below it.
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise a new channel would share the old one's connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Otherwise an http_proxy variable meant for downloads would capture even loopback calls.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default a server that comes back may go unnoticed for two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2'000);
  // And one that comes back at another address, as a pod does, for 30 seconds.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1'000);
  if (keepalive_) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 15'000);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);  // No limit.
  }
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1);  // The most that HTTP/2 allows.
  line_ = std::make_shared<Line>();
  line_->channel = grpc::CreateCustomChannel(target_, credentials_, arguments);
  silent_since_ = kNever;
}

}  // namespace mla
