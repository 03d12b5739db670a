#include "lender.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "bytes.h"
#include "forks.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

// A server has 512 regions for all its callers.
constexpr size_t kMostCallerLoans = 32;
constexpr size_t kLeastBlockBytes = 4096;

bool Holds(const Lender::Block& block, std::span<const std::byte> bytes) {
  const std::less_equal<const std::byte*> in_order;
  return !bytes.empty() && in_order(block.bytes.data(), bytes.data()) &&
         in_order(bytes.data() + bytes.size(), block.bytes.data() + block.bytes.size());
}

Lender::Block HeapBlock(size_t bytes) {
  Lender::Block block = {.heap = std::make_unique_for_overwrite<std::byte[]>(bytes)};
  block.bytes = {block.heap.get(), bytes};
  AdviseIfMapped(block.heap.get(), bytes);
  return block;
}

}  // namespace

absl::StatusOr<Lender::Loan> Lender::Lend(size_t bytes, const CallOptions& options) {
  return LendTo(Holder::kAttempt, bytes, options);
}

absl::StatusOr<Lender::Loan> Lender::LendToCaller(size_t bytes, const CallOptions& options) {
  if (bytes > 0 && CallerMayHold(bytes)) return LendTo(Holder::kCaller, bytes, options);
  return std::make_shared<const Block>(HeapBlock(bytes));
}

std::optional<SharedBuffer> Lender::Locate(std::span<const std::byte> bytes) const {
  if (!shares_ || bytes.empty()) return std::nullopt;
  const MutexLock lock(mutex_);
  for (const auto& [block, holder] : entries_) {
    if (holder != Holder::kCaller || !Holds(*block, bytes)) continue;
    return block->shared->Part(bytes.data() - block->bytes.data(), bytes.size()).value();
  }
  return std::nullopt;
}

void Lender::Retire(std::span<const std::byte> bytes) {
  const MutexLock lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return Holds(*entry.block, bytes); });
}

void Lender::RetireAll(const Loan& witness) {
  const MutexLock lock(mutex_);
  if (std::ranges::count(entries_, witness, &Entry::block) > 0) entries_.clear();
}

absl::StatusOr<Lender::Loan> Lender::LendTo(Holder holder, size_t bytes,
                                            const CallOptions& options) {
  {
    const MutexLock lock(mutex_);
    for (Entry& entry : entries_) {
      if (entry.holder != Holder::kNobody || entry.block->bytes.size() < bytes) continue;
      entry.holder = holder;
      return LoanOf(entry.block);
    }
    // These are all too small, and the server may need their room.
    std::erase_if(entries_, [](const Entry& entry) { return entry.holder == Holder::kNobody; });
  }
  MLA_ASSIGN_OR_RETURN(Block made, MakeBlock(bytes, options));
  const auto block = std::make_shared<const Block>(std::move(made));
  const auto size_of = [](const Entry& entry) { return entry.block->bytes.size(); };
  const MutexLock lock(mutex_);
  entries_.insert(std::ranges::upper_bound(entries_, block->bytes.size(), {}, size_of),
                  {block, holder});
  return LoanOf(block);
}

absl::StatusOr<Lender::Block> Lender::MakeBlock(size_t bytes, const CallOptions& options) const {
  // Doubling keeps a growing batch from needing a new block often.
  bytes =
      std::max({bytes, kLeastBlockBytes, std::min(std::bit_ceil(bytes), MostCallerBytes() / 2)});
  if (!shares_) return HeapBlock(bytes);
  Block block;
  MLA_ASSIGN_OR_RETURN(block.region, client_.RegisterRegion(bytes, options));
  MLA_ASSIGN_OR_RETURN(block.shared, block.region->Allocate(bytes));
  block.bytes = block.shared->as<std::byte>();
  return block;
}

Lender::Loan Lender::LoanOf(std::shared_ptr<const Block> block) {
  const Block* const lent = block.get();
  return {lent, [block = std::move(block), weak = weak_from_this()](const Block*) {
            const std::shared_ptr<Lender> lender = weak.lock();
            if (lender == nullptr || InForkedChild()) return;
            const MutexLock lock(lender->mutex_);
            const auto entry = std::ranges::find(lender->entries_, block, &Entry::block);
            if (entry != lender->entries_.end()) entry->holder = Holder::kNobody;
          }};
}

bool Lender::CallerMayHold(size_t more_bytes) const {
  size_t loans = 0;
  size_t bytes = 0;
  const MutexLock lock(mutex_);
  for (const auto& [block, holder] : entries_) {
    if (holder != Holder::kCaller) continue;
    ++loans;
    bytes += block->bytes.size();
  }
  return loans < kMostCallerLoans &&
         more_bytes <= MostCallerBytes() - std::min(bytes, MostCallerBytes());
}

size_t Lender::MostCallerBytes() const {
  const v1::Limits& limits = client_.limits();
  return shares_ ? limits.max_shared_bytes() / 2 : limits.max_message_bytes();
}

}  // namespace mla
