// Who may call: bearer tokens, and the files of TLS. No error quotes a secret, nor even its path,
// in case the one was given for the other.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/base/mutex.h"

namespace mla {

// Paths of PEM files. All are empty without TLS, and the last unless callers need certificates.
struct TlsFiles {
  std::string cert;
  std::string key;
  std::string client_ca;

  bool enabled() const { return !cert.empty(); }
};

// gRPC would start with files that it cannot use, and then fail every handshake.
absl::Status CheckTlsFiles(const TlsFiles& files);

// The tokens of a file, one to a line. Any thread may call.
class Tokens {
 public:
  static constexpr size_t kMaxTokenBytes = 4096;

  static absl::StatusOr<std::unique_ptr<Tokens>> Load(std::string path);

  // After an error, the last good tokens stay.
  absl::Status Reload();
  bool Accepts(absl::string_view token) const;

 private:
  explicit Tokens(std::string path) : path_(std::move(path)) {}

  const std::string path_;
  mutable Mutex mutex_;
  std::vector<std::string> tokens_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
