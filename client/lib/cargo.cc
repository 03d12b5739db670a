#include "cargo.h"

#include <algorithm>

#include "bytes.h"
#include "kernels/base/status_macros.h"

namespace mla {

void Cargo::Add(v1::Tensor& field, const TensorRef& tensor, bool may_stay) {
  field.set_dtype(tensor.dtype);
  if (!lender_.shares()) {
    AssignBytes(tensor.data, *field.mutable_data());
    AssignBytes(tensor.scales, *field.mutable_scales());
    return;
  }
  const auto share = [&](v1::RegionSpan& span, std::span<const std::byte> bytes) {
    if (!may_stay || !NameInPlace(span, bytes)) parts_.push_back({&span, bytes, bytes.size()});
  };
  share(*field.mutable_shared_data(), tensor.data);
  if (!tensor.scales.empty()) share(*field.mutable_shared_scales(), tensor.scales);
}

void Cargo::AddResult(v1::RegionSpan& field, size_t bytes, std::span<std::byte> place) {
  if (NameInPlace(field, place)) {
    placed_results_.push_back({&field, place});
  } else {
    parts_.push_back({&field, {}, bytes});
  }
}

bool Cargo::NameInPlace(v1::RegionSpan& field, std::span<const std::byte> bytes) const {
  const std::optional<SharedBuffer> found = lender_.Locate(bytes);
  if (found) field = found->span();
  return found.has_value();
}

absl::Status Cargo::Load(const CallOptions& options) {
  if (!lender_.shares()) return absl::OkStatus();
  size_t all_bytes = 0;
  for (const Part& part : parts_) all_bytes += Lender::Aligned(part.bytes);
  MLA_ASSIGN_OR_RETURN(hold_, lender_.Lend(all_bytes, options));
  size_t offset = 0;
  for (const auto& [field, source, bytes] : parts_) {
    const SharedBuffer room = hold_->shared->Part(offset, bytes).value();
    CopyBytes(source, room.as<std::byte>());
    *field = room.span();
    offset += Lender::Aligned(bytes);
  }
  return absl::OkStatus();
}

std::span<const std::byte> Cargo::ResultAt(const v1::RegionSpan& field) const {
  const auto placed = std::ranges::find(placed_results_, &field, &PlacedResult::field);
  if (placed != placed_results_.end()) return placed->place;
  return hold_->bytes.subspan(field.offset(), field.bytes());
}

void Cargo::GiveUp() {
  if (hold_) lender_.Retire(hold_->bytes);
  for (const PlacedResult& result : placed_results_) lender_.Retire(result.place);
}

}  // namespace mla
