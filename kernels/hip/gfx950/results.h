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
  Store(args.lse + query, (mass.largest + Log2(mass.total)) * kLogOf2);
}

// What a query's dot products are multiplied by to give scores in base 2.
MLA_DEVICE float ScoreFactor(const AttendArgs& args, int query) {
  const float scale = args.query_scales != nullptr ? Load<float>(args.query_scales + query) : 1;
  return args.softmax_scale * kLog2OfE * scale;
}

// The end of the split's rows that a query sees.
MLA_DEVICE int VisibleEnd(const AttendArgs& args, const Split& split, int query) {
  const uint32_t token = static_cast<uint32_t>(query) / args.heads;
  return Lesser(split.row_end, Load<int32_t>(args.visible + token));
}

}  // namespace mla::gfx950
