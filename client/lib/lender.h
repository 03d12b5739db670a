// The memory that a Decoder uses again and again, so that no call pays for fresh pages or for
// registering a region.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/base/mutex.h"
#include "mla/client.h"

namespace mla {

// Any thread may call. Make it with MakeForThisProcess.
class Lender : public std::enable_shared_from_this<Lender> {
 public:
  // Of each tensor within a block.
  static constexpr size_t kAlignment = 256;
  static constexpr size_t Aligned(size_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  struct Block {
    std::span<std::byte> bytes;          // Those of `shared`, or else of `heap`.
    std::optional<SharedRegion> region;  // Set with `shared`, which is all of it.
    std::optional<SharedBuffer> shared;
    std::unique_ptr<std::byte[]> heap;
  };
  // The block comes back when the last copy goes. It may outlive the lender.
  using Loan = std::shared_ptr<const Block>;

  // With `shares`, its blocks are regions.
  Lender(const Client& client, bool shares) : client_(client), shares_(shares) {}

  bool shares() const { return shares_; }

  // At least `bytes`, for one attempt at a call.
  absl::StatusOr<Loan> Lend(size_t bytes, const CallOptions& options);
  // The same for the Decoder's caller, who may keep it. One that keeps very much gets ordinary
  // memory instead, which spares the server's regions.
  absl::StatusOr<Loan> LendToCaller(size_t bytes, const CallOptions& options);

  // The server's name for `bytes`, if they lie in a region that has not been retired.
  std::optional<SharedBuffer> Locate(std::span<const std::byte> bytes) const;
  // Never lends or locates again the block that holds `bytes`.
  void Retire(std::span<const std::byte> bytes);
  // For a server that has forgotten its regions. Retires every block, unless `witness` has been
  // retired, as it has if another thread found out first.
  void RetireAll(const Loan& witness);

 private:
  enum class Holder { kNobody, kAttempt, kCaller };
  struct Entry {
    std::shared_ptr<const Block> block;
    Holder holder = Holder::kNobody;
  };

  absl::StatusOr<Loan> LendTo(Holder holder, size_t bytes, const CallOptions& options);
  absl::StatusOr<Block> MakeBlock(size_t bytes, const CallOptions& options) const;
  Loan LoanOf(std::shared_ptr<const Block> block);
  bool CallerMayHold(size_t more_bytes) const;
  size_t MostCallerBytes() const;

  const Client client_;
  const bool shares_;
  mutable Mutex mutex_;
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);  // From the smallest to the largest.
};

}  // namespace mla
