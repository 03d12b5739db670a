// The kernels for AVX2 with FMA. Both products keep 12 sums in the 16 registers, and load 7 or 8
// vectors for every 12 multiply-adds.
#include <immintrin.h>

#include "kernels/cpu/target.h"

MLA_BEGIN_TARGET("avx2,fma,f16c")

#include "kernels/cpu/attend.h"
#include "kernels/cpu/float_isa.h"
#include "kernels/cpu/vector_products.h"

namespace mla::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));

  static constexpr int kTileRows = 48;
  static constexpr int kStripRows = 6;
  static constexpr int kDepthRows = 8;
  static constexpr int kGroupQueries = 32;
  static constexpr int kStepWords = 1;
  static constexpr int kValueQueries = 4;
  static constexpr int kValueVectors = 3;
  static constexpr float kFp8Factor = 256;

  static Floats BroadcastStep(const float* words) { return _mm256_set1_ps(*words); }

  static void WidenBf16(float* to, const uint8_t* data) {
    Store(to, Words(_mm256_cvtepu16_epi32(Load<__m128i>(data))) << 16);
  }

  static void WidenF16(float* to, const uint8_t* data) {
    Store(to, _mm256_cvtph_ps(Load<__m128i>(data)));
  }

  // Moved into a float16's fields, an E4M3 code is 1/256 of its value, subnormal or not.
  static void WidenFp8(float* to, const uint8_t* data) {
    const auto halves = __m256i(Words(_mm256_cvtepi8_epi16(Load<__m128i>(data))) << 7 & 0xbf80bf80);
    Store(to, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
    Store(to + 8, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
  }

  // The permute looks up a code's low three bits. Shifting the code to the top then supplies the
  // sign, and cancels the copy of those three bits that was mixed into the table.
  static void WidenFp4(float* to, const uint8_t* data, const float* values) {
    constexpr Words kIndices = {0, 1, 2, 3, 4, 5, 6, 7};
    const Words table = Load<Words>(values) ^ kIndices << 28;
    MLA_UNROLL
    for (int i = 0; i < kMxGroupValues; i += 8) {
      const Words codes = (Words{} + Load<uint32_t>(data + i / 2)) >> kIndices * 4;
      Store(to + i,
            Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(codes))) ^ codes << 28);
    }
  }
};

using Isa = FloatIsa<Avx2>;

}  // namespace

constinit const KernelSet kAvx2 = DescribeKernels<Isa, VectorProducts>("avx2", /*row_ns=*/480);

}  // namespace mla::cpu

MLA_END_TARGET
