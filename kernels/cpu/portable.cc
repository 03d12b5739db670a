// The kernels in the compiler's own 128-bit vectors, which every 64-bit processor has.
#include "kernels/cpu/attend.h"
#include "kernels/cpu/float_isa.h"
#include "kernels/cpu/vector_products.h"

namespace mla::cpu {
namespace {

constexpr auto kFp8Values = [] {
  std::array<float, 256> table = {};
  for (int code = 0; code < 256; ++code) table[code] = Fp8ToFloat(code);
  return table;
}();

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));

  static constexpr int kTileRows = 32;
  static constexpr int kStripRows = 4;
  static constexpr int kDepthRows = 4;
  static constexpr int kGroupQueries = 32;
  static constexpr int kStepWords = 1;
  static constexpr int kValueQueries = 2;
  static constexpr int kValueVectors = 4;
  static constexpr float kFp8Factor = 1;

  static Floats BroadcastStep(const float* words) { return *words - Floats{}; }

  static void WidenBf16(float* to, const uint8_t* data) {
    using Codes = uint16_t __attribute__((vector_size(8)));
    Store(to, __builtin_convertvector(Load<Codes>(data), Words) << 16);
  }

  static void WidenF16(float* to, const uint8_t* data) {
    for (int i = 0; i < 4; ++i) to[i] = F16ToFloat(LoadU16(data + 2 * i));
  }

  static void WidenFp8(float* to, const uint8_t* data) {
    for (int i = 0; i < 16; ++i) to[i] = kFp8Values[data[i]];
  }

  static void WidenFp4(float* to, const uint8_t* data, const float* values) {
    for (int i = 0; i < kMxGroupValues / 2; ++i) {
      to[2 * i] = values[data[i] & 15];
      to[2 * i + 1] = values[data[i] >> 4];
    }
  }
};

using Isa = FloatIsa<Portable>;

}  // namespace

constinit const KernelSet kPortable =
    DescribeKernels<Isa, VectorProducts>("portable", /*row_ns=*/1800);

}  // namespace mla::cpu
