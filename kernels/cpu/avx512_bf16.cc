// The kernels for AVX-512 BF16, whose dot product does two multiply-adds in each lane. A bf16 cache
// is multiplied where it lies.
#include <immintrin.h>

#include "kernels/cpu/target.h"

MLA_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")

#include "kernels/cpu/attend.h"
#include "kernels/cpu/bf16_isa.h"
#include "kernels/cpu/vector_products.h"

namespace mla::cpu {
namespace {

struct Isa : Bf16Isa {
  static constexpr int kTileRows = 128;
  static constexpr int kGroupQueries = 64;
  static constexpr int kValueQueries = 8;
  static constexpr int kValueVectors = 2;
  static constexpr bool kFetchesWhileScoring = true;

  static Floats Broadcast(const uint32_t* word) { return Floats(Words{} + *word); }

  static Floats Dot(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};

}  // namespace

constinit const KernelSet kAvx512Bf16 =
    DescribeKernels<Isa, VectorProducts>("avx512-bf16", /*row_ns=*/100, &kAvx512);

}  // namespace mla::cpu

MLA_END_TARGET
