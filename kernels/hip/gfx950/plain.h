// The fallback: attention in float32 with nothing but ordinary loads, arithmetic and shuffles.
// A wave takes one query and one row at a time, and lane l holds columns l, l + 64 and so on.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/catalog.h"
#include "kernels/hip/gfx950/reduce.h"
#include "kernels/hip/gfx950/results.h"
#include "kernels/hip/gfx950/rows.h"

namespace mla::gfx950 {

template <DType kType, int kCount>
MLA_DEVICE Floats<kCount> LoadColumns(const uint8_t* data, const uint8_t* scales) {
  Floats<kCount> values;
  MLA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int column = i * kLanes + Lane();
    if constexpr (kType == DType::kBf16) {
      values[i] = Bf16ToFloat(Load<uint16_t>(data + 2 * column));
    } else if constexpr (kType == DType::kF16) {
      values[i] = F16ToFloat(Load<uint16_t>(data + 2 * column));
    } else if constexpr (kType == DType::kFp8) {
      values[i] = Fp8ToFloat(Load<uint8_t>(data + column)) * Load<float>(scales);
    } else if constexpr (kType == DType::kFlashMla) {
      const int first = i * kLanes;
      values[i] =
          first < kFlashMlaCodes
              ? Fp8ToFloat(Load<uint8_t>(data + column)) *
                    Load<float>(data + kFlashMlaScalesOffset + first / kFlashMlaGroupValues * 4)
              : Bf16ToFloat(Load<uint16_t>(data + kFlashMlaRotaryOffset + 2 * Lane()));
    } else {
      static_assert(kType == DType::kMxfp4);
      values[i] = Fp4ToFloat(Load<uint8_t>(data + column / 2) >> (column % 2 * 4)) *
                  E8m0ToFloat(Load<uint8_t>(scales + column / kMxGroupValues));
    }
  }
  return values;
}

template <RowLayout kRows, bool kF16>
MLA_DEVICE void AttendQueryPlainly(const AttendArgs& args, const Split& split, int index) {
  constexpr DType kType = kF16 ? DType::kF16 : ToDType(kRows.format);
  constexpr int kKeys = kRows.key_width / kLanes;
  constexpr int kValues = kRows.value_width / kLanes;
  const RowShape shape = ShapeOfRows<kRows>();
  const int query = split.query_begin + index;
  const auto own = LoadColumns<kF16 ? DType::kF16 : DType::kBf16, kKeys>(
      reinterpret_cast<const uint8_t*>(args.query + int64_t{query} * shape.key_width), nullptr);
  const float factor = ScoreFactor(args, QueryScale(args, query));
  const Mask mask(args, query);
  const int end = portable::Min(split.row_end, mask.end());

  Mixture<kValues> carry;
  for (int row = split.row_begin; row < end;) {
    Mixture<kValues> lap;
    for (const int lap_end = portable::Min(end, row + kLapRows); row < lap_end; ++row) {
      if ((mask.Shown(row, end) & 1) == 0) continue;
      const CachedRow cached = FindRow(args.cache, split.map, row);
      const auto values = LoadColumns<kType, kKeys>(cached.data, cached.scales);
      float dot = 0;
      MLA_UNROLL
      for (int i = 0; i < kKeys; ++i) dot += own[i] * values[i];
      MLA_UNROLL
      for (int bit = 1; bit < kLanes; bit *= 2) dot += FromPartner(dot, bit);
      Mixture<kValues> term = {dot * factor, 1};
      MLA_UNROLL
      for (int i = 0; i < kValues; ++i) term.sums[i] = values[i];
      lap.Add(term);
    }
    carry.Add(lap);
  }

  const bool whole = split.partial == kUnsplit;
  if (Lane() == 0 && whole) StoreLse(args, query, carry.mass());
  if (Lane() == 0 && !whole) Store(PartialMass(args, shape, split.partial + index), carry.mass());
  MLA_UNROLL
  for (int i = 0; i < kValues; ++i) {
    const int column = i * kLanes + Lane();
    if (whole) {
      StoreColumns(args, query, column, Floats<1>{carry.Mean(i)});
    } else {
      Store(PartialOutput(args, shape, split.partial + index) + column, carry.Mean(i));
    }
  }
}

// With kF16, rows that the layout says are bf16 are float16, and so are the queries.
template <bool kF16>
MLA_DEVICE void AttendPlainly(const AttendArgs& args) {
  int first = 0;  // Of the current split's queries, those before this are done.
  for (int next = WorkgroupIndex(); next != kNoSplit;) {
    const Split split = LoadUniform(args.plan.splits + next);
    const int index = first + ThreadIndex() / kLanes;
    Repeat<sizeof(kShapes) / sizeof(Shape)>([&](auto i) MLA_INLINE_LAMBDA {
      // Each layout has one such kernel.
      constexpr Shape kShape = kShapes[i.value];
      if constexpr (kShape.narrow() && kShape.precision == Precision::kDefault && !kShape.f16() &&
                    (kShape.bf16() || !kF16)) {
        constexpr RowLayout kRows = kShape.rows;
        if (index < split.query_count && args.cache.layout.SameRows(kRows)) {
          AttendQueryPlainly<kRows, kF16>(args, split, index);
        }
      }
    });
    first = first + kPlainQueries < split.query_count ? first + kPlainQueries : 0;
    if (first == 0) next = split.next;
  }
}

}  // namespace mla::gfx950
