// Memory that a caller shares with a server on the same host, so that no tensor is copied there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "mla/v1/decode.pb.h"

namespace mla {

// Part of a region. Its bytes stay valid for as long as any copy of it lives. What a forked child
// writes to them stays in that child.
class SharedBuffer {
 public:
  std::span<uint8_t> bytes() const { return {data_.get(), span_.bytes()}; }
  template <typename Value>
  std::span<Value> as() const {
    return {reinterpret_cast<Value*>(data_.get()), span_.bytes() / sizeof(Value)};
  }

  // Its name in a request, such as DecodeRequest.output_to.
  const v1::RegionSpan& span() const { return span_; }

  // OUT_OF_RANGE unless the part lies within this buffer.
  absl::StatusOr<SharedBuffer> Part(size_t offset, size_t bytes) const;

 private:
  friend class Client;
  SharedBuffer(std::shared_ptr<uint8_t> data, v1::RegionSpan span)
      : data_(std::move(data)), span_(std::move(span)) {}

  std::shared_ptr<uint8_t> data_;
  v1::RegionSpan span_;
};

// From Client::RegisterRegion. Registered until it is destroyed, the process ends, or Unregister.
// One thread at a time.
class SharedRegion {
 public:
  SharedRegion(SharedRegion&& other) noexcept;
  SharedRegion& operator=(SharedRegion&& other) noexcept;
  ~SharedRegion();

  // The next `bytes` of the region, zeroed and aligned to 256 bytes; RESOURCE_EXHAUSTED if they do
  // not fit. Buffers are never taken back: make them once, and use them for every call.
  absl::StatusOr<SharedBuffer> Allocate(size_t bytes);

  // Returns once new calls can no longer name the region. Calls already accepted still finish.
  absl::Status Unregister();

 private:
  friend class Client;
  struct State;

  explicit SharedRegion(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// A tensor whose data is in `data`. An fp8 or MXFP4 one also needs its scales or shared_scales.
v1::Tensor MakeTensor(v1::DType dtype, const SharedBuffer& data);

}  // namespace mla
