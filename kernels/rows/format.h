// The row, its element types and their sizes. Compiles as host code and as device code.
#pragma once

#include <stdint.h>

namespace mla {

inline constexpr int kRowValues = 576;     // A row's key, and a query.
inline constexpr int kLatentValues = 512;  // A row's value, and an output.
inline constexpr int kMxGroupValues = 32;  // MXFP4 values that share one scale.
inline constexpr int kMxGroups = kRowValues / kMxGroupValues;

inline constexpr int kMaxHeads = 128;
inline constexpr int kMaxQueryTokens = 8;
inline constexpr int kMaxPageTokens = 256;
inline constexpr int kMaxListedRows = 2048;  // Of one query token, in sparse attention.

// Element types of incoming tensors. The numbers are the wire contract's.
enum class DType : int32_t { kBf16 = 1, kF16 = 2, kF32 = 3, kFp8 = 4, kMxfp4 = 5 };

// The element types that a cache can hold.
enum class KvFormat : int32_t { kBf16 = 1, kFp8 = 4, kMxfp4 = 5 };

// How coarsely a kernel may round the query and the softmax weights. It may always do better.
enum class Precision : int32_t { kDefault = 0, kFp8 = 1, kMxfp4 = 2, kBf16 = 3 };

constexpr DType ToDType(KvFormat format) { return static_cast<DType>(format); }

// Bytes of one row's 576 elements, without its scales.
constexpr int DataBytes(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return kRowValues * 4;
    case DType::kFp8:
      return kRowValues;
    case DType::kMxfp4:
      return kRowValues / 2;
    default:
      return kRowValues * 2;
  }
}

// Bytes of one row's scales: a float32 for fp8, an E8M0 byte for each group for MXFP4.
constexpr int ScaleBytes(DType dtype) {
  return dtype == DType::kFp8 ? 4 : dtype == DType::kMxfp4 ? kMxGroups : 0;
}

constexpr int DataBytes(KvFormat format) { return DataBytes(ToDType(format)); }
constexpr int ScaleBytes(KvFormat format) { return ScaleBytes(ToDType(format)); }
constexpr int RowBytes(KvFormat format) { return DataBytes(format) + ScaleBytes(format); }

}  // namespace mla
