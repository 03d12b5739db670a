// The fallback: attention in float32 with nothing but ordinary loads, arithmetic and shuffles.
// A wave takes one query and one row at a time, and lane l holds columns l, l + 64 and so on.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/reduce.h"
#include "kernels/hip/gfx950/results.h"
#include "kernels/hip/gfx950/rows.h"

namespace mla::gfx950 {

inline constexpr int kPlainKeys = kRowValues / kLanes;
inline constexpr int kPlainValues = kLatentValues / kLanes;

MLA_DEVICE Floats<kPlainKeys> LoadColumns(const CachedRow& row, KvFormat format) {
  Floats<kPlainKeys> values;
  MLA_UNROLL
  for (int i = 0; i < kPlainKeys; ++i) {
    const int column = i * kLanes + Lane();
    if (format == KvFormat::kBf16) {
      values[i] = Bf16ToFloat(Load<uint16_t>(row.data + 2 * column));
    } else if (format == KvFormat::kFp8) {
      values[i] = Fp8ToFloat(Load<uint8_t>(row.data + column)) * Load<float>(row.scales);
    } else {
      values[i] = Fp4ToFloat(Load<uint8_t>(row.data + column / 2) >> (column % 2 * 4)) *
                  E8m0ToFloat(Load<uint8_t>(row.scales + column / kMxGroupValues));
    }
  }
  return values;
}

MLA_DEVICE void AttendQueryPlainly(const AttendArgs& args, const Split& split, int index) {
  const int query = split.query_begin + index;
  Floats<kPlainKeys> own;
  MLA_UNROLL
  for (int i = 0; i < kPlainKeys; ++i) {
    own[i] =
        Bf16ToFloat(Load<uint16_t>(args.query + int64_t{query} * kRowValues + i * kLanes + Lane()));
  }
  const float factor = ScoreFactor(args, query);
  const int end = VisibleEnd(args, split, query);

  Mixture<kPlainValues> mixture;
  for (int row = split.row_begin; row < end; ++row) {
    const Floats<kPlainKeys> values =
        LoadColumns(FindRow(args.cache, split.map, row), args.cache.format);
    float dot = 0;
    MLA_UNROLL
    for (int i = 0; i < kPlainKeys; ++i) dot += own[i] * values[i];
    MLA_UNROLL
    for (int mask = 1; mask < kLanes; mask *= 2) dot += FromPartner(dot, mask);
    Mixture<kPlainValues> term = {dot * factor, 1};
    MLA_UNROLL
    for (int i = 0; i < kPlainValues; ++i) term.sums[i] = values[i];
    mixture.Add(term);
  }

  if (Lane() == 0) StoreLse(args, split, index, mixture.Lse());
  MLA_UNROLL
  for (int i = 0; i < kPlainValues; ++i) {
    const int column = i * kLanes + Lane();
    if (split.partial == kUnsplit) {
      Store(FinalOutput(args, query) + column, FloatToBf16(mixture.Mean(i)));
    } else {
      Store(PartialOutput(args, split.partial + index) + column, mixture.Mean(i));
    }
  }
}

MLA_DEVICE void AttendPlainly(const AttendArgs& args) {
  const int wave = ThreadIndex() / kLanes;
  for (int next = WorkgroupIndex(); next != kNoSplit;) {
    const Split split = LoadUniform(args.splits + next);
    if (wave < split.query_count) AttendQueryPlainly(args, split, wave);
    next = split.next;
  }
}

}  // namespace mla::gfx950
