#include "kernels/rows/host_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/rows/codec.h"

namespace mla {
namespace {

using Row = std::array<float, kRowValues>;

void StoreBf16(uint8_t* data, const Row& row) {
  std::array<uint16_t, kRowValues> codes;
  for (int i = 0; i < kRowValues; ++i) codes[i] = FloatToBf16(row[i]);
  std::memcpy(data, codes.data(), sizeof(codes));
}

void StoreFp8(uint8_t* data, uint8_t* scales, const Row& row) {
  int32_t largest = 0;  // Signed, which SSE2 can compare.
  for (const float value : row) largest = std::max<int32_t>(largest, FiniteMagnitudeBits(value));
  const float scale = Fp8Scale(largest);
  std::array<uint8_t, kRowValues> codes;
  for (int i = 0; i < kRowValues; ++i) codes[i] = QuantiseFp8(row[i], scale);
  std::memcpy(data, codes.data(), sizeof(codes));
  std::memcpy(scales, &scale, sizeof(scale));
}

void StoreMxfp4(uint8_t* data, uint8_t* scales, const Row& row) {
  for (int group = 0; group < kMxGroups; ++group) {
    const float* values = &row[group * kMxGroupValues];
    uint32_t largest = 0;
    for (int i = 0; i < kMxGroupValues; ++i) largest = std::max(largest, MagnitudeBits(values[i]));
    const uint8_t scale = MxScale(largest);
    scales[group] = scale;
    std::array<uint8_t, kMxGroupValues> codes;
    for (int i = 0; i < kMxGroupValues; ++i) codes[i] = QuantiseFp4(values[i], scale);
    for (int i = 0; i < kMxGroupValues; i += 2) *data++ = codes[i] | codes[i + 1] << 4;
  }
}

}  // namespace

void StoreRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, DType dtype,
              const uint8_t* data, const uint8_t* scales) {
  if (dtype == ToDType(format)) {
    std::copy_n(data, DataBytes(format), to_data);
    std::copy_n(scales, ScaleBytes(format), to_scales);
    return;
  }
  Row row;
  if (dtype == DType::kF32) {
    std::memcpy(row.data(), data, sizeof(row));
  } else if (dtype == DType::kBf16) {
    std::array<uint16_t, kRowValues> codes;
    std::memcpy(codes.data(), data, sizeof(codes));
    std::ranges::transform(codes, row.begin(), [](uint16_t code) { return Bf16ToFloat(code); });
  } else {
    for (int i = 0; i < kRowValues; ++i) row[i] = RowValue(dtype, data, scales, i);
  }
  switch (format) {
    case KvFormat::kBf16:
      return StoreBf16(to_data, row);
    case KvFormat::kFp8:
      return StoreFp8(to_data, to_scales, row);
    case KvFormat::kMxfp4:
      return StoreMxfp4(to_data, to_scales, row);
  }
}

EncodedRows EncodeRows(KvFormat format, std::span<const float> values) {
  const size_t count = values.size() / kRowValues;
  EncodedRows rows{ToDType(format), std::vector<uint8_t>(count * DataBytes(format)),
                   std::vector<uint8_t>(count * ScaleBytes(format))};
  for (size_t i = 0; i < count; ++i) {
    StoreRow(format, rows.data.data() + i * DataBytes(format),
             rows.scales.data() + i * ScaleBytes(format), DType::kF32,
             reinterpret_cast<const uint8_t*>(&values[i * kRowValues]), nullptr);
  }
  return rows;
}

}  // namespace mla
