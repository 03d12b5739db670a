// Decode calls over one long-lived stream, which costs less for each than a call of its own.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "mla/options.h"
#include "mla/v1/decode.pb.h"

namespace mla {

// From Client::OpenStream. One thread may send while another receives. Destroying it cancels the
// requests that have no reply yet; like any cancelled call, they may still take effect.
//
// A request that the server refuses fails alone. A timeout, a stop or a lost connection ends the
// stream, and every later call on it fails: open another.
class DecodeStream {
 public:
  struct Reply {
    uint64_t tag = 0;
    absl::StatusOr<v1::DecodeResponse> response;
  };

  DecodeStream(DecodeStream&& other) noexcept = default;
  DecodeStream& operator=(DecodeStream&& other) noexcept;
  ~DecodeStream();

  // Does not wait for the reply. The server stops reading while its replies go unread, so Send then
  // blocks until they are received.
  absl::Status Send(uint64_t tag, const v1::DecodeRequest& request,
                    const CallOptions& options = {});
  // The same without a copy of the tensors. Leave the request as it is until its reply has come.
  absl::Status Send(uint64_t tag, const std::shared_ptr<const v1::DecodeRequest>& request,
                    const CallOptions& options = {});

  // The next reply. An error here is the stream's; a request's own is in the reply.
  absl::StatusOr<Reply> Receive(const CallOptions& options = {});

  // Send and Receive in one, for a stream with nothing else in flight. With a unix: target and all
  // results in shared memory, it takes a direct stream (see decode.proto), which costs less.
  absl::StatusOr<v1::DecodeResponse> Decode(const v1::DecodeRequest& request,
                                            const CallOptions& options = {});
  absl::StatusOr<v1::DecodeResponse> Decode(const std::shared_ptr<const v1::DecodeRequest>& request,
                                            const CallOptions& options = {});

  // Whether it has ended, as far as its calls have found. If not, an error was one request's own.
  bool ended() const;

 private:
  friend class Client;
  class Call;

  explicit DecodeStream(std::shared_ptr<Call> call) : call_(std::move(call)) {}

  std::shared_ptr<Call> call_;
};

}  // namespace mla
