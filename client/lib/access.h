// TLS and the bearer token of a connection.
//
// No error here holds a file's content, or a path that names no file: it may be a secret that was
// given in a path's place.
#pragma once

#include <grpcpp/security/credentials.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "mla/options.h"

namespace mla {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientCredentials(
    const std::optional<TlsOptions>& tls);

// Follows its file, so that a token can be replaced under a running caller. Any thread may call.
class ClientToken {
 public:
  static absl::StatusOr<std::unique_ptr<ClientToken>> Open(const std::string& path);

  ClientToken(std::string path, std::string token);

  // The last valid first line that the file has had, looked up at most once a second.
  std::string Get();

 private:
  using Clock = std::chrono::steady_clock;

  const std::string path_;
  Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point read_at_ ABSL_GUARDED_BY(mutex_) = Clock::now();
};

// Why a connection's first call failed, with the setting that is likely to be at fault.
absl::Status ExplainFirstFailure(const absl::Status& failure, const std::string& target,
                                 const ClientOptions& options);

}  // namespace mla
