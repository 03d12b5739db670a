// Conversions of whole rows on the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/rows/format.h"

namespace mla {

// Rounds one row to `format`. `source_scale` is as for Fp8Scale.
void StoreValues(KvFormat format, uint8_t* to_data, uint8_t* to_scales,
                 std::span<const float> values, float source_scale = 0);

// Stores one row of any type as a cache of `format` holds it: bit for bit if the types agree.
void StoreRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, DType dtype,
              const uint8_t* data, const uint8_t* scales, RowShape shape = kDefaultShape);

// Rows as they travel on the wire, with scales for each.
struct EncodedRows {
  DType dtype = DType::kBf16;
  std::vector<uint8_t> data;
  std::vector<uint8_t> scales;
};

// Rounds `values` [n, key_width] to `format`.
EncodedRows EncodeRows(KvFormat format, std::span<const float> values,
                       RowShape shape = kDefaultShape);

// Rounds to float16, which only a ForeignCache and its queries hold.
EncodedRows EncodeF16(std::span<const float> values);

}  // namespace mla
