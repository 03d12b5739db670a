// Where one call's tensors are: in its messages, in buffers of the pool, or in shared regions.
#pragma once

#include <cstdint>
#include <forward_list>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "mla/v1/decode.pb.h"
#include "server/cache/operation.h"
#include "server/memory/buffer_pool.h"
#include "server/memory/regions.h"

namespace mla {

// A v1::Tensor of the request, wherever its bytes are.
struct InputTensor {
  v1::DType dtype = v1::DTYPE_UNSPECIFIED;
  HostSpan<const uint8_t> data;
  std::span<const uint8_t> scales;
  bool shared = false;  // Of `data`.
};

// Keeps the buffers and regions that it hands out valid for as long as it lives. It knows tensors
// and spans by their addresses, so the request must stay where it is.
class CallTensors {
 public:
  // `regions` is null if the server does not allow shared memory.
  CallTensors(BufferPool& pool, const Regions* regions) : pool_(pool), regions_(regions) {}

  // For the parser: room that stands for `tensor.data`, in place of any earlier.
  std::span<uint8_t> Divert(const v1::Tensor& tensor, size_t bytes);
  // Frees that room, if `tensor` has any, once its data has been converted.
  void FreeDiverted(const v1::Tensor& tensor);

  // These check the spans that a request names. Inputs come first, so that an output can be checked
  // against them.
  absl::StatusOr<InputTensor> AddInput(const char* field, const v1::Tensor& tensor);
  absl::Status AddOutput(const char* field, const v1::RegionSpan& span, int64_t bytes);

  InputTensor Input(const v1::Tensor& tensor) const;  // Once it has been added.
  // Where a result's data or scales go: to `span` if that was added, or else into the reply.
  HostSpan<uint8_t> OutputData(const v1::RegionSpan& span, int64_t bytes, v1::Tensor& result);
  uint8_t* OutputScales(const v1::RegionSpan& span, int64_t bytes, v1::Tensor& result) const;

  // What OutputData has left out of the reply's message, for the serialiser to put in. Only a
  // reply's field 1 has any: smaller results use OutputInMessage.
  const HostBytes& reply_data() const { return reply_data_; }
  uint8_t* OutputInMessage(const v1::RegionSpan& span, int64_t bytes, v1::Tensor& result) const;

  // Room for what the server derives from an input.
  HostSpan<uint8_t> Allocate(size_t bytes);
  std::vector<ListedRows>& listed_rows() { return listed_rows_; }  // By sparse query token.
  std::forward_list<DraftTree>& trees() { return trees_; }

  int64_t shared_bytes() const { return shared_bytes_; }
  int64_t inline_bytes() const { return inline_bytes_; }  // Of the inputs that have been added.

 private:
  struct Held {
    const void* key;              // A diverted tensor, a span, or null.
    const char* field = nullptr;  // Of a span.
    HostBytes memory;
  };

  const HostBytes* Find(const void* key) const;
  absl::Status AddSpan(const char* field, const char* part, const v1::RegionSpan& span);

  BufferPool& pool_;
  const Regions* const regions_;
  absl::InlinedVector<Held, 6> held_;
  HostBytes reply_data_;
  std::vector<ListedRows> listed_rows_;
  std::forward_list<DraftTree> trees_;
  int64_t shared_bytes_ = 0;
  int64_t inline_bytes_ = 0;
};

}  // namespace mla
