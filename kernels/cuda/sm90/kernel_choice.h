// Which sm90 attention kernel serves a launch. Compiles without CUDA.
#pragma once

#include "kernels/rows/format.h"

namespace mla::sm90 {

inline constexpr int kTileRows = 64;

// The narrowest attention kernel that serves `queries` queries in one pass, or else the wide one.
inline constexpr int kWideQueries = 64;
constexpr int GroupQueries(KvFormat format, int queries) {
  if (format == KvFormat::kFlashMla) return kWideQueries;  // It has no narrow kernel.
  return queries <= 16 ? 16 : queries <= 32 ? 32 : kWideQueries;
}

// What the wide kernel's weights are. Its queries and rows have the same type.
enum class Arithmetic {
  // One bf16 errs by up to 2^-9, which a column a hundred times the size of the others carries past
  // the default bound. So the default is the sum of two, or one f16 where the rows fit that type.
  kTwoBf16,
  kF16,
  kBf16,
  kFp8,
};

constexpr Arithmetic WideArithmetic(const RowLayout& rows, Precision precision) {
  switch (rows.format) {
    case KvFormat::kBf16:
      return precision == Precision::kDefault ? Arithmetic::kTwoBf16 : Arithmetic::kBf16;
    case KvFormat::kFp8:
      return AllowsRoundedQuery(precision) && rows.shape() == kDefaultShape ? Arithmetic::kFp8
                                                                            : Arithmetic::kF16;
    case KvFormat::kMxfp4:
    case KvFormat::kFlashMla:
      return Arithmetic::kF16;
  }
  __builtin_unreachable();
}

}  // namespace mla::sm90
