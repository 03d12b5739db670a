// Takes one attempt at a time to the server, over one transport.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "dialer.h"
#include "mla/client.h"
#include "mla/tensor_ref.h"
#include "results.h"

namespace mla {

// Not std::ranges::copy, which in GCC 12 takes a constant source byte by byte.
inline void CopyBytes(std::span<const std::byte> from, std::span<std::byte> to) {
  std::copy_n(from.data(), from.size(), to.data());
}

// Each call is given its request without the tensors. Whenever one fails without being refused, the
// stream and the region are given up: the server may still read and write those bytes, at any time.
class Carrier {
 public:
  struct Inputs {
    TensorRef query;
    TensorRef new_rows;
    TensorRef listed_rows;
    TensorRef new_index_keys;
    TensorRef index_query;
    TensorRef index_weights;
  };

  // Its results may lie in the region, so use it before the carrier's next call.
  struct Answer {
    std::span<const std::byte> bytes(size_t result) const;
    // With the results in it, wherever they were.
    v1::DecodeResponse WholeResponse() &&;

    v1::DecodeResponse response;
    ByResult<std::optional<SharedBuffer>> shared;
  };

  Carrier(const Client& client, Transport transport) : client_(client), transport_(transport) {}

  // Under shared memory, makes sure of a region with `bytes` for the next call's tensors.
  absl::Status MakeRoom(size_t bytes, const CallOptions& options);

  absl::Status Write(v1::WriteKvRequest request, const IndexedRows& rows,
                     const CallOptions& options);
  absl::Status Write(v1::WriteKvBatchRequest request, const IndexedRows& rows,
                     const CallOptions& options);
  absl::StatusOr<Answer> Decode(v1::DecodeRequest request, const Inputs& inputs,
                                const ByResult<size_t>& result_bytes, const CallOptions& options);

 private:
  template <typename Response, typename Request>
  absl::Status WriteWith(const char* method, Request request, const IndexedRows& rows,
                         const CallOptions& options);
  // The next part of the room that was made.
  SharedBuffer Take(size_t bytes);
  void Place(v1::Tensor& tensor, const TensorRef& view);
  // Opens one if there is none, or if the connection has dialled again since.
  DecodeStream& Stream();
  void GiveUpWhatIsUnsafe(const absl::Status& outcome);

  const Client client_;
  const Transport transport_;
  std::optional<DecodeStream> stream_;
  std::weak_ptr<Dialer::Line> stream_line_;
  std::optional<SharedRegion> region_;
  std::optional<SharedBuffer> memory_;  // All of the region.
  size_t taken_bytes_ = 0;
};

}  // namespace mla
