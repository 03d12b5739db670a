// One wave's registers, and the memory instructions that have yet to finish.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "kernels/hip/gfx950/shape.h"
#include "tests/gfx950/interpreter/listing.h"

namespace mla::gfx950::compiled {

inline constexpr uint64_t kAllLanes = ~uint64_t{0};

// A register that was never written holds all ones: NaN, and a wild address.
class Registers {
 public:
  Registers() : vectors_(2 * kFirstAccumulator * kLanes, ~0u) { scalars_.fill(~0u); }

  uint32_t& Scalar(int index) { return scalars_[index]; }
  uint32_t& Vector(int index, int lane) { return vectors_[index * kLanes + lane]; }

  // The `i`th dword. A constant fills them all.
  uint32_t Word(const Operand& operand, int lane, int i = 0) {
    if (operand.kind == Operand::kVector) return Vector(operand.index + i, lane);
    return operand.kind == Operand::kScalar ? Scalar(operand.index + i) : operand.constant;
  }

  uint64_t Read(const Operand& operand, int lane = 0) {
    if (operand.kind == Operand::kConstant && operand.field.bits == 32) return operand.constant;
    uint32_t low = Word(operand, lane);
    if (operand.count > 1) return uint64_t{Word(operand, lane, 1)} << 32 | low;
    const int unused = 32 - operand.field.bits;
    low <<= unused - operand.field.shift;
    low = operand.sign_extend ? static_cast<int32_t>(low) >> unused : low >> unused;
    if (operand.absolute) low &= ~kSign;
    return operand.negate ? low ^ kSign : low;
  }

  void Write(const Operand& operand, uint64_t value, int lane = 0) {
    const int unused = 32 - operand.field.bits;
    if (unused > 0)
      value = static_cast<uint32_t>(value << unused) >> (unused - operand.field.shift);
    for (int i = 0; i < operand.count; ++i, value >>= 32) {
      const int index = operand.index + i;
      (operand.kind == Operand::kVector ? Vector(index, lane) : Scalar(index)) = value;
    }
  }

  uint64_t exec() { return Read({Operand::kScalar, kExec, 2}); }

  std::optional<bool> scc;  // Nothing after an instruction whose effect on it is not modelled.

 private:
  static constexpr uint32_t kSign = 0x80000000;

  std::array<uint32_t, 128> scalars_;
  std::vector<uint32_t> vectors_;
};

// The instructions behind one of s_waitcnt's counters, oldest first.
class InFlight {
 public:
  // `result` is off for one that writes no register.
  void Start(const Operand& result, bool to_lds = false) {
    queue_.push_back({result, to_lds});
    Mark(queue_.back(), 1);
  }

  void FinishAllBut(size_t newest) {
    for (; queue_.size() > newest; queue_.pop_front()) Mark(queue_.front(), -1);
  }

  bool Writes(const Operand& operand) const {
    if (queue_.empty() || operand.kind < Operand::kScalar) return false;
    for (int i = 0; i < operand.count; ++i) {
      if (writers_[operand.kind == Operand::kVector][operand.index + i] > 0) return true;
    }
    return false;
  }

  bool empty() const { return queue_.empty(); }
  int loads_to_lds() const { return loads_to_lds_; }

 private:
  struct Entry {
    Operand result;
    bool to_lds;
  };

  void Mark(const Entry& entry, int change) {
    loads_to_lds_ += entry.to_lds ? change : 0;
    for (int i = 0; entry.result.kind != Operand::kOff && i < entry.result.count; ++i) {
      writers_[entry.result.kind == Operand::kVector][entry.result.index + i] += change;
    }
  }

  std::deque<Entry> queue_;
  std::array<std::array<int, 2 * kFirstAccumulator>, 2> writers_ = {};
  int loads_to_lds_ = 0;
};

}  // namespace mla::gfx950::compiled
