// The tensors of one attempt at a call: in its request, or in regions if the lender has those.
#pragma once

#include <span>
#include <vector>

#include "lender.h"
#include "mla/tensor_ref.h"

namespace mla {

// Add each tensor, then Load. The request's fields must stay where they are until then.
class Cargo {
 public:
  explicit Cargo(Lender& lender) : lender_(lender) {}

  // For what the server stores. It is always copied, because an attempt that was given up may still
  // store it after the caller has changed it.
  void AddRows(v1::Tensor& field, const TensorRef& rows) { Add(field, rows, /*may_stay=*/false); }
  // For what only this attempt's results depend on. If it lies in a region, it stays there.
  void AddInput(v1::Tensor& field, const TensorRef& input) { Add(field, input, /*may_stay=*/true); }
  // Only with regions. The server will write `bytes` to `place` if that lies in one, or else to the
  // cargo's own.
  void AddResult(v1::RegionSpan& field, size_t bytes, std::span<std::byte> place);

  absl::Status Load(const CallOptions& options);
  // Where the server writes the result that `field` names. Valid while the cargo lives.
  std::span<const std::byte> ResultAt(const v1::RegionSpan& field) const;

  // The server may yet read and write these tensors, at any time.
  void GiveUp();
  // The server knows none of the regions, as after a restart.
  void ForgetRegions() { lender_.RetireAll(hold_); }

 private:
  struct Part {
    v1::RegionSpan* field;
    std::span<const std::byte> source;  // Empty for a result.
    size_t bytes;
  };
  struct PlacedResult {
    const v1::RegionSpan* field;
    std::span<const std::byte> place;
  };

  void Add(v1::Tensor& field, const TensorRef& tensor, bool may_stay);
  // Names `bytes` where they lie, if that is in a region.
  bool NameInPlace(v1::RegionSpan& field, std::span<const std::byte> bytes) const;

  Lender& lender_;
  std::vector<Part> parts_;  // Those that go in `hold_`.
  std::vector<PlacedResult> placed_results_;
  Lender::Loan hold_;
};

}  // namespace mla
