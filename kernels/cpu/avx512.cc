// The kernels for AVX-512 without bf16 instructions.
#include <immintrin.h>

#include "kernels/cpu/target.h"

MLA_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

#include "kernels/cpu/attend.h"
#include "kernels/cpu/avx512_base.h"
#include "kernels/cpu/float_isa.h"
#include "kernels/cpu/vector_products.h"

namespace mla::cpu {
namespace {

struct Avx512 : Avx512Base {
  static constexpr int kTileRows = 64;
  static constexpr int kGroupQueries = 64;
  static constexpr int kValueQueries = 4;
  static constexpr int kValueVectors = 4;
  static constexpr float kFp8Factor = 256;

  static void WidenBf16(float* to, const uint8_t* data) {
    Store(to, Words(_mm512_cvtepu16_epi32(Load<__m256i>(data))) << 16);
  }

  static void WidenF16(float* to, const uint8_t* data) {
    Store(to, _mm512_cvtph_ps(Load<__m256i>(data)));
  }

  // Through float16, as for AVX2.
  static void WidenFp8(float* to, const uint8_t* data) {
    using Halves = uint16_t __attribute__((vector_size(32)));
    const Halves halves = Halves(_mm256_cvtepi8_epi16(Load<__m128i>(data))) << 7 & 0xbf80;
    Store(to, _mm512_cvtph_ps(__m256i(halves)));
  }

  // Each byte spreads over two lanes, of which the permute reads the low four bits.
  static void WidenFp4(float* to, const uint8_t* data, const float* values) {
    using Pairs = uint64_t __attribute__((vector_size(64)));
    MLA_UNROLL
    for (int i = 0; i < kMxGroupValues; i += 16) {
      const auto bytes = Pairs(_mm512_cvtepu8_epi64(__m128i{Load<int64_t>(data + i / 2), 0}));
      Store(to + i, _mm512_permutexvar_epi32(__m512i(bytes | bytes << 28), Load<__m512i>(values)));
    }
  }
};

using Isa = FloatIsa<Avx512>;

}  // namespace

constinit const KernelSet kAvx512 = DescribeKernels<Isa, VectorProducts>("avx512", /*row_ns=*/250);

}  // namespace mla::cpu

MLA_END_TARGET
