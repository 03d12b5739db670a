// The C++ client of mla-serve. mla/v1/decode.proto defines each call and its status codes.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "mla/v1/decode.pb.h"

namespace mla {

struct ClientOptions {
  // How long Connect waits for a server that neither answers nor refuses.
  std::chrono::milliseconds connect_timeout{3'000};
  // The deadline of a call that sets none of its own.
  std::chrono::milliseconds call_timeout{60'000};
};

// A call that times out (DEADLINE_EXCEEDED) or is stopped (CANCELLED) may still take effect.
struct CallOptions {
  std::optional<std::chrono::milliseconds> timeout;
  std::stop_token stop;
};

// A connection to one server. Calls block, are never retried, and may be made from any number of
// threads at once. Copies share the connection.
class Client {
 public:
  // `target` is HOST:PORT or unix:PATH. UNAVAILABLE if no server answers there.
  static absl::StatusOr<Client> Connect(const std::string& target,
                                        const ClientOptions& options = {});

  // What the server advertised to Connect. Larger messages are refused without being sent.
  const v1::Limits& limits() const;

  absl::StatusOr<v1::GetInfoResponse> GetInfo(const CallOptions& options = {}) const;

  absl::Status CreateSequence(const std::string& sequence_id,
                              const CallOptions& options = {}) const;
  absl::StatusOr<v1::GetSequenceResponse> GetSequence(const std::string& sequence_id,
                                                      const CallOptions& options = {}) const;
  // Without a `length`, shares all that the parent holds.
  absl::Status ForkSequence(const std::string& parent_id, const std::string& sequence_id,
                            std::optional<uint32_t> length = std::nullopt,
                            const CallOptions& options = {}) const;
  absl::Status TruncateSequence(const std::string& sequence_id, uint32_t length,
                                uint64_t revision = 0, const CallOptions& options = {}) const;
  absl::Status ReleaseSequence(const std::string& sequence_id,
                               const CallOptions& options = {}) const;

  absl::StatusOr<v1::WriteKvResponse> WriteKv(const v1::WriteKvRequest& request,
                                              const CallOptions& options = {}) const;
  absl::StatusOr<v1::ReadKvResponse> ReadKv(const v1::ReadKvRequest& request,
                                            const CallOptions& options = {}) const;
  absl::StatusOr<v1::DecodeResponse> Decode(const v1::DecodeRequest& request,
                                            const CallOptions& options = {}) const;

 private:
  struct Connection;
  explicit Client(std::shared_ptr<const Connection> connection);

  std::shared_ptr<const Connection> connection_;
};

// An F32 tensor that holds a copy of `values`.
v1::Tensor MakeTensor(std::span<const float> values);

// The values of a BF16 or F32 tensor, such as a Decode's output or log-sum-exp.
absl::StatusOr<std::vector<float>> ToFloats(const v1::Tensor& tensor);

}  // namespace mla
