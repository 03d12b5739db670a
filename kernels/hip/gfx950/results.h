// Where a split leaves a query's result. A partial is a normalised float32 output in column order,
// and then its Mass. A carry is the same.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950 {

// The weights behind a result add up to `total` times 2 to the power of `largest`.
struct Mass {
  float largest = kLowest;
  float total = 0;

  MLA_DEVICE float TotalAt(float reference) const { return total * Exp2(largest - reference); }
};

// A constant's shape as two numbers. The constant itself would be read from memory.
template <RowLayout kRows>
MLA_DEVICE RowShape ShapeOfRows() {
  constexpr int kKeyWidth = kRows.key_width;
  constexpr int kValueWidth = kRows.value_width;
  return {kKeyWidth, kValueWidth};
}

MLA_DEVICE float* PartialOutput(const AttendArgs& args, RowShape shape, int partial) {
  return args.plan.scratch + int64_t{partial} * PartialFloats(shape);
}

// There is room for a copy for each wave that shares a query. The reduce reads the first.
MLA_DEVICE float* PartialMass(const AttendArgs& args, RowShape shape, int partial, int copy = 0) {
  return PartialOutput(args, shape, partial) + shape.value_width + 2 * copy;
}

template <typename Element>
MLA_DEVICE Element* FinalOutput(const AttendArgs& args, RowShape shape, int query) {
  return static_cast<Element*>(args.output) + int64_t{query} * shape.value_width;
}

// Stores neighbouring columns of the output, with no instruction that is special to gfx950.
template <int kCount>
MLA_DEVICE void StoreColumns(const AttendArgs& args, int query, int column, Floats<kCount> values) {
  Array<uint16_t, kCount> codes;
  switch (args.output_type) {
    case OutputType::kBf16:
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i) codes[i] = FloatToBf16(values[i]);
      return Store(FinalOutput<uint16_t>(args, args.cache.layout, query) + column, codes);
    case OutputType::kF32:
      return Store(FinalOutput<float>(args, args.cache.layout, query) + column, values);
  }
}

MLA_DEVICE void StoreLse(const AttendArgs& args, int query, Mass mass) {
  Store(args.lse + query, StoredLse(args, (mass.largest + Log2(mass.total)) * kLogOf2));
}

MLA_DEVICE float QueryScale(const AttendArgs& args, int query) {
  return args.query_scales != nullptr ? Load<float>(args.query_scales + query) : 1;
}

// What a query's dot products are multiplied by to give scores in base 2.
MLA_DEVICE float ScoreFactor(const AttendArgs& args, float query_scale) {
  return query_scale * kLog2OfE * args.softmax_scale;
}

// Which rows a query sees.
class alignas(16) Mask {
 public:
  Mask() = default;
  MLA_DEVICE Mask(const AttendArgs& args, int query) {
    const uint32_t token = static_cast<uint32_t>(query) / Opaque(args.heads);
    visible_ = Load<int32_t>(args.visible + token);
    hidden_ = args.hidden != nullptr ? Load<uint64_t>(args.hidden + token) : 0;
  }

  // It sees every row before the first, and none from the second on.
  MLA_DEVICE int clear_end() const { return hidden_ != 0 ? visible_ - 64 : visible_; }
  MLA_DEVICE int end() const { return visible_; }

  // Bit i is set if it sees row `first + i`, and that is before `end`.
  MLA_DEVICE uint32_t Shown(int first, int end) const {
    const int count = portable::Min(visible_, end) - first;
    const uint32_t before = count >= 32 ? ~0u : (1u << portable::Max(count, 0)) - 1;
    // Row `first + 31` is this far back, and the others are further.
    const int back = visible_ - 32 - first;
    const uint64_t near = back >= 0 ? hidden_ >> (back & 63) : hidden_ << (-back & 63);
    return back >= 64 ? before : before & ~Reversed(static_cast<uint32_t>(near));
  }

 private:
  uint64_t hidden_;
  int32_t visible_;
  [[maybe_unused]] int32_t padding_ = 0;  // Left implicit, it would keep a copy out of registers.
};

}  // namespace mla::gfx950
