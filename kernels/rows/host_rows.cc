#include "kernels/rows/host_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/rows/codec.h"

namespace mla {
namespace {

using Row = std::span<const float>;

void StoreBf16(uint8_t* data, Row row) {
  std::array<uint16_t, kMaxKeyWidth> codes;
  for (size_t i = 0; i < row.size(); ++i) codes[i] = FloatToBf16(row[i]);
  std::memcpy(data, codes.data(), row.size() * sizeof(uint16_t));
}

void StoreFp8(uint8_t* data, uint8_t* scales, Row row, float source_scale) {
  int32_t largest = 0;  // Signed, which SSE2 can compare.
  for (const float value : row) largest = std::max<int32_t>(largest, FiniteMagnitudeBits(value));
  const float scale = Fp8Scale(largest, source_scale);
  std::array<uint8_t, kMaxKeyWidth> codes;
  for (size_t i = 0; i < row.size(); ++i) codes[i] = QuantiseFp8(row[i], scale);
  std::memcpy(data, codes.data(), row.size());
  std::memcpy(scales, &scale, sizeof(scale));
}

void StoreMxfp4(uint8_t* data, uint8_t* scales, Row row) {
  for (size_t group = 0; group < row.size() / kMxGroupValues; ++group) {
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

void StoreFlashMla(uint8_t* data, Row row, float source_scale) {
  for (size_t group = 0; group < kFlashMlaGroups; ++group) {
    const size_t first = group * kFlashMlaGroupValues;
    StoreFp8(data + first, data + kFlashMlaScalesOffset + group * sizeof(float),
             row.subspan(first, kFlashMlaGroupValues), GroupSourceScale(source_scale));
  }
  StoreBf16(data + kFlashMlaRotaryOffset, row.subspan(kFlashMlaCodes));
}

}  // namespace

void StoreValues(KvFormat format, uint8_t* to_data, uint8_t* to_scales,
                 std::span<const float> values, float source_scale) {
  switch (format) {
    case KvFormat::kBf16:
      return StoreBf16(to_data, values);
    case KvFormat::kFp8:
      return StoreFp8(to_data, to_scales, values, source_scale);
    case KvFormat::kMxfp4:
      return StoreMxfp4(to_data, to_scales, values);
    case KvFormat::kFlashMla:
      return StoreFlashMla(to_data, values, source_scale);
  }
}

void StoreRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, DType dtype,
              const uint8_t* data, const uint8_t* scales, RowShape shape) {
  const int width = shape.key_width;
  if (dtype == ToDType(format)) {
    std::copy_n(data, DataBytes(dtype, width), to_data);
    std::copy_n(scales, ScaleBytes(dtype, width), to_scales);
    return;
  }
  std::array<float, kMaxKeyWidth> values;
  if (dtype == DType::kF32) {
    std::memcpy(values.data(), data, width * sizeof(float));
  } else if (dtype == DType::kBf16) {
    std::array<uint16_t, kMaxKeyWidth> codes;
    std::memcpy(codes.data(), data, width * sizeof(uint16_t));
    for (int i = 0; i < width; ++i) values[i] = Bf16ToFloat(codes[i]);
  } else {
    for (int i = 0; i < width; ++i) values[i] = RowValue(dtype, data, scales, i);
  }
  StoreValues(format, to_data, to_scales, Row(values.data(), width),
              SourceScale(dtype, data, scales));
}

EncodedRows EncodeRows(KvFormat format, std::span<const float> values, RowShape shape) {
  const RowLayout layout = PackedLayout(format, shape);
  const size_t count = values.size() / shape.key_width;
  EncodedRows rows{ToDType(format), std::vector<uint8_t>(count * layout.data_bytes()),
                   std::vector<uint8_t>(count * layout.scale_bytes())};
  for (size_t i = 0; i < count; ++i) {
    StoreValues(format, rows.data.data() + i * layout.data_bytes(),
                rows.scales.data() + i * layout.scale_bytes(),
                values.subspan(i * shape.key_width, shape.key_width));
  }
  return rows;
}

EncodedRows EncodeF16(std::span<const float> values) {
  EncodedRows rows{DType::kF16};
  for (const float value : values) {
    const uint32_t magnitude = MagnitudeBits(value);
    const uint32_t code =
        magnitude > kInfinityBits ? 0x7e00 : NarrowMagnitude<10, 15, 0x7c00>(magnitude);
    rows.data.push_back(code & 0xff);
    rows.data.push_back(code >> 8 | (BitsOf(value) >> 31) << 7);
  }
  return rows;
}

}  // namespace mla
