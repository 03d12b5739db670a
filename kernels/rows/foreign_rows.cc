#include "kernels/rows/foreign_rows.h"

#include <array>

#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"

namespace mla {
namespace {

constexpr auto kFnuzValues = [] {
  std::array<float, 256> table = {};
  for (uint32_t code = 0; code < 128; ++code) {
    table[code] = WidenMagnitude<3, 8>(code);
    table[128 + code] = code == 0 ? FloatOf(kNanBits) : -table[code];
  }
  return table;
}();

}  // namespace

void StoreFnuzRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, const uint8_t* data,
                  const uint8_t* scales) {
  const float scale = LoadF32(scales);
  std::array<float, kRowValues> values;
  for (int i = 0; i < kRowValues; ++i) values[i] = kFnuzValues[data[i]] * scale;
  StoreValues(format, to_data, to_scales, values, scale);
}

}  // namespace mla
