// The C++ client of mla-serve. mla/v1/decode.proto defines each call and its status codes.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "mla/decode_stream.h"
#include "mla/failure.h"
#include "mla/options.h"
#include "mla/shared_region.h"
#include "mla/v1/decode.pb.h"

namespace mla {

class ClientConnection;

// A connection to one server. Calls block, are never retried, and may be made from any number of
// threads at once. Copies share the connection. ErrorReasonOf says why a call failed.
//
// In the child of a fork() that follows the first Connect, every call of this library is
// FAILED_PRECONDITION, and destructors leave the parent's connections and sequences alone.
class Client {
 public:
  // `target` is HOST:PORT or unix:PATH. UNAVAILABLE if no server answers there or TLS fails,
  // UNAUTHENTICATED if it wants another token, and INVALID_ARGUMENT for a file that is no use.
  static absl::StatusOr<Client> Connect(const std::string& target,
                                        const ClientOptions& options = {});

  // CheckHealth on a connection of its own, which needs no token and reads none.
  static absl::StatusOr<bool> CheckHealthAt(const std::string& target, const std::string& service,
                                            const ClientOptions& options = {});

  // What the server advertised to Connect. Larger messages are refused without being sent.
  const v1::Limits& limits() const;
  // As of the last GetInfo. A call that needs a missing feature is refused without being sent.
  bool Supports(v1::Feature feature) const;
  // How often to renew a paused sequence: a quarter of the server's idle lease. Zero if it has
  // none.
  std::chrono::microseconds renewal_interval() const;

  absl::StatusOr<v1::GetInfoResponse> GetInfo(const CallOptions& options = {}) const;
  // Whether the health service says SERVING. "accepting" also needs a server that is not draining.
  absl::StatusOr<bool> CheckHealth(const std::string& service = "",
                                   const CallOptions& options = {}) const;
  // The server refuses new sequences from Drain until Resume. Each returns how many it holds.
  absl::StatusOr<uint32_t> Drain(const CallOptions& options = {}) const;
  absl::StatusOr<uint32_t> Resume(const CallOptions& options = {}) const;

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
  absl::Status ReservePages(const std::string& sequence_id, uint32_t tokens,
                            const CallOptions& options = {}) const;

  // The same five with the whole request, which can name an owner. Without FEATURE_OWNERS the
  // server ignores that.
  absl::Status CreateSequence(const v1::CreateSequenceRequest& request,
                              const CallOptions& options = {}) const;
  absl::Status ForkSequence(const v1::ForkSequenceRequest& request,
                            const CallOptions& options = {}) const;
  absl::Status TruncateSequence(const v1::TruncateSequenceRequest& request,
                                const CallOptions& options = {}) const;
  absl::Status ReleaseSequence(const v1::ReleaseSequenceRequest& request,
                               const CallOptions& options = {}) const;
  absl::Status ReservePages(const v1::ReservePagesRequest& request,
                            const CallOptions& options = {}) const;

  absl::StatusOr<v1::AttachSequenceResponse> AttachSequence(
      const v1::AttachSequenceRequest& request, const CallOptions& options = {}) const;
  // Takes any number of ids, and works on a server without FEATURE_RENEW_LEASES too.
  absl::Status RenewLeases(std::span<const std::string> sequence_ids,
                           const CallOptions& options = {}) const;
  // One page of the listing.
  absl::StatusOr<v1::ListSequencesResponse> ListSequences(const v1::ListSequencesRequest& request,
                                                          const CallOptions& options = {}) const;

  // Once calls on this connection have missed their deadlines, these may be refused without being
  // sent, with ERROR_REASON_OVERLOADED, if they would be late too.
  absl::StatusOr<v1::WriteKvResponse> WriteKv(const v1::WriteKvRequest& request,
                                              const CallOptions& options = {}) const;
  absl::StatusOr<v1::ReadKvResponse> ReadKv(const v1::ReadKvRequest& request,
                                            const CallOptions& options = {}) const;
  absl::StatusOr<v1::DecodeResponse> Decode(const v1::DecodeRequest& request,
                                            const CallOptions& options = {}) const;

  // The same without a copy of the tensors. After a timeout or a stop, the request may still be on
  // its way: do not change it while the client holds a reference.
  absl::StatusOr<v1::WriteKvResponse> WriteKv(
      const std::shared_ptr<const v1::WriteKvRequest>& request,
      const CallOptions& options = {}) const;
  absl::StatusOr<v1::DecodeResponse> Decode(const std::shared_ptr<const v1::DecodeRequest>& request,
                                            const CallOptions& options = {}) const;

  // These six need FEATURE_BATCH_CALLS. All but ReleaseSequences are all or nothing.
  absl::Status CreateSequences(const v1::CreateSequencesRequest& request,
                               const CallOptions& options = {}) const;
  absl::Status ForkSequences(const v1::ForkSequencesRequest& request,
                             const CallOptions& options = {}) const;
  absl::Status TruncateSequences(const v1::TruncateSequencesRequest& request,
                                 const CallOptions& options = {}) const;
  absl::StatusOr<v1::ReleaseSequencesResponse> ReleaseSequences(
      const v1::ReleaseSequencesRequest& request, const CallOptions& options = {}) const;
  absl::StatusOr<v1::WriteKvBatchResponse> WriteKvBatch(const v1::WriteKvBatchRequest& request,
                                                        const CallOptions& options = {}) const;
  absl::StatusOr<v1::ReadKvBatchResponse> ReadKvBatch(const v1::ReadKvBatchRequest& request,
                                                      const CallOptions& options = {}) const;
  // Needs FEATURE_KEEP_PATHS. All or nothing.
  absl::Status KeepPaths(const v1::KeepPathsRequest& request,
                         const CallOptions& options = {}) const;

  // These need FEATURE_PAGE_KEYS. PageKeysOf, in mla/prompt.h, derives keys from tokens.
  absl::StatusOr<v1::PublishPagesResponse> PublishPages(const v1::PublishPagesRequest& request,
                                                        const CallOptions& options = {}) const;
  absl::StatusOr<v1::FindPagesResponse> FindPages(const v1::FindPagesRequest& request,
                                                  const CallOptions& options = {}) const;
  absl::StatusOr<v1::KeyPagesResponse> KeyPages(const v1::KeyPagesRequest& request,
                                                const CallOptions& options = {}) const;
  // CreateSequence and CreateSequences with their replies, which tell what page_keys found. A
  // server without the feature finds nothing, and gives no lengths.
  absl::StatusOr<v1::CreateSequenceResponse> CreateFromPages(
      const v1::CreateSequenceRequest& request, const CallOptions& options = {}) const;
  absl::StatusOr<v1::CreateSequencesResponse> CreateFromPages(
      const v1::CreateSequencesRequest& request, const CallOptions& options = {}) const;

  // Needs FEATURE_FETCH_SEQUENCES.
  absl::Status FetchSequences(const v1::FetchSequencesRequest& request,
                              const CallOptions& options = {}) const;

  // For a server with FEATURE_STORE. A Decoder resumes its own sequences.
  absl::StatusOr<v1::SaveCacheResponse> SaveCache(const v1::SaveCacheRequest& request,
                                                  const CallOptions& options = {}) const;
  absl::StatusOr<v1::ResumeSequencesResponse> ResumeSequences(
      const v1::ResumeSequencesRequest& request, const CallOptions& options = {}) const;

  // Does not wait: if the stream cannot be opened, its first call says so.
  DecodeStream OpenStream() const;
  // Makes a region of shared memory, which any call to this server may then name. It takes
  // milliseconds or more, so do it once. FAILED_PRECONDITION unless the server allows shared memory
  // and is on this host.
  absl::StatusOr<SharedRegion> RegisterRegion(size_t bytes, const CallOptions& options = {}) const;

 private:
  friend class ClientConnection;
  explicit Client(std::shared_ptr<ClientConnection> connection);

  std::shared_ptr<ClientConnection> connection_;
};

// An F32 tensor that holds a copy of `values`.
v1::Tensor MakeTensor(std::span<const float> values);

// The values of a BF16 or F32 tensor whose data is in the message, such as a Decode's output.
absl::StatusOr<std::vector<float>> ToFloats(const v1::Tensor& tensor);
// Likewise those of an I32 tensor, such as chosen_rows.
absl::StatusOr<std::vector<int32_t>> ToPositions(const v1::Tensor& tensor);

}  // namespace mla
