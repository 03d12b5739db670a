// Takes one attempt at a time to the server, over one transport.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "cargo.h"
#include "dialer.h"
#include "mla/client.h"
#include "mla/tensor_ref.h"
#include "results.h"

namespace mla {

// Each call is given its request without the tensors. Whenever one fails without being refused, the
// stream and the cargo are given up.
class Carrier {
 public:
  struct Tensors {
    TensorRef query;
    TensorRef new_rows;
    TensorRef listed_rows;
    TensorRef new_index_keys;
    TensorRef index_query;
    TensorRef index_weights;
    ByResult<size_t> result_bytes = {};
    // Empty, or memory of the lender's that the server may write the results to.
    ByResult<std::span<std::byte>> result_places = {};
  };
  // Is given a reply, and its results: in it or in regions. They are valid only during the call.
  using Receiver =
      std::function<absl::Status(v1::DecodeResponse&, const ByResult<std::span<const std::byte>>&)>;

  Carrier(const Client& client, Transport transport, Lender& lender)
      : client_(client), transport_(transport), lender_(lender) {}

  absl::Status Write(v1::WriteKvRequest request, const IndexedRows& rows,
                     const CallOptions& options);
  absl::Status Write(v1::WriteKvBatchRequest request, const IndexedRows& rows,
                     const CallOptions& options);
  absl::Status Decode(v1::DecodeRequest request, const Tensors& tensors, const CallOptions& options,
                      const Receiver& receive);

 private:
  template <typename Response, typename Request>
  absl::Status WriteWith(const char* method, Request request, const IndexedRows& rows,
                         const CallOptions& options);
  // Opens one if there is none, or if the connection has dialled again since.
  DecodeStream& Stream();
  void GiveUpWhatIsUnsafe(const absl::Status& outcome, Cargo& cargo);

  const Client client_;
  const Transport transport_;
  Lender& lender_;
  std::optional<DecodeStream> stream_;
  std::weak_ptr<Dialer::Line> stream_line_;
};

}  // namespace mla
