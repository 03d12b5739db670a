#include "server/service/call_tensors.h"

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace mla {
namespace {

std::span<const uint8_t> BytesOf(const std::string& text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

uint8_t* Resize(std::string& bytes, int64_t size) {
  bytes.resize(size);
  return reinterpret_cast<uint8_t*>(bytes.data());
}

// Each region is mapped once, so addresses tell.
bool Overlap(std::span<const uint8_t> a, std::span<const uint8_t> b) {
  const std::less<> before;
  return !a.empty() && !b.empty() && before(a.data(), b.data() + b.size()) &&
         before(b.data(), a.data() + a.size());
}

}  // namespace

const HostBytes* CallTensors::Find(const void* key) const {
  for (const Held& held : held_) {
    if (held.key == key) return &held.memory;
  }
  return nullptr;
}

std::span<uint8_t> CallTensors::Divert(const v1::Tensor& tensor, size_t bytes) {
  auto held = std::ranges::find(held_, &tensor, &Held::key);
  if (held == held_.end()) held = &held_.emplace_back(Held{&tensor});
  held->memory = pool_.Allocate(bytes);
  return held->memory.bytes;
}

void CallTensors::FreeDiverted(const v1::Tensor& tensor) {
  const auto held = std::ranges::find(held_, &tensor, &Held::key);
  if (held != held_.end()) held->memory = {};
}

HostSpan<uint8_t> CallTensors::Allocate(size_t bytes) {
  return held_.emplace_back(Held{.key = nullptr, .memory = pool_.Allocate(bytes)}).memory.bytes;
}

absl::Status CallTensors::AddSpan(const char* field, const char* part, const v1::RegionSpan& span) {
  if (regions_ == nullptr) {
    return WithReason(
        Reason::kInvalidRequest,
        absl::FailedPreconditionError(absl::StrCat(
            field, part, " is set, but the server was started without --allow-shared-memory")));
  }
  absl::StatusOr<HostBytes> memory = regions_->Find(span.region_id(), span.offset(), span.bytes());
  if (!memory.ok()) return Prefixed(absl::StrCat(field, part, "."), memory.status());
  held_.push_back({&span, field, *std::move(memory)});
  shared_bytes_ += static_cast<int64_t>(span.bytes());
  return absl::OkStatus();
}

absl::StatusOr<InputTensor> CallTensors::AddInput(const char* field, const v1::Tensor& tensor) {
  const auto both = [&](const char* part) {
    return InvalidRequest(field, " has both ", part, " and shared_", part, ", expected one");
  };
  const HostBytes* const diverted = Find(&tensor);
  const int64_t data_bytes = diverted ? std::ssize(diverted->bytes) : std::ssize(tensor.data());
  inline_bytes_ += data_bytes + std::ssize(tensor.scales());
  if (tensor.has_shared_data()) {
    if (data_bytes > 0) return both("data");
    MLA_RETURN_IF_ERROR(AddSpan(field, ".shared_data", tensor.shared_data()));
  }
  if (tensor.has_shared_scales()) {
    if (!tensor.scales().empty()) return both("scales");
    MLA_RETURN_IF_ERROR(AddSpan(field, ".shared_scales", tensor.shared_scales()));
  }
  return Input(tensor);
}

absl::Status CallTensors::AddOutput(const char* field, const v1::RegionSpan& span, int64_t bytes) {
  if (std::cmp_not_equal(span.bytes(), bytes)) {
    return InvalidRequest(field, ".bytes is ", span.bytes(), ", expected ", bytes);
  }
  MLA_RETURN_IF_ERROR(AddSpan(field, "", span));
  for (const Held& other : std::span(held_).first(held_.size() - 1)) {
    if (Overlap(other.memory.bytes, held_.back().memory.bytes)) {
      return InvalidRequest(field, " overlaps ", other.field);
    }
  }
  return absl::OkStatus();
}

InputTensor CallTensors::Input(const v1::Tensor& tensor) const {
  InputTensor input = {tensor.dtype(), BytesOf(tensor.data()), BytesOf(tensor.scales())};
  const HostBytes* data = tensor.has_shared_data() ? Find(&tensor.shared_data()) : nullptr;
  input.shared = data != nullptr;
  if (data == nullptr) data = Find(&tensor);
  if (data != nullptr) input.data = data->bytes;
  const HostBytes* scales = tensor.has_shared_scales() ? Find(&tensor.shared_scales()) : nullptr;
  if (scales != nullptr) input.scales = scales->bytes;
  return input;
}

HostSpan<uint8_t> CallTensors::OutputData(const v1::RegionSpan& span, int64_t bytes,
                                          v1::Tensor& result) {
  if (const HostBytes* shared = Find(&span)) {
    *result.mutable_shared_data() = span;
    return shared->bytes;
  }
  reply_data_ = pool_.Allocate(bytes);
  return reply_data_.bytes;
}

uint8_t* CallTensors::OutputScales(const v1::RegionSpan& span, int64_t bytes,
                                   v1::Tensor& result) const {
  const HostBytes* shared = Find(&span);
  if (shared == nullptr) return Resize(*result.mutable_scales(), bytes);
  *result.mutable_shared_scales() = span;
  return shared->bytes.data();
}

uint8_t* CallTensors::OutputInMessage(const v1::RegionSpan& span, int64_t bytes,
                                      v1::Tensor& result) const {
  const HostBytes* shared = Find(&span);
  if (shared == nullptr) return Resize(*result.mutable_data(), bytes);
  *result.mutable_shared_data() = span;
  return shared->bytes.data();
}

}  // namespace mla
