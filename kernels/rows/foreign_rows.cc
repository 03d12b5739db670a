#include "kernels/rows/foreign_rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"

namespace mla {
namespace {

constexpr int kWidth = kForeignShape.key_width;
constexpr int kLatent = kForeignShape.value_width;

using CodeTable = std::array<float, 256>;

constexpr float FnuzToFloat(uint8_t code) {
  if (code == 0x80) return FloatOf(kNanBits);
  return FloatOf(BitsOf(WidenMagnitude<3, 8>(code & 0x7fu)) | (uint32_t{code} & 0x80) << 24);
}

constexpr CodeTable TableOf(float (*widen)(uint8_t)) {
  CodeTable table = {};
  for (int code = 0; code < 256; ++code) table[code] = widen(static_cast<uint8_t>(code));
  return table;
}

constexpr CodeTable kFnuzValues = TableOf(FnuzToFloat);
constexpr CodeTable kOcpValues = TableOf(Fp8ToFloat);

int32_t LargestOf(std::span<const float> values) {
  int32_t largest = 0;  // Signed, which SSE2 can compare.
  for (const float value : values) largest = std::max<int32_t>(largest, FiniteMagnitudeBits(value));
  return largest;
}

struct WideRow {
  // Returns the largest finite magnitude among the values that it adds.
  int32_t AddCodes(const CodeTable& table, const uint8_t* codes, int first, int count,
                   float scale) {
    for (int i = first; i < first + count; ++i) values[i] = table[codes[i]] * scale;
    return LargestOf(std::span(values).subspan(first, count));
  }

  std::array<float, kWidth> values;
  float source_scale = 0;  // Of the codes that give the largest value.
};

WideRow WidenFnuz(const uint8_t* data, const uint8_t* scales) {
  WideRow row;
  row.source_scale = LoadF32(scales);
  row.AddCodes(kFnuzValues, data, 0, kWidth, row.source_scale);
  return row;
}

WideRow WidenFlashMla(const uint8_t* data) {
  WideRow row;
  const uint8_t* tail = data + kLatent;
  int32_t largest = -1;
  for (int first = 0; first < kLatent; first += kFlashMlaGroupValues, tail += sizeof(float)) {
    const int32_t own = row.AddCodes(kOcpValues, data, first, kFlashMlaGroupValues, LoadF32(tail));
    if (own > largest) row.source_scale = LoadF32(tail);
    largest = std::max(largest, own);
  }
  for (int i = kLatent; i < kWidth; ++i, tail += sizeof(uint16_t)) {
    row.values[i] = Bf16ToFloat(LoadU16(tail));
  }
  return row;
}

WideRow Widen(ForeignFormat from, const uint8_t* data, const uint8_t* scales) {
  switch (from) {
    case ForeignFormat::kFnuz:
      return WidenFnuz(data, scales);
    case ForeignFormat::kFlashMla:
      return WidenFlashMla(data);
  }
  __builtin_unreachable();
}

// The least power of two times the source's scale under which nothing clips.
float AlignedScale(const WideRow& row) {
  const float least = Fp8Scale(LargestOf(row.values));
  if (!std::isnormal(row.source_scale)) return least;
  constexpr uint32_t kMantissa = 0x7fffff;
  const float scale =
      FloatOf((BitsOf(least) & ~kMantissa) | (BitsOf(row.source_scale) & kMantissa));
  // `least` has been rounded twice, so a code of 448 may seem to need a little more than its own.
  constexpr float kSlack = 1 + 0x1p-20f;
  if (scale * kSlack < least) return 2 * scale;
  return scale / 2 * kSlack >= least ? scale / 2 : scale;
}

}  // namespace

void StoreForeignRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, ForeignFormat from,
                     const uint8_t* data, const uint8_t* scales) {
  const WideRow row = Widen(from, data, scales);
  if (format != KvFormat::kFp8) {
    return StoreRow(format, to_data, to_scales, DType::kF32,
                    reinterpret_cast<const uint8_t*>(row.values.data()), nullptr, kForeignShape);
  }
  const float scale = AlignedScale(row);
  std::array<uint8_t, kWidth> codes;
  for (int i = 0; i < kWidth; ++i) codes[i] = QuantiseFp8(row.values[i], scale);
  std::memcpy(to_data, codes.data(), sizeof(codes));
  std::memcpy(to_scales, &scale, sizeof(scale));
}

}  // namespace mla
